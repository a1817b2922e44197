"""`report DIR`"""

from pathlib import Path

from runner.cli.verbs.parser import parser_for
from runner.core.errors import BadInput
from runner.reporting.console import console
from runner.reporting.folder import open_folder
from runner.reporting.report.write import SUMMARY_FILE, write_report


def main(argv: list[str]) -> int:
    """Exits 0 whenever it wrote the report, however the runs have fared."""
    parser = parser_for("report")
    parser.add_argument("folder", type=Path, help="that of a run, sweep or plan, or one that holds several runs")
    folder = open_folder(path := parser.parse_args(argv).folder.expanduser())
    if folder.kind != "plan" and not folder.results:
        waiting = f"No point of {path} has a result yet. `status {path}` says how they stand."
        raise BadInput(folder.faults[0] if folder.faults else waiting)
    write_report(folder, force=True)
    console.print(f"Summary: {path / SUMMARY_FILE}")
    return 0
