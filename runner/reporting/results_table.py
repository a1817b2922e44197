"""A sweep's results.csv."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.core.result import Result
from runner.core.sweep import TABLE_FILE


def result_rows(folder: Path, results: Mapping[Path, Result]) -> list[dict[str, Any]]:
    """A row a point, in the sweep's order, that `predict` and `calibrate` can read."""
    from runner.tables.columns import result_row  # late: `status` of a running sweep should not wait for numpy

    name = folder.absolute().name
    return [
        result_row(result)
        | {"sweep": name, "point": place.name, "repeat": result.repeat}
        | {"device": result.spec.get("device"), "overrides": " ".join(result.overrides)}
        for place, result in zip(results, map(Result.shown, results.values()), strict=True)
    ]


def write_results_table(folder: Path, results: Mapping[Path, Result]) -> None:
    from runner.tables.csv_files import write_table

    write_table(folder / TABLE_FILE, result_rows(folder, results))
