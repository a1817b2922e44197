"""`resume DIR`"""

import contextlib
from pathlib import Path

from runner.cli.session import Detached, Interrupted, run_sweep
from runner.cli.verbs.parser import parser_for
from runner.core.errors import BadInput
from runner.core.sweep import Sweep
from runner.launch import drive
from runner.reporting.summarize import summarize
from runner.tracking.process import publish_if_tracked
from runner.tuning.record import TUNE_FILE


def main(words: list[str]) -> int:
    parser = parser_for("resume")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--no-wait", action="store_true", help="on a cluster, submit and return")
    parser.add_argument("options", nargs="*", metavar="KEY=VALUE", help="for a tuning run: a new margin or budget")
    given = parser.parse_intermixed_args(words)
    sweep = Sweep.open(given.folder)
    if (sweep.folder / TUNE_FILE).exists():
        from runner.cli.tuning_session import resume_tuning  # late: it needs numpy

        return resume_tuning(sweep, given.options, wait=not given.no_wait)
    if given.options:
        raise BadInput(f"{given.options[0]} cannot change a sweep, whose points are frozen. Start a new one for it.")
    try:
        with contextlib.suppress(Interrupted):
            run_sweep(sweep, drive.launcher_of(sweep), again=True, wait=not given.no_wait)
    except Detached as left:
        return left.code
    code = summarize(given.folder)
    publish_if_tracked(given.folder)
    return code
