"""Ratios of measurements, with intervals that allow for noise. docs/methods/compare.md explains the method.

All variances are those of a figure's logarithm, so 0.02 ** 2 is a noise of 2%.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, Self

from runner.core.result import Result
from runner.core.statistics import Z_975, percentile
from runner.engines.ragged_steps import EVENED

THRESHOLD = 0.05
VAGUE = 0.15
"""An interval that reaches so far past the threshold clears no point, however good its ratio is."""
ASSUMED_NOISE = 0.02
"""How much one run differs from the next, as a standard deviation, where the runs cannot show it."""
FALSE_ALARMS = 0.025
"""The chance of any false alarm among all points together. Intervals hold together with 1 - 2 * this."""
DRIFT = 0.25
"""Of the assumed noise: what all runs of one sitting share, and no number of them averages out."""
ASSUMED_DEGREES = 4
"""The assumed noise counts for as much as this many repeats."""
SURPRISE = 0.05
"""Runs refute the assumed noise when it would make them differ so much less often than this."""
FEWEST_FOR_SPREAD = 5
LARGEST_SPREAD = 2.5
"""Times the assumed noise. Points that scatter more are taken to have changed, or changes would hide one another."""
_DEVIATIONS_IN_A_MAD = 1.4826
_STANDS_OUT = 3
STEADY = 1.5
"""A run is steady if its steps suggest at most this many times the assumed noise."""
_FEWEST_STEPS = 6
_LEFT_BY_CLIPPING = 0.68  # of a normal variance, at its 10th and 90th percentiles
_WILD = 4**2

Verdict = Literal["worse", "better", "unclear", "changed", "same"]


@dataclass(frozen=True)
class Level:
    """One figure of one point, over its repeats."""

    log_value: float
    runs: float = 1
    repeat_degrees: int = 0
    repeat_variance: float = 0.0
    step_variance: float = 0.0
    """How unsure a run's own steps leave its figure."""
    machine_variance: float = 0.0
    """What an unsteady machine adds to the noise between runs."""

    @classmethod
    def of(cls, results: Sequence[Result], metric: str, assumed: float, shifts: Sequence[float] = ()) -> Self:
        """`shifts` are added to the runs' logarithms."""
        logs = [math.log(run.metrics[metric]) + (shifts[n] if shifts else 0.0) for n, run in enumerate(results)]
        mean, degrees = statistics.fmean(logs), len(logs) - 1
        variance = sum((log - mean) ** 2 for log in logs) / max(degrees, 1)
        unsure = statistics.fmean(_step_variance(run, metric, assumed, repeated=degrees > 0) for run in results)
        return cls(mean, len(logs), degrees, variance, unsure)

    @property
    def value(self) -> float:
        return math.exp(self.log_value)


def _step_variance(result: Result, metric: str, assumed: float, *, repeated: bool) -> float:
    """A few steps give only a rough idea of the noise, so they add to the assumed one only where they far exceed it."""
    low, high = result.intervals.get(metric, (1, 1))  # it allows for slow steps that come in streaks
    of_interval = (math.log(high / low) / (2 * Z_975)) ** 2 if min(low, high) > 0 else 0.0
    samples = result.samples.get(EVENED + metric, result.samples.get(metric, []))
    if len(samples) < _FEWEST_STEPS or min(samples) <= 0:
        return of_interval
    ordered = sorted(samples)
    fast, slow = percentile(ordered, 10), percentile(ordered, 90)
    logs = [math.log(min(max(sample, fast), slow)) for sample in samples]
    mean = statistics.fmean(logs)
    variance = statistics.fmean((log - mean) ** 2 for log in logs) / _LEFT_BY_CLIPPING
    # What carries over from one step to the next may outlast the run, and only repeats can show that it does not.
    lasting = max(statistics.fmean((log - mean) * (after - mean) for log, after in pairwise(logs)), 0.0)
    suggested = math.pi / 2 * variance / (len(logs) - 1) + lasting
    if suggested <= (STEADY * assumed) ** 2:
        return min(suggested, assumed**2)
    return of_interval + (0.0 if repeated else lasting)


@dataclass(frozen=True)
class Noise:
    """How much one run differs from the next."""

    deviation: float
    source: Literal["repeats", "spread", "reference", "assumed"]
    degrees: float = math.inf
    assumed: float = ASSUMED_NOISE

    @classmethod
    def of(cls, levels: Sequence[Level], scatter: Sequence[float], assumed: float) -> Self:
        """`scatter` has a value for each point that would, if no point had changed, vary as one run does."""
        of_machine = statistics.median(level.machine_variance for level in levels)
        given, assumed = assumed, math.sqrt(assumed**2 + of_machine)
        if repeated := [level for level in levels if level.repeat_degrees]:
            # One erratic point answers for itself, and must not blind the others.
            cap = _WILD * statistics.median(level.repeat_variance for level in repeated)
            degrees: float = sum(level.repeat_degrees for level in repeated)
            variance = sum(min(level.repeat_variance, cap) * level.repeat_degrees for level in repeated) / degrees
        elif len(scatter) >= FEWEST_FOR_SPREAD:
            degrees, variance = len(scatter) - 1, min(_spread(scatter, assumed), LARGEST_SPREAD * assumed) ** 2
        else:
            return cls(assumed, "reference" if of_machine > given**2 else "assumed", assumed=assumed)
        from scipy.special import chdtri  # late: most commands compare nothing

        source: Literal["repeats", "spread"] = "repeats" if repeated else "spread"
        if degrees * variance > chdtri(degrees, SURPRISE) * assumed**2:
            return cls(math.sqrt(variance), source, degrees, assumed)
        # A few runs may agree or differ by luck, so the assumption has a say until they refute it.
        moderated = (degrees * variance + ASSUMED_DEGREES * assumed**2) / (degrees + ASSUMED_DEGREES)
        return cls(math.sqrt(moderated), source, assumed=assumed)

    def variance(self, old: Level, new: Level) -> float:
        """Of the ratio of two levels."""
        degrees = max(old.repeat_degrees + new.repeat_degrees, 1)
        pooled = (old.repeat_variance * old.repeat_degrees + new.repeat_variance * new.repeat_degrees) / degrees
        return sum(
            max(self.deviation**2, pooled, level.step_variance, level.machine_variance) / level.runs
            for level in (old, new)
        )

    def ratio(self, log_ratio: float, variance: float, among: int, slack: Sequence[float] = (0.0, 0.0)) -> "Ratio":
        """With an interval wide enough that `among` such hold together (Bonferroni), and `slack` at either end."""
        from scipy.special import stdtrit

        deviation = math.sqrt(max(variance, 2 * (DRIFT * self.assumed) ** 2))
        reach = min(-float(stdtrit(self.degrees, FALSE_ALARMS / among)) * deviation, 100)
        below, above = slack
        ends = (log_ratio, log_ratio - reach - below, log_ratio + reach + above, log_ratio - below, log_ratio + above)
        return Ratio(*map(math.exp, ends))


def _spread(values: Sequence[float], assumed: float) -> float:
    """The standard deviation of the values that do not stand out, so that one which does cannot excuse itself."""
    middle = statistics.median(values)
    rough = _DEVIATIONS_IN_A_MAD * statistics.median(abs(value - middle) for value in values)
    return statistics.stdev(value for value in values if abs(value - middle) <= _STANDS_OUT * max(rough, assumed))


@dataclass(frozen=True)
class Ratio:
    """New over old."""

    value: float
    low: float
    high: float
    least: float
    most: float
    """With `least`, what the value may be even without noise, where the machine may have changed it."""

    @classmethod
    def exact(cls, value: float) -> Self:
        return cls(*[value] * 5)

    def inverse(self) -> "Ratio":
        return Ratio(1 / self.value, 1 / self.high, 1 / self.low, 1 / self.most, 1 / self.least)

    def verdict(self, threshold: float, *, higher_is_better: bool | None = False) -> Verdict:
        """`unclear` may be worse by more than the threshold, and the evidence cannot tell.

        A figure that has no better direction is only ever `changed` or the `same`.
        """
        if higher_is_better is None:
            return "changed" if self.verdict(threshold) in ("worse", "better") else "same"
        cost = self.inverse() if higher_is_better else self
        if cost.most > 1 + threshold:
            return "worse" if cost.low > 1 and cost.value > 1 + threshold else "unclear"
        if cost.high > 1 + threshold + VAGUE:
            return "unclear"
        return "better" if cost.value < 1 / (1 + threshold) and cost.high < 1 else "same"
