"""What a run's evidence says of the machine that it ran on. docs/methods/compare.md explains the method."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from runner.comparing.noise import Level
from runner.core.metrics import metric_of
from runner.core.result import Result
from runner.core.statistics import percentile
from runner.engines.ragged_steps import EVENED

FAST = 15
"""A percentile. Whatever disturbs a step makes it slower, so the fast steps are those that were left alone."""
FEWEST_SAMPLES = 3
LEFT_IN_FAST_STEPS, LEFT_IN_MEDIAN = 0.1, 0.3
"""Of the reference's scatter within a run: how much those steps still differ between runs once it is divided out."""
DOUBT = 0.2
"""Of the machine's own change: the standard deviation of how much more or less than the reference a step follows it."""
INTERLEAVED = "interleaved"
"""The key of a result's environment that names the sitting in which it took turns with the other side."""


@dataclass(frozen=True)
class Machine:
    """Times and their ratios are given as logarithms."""

    kind: tuple[str, ...]
    """Two runs' references compare only if these are equal: the workload, and the processor that it ran on."""
    fast: float
    usual: float
    """The reference's time at its fast percentile and at its median."""
    busy_share: float
    """Of the steps' time, that in which they ran on a core or waited for one."""
    unsteadiness: float
    """The standard deviation of the reference within the run, as far as the steps were busy."""
    fast_steps: float | None
    """The fast steps against the median step. None where the reference does not show how fast the steps could be."""
    crowding: float
    """The most by which other programs can have slowed the fast steps."""

    @classmethod
    def of(cls, result: Result, metric: str) -> Self | None:
        """None where the run has no evidence, or the metric does not depend on the machine's speed."""
        evidence = result.method.get("machine") or {}
        logs = sorted(math.log(seconds) for seconds in evidence.get("reference_s", ()) if seconds > 0)
        if len(logs) < FEWEST_SAMPLES or not slowness(metric):
            return None
        steps, crowding = _samples(result, result.time_key), 0.0
        if pairs := list(zip(steps, evidence.get("crowded_s", ()), strict=False)):
            # The kernel counts in whole ticks, so single steps seem more crowded than they were.
            fastest = sorted(pairs)[: max(len(pairs) * 2 * FAST // 100, FEWEST_SAMPLES)]
            crowding = -math.log(statistics.median(max(1 - crowded_s / step_s, 0.01) for step_s, crowded_s in fastest))
        own = _samples(result, metric) if slowness(metric) > 0 else steps
        fast_steps = math.log(_fast(own) / statistics.median(own)) if pairs and own else None
        share = float(evidence.get("busy_share", 1.0))
        devices = (str(result.environment.get(name)) for name in ("processor", "device_name"))
        return cls(
            kind=(evidence["reference"], str("crowded_s" in evidence), *devices),
            fast=percentile(logs, FAST),
            usual=percentile(logs, 50),
            busy_share=share,
            unsteadiness=share * statistics.stdev(logs),
            fast_steps=fast_steps,
            crowding=crowding,
        )


class Contrast(NamedTuple):
    """Two sides of one point, with what the machine may have added to their ratio."""

    old: Level
    new: Level
    machine: float | None = None
    """The logarithm of the ratio that the machine alone would give. None where the references do not compare."""
    net: bool = False
    """Whether that is divided out of the levels."""
    variance: float = 0.0
    """That of dividing it out, which no repeats lessen."""
    slack: tuple[float, float] = (0.0, 0.0)
    """How far below and above the measured ratio the true one may lie, besides any noise."""

    @property
    def log_ratio(self) -> float:
        return self.new.log_value - self.old.log_value


def contrast(base: Sequence[Result], new: Sequence[Result], metric: str, assumed: float, *, fast: bool) -> Contrast:
    """By the `fast` steps, where the reference can be divided out of them, or else by the median step."""
    olds, news, sign = machines_of(base, metric), machines_of(new, metric), slowness(metric)
    every, drift = [*olds, *news], 0.0
    comparable = bool(olds and news) and len({machine.kind for machine in every}) == 1
    net = comparable and all(machine.fast_steps is not None for machine in every)
    share = statistics.fmean(machine.busy_share for machine in every) if comparable else 0.0

    def speed(machine: Machine) -> float:
        return share * (machine.fast if net else machine.usual)

    def to_judged_step(machine: Machine) -> float:
        """From the median step. That is excused for being slower than the fast ones as far as the reference's is."""
        return max(machine.fast_steps or 0.0, -math.inf if fast else share * (machine.fast - machine.usual))

    def level(runs: Sequence[Result], machines: Sequence[Machine]) -> Level:
        if not net:
            return unsteady_level(runs, metric, assumed)
        shifts = [sign * (to_judged_step(machine) - speed(machine)) for machine in machines]
        shifted = Level.of(runs, metric, assumed, shifts)
        left = _unsteadiness(machines) * (LEFT_IN_FAST_STEPS if fast else LEFT_IN_MEDIAN)
        # The steps' own scatter counts only as far as it is not the machine's.
        own = shifted.step_variance - _unsteadiness(machines) ** 2
        return replace(shifted, step_variance=max(own, 0.0), machine_variance=left**2)

    slack = [crowding(news), crowding(olds)]
    if comparable:
        drift = statistics.fmean(map(speed, news)) - statistics.fmean(map(speed, olds))
        slack[drift < 0] += 0.0 if net else abs(drift)
    sittings = {run.environment.get(INTERLEAVED) for run in (*base, *new)}
    if len(sittings) == 1 and None not in sittings:  # whatever else ran fell on both sides alike
        slack = [0.0, 0.0]
    return Contrast(
        level(base, olds),
        level(new, news),
        machine=sign * drift if comparable else None,
        net=net,
        variance=net * (DOUBT * drift) ** 2,
        slack=(slack[0], slack[1]) if sign >= 0 else (slack[1], slack[0]),
    )


def unsteady_level(runs: Sequence[Result], metric: str, assumed: float) -> Level:
    """As measured. A machine whose speed wanders within a run may be as different in the next."""
    return replace(Level.of(runs, metric, assumed), machine_variance=_unsteadiness(machines_of(runs, metric)) ** 2)


def crowding(machines: Sequence[Machine]) -> float:
    return statistics.fmean(machine.crowding for machine in machines) if machines else 0.0


def _unsteadiness(machines: Sequence[Machine]) -> float:
    return math.sqrt(statistics.fmean(machine.unsteadiness**2 for machine in machines)) if machines else 0.0


def machines_of(results: Sequence[Result], metric: str) -> list[Machine]:
    """Empty unless every run has evidence."""
    machines = [machine for result in results if (machine := Machine.of(result, metric))]
    return machines if len(machines) == len(results) else []


def slowness(metric: str) -> int:
    """1 for a time, -1 for a rate, and 0 for what a slower machine leaves as it is."""
    return {"s": 1, "ms": 1, "per_s": -1}.get(metric_of(metric).unit, 0) or -(metric == "mfu")


def _samples(result: Result, metric: str) -> list[float]:
    samples = result.samples.get(EVENED + metric, result.samples.get(metric, []))
    return samples if len(samples) >= FEWEST_SAMPLES and min(samples) > 0 else []


def _fast(seconds: Sequence[float]) -> float:
    return percentile(sorted(seconds), FAST)
