"""How near a table's predictions are to its measurements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import mean, median, quantiles
from typing import Any

from runner.tables.columns import COMPARED
from runner.tables.csv_files import Row
from runner.tables.measurements import measurements


@dataclass(frozen=True)
class Accuracy:
    runs: int
    median_error: float
    """Of |predicted / measured - 1|."""
    p90_error: float
    median_bias: float
    """Above zero where predictions are too high."""
    inside: float | None
    """The share of runs within their 90% interval, for a figure that has one."""


def accuracy(rows: Sequence[Row], predictions: Sequence[Mapping[str, Any]]) -> dict[str, Accuracy]:
    """For each measurement that some row has, and has a prediction of."""
    measured, scores = [{} if row.get("ran_on") else measurements(row).values for row in rows], {}
    for name in COMPARED:
        key = f"predicted_{name}"
        pairs = [(values[name], cells) for values, cells in zip(measured, predictions, strict=True) if name in values]
        if pairs := [(value, cells) for value, cells in pairs if cells.get(key) is not None]:
            errors = [cells[key] / value - 1 for value, cells in pairs]
            sizes = [abs(error) for error in errors]
            p90 = quantiles(sizes, n=10, method="inclusive")[-1] if len(sizes) > 1 else sizes[0]
            inside = [c[f"{key}_low"] <= value <= c[f"{key}_high"] for value, c in pairs if f"{key}_low" in c]
            scores[name] = Accuracy(len(pairs), median(sizes), p90, median(errors), mean(inside) if inside else None)
    return scores
