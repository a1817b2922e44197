"""`cancel DIR`"""

from pathlib import Path

from runner.cli.verbs.parser import parser_for
from runner.launch import drive
from runner.reporting.console import console
from runner.reporting.folder import open_folder


def main(argv: list[str]) -> int:
    parser = parser_for("cancel")
    parser.add_argument("folder", type=Path)
    folder = open_folder(parser.parse_args(argv).folder)
    sweep = folder.sweep
    if folder.kind == "tuning" and folder.tuning.outcome is None:
        from runner.tuning.loop import cancel_tuning  # late: it needs numpy

        cancel_tuning(sweep)
        console.print("Cancelled. Its results are kept, and `resume` goes on with the tuning.")
        return 0
    finished = len(sweep.results())
    if drive.cancel(sweep, drive.launcher_of(sweep)):
        console.print(f"Cancelled. The {finished} results from before are kept, and `resume` runs the rest.")
    else:
        console.print("Nothing is queued or running.")
    return 0
