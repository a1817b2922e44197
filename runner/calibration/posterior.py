"""The constants' posterior given some runs: its mode, and Laplace's Gaussian around that.

Prior and likelihood are both Student's t, in logarithms. Each is a Gaussian whose variance is itself unknown, so the
mode is found by Gauss-Newton steps that re-estimate those variances as they go (expectation-maximisation).
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.calibration import prior as priors
from runner.calibration.memory_load import memory_load
from runner.calibration.one_rank import rank_compute_s
from runner.calibration.prior import Prior, nudged
from runner.engines.profile.one_rank import RANK_TIME
from runner.estimate.constants import Calibration, definitions
from runner.estimate.cost import Estimate, estimate, evaluate
from runner.estimate.fit import Errors, Floats
from runner.estimate.intervals import PART_DOUBT
from runner.estimate.layouts import Layouts
from runner.estimate.predict import figures
from runner.estimate.setting import Setting
from runner.estimate.values import Values
from runner.tables.runs import Run

TAILS = 3.0
TIME_SCATTER, MEMORY_SCATTER = 0.025, 0.02
"""Standard deviations of the part of a run's error, in logarithms, that no choice of constants explains."""
PART_SCATTER = 0.4
"""Times a part's own doubt and its share of the time: runs that are mostly communication scatter more."""
SCATTER_RUNS = 8
"""These scatters count as so many runs, against the scatter that the runs themselves show."""
OOM_LOAD = 1.04
"""A run that was out of memory is fitted as needing this much at least, which puts it clearly past the limit."""
FAR_SCATTERS = 5.0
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
    moves: Floats
    variances: Floats
    """Of the prior of each constant, once the runs have told which lie in its tails."""
    covariance: Floats
    errors: Floats
    """log(predicted / measured) of each measurement, fitted or not, at the mode."""
    scatter: Floats
    """The standard deviation that each error is held against."""

    @property
    def calibration(self) -> Calibration:
        return self.prior.calibration(self.moves)


class Fit:
    """Some runs, ready to be fitted whole or in part."""

    def __init__(self, evidence: Sequence[Observation], prior: Prior) -> None:
        self.prior, runs = prior, [one.run for one in evidence]
        self._errors = _Errors(runs, prior.base)
        self.runs = np.array([run for run, _ in self._errors.labels], int)
        self.names = np.array([name for _, name in self._errors.labels], str)
        """With `runs`, each measurement's place in the evidence and its name."""
        numbers: dict[Any, int] = {}
        self.layouts = np.array([numbers.setdefault(_work(run), len(numbers)) for run in runs], int)[self.runs]
        """Equal for the measurements of runs that repeat one another."""

        self._timed = np.char.endswith(self.names, "_s")
        before = [estimate(run.setting(prior.base), Layouts.of(run.spec)) for run in runs]
        self.reach = np.log([found.high_s / found.time_s for found in before])[self.runs]
        """How far the 90% interval of each run's time goes either way, before the fit."""
        time_scatter = np.array([_time_scatter(*pair) for pair in zip(evidence, before, strict=True)])
        self._scatter = np.where(self._timed, time_scatter[self.runs], MEMORY_SCATTER)
        # Repeats share their layout's error, and a latency is made of the first token's time and the others'.
        alike = list(zip(self.layouts.tolist(), self._timed.tolist(), strict=True))
        counts = Counter(alike)
        self._shares = 1 / np.array([counts[key] for key in alike], float)
        self._at_prior = self._linearised(np.zeros(len(prior.spreads)))

    @property
    def errors_before(self) -> Floats:
        return self._at_prior[0]

    def posterior(self, kept: Values = True) -> Posterior:
        """Given the measurements that a mask keeps.

        A run far from its prediction is an outlier, news of some constant, or one of many that are all as far off.
        Each reading has a mode of its own.
        """
        shares = self._shares * kept
        for kind in (self._timed, ~self._timed):
            shares[kind] *= math.sqrt(INDEPENDENT_RUNS / max(shares[kind].sum(), INDEPENDENT_RUNS))
        modes = [self._climb(shares, trusting=True)]
        far = (shares > 0) & (abs(self.errors_before) > FAR_SCATTERS * self._scatter)
        if far.any():
            modes.append(self._climb(shares, trusting=False))
        if 2 * shares[far & self._timed].sum() > shares[self._timed].sum():
            slowdown = -float(np.median(self.errors_before[self._timed & (shares > 0)]))
            modes.append(self._climb(shares, trusting=False, slowdown=slowdown))
        return min(modes, key=lambda mode: self._surprise(mode.moves, mode.errors, shares))

    def _climb(self, shares: Floats, *, trusting: bool, slowdown: float = 0.0) -> Posterior:
        """From the prior's constants but for `slowdown`. Unless `trusting`, runs that miss there begin as outliers."""
        prior, scatter = self.prior, self._scatter
        moves = np.clip([slowdown * (name == "slowdown") for name in definitions()], prior.least, prior.most)
        errors, slopes = self._linearised(moves) if slowdown else self._at_prior
        variances = np.maximum(prior.spreads**2, _variance(moves**2, prior.spreads, priors.TAILS))
        noise = scatter**2 if trusting else _variance(errors**2, scatter, TAILS)
        for count in range(MOST_STEPS):
            weighted = slopes.T * (shares / noise)
            precision = weighted @ slopes + np.diag(1 / variances)
            pull = -weighted @ errors - moves / variances
            free = ~(((moves <= prior.least) & (pull < 0)) | ((moves >= prior.most) & (pull > 0)))
            step = np.zeros(len(moves))
            step[free] = np.linalg.solve(precision[np.ix_(free, free)], pull[free])
            # The model has kinks, which whole steps would cross back and forth.
            cut = min(1.0, LONGEST_STEP * 0.85 ** max(count - FIRST_STEPS, 0) / max(abs(step).max(), 1e-12))
            moves = np.clip(moves + cut * step, prior.least, prior.most)
            errors, slopes = self._linearised(moves)
            covariance = np.linalg.inv(precision).astype(float)
            if cut < 1 and count < FIRST_STEPS:  # a run is no outlier for a step that was not taken to its end
                continue
            squares = errors**2 + ((slopes @ covariance) * slopes).sum(axis=1)
            scatter = self._rescaled(squares * scatter**2 / noise, shares)
            noise = _variance(squares, scatter, TAILS)
            variances = _variance(moves**2 + np.diag(covariance), prior.spreads, priors.TAILS)
            if abs(cut * step / prior.spreads).max() < SETTLED:
                break
        return Posterior(prior, moves, variances, covariance, errors, scatter)

    def _rescaled(self, squares: Floats, shares: Floats) -> Floats:
        """The scatter of times and that of memory, each as large as the runs show it to be."""
        scatter = self._scatter.copy()
        for kind in (self._timed, self.names == "peak_memory_gib"):
            shown = (shares * squares / self._scatter**2)[kind].sum()
            scatter[kind] *= math.sqrt((SCATTER_RUNS + shown) / (SCATTER_RUNS + shares[kind].sum()))
        return scatter

    def _surprise(self, moves: Floats, errors: Floats, shares: Floats) -> float:
        """The negative logarithm of the posterior's density, but for a constant."""
        of_runs = shares @ _student_loss(errors / self._scatter, TAILS)
        return float(of_runs + _student_loss(moves / self.prior.spreads, priors.TAILS).sum())

    def _linearised(self, moves: Floats) -> tuple[Floats, Floats]:
        rows = nudged(moves, SLOPE_STEP)
        errors = self._errors.at(self.prior.constants(rows), len(rows))
        return errors[0], (errors[1:] - errors[0]).T / SLOPE_STEP


class _Errors(Errors):
    def figures(self, setting: Setting, layouts: Layouts) -> dict[str, Values]:
        found = evaluate(setting, layouts)
        own = {"load": memory_load(setting, layouts, found)}
        own |= {RANK_TIME: rank_compute_s(found)} if setting.workload != "generate" else {}
        return figures(setting.workload, found) | own

    def targets(self, run: Run, limit_gib: float) -> list[tuple[str, str, float]]:
        if run.status == "oom":
            return [("oom", "load", OOM_LOAD)]
        of_one_rank = [(RANK_TIME, RANK_TIME, run.measured[RANK_TIME])] if RANK_TIME in run.measured else []
        return super().targets(run, limit_gib) + of_one_rank


def part_doubts(found: Estimate) -> list[Values]:
    """For each part of the time, the standard deviation that it gives the whole time's logarithm."""
    return [PART_DOUBT[name] * seconds / found.time_s for name, seconds in found.breakdown_s.items()]


def _time_scatter(evidence: Observation, found: Estimate) -> float:
    return math.hypot(TIME_SCATTER, evidence.noise, PART_SCATTER * math.hypot(*part_doubts(found)))


def _work(run: Run) -> tuple[object, ...]:
    return (*run.setting_key(), *vars(Layouts.of(run.spec)).values())


def _variance(squares: Floats, scale: Floats, tails: float) -> Floats:
    """Of the Gaussian that a draw of this size from Student's t most likely came from."""
    return (tails * scale**2 + squares) / (tails + 1)


def _student_loss(standard: Floats, tails: float) -> Floats:
    return (tails + 1) / 2 * np.log1p(standard**2 / tails)
