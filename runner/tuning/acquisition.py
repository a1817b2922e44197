"""Which layouts to measure next, given those that were tried. Nothing here starts a run or reads a file."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import log1p
from typing import Any, NamedTuple

import numpy as np

from runner.calibration.calibrate import stamped
from runner.core.spec import RunSpec
from runner.estimate.constants import Calibration
from runner.estimate.fit import Fit
from runner.estimate.prior import Floats, Prior
from runner.estimate.setting import Setting
from runner.tuning.belief import Belief, Trial
from runner.tuning.forecast import Columns, Forecast
from runner.tuning.options import TuneOptions

SLOWDOWN_SIGMA = 1.0
"""Times are compared only with one another, so the calibration takes their level as it comes."""
HOPELESS = 0.02
"""A layout less likely than this to fit and keep the limits is not worth a run."""
RISK = 0.15
"""What a first run gives up in the logarithm of its speed, to be e times as likely to be feasible. If it is, it tells
the memory of all the others."""
LEAST_RUNS = 3
"""Two timed runs have one difference, which may agree with the model by luck."""
LARGE_GAIN, RARER = 2.5, 10.0
"""A gain of so many margins must be so many times less likely than `chance`. So must any, before LEAST_RUNS."""


class Choice(NamedTuple):
    """Layouts are positions in a forecast."""

    layouts: list[int]
    rival: int | None
    rival_chance: float
    chance: float


@dataclass(frozen=True)
class Suggestion:
    calibration: Calibration
    """Fitted to the trials so far."""
    layouts: list[dict[str, Any]]
    """To measure next. With none, the search is over."""
    rival: dict[str, Any] | None
    """Of the layouts not tried, the most likely to beat the best by the margin; with no best, to run at all."""
    rival_chance: float
    chance: float
    """That any of them does."""


def advise(
    spec: RunSpec,
    base: Calibration,
    trials: Sequence[Trial],
    candidates: Callable[[Setting], Columns],
    options: TuneOptions,
    count: int = 1,
    *,
    allowed: Callable[[Mapping[str, Any]], bool] = lambda _: True,
) -> Suggestion:
    """At most `count` layouts for the work in `spec`, from those that `candidates` offers under a calibration.

    `allowed` is for a check that is too slow to make of them all.
    """
    assert spec.hardware
    calibration = base
    if evidence := [trial.evidence for trial in trials if trial.evidence]:
        prior = Prior.around(base, cpu=spec.hardware.vendor == "cpu", slowdown_sigma=SLOWDOWN_SIGMA)
        calibration = stamped(Fit(evidence, prior).posterior().calibration, evidence)
    telling = [trial for trial in trials if trial.status in ("ok", "oom")]
    columns = _untried(candidates(Setting.of(spec, calibration)), trials)
    if not len(next(iter(columns.values()))):
        return Suggestion(calibration, [], None, 0.0, 0.0)
    columns = {key: np.array([*(one.layout[key] for one in telling), *rest.tolist()]) for key, rest in columns.items()}
    # From `base`, or each run would count twice.
    forecast = Forecast.of(spec, base, columns)
    choice = choose(spec, forecast, dict(enumerate(telling)), options, count, lambda at: allowed(forecast.layout(at)))
    rival = None if choice.rival is None else forecast.layout(choice.rival)
    return Suggestion(calibration, [*map(forecast.layout, choice.layouts)], rival, choice.rival_chance, choice.chance)


def choose(
    spec: RunSpec,
    forecast: Forecast,
    trials: Mapping[int, Trial],
    options: TuneOptions,
    count: int = 1,
    allowed: Callable[[int], bool] = lambda _: True,
) -> Choice:
    """`trials` are by their layouts' positions in the forecast."""
    belief, margin = Belief.of(spec, forecast, trials), -log1p(-options.margin)
    left = _Untried(len(forecast.load), list(trials), allowed)
    timed = [position for position, trial in trials.items() if trial.qualifies(spec)]
    costs = np.where(belief.feasible, belief.log_cost, np.float32(np.inf))
    best = belief.log_cost[min(timed, key=lambda at: trials[at].measured["cost"])] if timed else np.inf
    wins = costs < best - margin
    chances = wins.mean(axis=1)
    feasible = belief.feasible.mean(axis=1)
    promise = RISK * np.log(np.maximum(feasible, 1e-9)) - belief.log_cost.mean(axis=1)
    if (rival := left.first(chances + 1e-9 * promise)) is None:
        return Choice([], None, 0.0, 0.0)
    chance = left.chance_of_any(wins)

    def in_doubt(best: Any, runs: int) -> bool:
        rare = options.chance / RARER
        return (
            left.chance_of_any(costs < best - margin) >= (options.chance if runs >= LEAST_RUNS else rare)
            or left.chance_of_any(costs < best - LARGE_GAIN * margin) >= rare
        )

    chosen: list[int] = []
    while len(chosen) < count:
        runs = len(timed) + len(chosen)
        if runs and in_doubt(best, runs) and (timed or feasible[chosen[0]] >= HOPELESS):
            # The expected improvement (Jones et al. 1998). Where the round's first runs fail, a slower one stands in.
            so_far = best if timed else np.minimum(best, belief.log_cost[chosen[0]] + RISK)
            gains = np.maximum(so_far - costs, 0).mean(axis=1)
            position = left.first(gains, gains > 0)
        elif runs < 2:  # a winner needs a rival that was measured too, or it has no lead to show
            position = left.first(promise, feasible >= (HOPELESS if not runs else 0.5))
            position = rival if position is None and not trials and not runs else position
        else:
            break
        if position is None:
            break
        chosen.append(position)
        left.remove(position)
        best = np.minimum(best, costs[position])
    return Choice(chosen, rival, float(chances[rival]), chance)


class _Untried:
    """The layouts that are left. Whether one is allowed is asked only when it matters."""

    def __init__(self, size: int, tried: Sequence[int], allowed: Callable[[int], bool]) -> None:
        self._left, self._allowed = np.ones(size, bool), functools.cache(allowed)
        self._left[tried] = False

    def remove(self, position: int) -> None:
        self._left[position] = False

    def first(self, scores: Floats, among: Any = True) -> int | None:
        """The one with the highest score."""
        order = np.argsort(-scores, kind="stable")
        for position in order[(self._left & among)[order]].tolist():
            if self._allowed(position):
                return int(position)
            self.remove(position)
        return None

    def chance_of_any(self, wins: Any) -> float:
        """The share of the draws in which one of them wins. Those that win most are asked first, so few are."""
        won, counts = np.zeros(wins.shape[1], bool), wins.sum(axis=1)
        order = np.argsort(-counts, kind="stable")
        for position in order[(self._left & (counts > 0))[order]].tolist():
            if (wins[position] > won).any():
                if self._allowed(position):
                    won |= wins[position]
                else:
                    self.remove(position)
        return float(won.mean())


def _untried(offered: Columns, trials: Sequence[Trial]) -> dict[str, Any]:
    new = np.ones(len(next(iter(offered.values()))), bool)
    for trial in trials:
        new &= ~np.logical_and.reduce([column == trial.layout[key] for key, column in offered.items()])
    return {key: column[new] for key, column in offered.items()}
