"""`cancel DIR`"""

from pathlib import Path

from runner.cli.verbs.parser import parser_for
from runner.core.sweep import Sweep
from runner.launch import drive
from runner.reporting.console import console
from runner.tuning.record import TUNE_FILE, read_tuning


def main(words: list[str]) -> int:
    parser = parser_for("cancel")
    parser.add_argument("folder", type=Path)
    sweep = Sweep.open(parser.parse_args(words).folder)
    if (sweep.folder / TUNE_FILE).exists() and read_tuning(sweep.folder).outcome is None:
        from runner.cli.tuning_session import cancel_tuning  # late: it needs numpy

        cancel_tuning(sweep)
        return 0
    finished = len(sweep.results())
    if drive.cancel(sweep, drive.launcher_of(sweep)):
        console.print(f"Cancelled. The {finished} results from before are kept, and `resume` runs the rest.")
    else:
        console.print("Nothing is queued or running.")
    return 0
