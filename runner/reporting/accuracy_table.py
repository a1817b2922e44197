"""How far a table's predictions are from its measurements."""

from collections.abc import Mapping

from runner.reporting.console import console
from runner.reporting.table import Column, Table
from runner.tables.accuracy import Accuracy


def show_accuracy(scores: Mapping[str, Accuracy]) -> None:
    columns: list[Column[str]] = [
        Column("measured", str, left=True),
        Column("runs", lambda name: scores[name].runs),
        Column("median error", lambda name: scores[name].median_error, "{:.1%}".format),
        Column("90th percentile", lambda name: scores[name].p90_error, "{:.1%}".format),
        Column("bias", lambda name: scores[name].median_bias, "{:+.1%}".format),
        Column("in interval", lambda name: scores[name].inside, "{:.0%}".format),
    ]
    if scores:
        console.print()
        Table(columns, list(scores)).show()
