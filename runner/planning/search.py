"""Estimates layouts stage by stage, and orders those that fit."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from runner.core.errors import BadInput
from runner.core.knobs import Knob, divisors, top_level
from runner.core.layout import enforce
from runner.core.overrides import format_overrides
from runner.core.progress import doing
from runner.core.spec import LAYOUT_KNOBS, LIMIT_KEYS, foreign_keys, in_flight_key, stated
from runner.core.workloads import WORKLOADS
from runner.estimate.cost import Estimate, estimate
from runner.estimate.layouts import Layouts
from runner.estimate.memory_load import memory_load
from runner.estimate.predict import predicted, tokens_per_s
from runner.estimate.setting import Setting, capacity_gib
from runner.estimate.values import Values
from runner.planning.beam import Costed, Standing, beam_rows, pooled
from runner.planning.candidates import Candidates, joined
from runner.planning.plan import TRAINING_HEADROOM
from runner.planning.space import SearchSpace

MOST_KEPT = 20_000
MOST_UNSURE = 500
"""Of the layouts that only may fit."""
SAVABLE_SHARE = 0.75
"""Of a layout's activations: the most that a knob saves, short of full recompute. Of its weights, one saves half."""
SERVING_HEADROOM = 0.02
"""Of the server's own share of a GPU."""
MOST_REPLICA_NODES = 4
SPLIT = ("tp", "pp", "ep")
"""How the weights are split. Layouts that agree in this are variants of one another."""
TOO_LARGE, TIGHT = "would not fit in memory", "would fit with too little memory to spare"
MAY_FIT, TOO_LARGE_FOR_HOST = "may fit in memory, but is not likely to", "would not fit in the host's memory"
LARGE_HOST_GIB = 2048
"""That of a DGX H100. A plan takes a node to have no more, unless the launcher says what it has."""


@dataclass(frozen=True)
class Ranked:
    """Layouts and their estimates, as arrays, best first."""

    setting: Setting
    layouts: Layouts
    scores: Values
    """What they are ordered by."""

    @functools.cached_property
    def estimate(self) -> Estimate:
        """It is worked out when it is first asked for, so take the rows that you need first."""
        return estimate(self.setting, self.layouts)

    def __len__(self) -> int:
        return len(self.scores)

    def take(self, index: Any) -> "Ranked":
        """Those at a slice, a mask or an array of positions."""
        part = Ranked(self.setting, self.layouts.take(index), self.scores[index])
        if "estimate" in vars(self):
            vars(part)["estimate"] = self.estimate.take(index)
        return part

    def columns(self) -> dict[str, Any]:
        """An array for each key that tells one layout from another. A switch that was not searched has none."""
        workload = self.setting.workload
        size = in_flight_key(workload) or "global_batch"
        names = {"gpus": "gpus"} | {knob.key: knob.name for knob in LAYOUT_KNOBS} | {size: size}
        values = {key: getattr(self.layouts, name) for key, name in names.items() if key not in foreign_keys(workload)}
        return {key: np.broadcast_to(value, len(self)) for key, value in values.items() if value is not None}

    def layout(self, position: int) -> dict[str, Any]:
        """One layout, as the values that ask for it, by their dotted keys."""
        return stated({key: column[position].item() for key, column in self.columns().items()})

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
    """They fit, and break a limit on TTFT or TPOT."""
    may_fit: Ranked
    """They are not likely to fit, and the low end of their memory's interval does."""
    leanest: Ranked
    """Of those that do not fit, the one that needs the least memory."""
    considered: int
    """The layouts that were estimated, and those that broke a rule."""
    dropped: Counter[str]
    """How many of them are not in `ranked`, by reason."""
    savers: tuple[str, ...]
    """The keys of the memory savers that were tried."""

    @property
    def ranked(self) -> Ranked:
        """The answer: tight layouts count only where there is no other."""
        return self.safe if len(self.safe) else self.tight

    @property
    def fitting(self) -> tuple[Ranked, ...]:
        return self.safe, self.tight, self.slow

    @property
    def any_valid(self) -> bool:
        return any(map(len, (*self.fitting, self.leanest)))


def search(space: SearchSpace, setting: Setting | None = None) -> Search:
    """On the space's GPUs; `sizing.sized` decides them for training. A setting may bring another calibration.

    Memory savers are tried where no layout is safe without them.
    """
    if WORKLOADS[space.spec.workload].has("load"):
        raise BadInput(f"workload={space.spec.workload} is simulated, and has no arrays of layouts. Use `api.plan`.")
    tally = _Tally(space, setting or Setting.of(space.spec))
    where = f"{space.fixed['gpus']:,} x " if "gpus" in space.fixed else ""
    for _ in tally.stages(savers=True):
        doing(f"Searching layouts for {where}{space.hardware.name}")
    return tally.found()


def has_safe(space: SearchSpace, *, savers: bool = True) -> bool:
    """As a search would tell, which stops at the first safe layout. `savers` says whether it may turn to those."""
    tally = _Tally(space, Setting.of(space.spec))
    return any(len(tally.safe) for _ in tally.stages(savers=savers))


class _Tally:
    """The best layouts so far, in their groups, and how many were estimated and dropped."""

    def __init__(self, space: SearchSpace, setting: Setting) -> None:
        self._space, self._setting = space, setting
        held, self._sizes = _held_and_sizes(space)
        self._candidates = Candidates(space.spec, held, space.rules)
        self._kind_of = [*SPLIT, *(knob.name for knob in self._candidates.crossed)]
        none = Layouts.of(space.spec, tp=np.ones(0, int))
        self.safe, self._tight, self._slow = (_Best(none, MOST_KEPT) for _ in range(3))
        self._may_fit, self._leanest = _Best(none, MOST_UNSURE), _Best(none, 1)
        self._estimated, self._dropped = 0, Counter[str]()
        self._savers: Sequence[Knob] = ()

    def stages(self, *, savers: bool) -> Iterator[None]:
        """It pauses after each block of estimates."""
        candidates = self._candidates
        yield from self._refine(candidates.meshes(self._sizes), candidates.refined)
        if savers and candidates.savers and not len(self.safe) and len(self._tight) + len(self._leanest):
            self._savers = candidates.savers
            for group in (self.safe, self._tight, self._slow, self._may_fit, self._leanest):
                group.layouts = group.layouts.replace(**candidates.idle_savers())
            yield from self._refine(candidates.saving(self._sizes), (*candidates.savers, *candidates.refined))

    def _refine(self, blocks: Iterable[Layouts], knobs: Sequence[Knob]) -> Iterator[None]:
        parts: list[Costed] = []
        for layouts in blocks:
            costed = self._count(*self._cost(layouts))
            yield
            parts = [pooled([*parts, costed], self._kind_of)] if knobs else []
        for knob in knobs if parts else ():
            pool = parts[0] if len(parts) == 1 else pooled(parts, self._kind_of)
            beam = beam_rows(pool, self._kind_of, self._candidates.open_to(pool.layouts, knob))
            figures, outdone, gains = pool._replace(layouts=Layouts()), np.zeros(len(pool.scores), bool), []
            for layouts, rows in self._candidates.varied_from(pool.layouts.take(beam), knob) if len(beam) else ():
                (tried, faults), before = self._cost(layouts), figures.take(beam[rows])
                # One that the knob leaves just as it was is a repeat. Of two such, the one without a saver stays.
                differs = (tried.scores != before.scores) | (tried.headroom != before.headroom) | knob.saves_memory
                self._count(tried.take(differs), {reason: fault[differs] for reason, fault in faults.items()})
                wins = differs & tried.beats(before)
                outdone[beam[rows[wins]]] = True
                gains.append(tried.take(wins | ~before.beats(tried)))
                yield
            parts = [pool.take(~outdone), *gains] if gains else [pool]

    def _cost(self, layouts: Layouts) -> tuple[Costed, dict[str, Values]]:
        """With the layouts that are not safe, each under the first reason that applies."""
        space, setting = self._space, self._setting
        cost = estimate(setting, layouts)
        kept, faults = np.ones(len(layouts), bool), {}
        for reason, holds in _demands(space, cost).items():
            faults[reason] = kept & ~holds
            kept &= holds
        faults[TIGHT] = kept & ~is_roomy(setting, layouts, cost)
        scores = gpu_s_per_token(setting, layouts, cost)
        free, parts = headroom(setting, layouts, cost), cost.memory_gib
        savable_gib = SAVABLE_SHARE * parts["activations"] + parts["weights"] / 2
        in_reach = free + savable_gib / capacity_gib(setting, layouts.gpus) >= TRAINING_HEADROOM
        standing = np.select(
            [faults[TIGHT], kept, cost.fits & fits_the_host(cost), faults.get(MAY_FIT, False), in_reach],
            [Standing.TIGHT, Standing.SAFE, Standing.SLOW, Standing.MAY_FIT, Standing.IN_REACH],
            Standing.TOO_LARGE,
        )
        return Costed(layouts, scores, free, standing), faults

    def _count(self, costed: Costed, faults: Mapping[str, Values]) -> Costed:
        layouts, scores, free, standing = costed
        self._estimated += len(scores)
        self._dropped.update({reason: int(np.count_nonzero(fault)) for reason, fault in faults.items()})
        self.safe.offer(layouts, scores, standing == Standing.SAFE)
        self._tight.offer(layouts, scores, standing == Standing.TIGHT)
        self._slow.offer(layouts, scores, standing == Standing.SLOW)
        self._may_fit.offer(layouts, scores, standing == Standing.MAY_FIT)
        self._leanest.offer(layouts, -free, standing >= Standing.MAY_FIT)
        return costed

    def found(self) -> Search:
        dropped = self._candidates.dropped + self._dropped
        if not len(self.safe):
            del dropped[TIGHT]
        return Search(
            self._space,
            safe=self.safe.ranked(self._setting),
            tight=self._tight.ranked(self._setting),
            slow=self._slow.ranked(self._setting),
            may_fit=self._may_fit.ranked(self._setting),
            leanest=self._leanest.ranked(self._setting),
            considered=self._estimated + self._candidates.dropped.total(),
            dropped=dropped,
            savers=tuple(knob.key for knob in self._savers),
        )


def _demands(space: SearchSpace, cost: Estimate) -> dict[str, Values]:
    """Which layouts meet each demand, under the reason for dropping those that do not."""
    demands = {TOO_LARGE_FOR_HOST: fits_the_host(cost)}
    if space.in_flight_key:  # a server that lacks room for all its requests is not in doubt: it makes some wait
        demands[TOO_LARGE] = cost.fits
    else:
        demands |= {TOO_LARGE: cost.fits | ~cost.would_prune, MAY_FIT: cost.fits}
    for metric, key in LIMIT_KEYS.items():
        if limit := getattr(space.spec, key):
            demands[f"would break {key}={limit:g}"] = cost.metrics[metric] <= limit
    return demands


def fits_the_host(cost: Estimate) -> Values:
    return cost.host_gib <= LARGE_HOST_GIB if cost.host_fits is None else cost.host_fits


def refuse_invalid(found: Search) -> None:
    """Raises BadInput, in the words of the rule at fault, if the fixed keys leave no valid layout."""
    if not found.any_valid:
        refuse_without_layouts(found.space, found.dropped)


def refuse_without_layouts(space: SearchSpace, dropped: Counter[str]) -> NoReturn:
    """`dropped` counts the layouts that broke each rule."""
    broken = [rule for rule in space.rules(space.spec) if dropped[rule.summary] and rule.key in space.fixed]
    if len(+dropped) == 1:
        enforce(broken, space.spec.model_copy(update=top_level(space.fixed)))
    fixed = " ".join(format_overrides(space.fixed))
    reasons = "; ".join(reason for reason, _ in (+dropped).most_common(3)) or "the degrees must multiply to gpus"
    raise BadInput(f"No layout of arch={space.spec.arch.name} has {fixed}: {reasons}. Change one, or leave it out.")


def gpu_s_per_token(setting: Setting, layouts: Layouts, cost: Estimate) -> Values:
    return layouts.gpus / tokens_per_s(setting.workload, layouts, cost)


def headroom(setting: Setting, layouts: Layouts, cost: Estimate) -> Values:
    """The share of a GPU that neither tensors nor the context take. The allocator's cache grows into what is free."""
    return 1 - (cost.allocated_gib + cost.memory_gib["context"]) / capacity_gib(setting, layouts.gpus)


def is_roomy(setting: Setting, layouts: Layouts, cost: Estimate) -> Values:
    if WORKLOADS[setting.workload].has("latency"):
        return memory_load(setting, layouts, cost) <= 1 - SERVING_HEADROOM
    return headroom(setting, layouts, cost) >= TRAINING_HEADROOM


def node_gpus(space: SearchSpace) -> int:
    """On a CPU, a rank for each core up to eight."""
    hardware = space.hardware
    return min(hardware.compute_units, 8) if hardware.vendor == "cpu" else hardware.gpus_per_node


def _held_and_sizes(space: SearchSpace) -> tuple[Mapping[str, Any], list[int]]:
    """Replicas serve alike, so with no `gpus` it is one replica that is sized."""
    if "gpus" in space.fixed:
        return space.held, [space.fixed["gpus"]]
    return {"dp": 1, **space.held}, replica_sizes(space)


def replica_sizes(space: SearchSpace) -> list[int]:
    fewest, node = space.fewest_gpus(), node_gpus(space)
    on_cpu = space.spec.device == "cpu"
    sizes = {*divisors(node), *range(node, node * (1 if on_cpu else MOST_REPLICA_NODES) + 1, node)}
    return sorted({math.lcm(size, fewest) for size in sizes})


class _Best:
    """The layouts with the lowest scores so far. A tie goes to the one offered first."""

    def __init__(self, none: Layouts, most: int) -> None:
        self.layouts, self._scores, self._most = none, np.zeros(0), most

    def __len__(self) -> int:
        return len(self._scores)

    def offer(self, layouts: Layouts, scores: Values, members: Values) -> None:
        if len(self) == self._most:
            members = members & (scores < self._scores[-1])
        offered = np.flatnonzero(members)
        if len(offered) > self._most:
            offered = offered[scores[offered] <= np.partition(scores[offered], self._most)[self._most]]
        if len(offered):
            parts = [self.layouts] * (len(self) > 0) + [layouts.take(offered)]
            scores = np.concatenate([self._scores, scores[offered]])
            order = np.argsort(scores, kind="stable")[: self._most]
            self.layouts, self._scores = joined(parts).take(order), scores[order]

    def ranked(self, setting: Setting) -> Ranked:
        return Ranked(setting, self.layouts, self._scores)
