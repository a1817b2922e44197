"""The fewest GPUs of one kind on which some layout keeps a deadline."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from runner.core.errors import BadInput
from runner.core.flops import step_flops
from runner.core.knobs import divisors
from runner.planning.bill import bill, tokens_of
from runner.planning.contenders import searches
from runner.planning.ranking import Ranking
from runner.planning.search import Search, node_gpus
from runner.planning.sizing import growing_counts
from runner.planning.space import SearchSpace

HOPE = 0.95
"""A count is tried if it would do with this share of the least GPU time that another count has needed."""
MOST_COUNTS = 64
RESOLUTION = 32
"""A large cluster is sized in steps of many nodes, of which it has at least so many."""
MOST_IDLE_COUNTS = 3
"""So many larger counts in a row that are no quicker end the search."""


class Sized(NamedTuple):
    found: list[Search]
    remarks: list[str]
    days: float
    """Of its best layout. Infinite where none fits with room to spare."""


class DeadlineSearch:
    """`asked` has a deadline, and no count of GPUs."""

    def __init__(self, asked: SearchSpace) -> None:
        self._asked, self._deadline = asked, asked.options.deadline_days or math.inf
        self.tried: dict[int, Sized] = {}
        self._objection: BadInput | None = None
        self._grow()
        self.round_counts = [gpus for gpus, one in self.tried.items() if one.days < math.inf]
        """Those of the powers of two, and three times those, on which something fits."""
        while (gpus := next(self._in_between(), None)) and len(self.tried) < MOST_COUNTS:
            self._try(gpus)

    @property
    def chosen(self) -> int:
        """The fewest that keep the deadline, or else the quickest. Raises BadInput where no layout is valid."""
        if not (valid := [gpus for gpus, one in self.tried.items() if one.found]):
            raise self._objection or BadInput("No count of GPUs that a plan takes could keep that deadline.")
        return min(valid, key=lambda gpus: (max(self.tried[gpus].days, self._deadline), gpus))

    def _grow(self) -> None:
        """From the count that would do at the GPU's peak rate."""
        asked, spec, least = self._asked, self._asked.spec, 1.0
        if not asked.in_flight_key and not spec.examples:
            peaks: Mapping[Any, float] = asked.hardware.peak_tflops
            flops = step_flops(spec) / ((spec.global_batch or 1) * (spec.seq_len or 1)) * tokens_of(asked)
            least = flops / (peaks.get(spec.precision, max(peaks.values())) * 1e12 * self._deadline * 86_400)
        self._least, quickest, idle = least, math.inf, 0
        counts = list(growing_counts(asked, asked.fewest_gpus(), most_growth=math.inf))
        for gpus in counts:
            if gpus >= HOPE * least:
                if (days := self._try(gpus)) <= self._deadline:
                    return
                idle = 0 if days < HOPE * quickest or (quickest == math.inf and self.tried[gpus].found) else idle + 1
                quickest = min(quickest, days)
                least = min(gpus * days / self._deadline, 4 * gpus) if days < math.inf else gpus
                if idle > MOST_IDLE_COUNTS:
                    break
        for gpus in reversed(counts):  # the batch allows no layout on so many, so the most that it does allow are shown
            if any(one.days < math.inf for one in self.tried.values()) or len(self.tried) >= MOST_COUNTS:
                return
            if gpus < self._least:
                self._try(gpus)

    def _in_between(self) -> Iterator[int]:
        """The untried counts that might keep the deadline, below the fewest that are known to."""
        asked, timed = self._asked, {gpus: one.days for gpus, one in self.tried.items() if one.days < math.inf}
        if not (keeping := [gpus for gpus, days in timed.items() if days <= self._deadline]):
            return
        too_few = max((gpus for gpus in self.tried if gpus < min(timed) and self.tried[gpus].found), default=0)
        least = max(math.ceil(HOPE * min(gpus * days for gpus, days in timed.items()) / self._deadline), too_few + 1)
        node, spec = node_gpus(asked), asked.spec
        step = node << max((min(keeping) // (node * RESOLUTION)).bit_length() - 1, 0)
        counts = (*divisors(node), *range(step * math.ceil(least / step), min(keeping), step))
        # The other degrees divide the batch, the heads or the sequence. What is left must be the pipeline's.
        divided = asked.fixed.get("global_batch", 0) * spec.arch.heads * (spec.seq_len or 1)
        for gpus in counts:
            shares_out = gpus // math.gcd(gpus, divided) <= spec.arch.layers and not gpus % asked.fewest_gpus()
            if least <= gpus < min(keeping) and gpus not in self.tried and shares_out:
                yield gpus

    def _try(self, gpus: int) -> float:
        self.tried[gpus] = Sized([], [], math.inf)
        try:
            found, remarks = searches(self._asked.holding(gpus=gpus))
        except BadInput as error:
            self._objection = self._objection or error
            return math.inf
        ranking, days = Ranking(found), math.inf
        if ranking.is_safe:
            space, ranked = ranking.ranked.distinct(1)[0]
            days = bill(space, gpus, float(ranked.gpu_s_per_token[0])).days
        self.tried[gpus] = Sized(found, remarks, days)
        return days
