"""Estimates every valid layout, and orders those that fit."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.core.errors import BadInput
from runner.core.knobs import divisors
from runner.core.layout import enforce
from runner.core.spec import LAYOUT_KEYS, foreign_keys
from runner.estimate.cost import Estimate, estimate
from runner.estimate.layouts import Layouts
from runner.estimate.predict import predicted
from runner.estimate.setting import Setting, capacity_gib
from runner.estimate.values import Values
from runner.planning.candidates import joined, valid_layouts
from runner.planning.plan import TRAINING_HEADROOM
from runner.planning.serving import copies_for, served_times_s
from runner.planning.space import SearchSpace

MOST_KEPT = 20_000
SERVING_HEADROOM = 0.02
"""Beyond what a server leaves free by itself."""
MOST_REPLICA_NODES = 4
TOO_LARGE, TIGHT = "would not fit in memory", "would fit with too little memory to spare"


@dataclass(frozen=True)
class Ranked:
    """Layouts and their estimates, as arrays, best first."""

    setting: Setting
    layouts: Layouts
    estimate: Estimate

    def __len__(self) -> int:
        return len(self.estimate.time_s)

    def take(self, index: Any) -> "Ranked":
        """Those at a slice, a mask or an array of positions."""
        return Ranked(self.setting, self.layouts.take(index), self.estimate.take(index))

    def columns(self) -> dict[str, Any]:
        """An array for each key that tells one layout from another."""
        foreign = foreign_keys(self.setting.workload)
        keys = [key for key in ("gpus", *LAYOUT_KEYS, "global_batch", "batch") if key not in foreign]
        return {key: np.broadcast_to(getattr(self.layouts, key), len(self)) for key in keys}

    def layout(self, position: int) -> dict[str, Any]:
        """One layout, as the top-level values that ask for it."""
        return {key: column[position].item() for key, column in self.columns().items()}

    def predicted(self, position: int) -> dict[str, Any]:
        return predicted(self.setting.workload, self.layouts.take(position), self.estimate.take(position))

    @property
    def gpu_s_per_token(self) -> Values:
        return gpu_s_per_token(self.setting, self.layouts, self.estimate)

    @property
    def headroom(self) -> Values:
        return headroom(self.setting, self.layouts, self.estimate)


@dataclass(frozen=True)
class Search:
    """Each group holds its best `MOST_KEPT` layouts: those that spend the least GPU time on a token."""

    space: SearchSpace
    safe: Ranked
    """They fit with room to spare, and keep the limits."""
    tight: Ranked
    """They keep the limits, and are only just likely to fit."""
    slow: Ranked
    """They fit, and break a limit on TTFT or TPOT, or fall short of the rate."""
    leanest: Ranked
    """Of those that do not fit, the one that needs the least memory."""
    considered: int
    dropped: Counter[str]
    """How many are not in `ranked`, by reason."""

    @property
    def ranked(self) -> Ranked:
        """The answer: tight layouts count only where there is no other."""
        return self.safe if len(self.safe) else self.tight

    @property
    def any_valid(self) -> bool:
        return any(map(len, (self.safe, self.tight, self.slow, self.leanest)))


def search(space: SearchSpace, setting: Setting | None = None) -> Search:
    """On the question's GPUs; `sizing.sized` decides them for training. A setting may bring another calibration."""
    setting = setting or Setting.of(space.spec)
    invalid, dropped, valid = Counter[str](), Counter[str](), 0
    groups = [_Best(setting, MOST_KEPT) for _ in range(3)]
    leanest = _Best(setting, 1)
    for layouts in _valid(space, invalid):
        found, valid = estimate(setting, layouts), valid + len(layouts)
        spare, cost = headroom(setting, layouts, found), gpu_s_per_token(setting, layouts, found)
        kept = np.ones(len(layouts), bool)
        for reason, holds in _demands(space, setting, layouts, found).items():
            dropped[reason] += int(np.count_nonzero(kept & ~holds))
            kept &= holds
        if space.rate:
            copies = np.where(kept, copies_for(space.rate, layouts, found), 1)
            layouts = layouts.replace(dp=layouts.dp * copies, batch=layouts.batch * copies)
            cost = layouts.gpus + found.time_s / (1 + found.time_s)  # the fewest GPUs, and on those the lowest latency
        roomy = spare >= least_headroom(setting)
        dropped[TIGHT] += int(np.count_nonzero(kept & ~roomy))
        for group, members in zip(groups, (kept & roomy, kept & ~roomy, found.fits & ~kept), strict=True):
            group.offer(layouts, cost, members)
        leanest.offer(layouts, -spare, ~found.fits)
    safe, tight, slow = (group.ranked() for group in groups)
    if not len(safe):
        del dropped[TIGHT]
    return Search(space, safe, tight, slow, leanest.ranked(), valid + invalid.total(), invalid + dropped)


def _demands(space: SearchSpace, setting: Setting, layouts: Layouts, found: Estimate) -> dict[str, Values]:
    """Which layouts meet each demand, under the reason for dropping those that do not."""
    demands = {TOO_LARGE: found.fits}
    for key, times_s in zip(("max_ttft_s", "max_tpot_s"), token_times_s(space, setting, layouts, found), strict=True):
        if limit_s := getattr(space.spec, key):
            demands[f"would break {key}={limit_s:g}"] = times_s <= limit_s
    if space.rate and space.fixed.keys() & {"gpus", "dp", "batch"}:
        demands[f"would not keep up with rate={space.rate:g}"] = copies_for(space.rate, layouts, found) <= 1
    return demands


def token_times_s(space: SearchSpace, setting: Setting, layouts: Layouts, found: Estimate) -> tuple[Values, Values]:
    """The TTFT and TPOT that the limits apply to."""
    return (found.ttft_s, found.tpot_s) if space.load is None else served_times_s(setting, layouts, found)


def refuse_invalid(found: Search) -> None:
    """Raises BadInput, in the words of the rule at fault, if the fixed keys leave no valid layout."""
    if found.any_valid:
        return
    space = found.space
    held = " ".join(f"{key}={str(value).lower()}" for key, value in space.fixed.items())
    broken = [rule for rule in space.rules if found.dropped[rule.summary] and rule.key in space.fixed]
    if len(found.dropped) == 1:
        enforce(broken, space.spec.model_copy(update=dict(space.fixed)))
    reasons = "; ".join(reason for reason, _ in found.dropped.most_common(3)) or "the degrees must multiply to gpus"
    raise BadInput(f"No layout of arch={space.spec.arch.name} has {held}: {reasons}. Change one, or leave it out.")


def gpu_s_per_token(setting: Setting, layouts: Layouts, found: Estimate) -> Values:
    generates = setting.workload == "generate"
    tokens = 1.0 * layouts.batch * layouts.output_len if generates else 1.0 * layouts.global_batch * layouts.seq_len
    return found.time_s * layouts.gpus / tokens


def headroom(setting: Setting, layouts: Layouts, found: Estimate) -> Values:
    """The share of a GPU that neither tensors nor the context take. The allocator's cache grows into what is free."""
    return 1 - (found.allocated_gib + found.memory_gib["context"]) / capacity_gib(setting, layouts.gpus)


def least_headroom(setting: Setting) -> float:
    return (
        1 - setting.framework.memory_share + SERVING_HEADROOM if setting.workload == "generate" else TRAINING_HEADROOM
    )


def node_gpus(space: SearchSpace) -> int:
    """On a CPU, a rank for each core up to eight."""
    hardware = space.spec.hardware
    assert hardware
    return min(hardware.compute_units, 8) if hardware.vendor == "cpu" else hardware.gpus_per_node


def _valid(space: SearchSpace, dropped: Counter[str]) -> Iterator[Layouts]:
    fixed = space.fixed
    if "gpus" in fixed:
        return valid_layouts(space.spec, fixed, [fixed["gpus"]], space.rules, dropped)
    # Replicas serve alike, so with no `gpus` it is one replica that is sized.
    fewest, node = space.fewest_gpus(), node_gpus(space)
    on_cpu = space.spec.device == "cpu"
    sizes = {*divisors(node), *range(node, node * (1 if on_cpu else MOST_REPLICA_NODES) + 1, node)}
    sizes = {math.lcm(size, fewest) for size in sizes}
    return valid_layouts(space.spec, {"dp": 1, **fixed}, sorted(sizes), space.rules, dropped)


class _Best:
    """The layouts with the lowest scores so far. A tie goes to the one offered first."""

    def __init__(self, setting: Setting, most: int) -> None:
        self._setting, self._most = setting, most
        self._layouts, self._scores = Layouts(tp=np.ones(0, int)), np.zeros(0)

    def offer(self, layouts: Layouts, scores: Values, members: Values) -> None:
        if len(self._scores) == self._most:
            members = members & (scores < self._scores[-1])
        offered = np.flatnonzero(members)
        if len(offered) > self._most:
            offered = offered[scores[offered] <= np.partition(scores[offered], self._most)[self._most]]
        if len(offered):
            parts = [self._layouts] * (len(self._scores) > 0) + [layouts.take(offered)]
            scores = np.concatenate([self._scores, scores[offered]])
            order = np.argsort(scores, kind="stable")[: self._most]
            self._layouts, self._scores = joined(parts).take(order), scores[order]

    def ranked(self) -> Ranked:
        return Ranked(self._setting, self._layouts, estimate(self._setting, self._layouts))
