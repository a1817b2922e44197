"""Orders a sweep's points by speed, and says which cannot be told apart."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from runner.core.result import Result
from runner.core.statistics import median_interval, summary

_SAME_WORK = ("workload", "seq_len", "visual_tokens", "input_len", "output_len", "algorithm", "device")


@dataclass
class RankedRun:
    """A point that has a time, with its repeats taken together."""

    results: Sequence[Result]
    time_s: float
    interval_s: tuple[float, float] | None
    """A prediction's 90% interval, one run's 95% interval, or the 95% interval across repeats."""
    tokens_per_s: float
    unit: str = "tokens/s"
    """What `tokens_per_s` counts: samples or steps, for a script or a log that does not tell a step's tokens."""
    place: int = 0
    """From 1, among the points that do the same work. Tied points share the place of the first of them."""
    tied: bool = False
    speed_up: float = 1.0
    """In tokens a second, over the slowest of the points on the fewest devices."""
    efficiency: float = 1.0
    """Tokens a second on each device, over those of the fastest of the points on the fewest devices."""

    @property
    def spec(self) -> dict[str, Any]:
        return self.results[0].spec

    @property
    def gpus(self) -> int:
        """1 for a log that does not say."""
        return int(self.spec.get("gpus") or 1)

    @property
    def measured(self) -> bool:
        return self.results[0].status == "ok"

    @property
    def rates(self) -> tuple[float, float]:
        fast_s, slow_s = self.interval_s or (self.time_s, self.time_s)
        return self.tokens_per_s * self.time_s / slow_s, self.tokens_per_s * self.time_s / fast_s


def is_ranked(result: Result) -> bool:
    """A prediction for a layout that would not fit is no candidate."""
    if result.status == "estimated":
        return result.time_key in result.predicted and result.predicted.get("fits", True)
    return result.status == "ok" and result.time_key in result.metrics


def rank(results: Iterable[Result]) -> list[list[RankedRun]]:
    """A list, fastest first, for each kind of work: speeds compare only for one model and length, measured alike."""
    repeats: dict[Any, list[Result]] = {}
    ranked = list(filter(is_ranked, results))
    repeated = any(result.repeat for result in ranked)
    for index, result in enumerate(ranked):
        repeats.setdefault(json.dumps(result.spec) if repeated else index, []).append(result)
    contests: dict[Any, list[RankedRun]] = {}
    for standing in map(_standing, repeats.values()):
        work = (*standing.spec.get("arch", {}).values(), *map(standing.spec.get, _SAME_WORK))
        work += (standing.measured, standing.unit, standing.results[0].method.get("routing"))
        if standing.unit == "steps/s":  # steps that may differ in size do not compare
            work += (standing.spec.get("global_batch"),)
        contests.setdefault(repr(work), []).append(standing)
    return [_placed(contest) for contest in contests.values()]


def objective(result: Result | None) -> float:
    """What a sweeper that optimises should make small: the latency, or a step's seconds for each token or sample."""
    if result is None or not is_ranked(result):
        return math.inf
    standing = _standing([result])
    return standing.time_s if result.time_key == "latency_s" else 1 / standing.tokens_per_s


def of_unknown_sizes(ranked: Iterable[Result]) -> str | None:
    """Says why points were kept apart, where that is only for the size of their steps."""
    batches = {result.spec.get("global_batch") for result in ranked if _standing([result]).unit == "steps/s"}
    return (
        "Points whose steps may differ in size are not ranked against each other. Pass {global_batch} to the script, "
        "have it print samples_per_s, or give the global_batch that it always runs."
        if len(batches) > 1
        else None
    )


def _standing(results: Sequence[Result]) -> RankedRun:
    first, key = results[0], results[0].time_key
    if first.status == "estimated":
        figures, time_s = first.predicted, first.predicted[key]
        interval = (figures[f"{key}_low"], figures[f"{key}_high"]) if f"{key}_low" in figures else None
    else:
        figures, times = first.metrics, [result.metrics[key] for result in results]
        time_s = summary(times)["median"]
        interval = median_interval(times) if len(times) > 1 else first.intervals.get(key)
    counted = next((counted for counted in ("tokens", "samples") if figures.get(f"{counted}_per_s")), None)
    amount = figures[f"{counted}_per_s"] * figures[key] if counted else 1
    return RankedRun(results, time_s, interval, amount / time_s, f"{counted or 'steps'}/s")


def _placed(contest: list[RankedRun]) -> list[RankedRun]:
    contest.sort(key=lambda standing: -standing.tokens_per_s)
    fewest = min(standing.gpus for standing in contest)
    smallest = [standing.tokens_per_s for standing in contest if standing.gpus == fewest]
    leader = contest[0]
    for place, standing in enumerate(contest, 1):
        # Against the first of a tie, or a chain of overlaps would tie the fastest with the slowest.
        if standing is not leader and standing.measured and standing.rates[1] >= leader.rates[0]:
            standing.place, standing.tied, leader.tied = leader.place, True, True
        else:
            leader, standing.place = standing, place
        standing.speed_up = standing.tokens_per_s / smallest[-1]
        standing.efficiency = standing.tokens_per_s / standing.gpus / (smallest[0] / fewest)
    return contest
