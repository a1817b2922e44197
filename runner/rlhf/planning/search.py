"""The quickest placement of an iteration, and the quickest of each simpler kind to hold it against."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from runner.core.errors import BadInput
from runner.core.overrides import format_overrides
from runner.core.progress import doing
from runner.rlhf.cost.iteration import Iteration, Placed
from runner.rlhf.cost.moves import Mesh
from runner.rlhf.cost.placement import given_keys, refuse_misplaced, refuse_too_many
from runner.rlhf.planning.layouts import BETTER, LayoutSearch, Takes, TimedPlacement
from runner.rlhf.planning.meshes import assignments, offered_meshes
from runner.rlhf.planning.options import options, split_of, variants

MOST_STEPS = 12_000
"""Of the layout search, over all assignments. Counted, not timed, so that a plan is the same on any machine."""
MOST_STEPS_EACH = 300
MOST_COLOCATED_STEPS = 5000


class Best(NamedTuple):
    found: TimedPlacement | None
    lower_bound_s: float
    """No placement on the offered meshes is quicker. It is the best time where the search was complete."""


class PlacementSpace:
    """What each call may be given. `fixed` has the top-level layout keys, which hold for every call."""

    def __init__(self, iteration: Iteration, fixed: Mapping[str, Any]) -> None:
        spec = iteration.spec
        assert spec.hardware
        refuse_too_many(spec.gpus)
        self.iteration, self.whole = iteration, Mesh(0, spec.gpus)
        places = [given_keys(spec, work.call.name) for work in iteration.works]
        firsts = [place.get("first_gpu", 0) for place in places]
        given = [
            Mesh(first, place.get("gpus", max(spec.gpus - first, 1)))
            for first, place in zip(firsts, places, strict=True)
        ]
        for work, mesh in zip(iteration.works, given, strict=True):
            refuse_misplaced(spec, work.call.name, mesh)
        offered = offered_meshes(
            spec.gpus, spec.hardware.gpus_per_node, [edge for mesh in given for edge in (mesh.first_gpu, mesh.end)]
        )
        self.meshes = [[mesh for mesh in offered if _agrees(mesh, place)] for place in places]
        self.offloads = [[place["offload"]] if "offload" in place else [False, True] for place in places]
        self.held = [dict(fixed) | place for place in places]
        self.options = [
            options(work, held, sorted({mesh.gpus for mesh in meshes}), iteration.usable_gib)
            for work, held, meshes in zip(iteration.works, self.held, self.meshes, strict=True)
        ]

    def unplaceable(self) -> list[str]:
        """The calls that fit on none of their meshes, even alone."""
        pairs = zip(self.iteration.works, self.options, strict=True)
        return [work.call.name for work, own in pairs if not any(own.values())]

    def refuse_invalid(self) -> None:
        for work, held, own in zip(self.iteration.works, self.held, self.options, strict=True):
            if not any(own.values()) and variants(work, held, list(own)) is None:
                keys = " ".join(format_overrides(held)) or "any keys"
                batch = work.spec.global_batch or work.spec.batch
                raise BadInput(
                    f"{work.call.name} has no valid layout with {keys}, for arch={work.spec.arch.name} and {batch} "
                    f"sequences a step on up to {max(own)} GPUs. Change one of them, or leave it out."
                )

    def best(self, start: TimedPlacement | None) -> Best:
        """Assignments of meshes are tried in the order of their bounds, until one cannot beat the best so far."""
        quickest_s = [
            {mesh: own[mesh.gpus][0].cost.run_s + least_s for mesh in meshes if own[mesh.gpus]}
            for own, meshes, least_s in zip(self.options, self.meshes, self.iteration.least_s, strict=True)
        ]
        if not all(quickest_s):
            return Best(None, math.inf)
        best, search = start, LayoutSearch(self.iteration, self.options, self.offloads)
        tried = assignments(self.iteration.inputs, quickest_s, _time_s(best) * BETTER)
        open_s = tried.left_out_s
        for meshes, bound_s in zip(tried.meshes, tried.bounds_s, strict=True):
            if bound_s >= _time_s(best) * BETTER or search.steps >= MOST_STEPS:
                open_s = min(open_s, bound_s)
                break
            doing(f"Placing the calls: {search.steps:,.0f} placements tried")
            found, complete = search.best(meshes, _time_s(best), MOST_STEPS_EACH)
            best, open_s = found or best, open_s if complete else min(open_s, bound_s)
        return Best(best, min(open_s, _time_s(best)))

    def best_on(
        self,
        assigned: Iterable[Sequence[Mesh]],
        takes: Takes = lambda *_: True,
        best: TimedPlacement | None = None,
        *,
        scores_at_home: bool = False,
    ) -> TimedPlacement | None:
        """Among a few assignments of meshes, and `best`."""
        search = LayoutSearch(self.iteration, self.options, self.offloads, takes, scores_at_home=scores_at_home)
        for meshes in assigned:
            if all(mesh in own for mesh, own in zip(meshes, self.meshes, strict=True)):
                best = search.best(meshes, _time_s(best), MOST_COLOCATED_STEPS)[0] or best
        return best

    def colocated(self, takes: Takes = lambda *_: True, best: TimedPlacement | None = None) -> TimedPlacement | None:
        return self.best_on([[self.whole] * len(self.options)], takes, best)

    def one_layout(self) -> TimedPlacement | None:
        """Every call on all GPUs with the same tp, pp, ep and cp. Micro-batch, recompute and offload stay free."""
        splits = set.intersection(*({split_of(one) for one in own.get(self.whole.gpus, ())} for own in self.options))
        best = None
        for split in sorted(splits):
            best = self.colocated(functools.partial(_has_split, split), best)
        return best


def _has_split(split: tuple[int, ...], _: int, one: Placed) -> bool:
    return split_of(one) == split


def _agrees(mesh: Mesh, place: Mapping[str, Any]) -> bool:
    return all(place.get(key, value) == value for key, value in mesh._asdict().items())


def _time_s(found: TimedPlacement | None) -> float:
    return found.time_s if found else math.inf
