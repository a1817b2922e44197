"""Tells apart the ranks that print into one output, as they do under a launcher of the user's own."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from runner.engines.logs.custom import Printed, Values, as_steps
from runner.engines.logs.steps import Step
from runner.engines.worker_protocol import RunFailed

_RANK_KEYS = ("rank", "global_rank")
_STEP_KEYS = ("step", "global_step", "iter", "iteration")
SLOW = 1.5
"""A step that takes this many times the usual is taken for one of the warm-up."""
AGREEMENT = 0.05
"""Where the lines can be read in two ways, the share by which the two step times may differ."""
_SPREADS = 4


@dataclass(frozen=True)
class Length:
    """What is known of how many steps a rank prints."""

    warmup: int
    iters: int | None
    expected_steps: tuple[int, ...] = ()
    """The counts that the command itself asks the script for."""


def steps_of_ranks(records: Sequence[Printed], ranks: int, length: Length) -> list[list[Step]]:
    """The steps of each rank that printed any. `ranks` is how many may have."""
    timed = [record for record in records if record.timed]
    by_rank = _are_ranks([_rank(record) for record in timed], ranks)
    labels = [_rank(record) if by_rank else _prefix(record) for record in records]
    counts = Counter(_rank(record) if by_rank else _prefix(record) for record in timed)
    # A number at the start of a line may as well count steps or epochs.
    if not by_rank and not (
        1 < len(counts) <= ranks and min(counts.values()) > 1 and len(timed) not in length.expected_steps
    ):
        counts = Counter({(): len(timed)})
    streams: dict[tuple[int, ...], list[Values]] = {label: [] for label in sorted(counts)}
    first = next(iter(streams.values()))
    for label, record in zip(labels, records, strict=True):
        values = {name: value for name, value in record.values.items() if name not in (*_RANK_KEYS, "local_rank")}
        streams.get(label, first).append(values)
    each = 1 if by_rank else max(ranks // len(streams), 1)
    return [
        rank_steps
        for stream in streams.values()
        if (steps := as_steps(stream))
        for rank_steps in _parted(steps, each, length)
    ]


def _rank(record: Printed) -> tuple[int, ...]:
    rank = next((record.values[key] for key in _RANK_KEYS if key in record.values), None)
    return () if rank is None or not math.isfinite(rank) else (int(rank),)


def _prefix(record: Printed) -> tuple[int, ...]:
    local = record.values.get("local_rank")
    return record.prefix if local is None or not math.isfinite(local) else (*record.prefix, int(local))


def _are_ranks(labels: Sequence[tuple[int, ...]], ranks: int) -> bool:
    """A rank that prints alone is the first or the last. Another lone value may be the rank of an adapter."""
    return bool(labels) and all(labels) and (len(set(labels)) > 1 or labels[0][0] in (0, ranks - 1))


def _parted(steps: list[Step], ranks: int, length: Length) -> list[list[Step]]:
    """Of lines that name no rank."""
    if ranks == 1 or len(steps) in length.expected_steps:
        return [steps]
    if numbered := _by_number(steps, ranks):
        return numbered
    slow = _slow_start(steps)
    rank_counts = [
        len(steps) // count
        for count in length.expected_steps
        if len(steps) % count == 0 and len(steps) // count <= ranks
    ]
    taken = _by_count(steps, rank_counts[0], slow, length) if rank_counts else _by_times(steps, ranks, slow, length)
    if not taken:
        expected = f", where {length.expected_steps[-1]} were expected of each rank" if length.expected_steps else ""
        advice = "" if length.expected_steps else ", or pass {steps} to the script and print that many"
        raise RunFailed(
            "crashed",
            f"{len(steps)} steps were printed{expected}, and it cannot be told which of the {ranks} ranks printed "
            f'them. Put the rank in each line, as "rank": 0 or [rank 0]{advice}.',
        )
    return taken


def _by_number(steps: Sequence[Step], ranks: int) -> list[list[Step]]:
    """Where steps are numbered, each number comes once from every rank that prints."""
    key = next((key for key in _STEP_KEYS if all(key in step.values for step in steps)), None)
    same: dict[object, list[Step]] = {}
    for step in steps if key else ():
        same.setdefault((step.values.get("epoch"), step.values[key or ""]), []).append(step)
    counts = set(map(len, same.values()))
    if len(counts) != 1 or counts.pop() > ranks or len(same) == 1:
        return []
    return [list(rank_steps) for rank_steps in zip(*same.values(), strict=True)]


def _slow_start(steps: Sequence[Step]) -> list[int]:
    """The places of the slow steps, if the warm-up shows: the first line is a first step, and the last a last."""
    usual_s = min(_median_s(steps[len(steps) // 2 :]), SLOW * steps[-1].seconds)
    slow = [place for place, step in enumerate(steps) if step.seconds > SLOW * usual_s]
    return slow if slow and slow[0] == 0 and slow[-1] < len(steps) - 1 else []


def _in_turn(steps: Sequence[Step], printers: int, slow: Sequence[int], warmup: int) -> list[list[Step]]:
    """Collectives keep ranks in step, so they print in turn. Of one that is behind, the warm-up comes late."""
    early = set(slow[: warmup * printers])
    ordered = [steps[place] for place in sorted(range(len(steps)), key=lambda place: place not in early)]
    return [ordered[turn::printers] for turn in range(printers)]


def _by_count(steps: Sequence[Step], printers: int, slow: Sequence[int], length: Length) -> list[list[Step]]:
    """Where the warm-up shows ranks out of step, it must not matter which lines belong together."""
    taken = _in_turn(steps, printers, slow, length.warmup)
    in_step = not slow or slow[-1] == len(slow) - 1 or len(slow) > length.warmup * printers
    return taken if in_step or _agree(_slowest_s(taken, length), _timed(taken, length)) else []


def _by_times(steps: list[Step], ranks: int, slow: Sequence[int], length: Length) -> list[list[Step]]:
    """One rank may have printed them, or several. The reading that is taken must hold either way."""
    warmup, most = length.warmup, math.gcd(len(steps), ranks)
    if len(slow) > warmup:  # more than one rank's warm-up
        printers = most if len(slow) >= most and len(steps) // most > warmup else math.gcd(most, len(slow))
        if printers > 1:
            taken = _in_turn(steps, printers, slow, warmup)
            return taken if _agree(_slowest_s(taken, length), _timed(taken, length)) else []
    elif slow:  # each rank that prints has a slow first step
        most = math.gcd(most, len(slow))
    timed = _timed([steps], length)
    all_stopped_early = most > 1 and any(
        len(steps) // most < count < len(steps) for count in length.expected_steps[-1:]
    )
    if all_stopped_early or (timed and _median_s(timed) > SLOW * _median_s(steps[len(steps) // 2 :])):
        return []
    if most == 1:
        return [steps]
    slowest_s = _slowest_s(_in_turn(steps, most, slow, warmup), length)
    # The slowest of a few steps of one rank is slower by chance too, but never steadily so.
    whole = len(timed) == len(steps) - warmup  # else the lines that count may all be other ranks' warm-up
    chance_s = _SPREADS * statistics.stdev(slowest_s) if whole and len(slowest_s) > 1 and not slow else 0
    return [steps] if _agree(slowest_s, timed, chance_s) else []


def _timed(ranks: Sequence[Sequence[Step]], length: Length) -> list[Step]:
    return [step for rank_steps in ranks for step in rank_steps[length.warmup :][: length.iters]]


def _slowest_s(ranks: Sequence[Sequence[Step]], length: Length) -> list[float]:
    return [max(step.seconds for step in same) for same in zip(*ranks, strict=True)][length.warmup :][: length.iters]


def _agree(times_s: Sequence[float], steps: Sequence[Step], chance_s: float = 0) -> bool:
    if not (times_s and steps):
        return True
    return abs(statistics.median(times_s) - _median_s(steps)) <= max(AGREEMENT * _median_s(steps), chance_s)


def _median_s(steps: Sequence[Step]) -> float:
    return statistics.median(step.seconds for step in steps)
