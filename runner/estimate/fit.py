"""Fits the constants to measured runs: a robust least squares in logarithms, held near a prior and inside bounds."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from runner.estimate.constants import Calibration, Constants, definitions
from runner.estimate.cost import evaluate
from runner.estimate.layouts import Layouts
from runner.estimate.predict import figures
from runner.estimate.setting import Setting, capacity_gib
from runner.estimate.values import Values
from runner.tables.columns import MEMORY_KEYS
from runner.tables.predict import gathered
from runner.tables.runs import Run

Floats = NDArray[np.float64]
NOISE = 0.05
"""The error, in logarithms, past which a run counts for less and less."""
# First-token and per-token times repeat what the latency says, so together they weigh no more than it.
_WEIGHTS = {"ttft_s": 0.5, "tpot_s": 0.5}
_STEP = 1e-5


class Errors:
    """log(predicted / measured) for each measurement of some runs, at any constants.

    A run that was out of memory has the one error `oom`: how far its predicted memory falls short of the device's.
    """

    def __init__(self, runs: Sequence[Run], calibration: Calibration) -> None:
        self.labels: list[tuple[int, str]] = []
        """Each error's run, as a position in `runs`, and its measurement."""
        self._groups = []
        settings = [run.setting(calibration) for run in runs]
        kinds = [(setting.workload, setting.kernels) for setting in settings]
        for kind in dict.fromkeys(kinds):
            positions = [position for position, own_kind in enumerate(kinds) if own_kind == kind]
            own = [runs[position] for position in positions]
            setting, layouts = gathered(own, [settings[position] for position in positions])
            limits_gib = np.broadcast_to(capacity_gib(setting, layouts.gpus), len(own))
            targets: dict[tuple[str, str], list[tuple[int, float]]] = {}
            for column, (run, limit_gib) in enumerate(zip(own, limits_gib, strict=True)):
                for name, key, value in self.targets(run, limit_gib):
                    targets.setdefault((name, key), []).append((column, value))
            self.labels += [(positions[column], name) for (name, _), found in targets.items() for column, _ in found]
            arrays = {key: [np.array(side) for side in zip(*found, strict=True)] for key, found in targets.items()}
            self._groups.append((setting, layouts, len(own), arrays))

    def at(self, constants: Constants, trials: int = 1) -> Floats:
        """A row for each trial; a constant that differs among the trials is a column of as many values."""
        errors = [np.empty((trials, 0))]
        for setting, layouts, count, targets in self._groups:
            found = self.figures(replace(setting, constants=constants), layouts)
            for (name, key), (columns, measured) in targets.items():
                error = np.log(np.broadcast_to(found[key], (trials, count))[:, columns] / measured)
                errors.append(np.minimum(error, 0) if name == "oom" else error)
        return np.concatenate(errors, axis=1)

    def figures(self, setting: Setting, layouts: Layouts) -> dict[str, Values]:
        """With `targets`, where a subclass adds measurements of its own."""
        return figures(setting.workload, evaluate(setting, layouts))

    def targets(self, run: Run, limit_gib: float) -> list[tuple[str, str, float]]:
        return _targets(run, limit_gib)


def fit(
    runs: Sequence[Run],
    prior: Calibration,
    *,
    weights: Sequence[float] | None = None,
    free: Collection[str] | None = None,
    slack: float = 1.0,
) -> Calibration:
    """The most probable constants given the runs. All else is as in `prior`.

    A run of weight 1 counts as one independent measurement. `free` names the constants that may move (all, unless
    given). `slack` widens each prior's spread and bounds, for hardware or software unlike any that we know.
    """
    from scipy.optimize import least_squares

    movable = [name for name, definition in definitions().items() if len(set(definition.bounds)) > 1]
    names = [name for name in movable if free is None or name in free]
    start = np.log([prior.constants[name] for name in names])
    spread = slack * np.array([definitions()[name].spread for name in names])
    centre = np.log([definitions()[name].prior for name in names])
    low, high = centre + slack * (np.log([definitions()[name].bounds for name in names]).T - centre)
    least, most = np.log([definitions()[name].extremes for name in names]).T
    low, high = np.maximum(low, least + 1e-3), np.minimum(high, most - 1e-3)
    errors = Errors(runs, prior)
    scale = np.sqrt([(weights[run] if weights else 1) * _WEIGHTS.get(name, 1) for run, name in errors.labels])

    def residuals(moves: Floats) -> Floats:
        """Each row of `moves` has the constants' distances from the prior, in spreads."""
        values = np.exp(start + spread * moves)
        tried = {name: values[:, [column]] for column, name in enumerate(names)}
        standard = errors.at(Constants(**prior.constants | tried), len(moves)) / NOISE
        # The square of this is Cauchy's loss. The prior stays quadratic, so no run can wreck it.
        return np.hstack([scale * np.sign(standard) * np.sqrt(2 * np.log1p(standard**2 / 2)), moves])

    def jacobian(moves: Floats) -> Floats:
        here, *stepped = residuals(np.vstack([moves, moves + _STEP * np.eye(len(moves))]))
        return np.array((np.array(stepped) - here).T / _STEP)

    bounds = np.minimum((low - start) / spread, -_STEP), np.maximum((high - start) / spread, _STEP)
    best = least_squares(lambda moves: residuals(moves[None])[0], np.zeros(len(names)), jacobian, bounds, ftol=1e-4)
    fitted = {name: float(f"{value:.4g}") for name, value in zip(names, np.exp(start + spread * best.x), strict=True)}
    return Calibration(**prior.model_dump() | {"constants": prior.constants | fitted, "runs": len(runs)})


def _targets(run: Run, limit_gib: float) -> list[tuple[str, str, float]]:
    """Each measurement's name, the figure that predicts it, and its value."""
    if run.status == "oom":
        return [("oom", "device_memory_gib", limit_gib)]
    if run.status != "ok":
        return []
    # A server's memory is what it was told to take, which says nothing of the model.
    names = ("latency_s", "ttft_s", "tpot_s") if run.spec.workload == "generate" else ("step_time_s", "peak_memory_gib")
    keys = {"peak_memory_gib": MEMORY_KEYS.get(run.memory_kind or "", "peak_memory_gib")}
    return [(name, keys.get(name, name), run.measured[name]) for name in names if name in run.measured]
