"""Whether a served load kept its limits. Workers import this, so it needs the standard library alone."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

USUAL_PERCENTILE = 95.0
MOST_GROWTH = 0.05
"""Of a load's duration. At a rate 5% above the server's, the last request waits that much longer than the first."""


class LatencyLimits(NamedTuple):
    ttft_s: float = math.inf
    tpot_s: float = math.inf
    percentile: float = USUAL_PERCENTILE

    @classmethod
    def of(cls, spec: Mapping[str, Any]) -> "LatencyLimits":
        given = (spec.get(key) for key in ("max_ttft_s", "max_tpot_s", "percentile"))
        return cls(*(value or usual for value, usual in zip(given, cls(), strict=True)))

    @property
    def any(self) -> bool:
        return min(self.ttft_s, self.tpot_s) < math.inf

    def share_within(self, timed: Sequence[Mapping[str, float]]) -> float:
        """Of the requests, those that kept both."""
        kept = (times["ttft_s"] <= self.ttft_s and times.get("tpot_s", 0) <= self.tpot_s for times in timed)
        return sum(kept) / len(timed)

    def kept(self, within_share: float, *, keeps_up: bool) -> bool:
        return keeps_up and 100 * within_share >= self.percentile - 1e-9


NO_LIMITS = LatencyLimits()


def kept_up(timed: Sequence[Mapping[str, float]]) -> bool:
    """Whether the waits of requests that arrived at a rate did not grow from the load's second fifth to its last."""
    fifth = max(len(timed) // 5, 1)
    early, late = timed[fifth : 2 * fifth] or timed[:1], timed[-fifth:]
    growth_s, between_s = (
        median(times[name] for times in late) - median(times[name] for times in early)
        for name in ("ttft_s", "arrival_s")
    )
    return growth_s <= MOST_GROWTH * between_s
