"""The best layout of every call once the meshes are decided, by branch and bound.

Only the layouts in which models are kept need branching on. They decide what is resident and where weights come from,
and then each other call can take its own quickest layout that fits.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from runner.rlhf.cost.iteration import Iteration, Placed, ends_s
from runner.rlhf.cost.moves import Mesh

Takes = Callable[[int, Placed], bool]
"""Whether the call at a position may have a layout."""
RANKS_A_STEP = 400
BETTER = 1 - 1e-9
"""A time must be below another times this to beat it, so that rounding never decides a tie."""


class TimedPlacement(NamedTuple):
    time_s: float
    placed: Sequence[Placed]


class Kept(NamedTuple):
    """One way to keep a model, with what its last call then takes."""

    time_s: float
    resident_gib: float
    active_gib: float
    placed: Placed


class LayoutSearch:
    def __init__(
        self,
        iteration: Iteration,
        options: Sequence[Mapping[int, Sequence[Placed]]],
        offloads: Sequence[Sequence[bool]],
        takes: Takes = lambda position, placed: True,
        *,
        scores_at_home: bool = False,
    ) -> None:
        """With `scores_at_home`, a model scores in the very layout in which it is kept."""
        self.iteration, self._options, self._offloads, self._takes = iteration, options, offloads, takes
        self._scores_at_home = scores_at_home
        # Training first: it takes the most memory, so it prunes the most.
        self._homes = sorted(set(iteration.homes), key=lambda home: (iteration.works[home].call.does != "train", -home))
        self._ways: dict[tuple[int, Mesh], list[Kept]] = {}
        self._visits: dict[tuple[int, Mesh], list[Placed]] = {}
        self._bounds, self._moved_before = 0, iteration.moved_ranks

    @property
    def steps(self) -> float:
        """The effort so far: a step for each bound, and as many for the moves as they take to work out."""
        return self._bounds + (self.iteration.moved_ranks - self._moved_before) / RANKS_A_STEP

    def best(self, meshes: Sequence[Mesh], below_s: float, most_steps: float) -> tuple[TimedPlacement | None, bool]:
        """The quickest that beats `below_s`, and whether the search ran to its end."""
        waits, last_step = self.iteration.waits(meshes), self.steps + most_steps
        # The fullest GPU of a mesh is the first GPU of some mesh.
        firsts = sorted({mesh.first_gpu for mesh in meshes})
        spans = [[point for point, gpu in enumerate(firsts) if mesh.first_gpu <= gpu < mesh.end] for mesh in meshes]
        best = TimedPlacement(below_s, ())

        def branch(kept: dict[int, Kept], resident_gib: list[float]) -> None:
            nonlocal best
            self._bounds += 1
            free_gib = [self.iteration.usable_gib - max([resident_gib[point] for point in span]) for span in spans]
            quickest = self._bound(meshes, waits, free_gib, kept, best.time_s * BETTER)
            if quickest is None:
                return
            times_s = [time_s for time_s, _ in quickest]
            if len(kept) == len(self._homes):
                if self.iteration.host_has_room(placed := [placed for _, placed in quickest]):
                    best = TimedPlacement(max(ends_s(waits, times_s)), placed)
                return
            if not self.iteration.host_has_room(way.placed for way in kept.values()):
                return
            home = self._homes[len(kept)]
            least_s = times_s[home]
            for way in self._ways_to_keep(home, meshes[home]):
                if way.resident_gib + way.active_gib <= free_gib[home]:
                    times_s[home] = max(way.time_s, least_s)
                    if max(ends_s(waits, times_s)) >= best.time_s * BETTER or self.steps >= last_step:
                        return
                    more = [gib + way.resident_gib * (point in spans[home]) for point, gib in enumerate(resident_gib)]
                    branch(kept | {home: way}, more)

        branch({}, [0.0] * len(firsts))
        return best if best.placed else None, self.steps < last_step

    def _bound(
        self,
        meshes: Sequence[Mesh],
        waits: Sequence[Sequence[int]],
        free_gib: Sequence[float],
        kept: Mapping[int, Kept],
        below_s: float,
    ) -> list[tuple[float, Placed]] | None:
        """Each call at its quickest, exactly where its model has its place. None if that cannot beat `below_s`."""
        quickest = []
        for position, mesh in enumerate(meshes):
            if (one := self._first_that_fits(position, mesh, free_gib[position], kept)) is None:
                return None
            quickest.append(one)
        times_s = [time_s for time_s, _ in quickest]
        if max(ends_s(waits, times_s)) >= below_s:
            return None
        # Moves are dear to work out, so they come only now, and only for layouts that the call has time for.
        for position, home in enumerate(self.iteration.homes):
            if home in kept and home != position:
                most_s = below_s - _around_s(position, waits, times_s)
                one = self._with_weights(position, meshes[position], free_gib[position], kept[home].placed, most_s)
                if one is None:
                    return None
                quickest[position], times_s[position] = one, one[0]
        return quickest

    def _first_that_fits(
        self, position: int, mesh: Mesh, free_gib: float, kept: Mapping[int, Kept]
    ) -> tuple[float, Placed] | None:
        if position in kept:
            return (kept[position].time_s, kept[position].placed) if kept[position].active_gib <= free_gib else None
        if position == self.iteration.homes[position]:
            ways = self._ways_to_keep(position, mesh)
            return next(
                ((way.time_s, way.placed) for way in ways if way.resident_gib + way.active_gib <= free_gib), None
            )
        fitting = (
            one for one in self._layouts(position, mesh) if one.cost.total_gib - one.cost.weights_gib <= free_gib
        )
        return next(((one.cost.run_s + self.iteration.least_s[position], one) for one in fitting), None)

    def _with_weights(
        self, position: int, mesh: Mesh, free_gib: float, home: Placed, below_s: float
    ) -> tuple[float, Placed] | None:
        """The quickest layout, with the time that it takes to get its weights."""
        best, least_s = None, self.iteration.least_s[position] + 2 * self.iteration.load_s(home)
        for one in self._layouts(position, mesh):
            if one.cost.run_s + least_s >= below_s:
                break
            if (one.cost.total_gib <= free_gib or one.shards == home.shards) and not self._is_barred(
                position, one, home
            ):
                charge = self.iteration.charge(position, one, home)
                if charge.active_gib <= free_gib and charge.time_s < below_s:
                    below_s, best = charge.time_s, one
        return None if best is None else (below_s, best)

    def _is_barred(self, position: int, one: Placed, home: Placed) -> bool:
        if not self._scores_at_home or self.iteration.works[position].call.does != "score":
            return False
        return any(one.layout[key] != home.layout[key] for key in ("tp", "pp", "ep", "cp", "sp"))

    def _layouts(self, position: int, mesh: Mesh) -> list[Placed]:
        if (position, mesh) not in self._visits:
            own = (one._replace(mesh=mesh) for one in self._options[position].get(mesh.gpus, ()))
            self._visits[position, mesh] = [one for one in own if self._takes(position, one)]
        return self._visits[position, mesh]

    def _ways_to_keep(self, home: int, mesh: Mesh) -> list[Kept]:
        """The quickest first."""
        if (home, mesh) not in self._ways:
            own = self._options[home].get(mesh.gpus, ())
            both = (one._replace(mesh=mesh, offload=flag) for one in own for flag in self._offloads[home])
            charged = ((one, self.iteration.charge(home, one, one)) for one in both if self._takes(home, one))
            ways = [Kept(charge.time_s, one.resident_gib, charge.active_gib, one) for one, charge in charged]
            ways.sort(key=lambda way: way[:3])
            alone, limited = self.iteration.homes.count(home) == 1, self.iteration.host_limit_gib is not None
            self._ways[home, mesh] = _leanest(ways, on_host=limited) if alone else ways
        return self._ways[home, mesh]


def _around_s(position: int, waits: Sequence[Sequence[int]], times_s: Sequence[float]) -> float:
    """The longest chain of calls that passes through one, less its own time."""
    after_s = {position: 0.0}
    for later in range(position + 1, len(waits)):
        if chains_s := [after_s[other] for other in waits[later] if other in after_s]:
            after_s[later] = max(chains_s) + times_s[later]
    return ends_s(waits, times_s)[position] - times_s[position] + max(after_s.values())


def _leanest(ways: Sequence[Kept], *, on_host: bool) -> list[Kept]:
    """Where no other call reads the weights, a slower way is worth trying only if it saves memory."""
    kept: list[Kept] = []
    for way in ways:
        total_gib = way.resident_gib + way.active_gib
        rivals = [other for other in kept if other.placed.host_gib <= way.placed.host_gib] if on_host else kept
        if not any(o.resident_gib <= way.resident_gib and o.resident_gib + o.active_gib <= total_gib for o in rivals):
            kept.append(way)
    return kept
