"""Fits the constants to measured runs: the mode of their posterior, and Laplace's Gaussian around that.

Prior and likelihood are both Student's t, in logarithms. Each is a Gaussian whose variance is itself unknown, so the
mode is found by Gauss-Newton steps that re-estimate those variances as they go (expectation-maximisation).
"""

import copy
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from runner.core.metrics import RANK_PARTS, metric_of
from runner.core.progress import doing
from runner.core.workloads import WORKLOADS
from runner.estimate.constants import Calibration, definitions
from runner.estimate.cost import Estimate, estimate
from runner.estimate.intervals import PART_SIGMA, Z_90, load_sigma
from runner.estimate.layouts import Layouts
from runner.estimate.predict import figures
from runner.estimate.prior import Floats, Prior, nudged
from runner.estimate.residuals import COMMUNICATION, OOM, RANK_TIME, STEP_TIME, Residuals, figure_of
from runner.estimate.runs import Run
from runner.estimate.values import Values

TAILS = 3.0
TIME_SIGMA, MEMORY_SIGMA = 0.025, 0.02
"""Standard deviations of the part of a run's error, in logarithms, that no choice of constants explains."""
PROFILED_SIGMA = 0.1
PART_SHARE = 0.4
"""Times a part's own sigma and its share of the time: runs that are mostly communication scatter more."""
SIGMA_RUNS = 8
"""These sigmas count as so many runs, against the spread that the runs themselves show."""
FAR_SIGMAS = 5.0
INDEPENDENT_RUNS = 25
"""The model errs alike on like runs, so past this many the weight of all grows only as the root of their count."""
MOST_STEPS, FIRST_STEPS, LONGEST_STEP, SLOPE_STEP, SETTLED = 40, 8, 1.0, 0.01, 0.02


@dataclass(frozen=True)
class Observation:
    run: Run
    name: str = ""
    """Where a user finds it."""
    noise: float = 0.0
    """The standard deviation of its time's logarithm, from its own samples."""


@dataclass(frozen=True)
class Posterior:
    prior: Prior
    log_offsets: Floats
    variances: Floats
    """Of the prior of each constant, once the runs have told which lie in its tails."""
    covariance: Floats
    errors: Floats
    """log(predicted / measured) of each measurement, fitted or not, at the mode."""
    residual_sigmas: Floats
    """The standard deviation that each error is held against."""

    @property
    def calibration(self) -> Calibration:
        return self.prior.calibration(self.log_offsets)


class Fit:
    """Some runs, ready to be fitted whole or in part."""

    def __init__(
        self, observations: Sequence[Observation], prior: Prior, weights: Sequence[float] | None = None
    ) -> None:
        """With no `weights`, repeats count as one run, and many runs count for less each."""
        self.prior, runs = prior, [observation.run for observation in observations]
        self._residuals, self._weighted = Residuals(runs, prior.base), weights is not None
        self.runs = np.array([run for run, _ in self._residuals.labels], int)
        self.names = np.array([name for _, name in self._residuals.labels], str)
        """With `runs`, each measurement's place among the observations and its name."""
        numbers: dict[Any, int] = {}
        self.layouts = np.array([numbers.setdefault(run.job_key(), len(numbers)) for run in runs], int)[self.runs]
        """Equal for the measurements of runs that repeat one another."""

        self._sized = np.array([metric_of(name).unit == "gib" for _, name in self._residuals.labels], bool)
        self._timed = ~self._sized & (self.names != OOM)
        before = [estimate(run.setting(prior.base), Layouts.of(run.spec)) for run in runs]
        reaches = [_reach(runs[run], before[run], name) for run, name in self._residuals.labels]
        self.reach = np.array(reaches, float).reshape(-1, 2).T
        """How far the 90% interval of each measurement goes below and above, in logarithms, before the fit."""
        time_sigmas = [_time_sigma(observations[run], before[run], name) for run, name in self._residuals.labels]
        self._sigmas = np.where(self._timed, time_sigmas, MEMORY_SIGMA)
        # Repeats share their layout's error, and a latency is made of the first token's time and the others'.
        kinds = (self._timed + 2 * (self.names == COMMUNICATION) + 4 * (self.names == RANK_TIME)).tolist()
        alike = list(zip((self.runs if self._weighted else self.layouts).tolist(), kinds, strict=True))
        counts = Counter(alike)
        totals = 1.0 if weights is None else np.array(weights, float)[self.runs]
        self._weights = totals / np.array([counts[key] for key in alike], float)
        self._tangent: tuple[Floats, Floats] | None = None
        self._at_prior = self._linearised(np.zeros(len(prior.spreads)))

    def tangent_at(self, log_offsets: Floats) -> Self:
        """The same, with the cost model taken as linear about these constants. Its posteriors cost next to nothing."""
        errors, slopes = self._linearised(log_offsets)
        tangent = copy.copy(self)
        tangent._tangent = tangent._at_prior = errors - slopes @ log_offsets, slopes
        return tangent

    @property
    def errors_before(self) -> Floats:
        return self._at_prior[0]

    @property
    def slopes(self) -> Floats:
        """Of each measurement's error in each constant's logarithm, at the prior."""
        return self._at_prior[1]

    def posterior(self, kept: Values = True) -> Posterior:
        """Given the measurements that a mask keeps.

        A run far from its prediction is an outlier, news of some constant, or one of many that are all as far off.
        Each reading has a mode of its own.
        """
        weights = self._weights * kept
        for kind in () if self._weighted else (self._timed, ~self._timed):
            weights[kind] *= math.sqrt(INDEPENDENT_RUNS / max(weights[kind].sum(), INDEPENDENT_RUNS))
        modes = [self._climb(weights, trusting=True)]
        far = (weights > 0) & (abs(self.errors_before) > FAR_SIGMAS * self._sigmas)
        if far.any():
            modes.append(self._climb(weights, trusting=False))
        if 2 * weights[far & self._timed].sum() > weights[self._timed].sum():
            slowdown = -float(np.median(self.errors_before[self._timed & (weights > 0)]))
            modes.append(self._climb(weights, trusting=False, slowdown=slowdown))
        return min(modes, key=lambda mode: self._surprise(mode.log_offsets, mode.errors, weights))

    def _climb(self, weights: Floats, *, trusting: bool, slowdown: float = 0.0) -> Posterior:
        """From the prior's constants but for `slowdown`. Unless `trusting`, runs that miss there begin as outliers."""
        prior, sigmas = self.prior, self._sigmas
        log_offsets = np.clip([slowdown * (name == "slowdown") for name in definitions()], prior.least, prior.most)
        errors, slopes = self._linearised(log_offsets) if slowdown else self._at_prior
        variances = np.maximum(prior.spreads**2, _variance(log_offsets**2, prior.spreads, prior.tails))
        noise = sigmas**2 if trusting else _variance(errors**2, sigmas, TAILS)
        for count in range(MOST_STEPS):
            doing(f"Fitting {np.count_nonzero(weights):,} of {len(weights):,} measurements: step {count + 1}")
            weighted = slopes.T * (weights / noise)
            precision = weighted @ slopes + np.diag(1 / variances)
            pull = -weighted @ errors - log_offsets / variances
            free = ~(((log_offsets <= prior.least) & (pull < 0)) | ((log_offsets >= prior.most) & (pull > 0)))
            step = np.zeros(len(log_offsets))
            step[free] = np.linalg.solve(precision[np.ix_(free, free)], pull[free])
            # The model has kinks, which whole steps would cross back and forth.
            cut = min(1.0, LONGEST_STEP * 0.85 ** max(count - FIRST_STEPS, 0) / max(abs(step).max(), 1e-12))
            log_offsets = np.clip(log_offsets + cut * step, prior.least, prior.most)
            errors, slopes = self._linearised(log_offsets)
            covariance = np.linalg.inv(precision).astype(float)
            if cut < 1 and count < FIRST_STEPS:  # a run is no outlier for a step that was not taken to its end
                continue
            squares = errors**2 + ((slopes @ covariance) * slopes).sum(axis=1)
            sigmas = self._rescaled(squares * sigmas**2 / noise, weights)
            noise = _variance(squares, sigmas, TAILS)
            variances = _variance(log_offsets**2 + np.diag(covariance), prior.spreads, prior.tails)
            if abs(cut * step / prior.spreads).max() < SETTLED:
                break
        return Posterior(prior, log_offsets, variances, covariance, errors, sigmas)

    def _rescaled(self, squares: Floats, weights: Floats) -> Floats:
        """The sigmas of times and those of memory, each as large as the runs show it to be."""
        sigmas = self._sigmas.copy()
        for kind in (self._timed, self._sized):
            shown = (weights * squares / self._sigmas**2)[kind].sum()
            sigmas[kind] *= math.sqrt((SIGMA_RUNS + shown) / (SIGMA_RUNS + weights[kind].sum()))
        return sigmas

    def _surprise(self, log_offsets: Floats, errors: Floats, weights: Floats) -> float:
        """The negative logarithm of the posterior's density, but for a constant."""
        of_runs = weights @ _student_loss(errors / self._sigmas, TAILS)
        return float(of_runs + _student_loss(log_offsets / self.prior.spreads, self.prior.tails).sum())

    def _linearised(self, log_offsets: Floats) -> tuple[Floats, Floats]:
        """A constant that may not move is given no slope."""
        if self._tangent:
            at_prior, slopes = self._tangent
            return at_prior + slopes @ log_offsets, slopes
        movable = self.prior.least < self.prior.most
        rows = nudged(log_offsets, SLOPE_STEP)[[True, *movable]]
        errors = self._residuals.at(self.prior.constants(rows), len(rows))
        slopes = np.zeros((errors.shape[1], len(log_offsets)))
        slopes[:, movable] = (errors[1:] - errors[0]).T / SLOPE_STEP
        return errors[0], slopes


def fit(
    runs: Sequence[Run],
    prior: Calibration,
    *,
    weights: Sequence[float] | None = None,
    free: Collection[str] | None = None,
) -> Calibration:
    """The most probable constants given the runs, inside their physical bounds. All else is as in `prior`.

    A run of weight 1 counts as one independent measurement. `free` names the constants that may move; by default all.
    """
    fitted = Fit([Observation(run) for run in runs], Prior.bounded(prior, free), weights).posterior().calibration
    return Calibration(**fitted.model_dump() | {"runs": len(runs)})


def part_sigmas(cost: Estimate) -> list[Values]:
    """For each part of the time, the standard deviation that it gives the whole time's logarithm."""
    return [PART_SIGMA[name] * seconds / cost.time_s for name, seconds in cost.breakdown_s.items()]


def _reach(run: Run, cost: Estimate, name: str) -> tuple[float, float]:
    """A time that has no interval of its own is given that of the run's main one."""
    predicted, key = figures(run.spec.workload, cost), figure_of(run, name)
    if f"{key}_low" not in predicted:
        key = WORKLOADS[run.spec.workload].time_metric
    low, middle, high = (predicted[key + end] for end in ("_low", "", "_high"))
    return math.log(middle / max(low, 1e-9)), math.log(high / middle)


def _time_sigma(observation: Observation, cost: Estimate, name: str) -> float:
    of_parts = part_sigmas(cost)
    if name == RANK_TIME:  # which the network's scatter does not reach
        own_s = {part: cost.breakdown_s[part] for part in RANK_PARTS}
        of_parts = [PART_SIGMA[part] * seconds / sum(own_s.values()) for part, seconds in own_s.items()]
    own = _own_sigma(observation.run, cost, name)
    return math.hypot(TIME_SIGMA, observation.noise, PART_SHARE * math.hypot(*of_parts), own)


def _own_sigma(run: Run, cost: Estimate, name: str) -> float:
    """What one figure adds to its run's. Near saturation a small error in a step is a large one in a load's waits."""
    if name == COMMUNICATION:  # one step's, in which ranks also wait for one another
        return math.hypot(PROFILED_SIGMA, TIME_SIGMA * run.measured[STEP_TIME] / run.measured[name])
    if not WORKLOADS[run.spec.workload].has("load"):
        return 0.0
    return math.hypot(load_sigma(name), PART_SHARE * sum(_reach(run, cost, name)) / (2 * Z_90))


def _variance(squares: Floats, scale: Floats, tails: float) -> Floats:
    """Of the Gaussian that a draw of this size from Student's t most likely came from."""
    return (tails * scale**2 + squares) / (tails + 1)


def _student_loss(standard: Floats, tails: float) -> Floats:
    return (tails + 1) / 2 * np.log1p(standard**2 / tails)
