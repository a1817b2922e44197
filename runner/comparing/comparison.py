"""What changed between two sets of runs, and whether that is a regression."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from runner.comparing.entries import EXACT, Entry, FigureKind, compared_as, failure_of, figures_of
from runner.comparing.machine import INTERLEAVED, Contrast, contrast
from runner.comparing.matching import flattened, knobs_off, match, settings_of, why_unmatched, without_nulls
from runner.comparing.noise import ASSUMED_NOISE, THRESHOLD, Level, Noise, Ratio, Verdict
from runner.core.errors import BadInput, suggest
from runner.core.metrics import metric_of
from runner.core.result import Result
from runner.core.training import TRAINING_KEYS

Pair = tuple[Entry, Entry]
_ALWAYS_DIFFERENT = ("created", "slurm_job", "stopped_by", "launcher.chdir", "time_limit_s", INTERLEAVED)


@dataclass(frozen=True)
class ComparedPoint:
    base: Entry
    new: Entry
    old_value: float
    new_value: float
    ratio: Ratio
    verdict: Verdict
    machine: float | None = None
    """The ratio that the machine's own change would give, by the runs' references."""
    net: bool = False
    """Whether `ratio` is without that."""

    @property
    def memory_ratio(self) -> float | None:
        old, new = (_figure(point.good[0], "peak_memory_gib") for point in (self.base, self.new))
        return new / old if old and new and self.base.good[0].memory_kind == self.new.good[0].memory_kind else None


@dataclass(frozen=True)
class Series:
    """One metric, over the points of one kind that have it on both sides."""

    metric: str
    kind: FigureKind
    rows: list[ComparedPoint]
    noise: Noise | None
    """None for predictions and traces, which have none."""
    overall: Ratio | None
    """The geometric mean of several points' ratios."""
    overall_verdict: Verdict | None


@dataclass(frozen=True)
class Comparison:
    threshold: float
    series: list[Series]
    began_to_fail: list[Pair]
    recovered: list[Pair]
    still_failing: list[Pair]
    uncompared: list[Pair]
    """They ran on both sides, and one lacks the metric."""
    vanished: list[Entry]
    appeared: list[Entry]
    changes: dict[str, tuple[list[str], list[str]]]
    """For each key of the environment or the settings that differs within a pair, its old and its new values."""

    def count(self, verdict: Verdict) -> int:
        return len({id(row.new) for series in self.series for row in series.rows if row.verdict == verdict})

    @property
    def unclear(self) -> list[Pair]:
        """All the points of a series whose mean is so."""
        rows = ((row, series.overall_verdict) for series in self.series for row in series.rows)
        return list(dict.fromkeys((row.base, row.new) for row, overall in rows if "unclear" in (row.verdict, overall)))

    @property
    def worse_overall(self) -> bool:
        return any(series.overall_verdict == "worse" for series in self.series)

    @property
    def regressed(self) -> bool:
        return bool(self.began_to_fail or self.count("worse") or self.worse_overall)


def compare(
    base: Sequence[Result],
    new: Sequence[Result],
    *,
    metrics: Sequence[str] = (),
    threshold: float = THRESHOLD,
    noise: float = ASSUMED_NOISE,
    ignored: Sequence[str] = (),
) -> Comparison:
    """Without `metrics`, each point is judged by the time of its workload, and a rehearsal by its memory."""
    _refuse_unknown(ignored, [*base, *new])
    matches = match(base, new, ignored)
    if not matches.pairs:
        raise BadInput(why_unmatched(base, new))
    alive = [(old, now) for old, now in matches.pairs if old.good and now.good]
    groups: dict[tuple[str, FigureKind], list[Pair]] = defaultdict(list)
    for pair in alive:
        first = pair[0].good[0]
        for metric in dict.fromkeys(metrics or ["peak_memory_gib" if first.traced else first.time_key]):
            if _comparable(pair, metric):
                groups[metric, compared_as(first)].append(pair)
    for metric in sorted(set(metrics) - {metric for metric, _ in groups}) if alive else ():
        first = alive[0][1].good[0]
        shared = [name for name in figures_of(first) if _comparable(alive[0], name)]
        raise BadInput(f"--metric {metric} was not measured on both sides of any point. {suggest(metric, shared)}")
    tests = sum(len(pairs) + (len(pairs) > 1) for (_, kind), pairs in groups.items() if kind not in EXACT)
    compared = {id(now) for pairs in groups.values() for _, now in pairs}
    return Comparison(
        threshold=threshold,
        series=[_series(*key, pairs, threshold, noise, tests) for key, pairs in groups.items()],
        began_to_fail=[pair for pair in matches.pairs if _began_to_fail(*pair)],
        recovered=[(old, now) for old, now in matches.pairs if now.good and not old.good],
        still_failing=[(old, now) for old, now in matches.pairs if not old.good and not now.good],
        uncompared=[pair for pair in alive if id(pair[1]) not in compared],
        vanished=matches.vanished,
        appeared=matches.appeared,
        changes=_changes(matches.pairs),
    )


def _refuse_unknown(ignored: Sequence[str], results: Sequence[Result]) -> None:
    known = (
        {key for result in results for key in (*result.spec, *flattened(result.spec), *settings_of(result))}
        if ignored
        else set()
    )
    for key in ignored:
        if key == "device":
            raise BadInput("--ignore device would compare CPU runs with GPU runs, which is never done.")
        if key in TRAINING_KEYS:
            raise BadInput(f"--ignore {key} would compare runs that train different weights, which is never done.")
        if key not in known:
            raise BadInput(f"--ignore {key} is not a key of these runs. {suggest(key, known)}")


def _began_to_fail(old: Entry, new: Entry) -> bool:
    """Also where only some repeats fail, and none did before."""
    return bool(old.good) and (not new.good or (len(new.good) < len(new.results) and old.good == list(old.results)))


def _figure(result: Result, metric: str) -> float | None:
    value = figures_of(result).get(metric)
    return float(value) if value and type(value) in (int, float) and 0 < value < math.inf else None


def _comparable(pair: Pair, metric: str) -> bool:
    results = [*pair[0].good, *pair[1].good]
    same_measure = metric != "peak_memory_gib" or len({result.memory_kind for result in results}) == 1
    return same_measure and all(_figure(result, metric) for result in results)


def _series(metric: str, kind: FigureKind, pairs: list[Pair], threshold: float, assumed: float, tests: int) -> Series:
    def judged(ratio: Ratio) -> tuple[Ratio, Verdict]:
        return ratio, ratio.verdict(threshold, higher_is_better=metric_of(metric).higher_is_better)

    values = [[_value(side, metric) for side in pair] for pair in pairs]
    if kind in EXACT:
        contrasts = [Contrast(Level(math.log(old)), Level(math.log(now))) for old, now in values]
        views = [_ratios(contrasts, None, tests)]
        noise = None
    else:
        # The fast steps are the steadier measure, but a slowdown of only some steps shows in the median alone.
        contrasts, by_median = (
            [contrast(old.good, now.good, metric, assumed, fast=fast) for old, now in pairs] for fast in (True, False)
        )
        noise = _noise(contrasts, assumed)
        views = [_ratios(contrasts, noise, tests), _ratios(by_median, _noise(by_median, assumed), tests)]
    *each, overall = (min(map(judged, ratios), key=_severity) for ratios in zip(*views, strict=True))
    rows = [
        ComparedPoint(*pair, old, now, *verdict, None if one.machine is None else math.exp(one.machine), one.net)
        for pair, (old, now), verdict, one in zip(pairs, values, each, contrasts, strict=True)
    ]
    return Series(metric, kind, rows, noise, *(overall if len(rows) > 1 else (None, None)))


def _value(point: Entry, metric: str) -> float:
    return statistics.geometric_mean(figures_of(result)[metric] for result in point.good)


def _severity(judged: tuple[Ratio, Verdict]) -> int:
    return {"worse": 0, "unclear": 1}.get(judged[1], 2)


def _noise(contrasts: Sequence[Contrast], assumed: float) -> Noise:
    levels = [side for one in contrasts for side in (one.old, one.new)]
    return Noise.of(levels, [one.log_ratio / math.sqrt(2) for one in contrasts], assumed)


def _ratios(contrasts: Sequence[Contrast], noise: Noise | None, tests: int) -> list[Ratio]:
    """Of each point, and last their geometric mean."""
    logs = [one.log_ratio for one in contrasts]
    if noise is None:
        return [Ratio.exact(math.exp(log)) for log in (*logs, statistics.fmean(logs))]
    variances = [noise.variance(one.old, one.new) + one.variance for one in contrasts]
    slacks = [one.slack for one in contrasts]
    mean_slack = [statistics.fmean(end) for end in zip(*slacks, strict=True)]
    return [
        *(
            noise.ratio(log, variance, tests, slack)
            for log, variance, slack in zip(logs, variances, slacks, strict=True)
        ),
        noise.ratio(statistics.fmean(logs), sum(variances) / len(logs) ** 2, tests, mean_slack),
    ]


def failures(point: Entry) -> str:
    """Such as `oom`, or `crashed in 1 of 3 runs`."""
    counts = Counter(filter(None, map(failure_of, point.results)))
    return ", ".join(counts) + f" in {counts.total()} of {len(point.results)} runs" * (len(point.results) > 1)


def _changes(pairs: Sequence[Pair]) -> dict[str, tuple[list[str], list[str]]]:
    changed: dict[str, tuple[dict[str, None], dict[str, None]]] = defaultdict(lambda: ({}, {}))
    for pair in pairs:
        if any(point.results[0].status == "invalid" for point in pair):
            continue
        ran = all(point.good for point in pair)  # a failed run reports less, which is no change
        old, new = (_circumstances((point.good or point.results)[0].shown()) for point in pair)
        for key in old | new:
            if old.get(key) != new.get(key) and (ran or (key in old and key in new)):
                for values, side in zip(changed[key], (old, new), strict=True):
                    values[_text(side.get(key))] = None
    if "hardware.name" in changed:
        changed = {key: both for key, both in changed.items() if key == "hardware.name" or "hardware." not in key}
    if "launcher.name" in changed:
        changed = {key: both for key, both in changed.items() if key == "launcher.name" or "launcher." not in key}
    return {key: (list(old), list(new)) for key, (old, new) in changed.items()}


def _circumstances(result: Result) -> dict[str, Any]:
    kernels = {key: value for key, value in result.method.items() if isinstance(value, str)}
    facts = flattened(result.environment) | kernels | flattened(result.spec) | knobs_off(result)
    given = {key: without_nulls(value) for key, value in facts.items() if key not in _ALWAYS_DIFFERENT}
    return {key: None if value == {} else value for key, value in given.items()}


def _text(value: Any) -> str:
    return "(none)" if value is None else " ".join(map(str, value)) if isinstance(value, list) else str(value)
