"""`plan`: ranks every valid layout by prediction, and says how to measure the best."""

from collections.abc import Sequence
from pathlib import Path

from runner.cli.argv import config_flags
from runner.cli.command_options import CommandOptions
from runner.cli.finish import finish
from runner.cli.verbs.one_point import showed_help, unswept_request
from runner.core.workloads import WORKLOADS
from runner.planning.space import search_space


def main(argv: list[str]) -> int:
    if showed_help("plan", argv, overrides="as for a run; a layout key that is given is held fixed", page="planning"):
        return 0
    folder, options = write_plan(argv)
    return finish(folder, tracking=options.tracking, flags=config_flags(argv))


def write_plan(argv: Sequence[str]) -> tuple[Path, CommandOptions]:
    """It shows nothing. A plan starts no run, so `dry_run` makes no difference to it."""
    request, options, folder = unswept_request("plan", argv)
    space = search_space(request)
    WORKLOADS[space.spec.workload].load("planner").write_plan(space, folder)
    return folder, options
