"""Predictions for many unrelated runs at once."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from runner.core.errors import BadInput
from runner.core.overrides import format_overrides
from runner.core.progress import doing
from runner.core.workloads import WORKLOADS
from runner.estimate.constants import Calibration, load_calibration, shipped
from runner.estimate.cost import CHUNK, evaluate
from runner.estimate.layouts import Layouts
from runner.estimate.predict import figures, tokens_per_s
from runner.estimate.runs import Run, stack_runs
from runner.estimate.setting import Setting
from runner.tables.columns import ASSUMED, REASON, prediction_cells
from runner.tables.csv_files import Row
from runner.tables.guessed_memory import widened
from runner.tables.measurements import measurements
from runner.tables.runs import run_of
from runner.tables.settings import generates


def predict_rows(rows: Sequence[Row], calibration: Calibration | None = None) -> list[dict[str, Any]]:
    """The prediction columns of each row, or the reason why it has none.

    A calibration given here replaces the rows' own. A row whose hardware it does not cover gets the shipped
    constants, and says so.
    """
    cells: list[dict[str, Any]] = [{} for _ in rows]
    groups: dict[tuple[str, int, object], list[tuple[int, Run, Setting, list[str]]]] = defaultdict(list)
    settings: dict[tuple[object, ...], Setting] = {}
    for index, row in enumerate(rows):
        doing(f"Predicting row {index + 1:,} of {len(rows):,}")
        try:
            run = run_of(row)
            chosen, remarks = calibration or load_calibration(run.spec.calibration), _why_not_compared(row)
            if run.spec.hardware and not chosen.covers(run.spec.hardware.name):
                remarks.append(f"Not calibrated: the calibration is for {', '.join(chosen.hardware)}.")
                chosen = shipped()
            if (workload := WORKLOADS[run.spec.workload]).has("graph"):
                cells[index] = _answer(run, workload.load("cost").predict_iteration(run.spec, chosen), remarks)
                continue
            if workload.has("load"):  # each takes a simulation of its own
                block = figures(workload.name, evaluate(run.setting(chosen), Layouts.of(run.spec)))
                cells[index] = _answer(run, block, remarks)
                continue
            key = (*run.setting_key(), id(chosen.values))
            setting = settings[key] = settings.get(key) or run.setting(chosen)
            groups[setting.workload, id(setting.constants), setting.kernels].append((index, run, setting, remarks))
        except BadInput as error:
            reason = " ".join(str(error).split())
            cells[index] = prediction_cells({}, generates(row), None) | {REASON: reason, ASSUMED: None}
    for group in groups.values():
        for start in range(0, len(group), CHUNK):
            indices, runs, their_settings, their_remarks = zip(*group[start : start + CHUNK], strict=True)
            block = _columns(runs, *stack_runs(runs, their_settings))
            for position, (index, run) in enumerate(zip(indices, runs, strict=True)):
                predicted = {name: column[position] for name, column in block.items()}
                if "epoch_hours" in block:  # NaN in the rows that have no dataset, or no price
                    predicted = {name: value for name, value in predicted.items() if not math.isnan(value)}
                cells[index] = _answer(run, predicted, their_remarks[position])
    return cells


def _why_not_compared(row: Row) -> list[str]:
    if row.get("ran_on"):
        return [f"Not compared: it ran on {row['ran_on'][:80]}, and the prediction is for {row.get('gpu', '')[:80]}."]
    return [f"Not compared: {fault}." for fault in measurements(row).faults.values()]


def _answer(run: Run, predicted: Mapping[str, Any], remarks: list[str]) -> dict[str, Any]:
    workload = WORKLOADS[run.spec.workload]
    if not predicted.get("keeps_up", True):
        remarks = [
            *remarks,
            "It is not predicted to keep up with this rate, so its waits grow as long as the load lasts.",
        ]
    cells = prediction_cells(predicted, workload.has("latency"), None if workload.has("graph") else run.memory_kind)
    return cells | {REASON: " ".join(remarks) or None, ASSUMED: " ".join(format_overrides(run.assumed)) or None}


def _columns(runs: Sequence[Run], setting: Setting, layouts: Layouts) -> dict[str, list[Any]]:
    cost = widened(evaluate(setting, layouts), runs, setting, layouts)
    block = figures(setting.workload, cost) | {"tokens_per_s": tokens_per_s(setting.workload, layouts, cost)}
    return {key: np.broadcast_to(values, len(runs)).tolist() for key, values in block.items()}
