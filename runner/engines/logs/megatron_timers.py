"""The timers that Megatron prints after a step's line: on one line until 2022, and since as a table over the ranks."""

import re
import statistics
from collections import defaultdict, deque
from typing import NamedTuple

DATA, FORWARD, BACKWARD = "batch-generator", "forward-compute", "backward-compute"
"""FORWARD includes DATA."""
MOST_KEPT = 101
_NUMBER = r"(\d{1,12}\.\d+)"
_TIMER = re.compile(
    rf"({DATA}|{FORWARD}|{BACKWARD})(?: \.+)?:"
    rf"(?: \({_NUMBER}, {_NUMBER}\)| {_NUMBER}|((?:\r?\n[^\n]{{0,60}}? rank +\d{{1,9}}: \d{{1,12}}\.\d+)+))"
)
_OF_A_RANK = re.compile(rf" rank +(\d+): {_NUMBER}")


class Reading(NamedTuple):
    least_s: float
    most_s: float
    """Over the ranks, for one step. They are equal where the log gives one figure."""
    slowest_rank: int | None = None


class Timers:
    """The latest readings of each."""

    def __init__(self) -> None:
        self._readings: dict[str, deque[Reading]] = defaultdict(lambda: deque(maxlen=MOST_KEPT))

    def take(self, block: str) -> None:
        if DATA not in block and FORWARD not in block:
            return
        for name, least, most, only, ranks in _TIMER.findall(block):
            by_rank = {int(rank): float(ms) for rank, ms in _OF_A_RANK.findall(ranks)}
            times_ms = [*by_rank.values()] or [float(ms) for ms in (least, most, only) if ms]
            slowest = max(by_rank, key=by_rank.__getitem__, default=None)
            self._readings[name].append(Reading(min(times_ms) / 1000, max(times_ms) / 1000, slowest))

    def usual(self, steps: int) -> dict[str, dict[str, float | None]]:
        """Of the last so many steps' readings, that with the median time."""
        latest = {name: list(readings)[-steps:] for name, readings in self._readings.items() if steps > 0}
        medians = {name: statistics.median_low(one.most_s for one in some) for name, some in latest.items()}
        return {name: next(one for one in latest[name] if one.most_s == s)._asdict() for name, s in medians.items()}
