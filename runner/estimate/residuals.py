"""How far the cost model is from some runs' measurements, at many values of the constants at once."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from runner.core.metrics import COMMUNICATION_PARTS, RANK_PARTS, fitted_metrics
from runner.core.workloads import WORKLOADS
from runner.estimate.constants import Calibration, Constants
from runner.estimate.cost import evaluate
from runner.estimate.layouts import Layouts
from runner.estimate.memory_load import memory_load
from runner.estimate.predict import figures
from runner.estimate.prior import Floats
from runner.estimate.runs import MEMORY_KEYS, Run, stack_runs
from runner.estimate.setting import Setting
from runner.estimate.values import Values

OOM, PEAK, RATE = "oom", "peak_memory_gib", "tokens_per_s"
OOM_LOAD = 1.04
"""A run that was out of memory is fitted as needing this much at least, which puts it clearly past the limit."""
RANK_TIME = "rank_compute_s"
"""A step's time but for its collectives and waits: of one rank that ran alone, or from a profiled step."""
COMMUNICATION, STEP_TIME = "communication_s", "step_time_s"
LEAST_COMMUNICATION_SHARE = 0.02
"""Of a step. Less is the cost of the calls, and says nothing of the network."""


class Residuals:
    """log(predicted / measured) for each measurement of some runs.

    A run that was out of memory has the one residual `oom`: how far its predicted memory falls short of OOM_LOAD.
    A throughput's is that of its time.
    """

    def __init__(self, runs: Sequence[Run], calibration: Calibration) -> None:
        self.labels: list[tuple[int, str]] = []
        """Each residual's run, as a position in `runs`, and its measurement."""
        self._groups = []
        settings = [run.setting(calibration) for run in runs]
        kinds = [(setting.workload, setting.kernels) for setting in settings]
        for kind in dict.fromkeys(kinds):
            positions = [position for position, its_kind in enumerate(kinds) if its_kind == kind]
            group = [runs[position] for position in positions]
            targets: dict[tuple[str, str], list[tuple[int, float]]] = {}
            for column, run in enumerate(group):
                for name, figure, value in _targets(run):
                    targets.setdefault((name, figure), []).append((column, value))
            self.labels += [(positions[column], name) for (name, _), pairs in targets.items() for column, _ in pairs]
            arrays = {key: [np.array(side) for side in zip(*pairs, strict=True)] for key, pairs in targets.items()}
            self._groups.append((_predictor(group, [settings[place] for place in positions]), len(group), arrays))

    def at(self, constants: Constants, trials: int = 1) -> Floats:
        """A row for each trial; a constant that differs among the trials is a column of as many values."""
        residuals = [np.empty((trials, 0))]
        for predictor, count, targets in self._groups:
            predicted = predictor(constants, trials)
            for (name, figure), (columns, measured) in targets.items():
                residual = np.log(np.broadcast_to(predicted[figure], (trials, count))[:, columns] / measured)
                residuals.append(np.minimum(residual, 0) if name == OOM else -residual if name == RATE else residual)
        return np.concatenate(residuals, axis=1)


def fitted_names(run: Run) -> list[str]:
    """Those of its measurements that a fit uses. A closed loop's throughput is one, and is no other's inverse."""
    closed_loop = WORKLOADS[run.spec.workload].has("load") and not run.spec.rate
    talks = run.measured.get(COMMUNICATION, 0) > LEAST_COMMUNICATION_SHARE * run.measured.get(STEP_TIME, 0)
    names = (*fitted_metrics(run.spec.workload), RANK_TIME, *[RATE] * closed_loop, *[COMMUNICATION] * talks)
    return [name for name in names if name in run.measured]


def figure_of(run: Run, name: str) -> str:
    """The predicted figure that a measurement is held against: for a peak, that of its own kind of memory."""
    return MEMORY_KEYS[run.memory_kind or "allocated"] if name == PEAK else name


def _targets(run: Run) -> list[tuple[str, str, float]]:
    """Each measurement's name, the figure that predicts it, and its value."""
    if run.status != "ok":
        # A server that is short of room makes requests wait, so a load's failure says nothing of a size.
        return [(OOM, OOM, OOM_LOAD)] * (run.status == OOM and not WORKLOADS[run.spec.workload].has("load"))
    left_out = {STEP_TIME: run.measured.get("data_wait_s", 0.0)}  # the model has no data loader
    return [(name, figure_of(run, name), run.measured[name] - left_out.get(name, 0)) for name in fitted_names(run)]


def _predictor(runs: Sequence[Run], settings: Sequence[Setting]) -> Callable[[Constants, int], dict[str, Values]]:
    if WORKLOADS[settings[0].workload].has("load"):
        from runner.estimate.serving.tangents import Tangents  # late: most fits have no load

        return Tangents(runs, settings).figures
    setting, layouts = stack_runs(runs, settings)
    return lambda constants, _: _figures(replace(setting, constants=constants), layouts)


def _figures(setting: Setting, layouts: Layouts) -> dict[str, Values]:
    cost = evaluate(setting, layouts)
    predicted = figures(setting.workload, cost) | {OOM: memory_load(setting, layouts, cost)}
    if WORKLOADS[setting.workload].has("passes"):
        predicted[RANK_TIME] = sum(cost.breakdown_s[part] for part in RANK_PARTS)
        # What is wholly hidden has no logarithm.
        predicted[COMMUNICATION] = sum(cost.breakdown_s[part] for part in COMMUNICATION_PARTS) + 1e-3 * cost.time_s
    return predicted
