"""What the cost model says of some layouts before any run, part by part."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from runner.core.spec import KNOBS, LIMIT_KEYS, RunSpec
from runner.estimate.constants import Calibration, definitions
from runner.estimate.cost import Estimate, evaluate
from runner.estimate.layouts import Layouts
from runner.estimate.memory_load import memory_load
from runner.estimate.prior import Floats, Prior
from runner.estimate.runs import MEMORY_KEYS
from runner.estimate.setting import Setting
from runner.planning.search import gpu_s_per_token

Columns = Mapping[str, Any]
"""An array for each key that tells one layout from another."""

CLUSTER_CONSTANTS = ("network_efficiency", "link_speed", "pcie_speed", "dispatch_s", "inference_dispatch_s")
CLUSTER_SIGMA = 0.35
"""The least for those constants: a site's links and hosts are within twice or half of the preset, 19 times in 20."""
SECANT_SIGMAS = 2.0
"""A slope is taken this far each way, so that it sees a collective or a host that is only just hidden."""


@dataclass(frozen=True)
class Forecast:
    """Arrays have a row for each layout."""

    columns: Columns
    figures: Mapping[str, Floats]
    """`cost` in GPU-seconds a token, and each metric that has a limit."""
    slopes: Mapping[str, Floats]
    """Of each figure's logarithm, with a column for each constant, for one sigma of it."""
    time_shares: Mapping[str, Floats]
    """The parts of the time, with recompute apart from compute."""
    load: Floats
    """A layout fits up to 1."""
    memory_shares: Mapping[str, Floats]
    """The parts of the tensors."""
    peaks_gib: Mapping[str, Floats]
    """By the kind of memory that a run may report."""

    @classmethod
    def of(cls, spec: RunSpec, calibration: Calibration, columns: Columns) -> Self:
        setting = Setting.of(spec, calibration)
        layouts = Layouts.of(spec, **{KNOBS[key].name: column for key, column in columns.items() if key != "gpus"})
        cost, size = evaluate(setting, layouts), len(layouts)

        def figures(setting: Setting, cost: Estimate) -> dict[str, Any]:
            limited = {name: getattr(cost, name) for name, key in LIMIT_KEYS.items() if getattr(spec, key)}
            return {"cost": gpu_s_per_token(setting, layouts, cost), **limited}

        def whole(values: Mapping[str, Any], total: Any = 1.0) -> dict[str, Floats]:
            return {name: np.broadcast_to(value / total, size) for name, value in values.items()}

        prior = Prior.around(calibration, cpu=bool(setting.device.cpu))
        sigmas = np.maximum(prior.spreads, CLUSTER_SIGMA * np.isin(list(definitions()), CLUSTER_CONSTANTS))
        up, down = np.minimum(SECANT_SIGMAS * sigmas, prior.most), np.maximum(-SECANT_SIGMAS * sigmas, prior.least)
        varied = replace(setting, constants=prior.constants(np.vstack([np.diag(up), np.diag(down)])))
        slopes = {}
        for name, figure in figures(varied, evaluate(varied, layouts)).items():
            above, below = np.split(np.log(np.broadcast_to(figure, (2 * len(sigmas), size))), 2)
            slopes[name] = (above - below).T * sigmas / np.maximum(up - down, 1e-9)

        tensors_gib = {name: gib for name, gib in cost.memory_gib.items() if name not in ("reserve", "context")}
        totals_gib = {kind: getattr(cost, f"{kind}_gib") for kind in MEMORY_KEYS}
        return cls(
            columns=columns,
            figures=whole(figures(setting, cost)),
            slopes=slopes,
            time_shares=whole(_with_recompute(setting, layouts, cost), cost.time_s),
            load=np.broadcast_to(memory_load(setting, layouts, cost), size),
            memory_shares=whole(tensors_gib, cost.allocated_gib),
            peaks_gib=whole(totals_gib),
        )

    def layout(self, position: int) -> dict[str, Any]:
        return {key: column[position].item() for key, column in self.columns.items()}


def numbered(columns: Columns) -> Any:
    """A number for each layout, counted from 0, which is equal for those that agree in all these columns."""
    numbers = np.zeros(len(next(iter(columns.values()))), int)
    for column in columns.values():
        if (column != column[:1]).any():
            values, codes = np.unique(column, return_inverse=True)
            numbers = np.unique(numbers * len(values) + codes, return_inverse=True)[1]
    return numbers


def meshes(columns: Columns) -> Any:
    """As `numbered`, and equal for layouts that differ only in refinements."""
    return numbered({key: column for key, column in columns.items() if not is_refinement(key)})


def is_refinement(key: str) -> bool:
    """A knob that a plan tries last, and that leaves the shapes of the kernels as they are."""
    return key in KNOBS and KNOBS[key].stage == "alone" and key != "micro_batch"


def _with_recompute(setting: Setting, layouts: Layouts, cost: Estimate) -> dict[str, Any]:
    parts_s = dict(cost.breakdown_s)
    if "compute" in parts_s and np.any(layouts.recompute != "none"):
        off = {key: getattr(Layouts(), key) for key in ("recompute_layers", "recompute_modules")}
        once_s = evaluate(setting, layouts.replace(recompute="none", **off)).breakdown_s["compute"]
        parts_s["recompute"] = np.maximum(parts_s["compute"] - once_s, 0.0)
        parts_s["compute"] = parts_s["compute"] - parts_s["recompute"]
    return parts_s
