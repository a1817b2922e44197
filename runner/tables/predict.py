"""Predictions for many unrelated runs at once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from runner.core.errors import BadInput
from runner.estimate.constants import Calibration, load_calibration, shipped
from runner.estimate.cost import CHUNK, evaluate
from runner.estimate.layouts import KEYS, Layouts
from runner.estimate.predict import figures
from runner.estimate.setting import Setting
from runner.estimate.values import stack_records
from runner.rlhf.cost.rows import predict_row
from runner.tables.columns import REASON, prediction_cells
from runner.tables.csv_files import Row
from runner.tables.runs import Run, generates, run_of, unusable_measurements


def gathered(runs: Sequence[Run], settings: Sequence[Setting]) -> tuple[Setting, Layouts]:
    """One setting and one Layouts, for `evaluate`, that stand for runs of one workload."""
    columns = stack_records([Layouts.of(run.spec) for run in runs])
    return Setting.gathered(settings), Layouts(**{key: getattr(columns, key) for key in KEYS})


def predict_rows(rows: Sequence[Row], calibration: Calibration | None = None) -> list[dict[str, Any]]:
    """The prediction columns of each row, or the reason why it has none.

    A calibration given here replaces the rows' own. A row whose hardware it does not cover gets the shipped
    constants, and says so.
    """
    cells = [prediction_cells({}, generates(row), None) | {REASON: unusable_measurements(row)} for row in rows]
    groups: dict[tuple[str, int, object], list[tuple[int, Run, Setting]]] = defaultdict(list)
    known: dict[tuple[object, ...], Setting] = {}
    for index, row in enumerate(rows):
        try:
            if row.get("workload", "").strip().lower() == "rlhf":
                cells[index] = prediction_cells(predict_row(row, calibration), False, None) | {REASON: None}
                continue
            run = run_of(row)
            chosen = calibration or load_calibration(run.spec.calibration)
            if run.spec.hardware and not chosen.covers(run.spec.hardware.name):
                cells[index][REASON] = f"Not calibrated: the calibration is for {', '.join(chosen.hardware)}."
                chosen = shipped()
            key = (*run.setting_key(), id(chosen.values))
            setting = known[key] = known.get(key) or run.setting(chosen)
            groups[setting.workload, id(setting.constants), setting.kernels].append((index, run, setting))
        except BadInput as error:
            cells[index][REASON] = " ".join(str(error).split())
    for (workload, *_), group in groups.items():
        for start in range(0, len(group), CHUNK):
            indices, runs, settings = zip(*group[start : start + CHUNK], strict=True)
            block = _columns(*gathered(runs, settings), len(runs))
            for position, (index, run) in enumerate(zip(indices, runs, strict=True)):
                own = {key: column[position] for key, column in block.items()}
                cells[index] |= prediction_cells(own, workload == "generate", run.memory_kind)
    return cells


def _columns(setting: Setting, layouts: Layouts, count: int) -> dict[str, list[Any]]:
    block = figures(setting.workload, evaluate(setting, layouts))
    return {key: np.broadcast_to(values, count).tolist() for key, values in block.items()}
