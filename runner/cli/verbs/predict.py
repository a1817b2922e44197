"""`predict`: adds predictions to a table of runs, and prints their error where it has measurements."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.cli.verbs.parser import add_ignore_option, parser_for
from runner.core.errors import BadInput
from runner.core.overrides import by_key
from runner.core.progress import progress_shown
from runner.core.secrets import without_secrets
from runner.estimate.constants import load_calibration
from runner.planning.plan import OWN_COLUMNS
from runner.reporting.accuracy_table import show_accuracy
from runner.tables.accuracy import accuracy
from runner.tables.columns import ASSUMED, PREDICTIONS, REASON
from runner.tables.csv_files import CsvTable, write_table
from runner.tables.predict import predict_rows
from runner.tables.runs import read_runs
from runner.tables.settings import refuse_absent, without_ignored
from runner.tables.summary import assumed_lines, ignored_lines

MOST_REASONS = 10


def main(argv: list[str]) -> int:
    parser = parser_for("predict")
    parser.add_argument("runs", type=Path, metavar="RUNS.csv", help="a row a run; see docs/predict.md for the columns")
    parser.add_argument("--out", type=Path, required=True, metavar="OUT.csv", help="the table with its predictions")
    parser.add_argument("--calibration", type=Path, metavar="FILE", help="from `meshrunner calibrate`")
    parser.add_argument(
        "--profile", nargs="?", const="", metavar="FOLDER", help="use the newest timings of a store, or of your own"
    )
    add_ignore_option(parser)
    arguments = parser.parse_args(argv)

    calibration = load_calibration(arguments.calibration) if arguments.calibration else None
    table = read_runs(arguments.runs)
    if not table.rows:
        raise BadInput(f"{arguments.runs} has a header and no runs.")
    refuse_absent(arguments.ignore, table.columns)
    rows, profiles = [without_ignored(row, arguments.ignore) for row in table.rows], []
    if arguments.profile is not None:
        from runner.tables.profiles import with_profiles

        rows, profiles = with_profiles(rows, arguments.profile or None), ["profile"]
    with progress_shown():
        predictions = predict_rows(rows, calibration)
    columns = dict.fromkeys([*table.columns, *profiles, *(key for cells in predictions for key in cells)])
    # An earlier prediction must not stand beside a new one, or beside a refusal.
    earlier = dict(PREDICTIONS)
    outdated = dict.fromkeys(name for name in table.columns if name in earlier or OWN_COLUMNS.fullmatch(name))
    written = zip(table.rows, rows, predictions, strict=True)
    write_table(
        arguments.out, [without_secrets(whole | read) | outdated | cells for whole, read, cells in written], columns
    )

    answered = sum(cells["would_prune"] is not None for cells in predictions)
    print(f"Predicted {answered} of {len(table.rows)} rows: {arguments.out}")
    assumed = (by_key(cells[ASSUMED].split()) for cells in predictions if cells[ASSUMED])
    for line in (*_reasons(table, predictions), *ignored_lines(table.rows, arguments.ignore), *assumed_lines(assumed)):
        print("".join(letter if letter.isprintable() else "?" for letter in line))
    show_accuracy(accuracy(rows, predictions))
    return 0


def _reasons(table: CsvTable, predictions: Sequence[Mapping[str, Any]]) -> list[str]:
    lines = defaultdict(list)
    for line, cells in zip(table.lines, predictions, strict=True):
        if cells[REASON]:
            lines[cells[REASON]].append(line)
    shown = [
        f"  line {first}{f' and {len(others)} more' if others else ''}: {reason}"
        for reason, (first, *others) in list(lines.items())[:MOST_REASONS]
    ]
    return shown + [f"  The other reasons are in the column {REASON}."] * (len(lines) > MOST_REASONS)
