"""Which layouts to measure next, given those that were tried. Nothing here starts a run or reads a file."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from runner.calibration.calibrate import stamped
from runner.calibration.memory_load import memory_load
from runner.calibration.posterior import Fit, Observation, Posterior, part_doubts
from runner.calibration.prior import Prior, nudged
from runner.core.spec import RunSpec
from runner.estimate.constants import Calibration
from runner.estimate.cost import evaluate
from runner.estimate.fit import Floats
from runner.estimate.layouts import Layouts
from runner.estimate.setting import Setting
from runner.planning.search import gpu_s_per_token
from runner.planning.serving import served_times_s
from runner.tuning.gaussian_process import GaussianProcess, Quirks, below, density
from runner.tuning.options import TuneOptions

Columns = Mapping[str, Any]
"""An array for each key that tells one layout from another."""

TIME_QUIRKS, MEMORY_QUIRKS = Quirks(each_key=0.035, own=0.02), Quirks(each_key=0.01, own=0.01)
"""Those of time are about the most likely ones, given the errors within each published sweep."""
PART_QUIRKS = 0.25
"""Times the estimator's own doubt of each part of the time: what is left of it beside the constants'."""
LEVEL_DOUBT, MEMORY_LEVEL_DOUBT = 1.0, 0.03
"""Of all layouts together. Times are compared only with one another, so their level is left wide open."""
CPU_QUIRKS = 2.0
LEAST_NOISE = 0.005
"""Two runs of one layout differ by more than the steps of one run do."""
HOPELESS = 0.02
"""A layout less likely than this to fit and keep the limits is not worth a run."""
RISK = 0.05
"""What a run gives up in the logarithm of its speed, to be e times as likely to be feasible."""
SLOPE_STEP = 0.05
LIMITS = {"ttft_s": "max_ttft_s", "tpot_s": "max_tpot_s"}


@dataclass(frozen=True)
class Trial:
    layout: Mapping[str, Any]
    status: str
    """`ok`, `oom` where the device's memory ran out, or anything else for a run that tells nothing."""
    measured: Mapping[str, float] = field(default_factory=dict)
    """`cost` in GPU-seconds a token, with `ttft_s` and `tpot_s` for generation."""
    noise: float = 0.0
    evidence: Observation | None = None

    def qualifies(self, spec: RunSpec) -> bool:
        limits = {name: getattr(spec, key) or math.inf for name, key in LIMITS.items()}
        return self.status == "ok" and all(self.measured.get(name, 0) <= limit for name, limit in limits.items())


@dataclass(frozen=True)
class Suggestion:
    calibration: Calibration
    """Fitted to the attempts so far."""
    layouts: list[dict[str, Any]]
    """To measure next. With none, the search is over."""
    rival: dict[str, Any] | None
    """Of the layouts not tried, the most likely to beat the best by the margin; with no best, to run at all."""
    rival_chance: float


def advise(
    spec: RunSpec,
    base: Calibration,
    attempts: Sequence[Trial],
    candidates: Callable[[Setting], Columns],
    options: TuneOptions,
    count: int = 1,
    *,
    served: bool = False,
    allowed: Callable[[Mapping[str, Any]], bool] = lambda _: True,
) -> Suggestion:
    """At most `count` layouts for the work in `spec`, from those that `candidates` offers under a calibration.

    `allowed` is for a check that is too slow to make of them all.
    """
    assert spec.hardware
    prior = Prior.around(base, cpu=spec.hardware.vendor == "cpu", slowdown_doubt=LEVEL_DOUBT)
    evidence = [one.evidence for one in attempts if one.evidence]
    posterior = Fit(evidence, prior).posterior()
    calibration = stamped(posterior.calibration, evidence) if evidence else base
    setting = Setting.of(spec, calibration)
    columns = _after([one.layout for one in attempts], candidates(setting))
    contest = Acquisition(spec, _forecasts(spec, setting, posterior, columns, served), options.margin)
    for position, attempt in enumerate(attempts):
        contest.learn(position, attempt)

    def layout(position: int) -> dict[str, Any]:
        return {key: column[position].item() for key, column in columns.items()}

    def first_allowed(scores: Floats, among: Any) -> int | None:
        for position in np.argsort(-scores, kind="stable").tolist():
            if among[position] and contest.untried[position]:
                if allowed(layout(position)):
                    return int(position)
                contest.untried[position] = False
        return None

    chances = contest.chances()
    if (rival := first_allowed(chances, contest.untried)) is None:
        return Suggestion(calibration, [], None, 0.0)
    # A winner needs a rival that was measured too, or it has no lead to show.
    settled = sum(attempt.qualifies(spec) for attempt in attempts) > 1
    worthy = chances >= options.chance if settled else contest.feasible() >= HOPELESS
    worthy[rival] |= not attempts
    chosen: list[int] = []
    while len(chosen) < count and (best := first_allowed(contest.promise(options.chance), worthy)) is not None:
        chosen.append(best)
        contest.suppose(best)
    return Suggestion(calibration, [layout(one) for one in chosen], layout(rival), float(chances[rival]))


class Acquisition:
    """The beliefs about all layouts, and the best one so far."""

    def __init__(self, spec: RunSpec, forecasts: Mapping[str, GaussianProcess], margin: float) -> None:
        self._spec, self._forecasts, self._margin = spec, forecasts, -math.log1p(-margin)
        self._cost, self._load = forecasts["cost"], forecasts["load"]
        self._best: int | None = None
        self._best_cost = math.inf
        self.untried = np.ones(len(self._cost.mean), bool)

    def learn(self, position: int, attempt: Trial) -> None:
        self.untried[position] = False
        if attempt.status in ("ok", "oom"):
            self._load.bound(position, 0.0, above=attempt.status == "oom")
        for name in attempt.measured.keys() & self._forecasts.keys():
            noise = math.hypot(attempt.noise, LEAST_NOISE)
            self._forecasts[name].observe(position, math.log(attempt.measured[name]), noise)
        if attempt.qualifies(self._spec) and attempt.measured["cost"] < self._best_cost:
            self._best, self._best_cost = position, attempt.measured["cost"]

    def suppose(self, position: int) -> None:
        """That a run comes out as expected, so that the next one of its round is chosen to tell something else."""
        likely = self.feasible()[position] >= 0.5
        expected = {name: math.exp(one.mean[position]) for name, one in self._forecasts.items() if name != "load"}
        self.learn(position, Trial({}, "ok", expected) if likely else Trial({}, "oom"))

    def feasible(self) -> Floats:
        """The chance that each layout fits and keeps the limits."""
        chance = self._load.chance_below(0.0)
        for name, key in LIMITS.items():
            if limit_s := getattr(self._spec, key):
                chance = chance * self._forecasts[name].chance_below(math.log(limit_s))
        return chance

    def chances(self) -> Floats:
        """That each layout not yet tried is feasible and beats the best by the margin."""
        if self._best is None:
            return self.untried * self.feasible()
        gain, deviation = self._gain_over(self._best)
        return self.untried * self.feasible() * below((gain - self._margin) / deviation)

    def promise(self, least_chance: float) -> Floats:
        """The expected improvement (Jones et al. 1998), times the chance of being feasible.

        With no best to improve on, or none likely to, speed is traded against the risk of a wasted run. So a winner's
        lead is over the strongest of its rivals, and not the most doubtful.
        """
        feasible = self.feasible()
        if self._best is None or self.chances().max() < least_chance:
            return -self._cost.mean + RISK * np.log(np.maximum(feasible, 1e-300))
        gain, deviation = self._gain_over(self._best)
        return feasible * (gain * below(gain / deviation) + deviation * density(gain / deviation))

    def _gain_over(self, best: int) -> tuple[Floats, Floats]:
        cost = self._cost
        variance = cost.variance + cost.variance[best] - 2 * cost.covariance(best)
        return cost.mean[best] - cost.mean, np.sqrt(np.maximum(variance, 1e-10) * cost.distrust)


def _after(tried: Sequence[Mapping[str, Any]], offered: Columns) -> dict[str, Any]:
    """The layouts that were tried, in their order, and then the other ones that are offered."""
    new = np.ones(len(next(iter(offered.values()))), bool)
    for layout in tried:
        new &= ~np.logical_and.reduce([column == layout[key] for key, column in offered.items()])
    return {key: np.array([*(one[key] for one in tried), *column[new].tolist()]) for key, column in offered.items()}


def _forecasts(
    spec: RunSpec, setting: Setting, posterior: Posterior, columns: Columns, served: bool
) -> dict[str, GaussianProcess]:
    """Before any attempt is learnt, with the cost model taken as linear in its constants around their mode."""
    layouts = Layouts.of(spec, **{key: column for key, column in columns.items() if key != "gpus"})
    rows = nudged(posterior.moves, SLOPE_STEP)
    varied = replace(setting, constants=posterior.prior.constants(rows))
    around, at_mode, size = evaluate(varied, layouts), evaluate(setting, layouts), len(layouts)
    figures = {"cost": gpu_s_per_token(varied, layouts, around), "load": memory_load(varied, layouts, around)}
    figures |= {name: getattr(around, name) for name, key in LIMITS.items() if getattr(spec, key)}
    under_load = dict(zip(LIMITS, served_times_s(setting, layouts, at_mode), strict=True)) if served else {}
    wider = CPU_QUIRKS if setting.device.cpu else 1.0
    parts = [wider * PART_QUIRKS * np.broadcast_to(doubt, size) for doubt in part_doubts(at_mode)]

    chosen = {key: column for key, column in columns.items() if key not in ("gpus", "dp")}  # those follow
    forecasts = {}
    for name, figure in figures.items():
        logs = np.log(np.broadcast_to(figure, (len(rows), size)))
        slopes = (logs[1:] - logs[0]).T / SLOPE_STEP
        causes, mean = slopes * np.sqrt(posterior.variances), logs[0]
        if name == "load":  # the measured peaks are in the mode already, and a bound learnt twice is still true
            causes = slopes @ np.linalg.cholesky(posterior.covariance)
            causes, quirks = np.column_stack([causes, np.full(size, wider * MEMORY_LEVEL_DOUBT)]), MEMORY_QUIRKS
        else:  # back to the prior's mean, or each time would count twice
            mean = (np.log(under_load[name]) if name in under_load else mean) - slopes @ posterior.moves
            causes, quirks = np.column_stack([causes, *parts]), TIME_QUIRKS
        forecasts[name] = GaussianProcess(mean, causes, chosen, Quirks(wider * quirks.each_key, wider * quirks.own))
    return forecasts
