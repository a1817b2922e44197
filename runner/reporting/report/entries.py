"""One row of a report, whether it was measured, estimated in a sweep, or ranked by a plan."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from runner.comparing.ranking import RankedRun, is_ranked, rank
from runner.core.result import Result
from runner.core.spec import LAYOUT_KEYS
from runner.reporting.console import gibibytes, printable


class Kind(NamedTuple):
    """Where a figure comes from."""

    key: str
    words: str
    adjective: str


GPU = Kind("gpu", "Measured on GPUs", "measured")
CPU = Kind("cpu", "Measured on the CPU, not on GPUs", "CPU-measured")
ELSEWHERE = Kind("elsewhere", "Measured, device not recorded", "measured")
PREDICTED = Kind("predicted", "Predicted, not measured", "predicted")
TOO_LARGE = "would not fit"
"""The status shown for an estimate that is past the GPU's memory."""


@dataclass(slots=True, eq=False)
class Entry:
    keys: dict[str, str]
    """Its values of the keys that differ within the report."""
    spec: Mapping[str, Any]
    status: str
    kind: Kind | None = None
    """None where it has no figures."""
    figures: Mapping[str, Any] = field(default_factory=dict)
    """Those of its kind, named as in a result."""
    predicted: Mapping[str, Any] = field(default_factory=dict)
    results: Sequence[Result] = ()
    """Its repeats."""
    overrides: Sequence[str] = ()
    """The words of the command that makes it again."""
    reason: str = ""
    name: str = ""
    """What tells it from the others that do the same work."""
    place: int | None = None
    tied: bool = False
    rate: float = 0.0
    """The speed by which it is ranked; 0 where it is not."""
    rates: tuple[float, float] | None = None
    unit: str = "tokens/s"
    interval_s: tuple[float, float] | None = None

    @property
    def time_key(self) -> str:
        return "latency_s" if "latency_s" in self.figures else "step_time_s"

    @property
    def time_words(self) -> str:
        return (
            "latency" if "latency_s" in self.figures else "iteration time" if self.workload == "rlhf" else "step time"
        )

    @property
    def workload(self) -> str:
        return str(self.spec.get("workload"))

    @property
    def gpus(self) -> int | None:
        """None for a log that does not say."""
        return self.spec.get("gpus")

    @property
    def memory_kind(self) -> str:
        return (self.results[0].memory_kind if self.results else None) or "allocated"

    @property
    def memory_gib(self) -> float | None:
        return self.figures.get("peak_memory_gib")

    @property
    def label(self) -> str:
        """What tells it from all others."""
        return spelled(self.keys) or self.name


def spelled(keys: Mapping[str, str], only: Iterable[str] | None = None) -> str:
    return " ".join(f"{key}={keys[key]}" for key in (keys if only is None else only) if key in keys)


def varying(all_keys: Sequence[Mapping[str, str]]) -> list[str]:
    """The keys that do not have one value throughout."""
    names = dict.fromkeys(name for keys in all_keys for name in keys)
    return [name for name in names if len({keys.get(name) for keys in all_keys}) > 1]


def kinds_of(entries: Iterable[Entry]) -> list[Kind]:
    return list(dict.fromkeys(entry.kind for entry in entries if entry.kind))


def predicted_entry(spec: Mapping[str, Any], predicted: Mapping[str, Any], rate: float) -> Entry:
    """Of a plan, which has no results."""
    entry = Entry({}, spec, "estimated", PREDICTED, predicted, predicted, rate=rate)
    time_s, low_s, high_s = (predicted[entry.time_key + end] for end in ("", "_low", "_high"))
    entry.interval_s, entry.rates = (low_s, high_s), (rate * time_s / high_s, rate * time_s / low_s)
    return entry


def entries_of(results: Sequence[Result]) -> tuple[list[list[Entry]], list[Entry]]:
    """The ranked points of each kind of work, fastest first; and the points that have no rank."""
    typed = {id(result): _typed(result) for result in results}
    swept = varying(list(typed.values()))

    def entry(repeats: Sequence[Result]) -> Entry:
        own = typed[id(repeats[0])]
        return _entry(repeats, {key: own[key] for key in swept if key in own})

    contests = [[_placed(entry(one.results), one) for one in contest] for contest in rank(results)]
    for contest in contests:
        if contest[0].workload == "serve":
            contest.sort(key=lambda one: (-one.figures.get("goodput_per_s", 0), -one.rate))
    return contests, [entry([result]) for result in results if not is_ranked(result)]


def _typed(result: Result) -> dict[str, str]:
    words = result.overrides
    if log := result.environment.get("imported_from"):  # its log told what others have typed
        stated = [f"{key}={str(result.spec[key]).lower()}" for key in ("gpus", *LAYOUT_KEYS) if key in result.spec]
        words = [f"log={Path(log).name}", *stated, *words]
    return {key.lstrip("+"): value for key, _, value in (printable(word).partition("=") for word in words)}


def _entry(repeats: Sequence[Result], keys: dict[str, str]) -> Entry:
    first = repeats[0]
    entry = Entry(keys, first.spec, first.status, predicted=first.predicted, results=repeats, overrides=first.overrides)
    if log := first.environment.get("imported_from"):
        entry.overrides = ["import", log, *first.overrides]
    entry.reason = printable(first.reason or first.method.get("note") or "")
    if first.status == "estimated":
        entry.kind, entry.figures = PREDICTED, first.predicted
        if not first.predicted.get("fits", True):
            entry.status, entry.reason = TOO_LARGE, _shortfall(first)
    elif first.status == "ok":
        entry.kind, entry.figures = measured_kind(first), _together(repeats)
    return entry


def _shortfall(estimate: Result) -> str:
    if most := estimate.predicted.get("largest_batch"):
        return f"Only {most:,} requests fit at once, so the batch would run in waves."
    return f"It is predicted to need {gibibytes(estimate.predicted['device_memory_gib'])} on a rank."


def measured_kind(result: Result) -> Kind:
    return {"cpu": CPU, "cuda": GPU}.get(str(result.spec.get("device")), ELSEWHERE)


def _together(repeats: Sequence[Result]) -> Mapping[str, float]:
    """The median of each metric, and the worst of the memory."""
    if len(repeats) == 1:
        return repeats[0].metrics
    values = {name: [one.metrics[name] for one in repeats if name in one.metrics] for name in repeats[0].metrics}
    return {name: max(own) if name.endswith("_gib") else statistics.median(own) for name, own in values.items()}


def _placed(entry: Entry, standing: RankedRun) -> Entry:
    entry.interval_s, entry.unit = standing.interval_s, standing.unit
    if entry.workload == "serve":  # waits grow with speed, so speed alone gives no place
        entry.rate = entry.figures.get("tokens_per_s", standing.tokens_per_s)
    else:
        entry.place, entry.tied, entry.rate = standing.place, standing.tied, standing.tokens_per_s
        entry.rates = standing.rates if standing.interval_s else None
    return entry
