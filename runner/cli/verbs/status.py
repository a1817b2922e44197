"""`status DIR`"""

from pathlib import Path

from runner.cli.verbs.parser import parser_for
from runner.core.sweep import SWEEP_FILE, Sweep
from runner.launch import drive
from runner.reporting.console import console
from runner.reporting.node_table import show_nodes
from runner.reporting.progress import state_table
from runner.reporting.summarize import summarize
from runner.tuning.record import TUNE_FILE, read_tuning


def main(words: list[str]) -> int:
    """Exits 0 whenever it could look, however the runs have fared."""
    parser = parser_for("status")
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args(words).folder
    if (folder / SWEEP_FILE).exists():
        sweep = Sweep.open(folder)
        if active := drive.look(sweep, drive.launcher_of(sweep)):
            console.print(state_table(sweep, active, most_rows=200))
            show_nodes(sweep.results().values())
            return 0
    summarize(folder)
    if (folder / TUNE_FILE).exists():
        from runner.reporting.tune_table import show_outcome  # late: it needs numpy

        show_outcome(Sweep.open(folder), read_tuning(folder))
    return 0
