"""`predict`: adds predictions to a table of runs, and prints their error where it has measurements."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.cli.verbs.parser import parser_for
from runner.core.errors import BadInput
from runner.core.secrets import without_secrets
from runner.estimate.constants import load_calibration
from runner.tables.accuracy import accuracy
from runner.tables.columns import REASON
from runner.tables.csv_files import Table, write_table
from runner.tables.predict import predict_rows
from runner.tables.runs import read_runs

MOST_REASONS = 10


def main(words: list[str]) -> int:
    parser = parser_for("predict")
    parser.add_argument("runs", type=Path, metavar="RUNS.csv", help="a row a run; see docs/predict.md for the columns")
    parser.add_argument("--out", type=Path, required=True, metavar="OUT.csv", help="the table with its predictions")
    parser.add_argument("--calibration", type=Path, metavar="FILE", help="from `meshrunner calibrate`")
    parser.add_argument(
        "--profile", nargs="?", const="", metavar="FOLDER", help="use the newest timings of a store, or of your own"
    )
    arguments = parser.parse_args(words)

    calibration = load_calibration(arguments.calibration) if arguments.calibration else None
    table = read_runs(arguments.runs)
    if not table.rows:
        raise BadInput(f"{arguments.runs} has a header and no runs.")
    if arguments.profile is not None:
        from runner.tables.profiles import with_profiles

        table = replace(
            table, columns=[*table.columns, "profile"], rows=with_profiles(table.rows, arguments.profile or None)
        )
    predictions = predict_rows(table.rows, calibration)
    columns = dict.fromkeys([*table.columns, *(key for cells in predictions for key in cells)])
    rows = [without_secrets(row) | cells for row, cells in zip(table.rows, predictions, strict=True)]
    write_table(arguments.out, rows, columns)

    answered = sum(cells["would_prune"] is not None for cells in predictions)
    print(f"Predicted {answered} of {len(table.rows)} rows: {arguments.out}")
    _print_reasons(table, predictions)
    _print_errors(table, predictions)
    return 0


def _print_reasons(table: Table, predictions: Sequence[Mapping[str, Any]]) -> None:
    lines = defaultdict(list)
    for line, cells in zip(table.lines, predictions, strict=True):
        if cells[REASON]:
            lines[cells[REASON]].append(line)
    for reason, (first, *others) in list(lines.items())[:MOST_REASONS]:
        shown = "".join(letter if letter.isprintable() else "?" for letter in reason)
        print(f"  line {first}{f' and {len(others)} more' if others else ''}: {shown}")
    if len(lines) > MOST_REASONS:
        print(f"  The other reasons are in the column {REASON}.")


def _print_errors(table: Table, predictions: Sequence[Mapping[str, Any]]) -> None:
    if found := accuracy(table.rows, predictions):
        print(f"\n{'measured':16}{'runs':>6}{'median error':>14}{'90th percentile':>17}{'bias':>8}{'in interval':>13}")
    for name, one in found.items():
        inside = "" if one.inside is None else f"{one.inside:13.0%}"
        print(f"{name:16}{one.runs:6}{one.median_error:14.1%}{one.p90_error:17.1%}{one.median_bias:+8.1%}{inside}")
