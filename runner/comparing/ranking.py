"""Orders a sweep's points by speed, and says which cannot be told apart."""

import json
import math
from collections.abc import Iterable

from runner.comparing.entries import PREDICTED, STEPS, Entry, entries_by, grouped, is_ranked
from runner.core.result import Result
from runner.core.spec import KNOBS

_RANKED_ACROSS = frozenset(("precision", "global_batch", "rate", "concurrency", "requests"))
"""Tokens a second compare across these, and across what a search chooses. Other knobs of the work part a ranking."""


def rank(results: Iterable[Result]) -> list[list[Entry]]:
    """A list, best first, for each kind of work: speeds compare only for one model and job, measured alike."""
    ranked = list(filter(is_ranked, results))
    if any(result.repeat for result in ranked):
        entries = list(entries_by(ranked, lambda result: json.dumps([result.spec, result.unmodelled])).values())
    else:
        entries = [Entry([result]) for result in ranked]
    work_knobs = (knob for knob in KNOBS.values() if knob.role == "work" and not knob.tries)
    off = {knob.key: knob.off for knob in work_knobs if knob.key not in _RANKED_ACROSS}
    off["dataset_digest"] = off.pop("dataset")  # a file is known by its lengths, wherever it lies

    def work(entry: Entry) -> str:
        spec, method = entry.spec, (entry.kind, entry.unit, entry.first.method.get("routing"))
        job = (entry.workload, *spec.get("arch", {}).values(), *map(spec.get, off, off.values()))
        size = spec.get("global_batch") if entry.unit == STEPS else None  # steps that may differ in size do not compare
        return repr((job, method, size, sorted(entry.first.unmodelled)))

    return [_by_goodput(group) if group[0].has("load") else _placed(group) for group in grouped(entries, work).values()]


def objective(result: Result | None) -> float:
    """What a sweeper that optimises should make small: the latency, or a step's seconds for each token or sample."""
    if result is None or not is_ranked(result):
        return math.inf
    entry = Entry([result])
    return entry.time_s if entry.has("latency") else 1 / entry.rate


def of_unknown_sizes(groups: Iterable[list[Entry]]) -> str | None:
    """Says why points were kept apart, where that is only for the size of their steps."""
    batches = {group[0].spec.get("global_batch") for group in groups if group[0].unit == STEPS}
    return (
        "Points whose steps may differ in size are not ranked against each other. Pass {global_batch} to the script, "
        "have it print samples_per_s, or give the global_batch that it always runs."
        if len(batches) > 1
        else None
    )


def _by_goodput(loads: list[Entry]) -> list[Entry]:
    """Waits grow with the speed, so a load gets no place. Those that keep their limits come first."""

    def order(entry: Entry) -> tuple[bool, float, float]:
        return entry.keeps_limits, entry.figures.get("goodput_per_s", 0), entry.rate

    return sorted(loads, key=order, reverse=True)


def _placed(group: list[Entry]) -> list[Entry]:
    group.sort(key=lambda entry: -entry.rate)
    fewest = min(entry.gpus or 1 for entry in group)
    smallest = [entry.rate for entry in group if (entry.gpus or 1) == fewest]
    leader, floor = group[0], math.inf
    for place, entry in enumerate(group, 1):
        rates = entry.rates or [entry.rate]
        # Against all of a tie, or one wide interval would tie a point with another that beats it.
        if entry.kind is not PREDICTED and max(rates) >= floor:
            entry.place, entry.tied, leader.tied, floor = leader.place, True, True, max(floor, min(rates))
        else:
            leader, entry.place, floor = entry, place, min(rates)
        entry.speed_up = entry.rate / smallest[-1]
        entry.efficiency = entry.rate / (entry.gpus or 1) / (smallest[0] / fewest)
    return group
