"""The row of every table, chart and comparison: one point, with its repeats taken together."""

import functools
import statistics
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from runner.core.errors import BadInput
from runner.core.limits import LatencyLimits
from runner.core.metrics import metric_of
from runner.core.overrides import format_overrides
from runner.core.result import SUCCESSES, Result
from runner.core.spec import LIMIT_KEYS
from runner.core.statistics import median_interval
from runner.core.workloads import Trait
from runner.engines.base import Engine, load_engine

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


class FigureKind(NamedTuple):
    """Where a figure comes from."""

    key: str
    words: str
    adjective: str
    plural: str
    interval: str = "95%"


GPU = FigureKind("gpu", "Measured on GPUs", "measured", "GPU runs")
CPU = FigureKind("cpu", "Measured on the CPU, not on GPUs", "CPU-measured", "CPU runs")
ELSEWHERE = FigureKind("elsewhere", "Measured, device not recorded", "measured", "GPU runs")
PREDICTED = FigureKind("predicted", "Predicted, not measured", "predicted", "predictions", "90%")
TRACED = FigureKind("traced", "Traced with no GPU, not measured", "traced", "rehearsals")
EXACT = (PREDICTED, TRACED)
"""The kinds that have no noise from one run to the next."""
TOO_LARGE = "would not fit"
"""The status shown for an estimate or a trace that is past the GPU's memory."""
UNFINISHED = "It has no result that can be read."
STEPS = "steps/s"
"""The unit of speed for a script or a log that tells neither a step's tokens nor its samples."""


def kind_of(result: Result) -> FigureKind:
    """For a run that failed, that of the figures which it would have had."""
    if result.rehearsal:
        return TRACED
    if result.status == "estimated" or (result.status != "ok" and not engine_of(result.spec).measures):
        return PREDICTED
    return {"cpu": CPU, "cuda": GPU}.get(str(result.spec.get("device")), ELSEWHERE)


def compared_as(result: Result) -> FigureKind:
    """A log that does not name its device counts as a GPU run."""
    return GPU if (kind := kind_of(result)) is ELSEWHERE else kind


def failure_of(result: Result) -> str | None:
    if result.status == "estimated":
        return None if result.predicted.get("fits", True) else "predicted not to fit"
    return None if result.status in SUCCESSES else "unfinished" if result.reason == UNFINISHED else result.status


@dataclass(eq=False)
class Entry:
    results: Sequence[Result]
    """Its repeats."""
    keys: dict[str, str] = field(default_factory=dict)
    """Its values of the keys that differ within a view."""
    name: str = ""
    """What tells it from the others that do the same work."""
    per_gpu: bool = False
    """Whether its speed is for each GPU, as a plan ranks it."""
    place: int | None = None
    """From 1, among the points that do the same work. Tied points share the place of the first of them."""
    tied: bool = False
    speed_up: float = 1.0
    """Its speed over that of the slowest of the points on the fewest devices."""
    efficiency: float = 1.0
    """Its speed on each device over that of the fastest of the points on the fewest devices."""

    def __post_init__(self) -> None:
        self.first = first = self.results[0]
        self.spec, self.predicted, self.time_key = first.spec, first.predicted, first.time_key
        self.kind = kind_of(first) if first.status in SUCCESSES or first.traced else None
        """None where it has no figures."""
        self.overrides = first.overrides
        """Those that ask for it again."""

    @property
    def status(self) -> str:
        return TOO_LARGE if self.kind in EXACT and failure_of(self.first) else self.first.status

    @cached_property
    def label(self) -> str:
        """What tells it from all others. Its keys and its name must be set first."""
        return " ".join(format_overrides(self.keys)) or self.name

    @property
    def workload(self) -> str:
        return self.first.workload.name

    def has(self, trait: Trait) -> bool:
        return self.first.workload.has(trait)

    @property
    def gpus(self) -> int | None:
        """None for a log that does not say."""
        return self.spec.get("gpus")

    @cached_property
    def good(self) -> list[Result]:
        return [result for result in self.results if failure_of(result) is None]

    @cached_property
    def figures(self) -> Mapping[str, Any]:
        """Those of its kind. Over repeats, the median of each metric and the worst of the memory."""
        if self.kind is None or self.kind is PREDICTED or self.kind is TRACED:
            return figures_of(self.first) if self.kind else {}
        if len(self.good) == 1:
            return self.first.metrics
        return {name: _over_repeats(name, self._repeated(name)) for name in self.first.metrics}

    def _repeated(self, name: str) -> list[float]:
        return [result.metrics[name] for result in self.good if name in result.metrics]

    @property
    def time_s(self) -> float:
        return float(self.figures[self.time_key])

    @cached_property
    def interval_s(self) -> tuple[float, float] | None:
        """A prediction's 90% interval, one run's 95% interval, or the 95% interval across repeats."""
        key = self.time_key
        if self.kind is PREDICTED:
            return (self.figures[f"{key}_low"], self.figures[f"{key}_high"]) if f"{key}_low" in self.figures else None
        times = self._repeated(key)
        return median_interval(times) if len(times) > 1 else self.first.intervals.get(key)

    @property
    def time_label(self) -> str:
        return "iteration time" if self.has("graph") else metric_of(self.time_key).label

    @cached_property
    def _rate_key(self) -> str | None:
        return next((name for name in ("tokens_per_s", "samples_per_s") if self.figures.get(name)), None)

    @cached_property
    def unit(self) -> str:
        """Of `rate`."""
        return metric_of(self._rate_key).label + " a GPU" * self.per_gpu if self._rate_key else STEPS

    @cached_property
    def rate(self) -> float:
        """The speed by which it is ranked; 0 where it has no rank."""
        if not is_ranked(self.first):
            return 0.0
        if self._rate_key is None:
            return 1 / self.time_s
        if self.kind is PREDICTED or self.has("load"):
            return float(self.figures[self._rate_key] / (self.spec["gpus"] if self.per_gpu else 1))
        return self.first.metrics[self._rate_key] * self.first.metrics[self.time_key] / self.time_s

    @cached_property
    def rates(self) -> tuple[float, float] | None:
        """The interval of `rate`. The throughput under a load does not follow from the latency, and so has none."""
        if not (self.rate and self.interval_s) or (self.has("load") and not self.per_gpu):
            return None
        fast_s, slow_s = self.interval_s
        return self.rate * self.time_s / slow_s, self.rate * self.time_s / fast_s

    @property
    def prediction_error(self) -> float | None:
        """Of its time, where the prediction is for what it ran on."""
        if self.time_key in self.first.prediction_error and self.time_key in self.figures:
            return float(self.predicted[self.time_key] / self.time_s - 1)
        return None

    @property
    def keeps_limits(self) -> bool:
        """Whether its figures are within the limits of its spec, and it keeps up with its load."""
        keeps_up = bool(self.figures.get("keeps_up", self.first.method.get("kept_up", True)))
        if self.has("load") and "within_limits_share" in self.figures:
            return LatencyLimits.of(self.spec).kept(self.figures["within_limits_share"], keeps_up=keeps_up)
        limits = {name: self.spec.get(key) for name, key in LIMIT_KEYS.items() if name in self.figures}
        within = all(self.figures[name] <= limit for name, limit in limits.items() if limit)
        return within and keeps_up

    @property
    def memory_kind(self) -> str:
        """What `memory_gib` counts."""
        return "device" if self._needed_gib else self.first.memory_kind or "allocated"

    @property
    def memory_gib(self) -> float | None:
        """Its one figure: what it needs on the device, or else the peak that was measured or traced."""
        return self._needed_gib or self.figures.get("peak_memory_gib")

    @property
    def _needed_gib(self) -> float | None:
        if self.first.rehearsal:
            return self.first.rehearsal.need_gib
        return self.predicted.get("device_memory_gib") if self.kind is PREDICTED else None


def _over_repeats(name: str, values: Sequence[float]) -> float:
    """A rate is that of the median time, which between two middle runs is not their mean rate."""
    if metric_of(name).unit == "gib":
        return max(values)
    is_rate = (metric_of(name).unit == "per_s" or name == "mfu") and min(values) > 0
    return 1 / statistics.median(1 / value for value in values) if is_rate else statistics.median(values)


def figures_of(result: Result) -> Mapping[str, Any]:
    """Those of its kind."""
    return result.predicted if result.status == "estimated" else result.traced or result.metrics


def is_ranked(result: Result) -> bool:
    """A prediction for a layout that would not fit is no candidate, and a trace has no time."""
    return failure_of(result) is None and result.time_key in figures_of(result)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """In the order in which each key is first met."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def entries_by(results: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, Entry]:
    """Results with equal keys are repeats of one point."""
    return {point: Entry(repeats) for point, repeats in grouped(results, key).items()}


def kinds_of(entries: Iterable[Entry]) -> list[FigureKind]:
    return list(dict.fromkeys(entry.kind for entry in entries if entry.kind))


def engine_of(spec: Mapping[str, Any]) -> Engine:
    """A result outlives its engine: one that is not installed here counts as a plain one."""
    engine = spec.get("engine")
    return _engine_named(str(engine.get("name")) if isinstance(engine, dict) else "")


@functools.cache
def _engine_named(name: str) -> Engine:
    try:
        return load_engine(name)
    except BadInput:
        return Engine()
