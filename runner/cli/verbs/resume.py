"""`resume DIR`"""

from pathlib import Path

from runner.cli.finish import finish
from runner.cli.session import run_sweep
from runner.cli.verbs.parser import parser_for
from runner.core.errors import BadInput
from runner.launch import drive
from runner.reporting.folder import open_folder


def main(argv: list[str]) -> int:
    parser = parser_for("resume")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--no-wait", action="store_true", help="on a cluster, submit and return")
    parser.add_argument("options", nargs="*", metavar="KEY=VALUE", help="for a tuning run: a new margin or budget")
    given = parser.parse_intermixed_args(argv)
    folder = open_folder(given.folder)
    sweep, wait = folder.sweep, not given.no_wait
    if folder.kind == "tuning":
        from runner.cli.tuning_session import resume_tuning  # late: it needs numpy

        return resume_tuning(sweep, folder.tuning, given.options, wait=wait)
    if given.options:
        raise BadInput(f"{given.options[0]} cannot change a sweep, whose points are frozen. Start a new one for it.")
    return finish(folder.path, lambda: run_sweep(sweep, drive.launcher_of(sweep), again=True, wait=wait))
