"""`status DIR`"""

from pathlib import Path

from runner.cli.verbs.parser import parser_for
from runner.core.errors import BadInput
from runner.launch import drive
from runner.reporting.console import console
from runner.reporting.folder import open_folder
from runner.reporting.node_table import show_nodes
from runner.reporting.progress import state_table
from runner.reporting.summarize import summarize


def main(argv: list[str]) -> int:
    """Exits 0 whenever it could look, however the runs have fared."""
    parser = parser_for("status")
    parser.add_argument("folder", type=Path)
    folder = open_folder(parser.parse_args(argv).folder)
    if folder.kind == "plan":
        raise BadInput(f"{folder.path} holds a plan, which runs nothing. `report {folder.path}` shows it.")
    if folder.resumable and (active := drive.look(folder.sweep, drive.launcher_of(folder.sweep))):
        console.print(state_table(folder.sweep, active, most_rows=200))
        show_nodes(folder.sweep.results().values())
    else:
        summarize(folder)
    return 0
