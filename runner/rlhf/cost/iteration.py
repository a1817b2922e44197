"""What calls do to one another: the weights that they move, the memory that they share, and who waits for whom."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from runner.core.spec import RunSpec
from runner.estimate.constants import Calibration
from runner.estimate.host_memory import host_limit_gib, node_gib
from runner.estimate.layouts import Layouts
from runner.estimate.step import shard_step
from runner.estimate.values import GIB, Values, maximum
from runner.rlhf.cost.calls import CallWork, Cost
from runner.rlhf.cost.moves import Mesh, Shards, move_s
from runner.rlhf.cost.trainer import sleep_s
from runner.rlhf.cost.weight_sync import WeightSync

USABLE_SHARE = 0.9
"""Of a GPU, for tensors and context. The rest is for the allocator's reserve and the error of the estimate."""


class Placed(NamedTuple):
    """A call with all about it decided."""

    mesh: Mesh
    layout: Mapping[str, Any]
    """The other keys of its placement, but for `offload`."""
    shards: Shards
    cost: Cost
    offload: bool = False

    @property
    def resident_gib(self) -> float:
        """What a role keeps on the GPUs of this, its last call, all through the iteration."""
        cost = self.cost
        return 0.0 if self.offload else float(cost.weights_gib + cost.gradients_gib + cost.optimizer_gib)

    @property
    def host_gib(self) -> float:
        """What each of its ranks keeps on the host: a model that waits there, and state that never leaves."""
        return float(self.cost.offloaded_gib + self.offload * (self.cost.weights_gib + self.cost.optimizer_gib))


class Charge(NamedTuple):
    """What a call takes of its GPUs, in the order in which it does."""

    load_s: float
    """To bring the model from the host, and to wake a server."""
    move_s: float
    run_s: float
    controller_s: float
    offload_s: float
    """To take it back, and to put a server to sleep. Under `asynchronous`, also to send a server its new weights."""
    active_gib: float
    """Beyond what is resident."""

    @property
    def time_s(self) -> float:
        return self.load_s + self.move_s + self.run_s + self.controller_s + self.offload_s


class Iteration:
    def __init__(self, spec: RunSpec, calibration: Calibration | None = None) -> None:
        assert spec.algorithm
        self.spec, calls = spec, spec.algorithm.calls
        self.works = [CallWork.of(spec, call, calibration) for call in calls]
        self.homes = [spec.algorithm.home(call.role) for call in calls]
        """For each call, the one in whose layout its model is kept."""
        positions = {call.name: position for position, call in enumerate(calls)}
        self.inputs = [[positions[name] for name in call.after] for call in calls]
        if spec.asynchronous:  # the samples were generated during the iteration before
            self.inputs = [[other for other in inputs if calls[other].does != "generate"] for inputs in self.inputs]
        self.capacity_gib = self.works[0].capacity_gib
        self.usable_gib = USABLE_SHARE * self.capacity_gib + 1e-9
        setting = self.works[0].setting
        self._host_gib_s = setting.network(setting.device, setting.constants).host_bytes_s / GIB
        self._syncs = {
            position: WeightSync(work.setting, work.spec.arch)
            for position, work in enumerate(self.works)
            if work.call.does == "generate" and self.homes[position] != position
        }
        self.least_s = [work.controller_s for work in self.works]
        """What each call takes beside its run, wherever it is placed."""
        for position, sync in self._syncs.items():
            self.least_s[self.homes[position] if spec.asynchronous else position] += sync.least_s
        self.host_limit_gib = host_limit_gib(setting, spec.gpus)
        self._moves_s: dict[Any, float] = {}
        self.moved_ranks = 0
        """Over the distinct moves worked out so far, by which a search can count its effort."""

    def load_s(self, home: Placed) -> float:
        """Before any other call of a model that waits on the host, and again after it."""
        return float(home.offload * home.cost.weights_gib / self._host_gib_s)

    def charge(self, position: int, placed: Placed, home: Placed) -> Charge:
        """verl copies a model back to the host after each call, changed or not (offload_megatron_model_to_cpu)."""
        cost, waited_s = placed.cost, self.works[position].controller_s
        if position == self.homes[position]:
            load_s = placed.offload * (cost.weights_gib + cost.optimizer_gib) / self._host_gib_s
            after_s = load_s + self._sending_s(position, placed)
            return Charge(load_s, 0.0, cost.run_s, waited_s, after_s, cost.total_gib - placed.resident_gib)
        load_s, moving_s, shared = self.load_s(home), 0.0, False
        if position in self._syncs:
            beside = placed.mesh.overlaps(home.mesh)
            if not (self.spec.asynchronous and beside):  # or else its GPUs have waited for that after training
                moving_s = self._syncs[position].time_s(home.mesh, home.shards, placed.mesh)
            if beside or not self.spec.asynchronous:
                load_s += sleep_s(cost.total_gib)
        elif (placed.mesh, placed.shards) == (home.mesh, home.shards):
            shared = not home.offload
        else:
            moving_s = self._move_s(position, placed, home)
        return Charge(load_s, moving_s, cost.run_s, waited_s, load_s, cost.total_gib - shared * cost.weights_gib)

    def _sending_s(self, position: int, home: Placed) -> float:
        """An asynchronous trainer could have gone on, so the time that it gives to its servers counts."""
        if not self.spec.asynchronous:
            return 0.0
        syncs = [sync for server, sync in self._syncs.items() if self.homes[server] == position]
        return sum(sync.time_s(home.mesh, home.shards, Mesh(0, self.spec.gpus)) for sync in syncs)

    def _move_s(self, position: int, placed: Placed, home: Placed) -> float:
        setting = self.works[position].setting
        domain, sides = int(setting.device.domain), (home.mesh, placed.mesh)
        # Moves are alike wherever their meshes lie, if they lie alike in the domains.
        starts = [mesh.first_gpu // domain * domain for mesh in sides]
        if max(starts) >= min(mesh.end for mesh in sides):
            shifts = [starts[0], starts[1] - (home.mesh.gpus // domain + 2) * domain]
        else:
            shifts = [min(starts)] * 2
        source, target = (Mesh(mesh.first_gpu - shift, mesh.gpus) for mesh, shift in zip(sides, shifts, strict=True))
        if (key := (position, source, home.shards, target, placed.shards)) not in self._moves_s:
            self.moved_ranks += source.gpus + target.gpus
            self._moves_s[key] = move_s(setting, (source, home.shards), (target, placed.shards))
        return self._moves_s[key]

    def offloaded_gib(self, placed: Iterable[Placed]) -> float:
        """On the node that has most."""
        gib = np.zeros(self.spec.gpus)
        for place in placed:
            gib[place.mesh.first_gpu : place.mesh.end] += place.host_gib
        return float(np.add.reduceat(gib, range(0, len(gib), int(self.works[0].setting.device.node_gpus))).max())

    def host_gib(self, placed: Iterable[Placed]) -> float:
        """Of the fullest node. The roles on a GPU share one process."""
        setting = self.works[0].setting
        return float(node_gib(setting, self.spec.gpus, self.offloaded_gib(placed)))

    def host_has_room(self, placed: Iterable[Placed]) -> bool:
        return self.host_limit_gib is None or self.host_gib(placed) <= self.host_limit_gib

    def waits(self, meshes: Sequence[Mesh]) -> list[list[int]]:
        """For each call, the earlier ones that give its inputs or hold any of its GPUs."""
        return [
            [other for other in range(position) if other in inputs or meshes[other].overlaps(meshes[position])]
            for position, inputs in enumerate(self.inputs)
        ]


def ends_s(waits: Sequence[Sequence[int]], times_s: Sequence[float]) -> list[float]:
    """When each call ends, if it starts as soon as it can."""
    ends: list[float] = []
    for earlier, time_s in zip(waits, times_s, strict=True):
        ends.append(max([ends[other] for other in earlier], default=0.0) + time_s)
    return ends


def resident_gib(mesh: Mesh, homes: Sequence[Placed]) -> float:
    """On the fullest GPU of a mesh."""
    held = [(home.mesh, home.resident_gib) for home in homes if home.mesh.overlaps(mesh)]
    edges = {max(other.first_gpu, mesh.first_gpu) for other, _ in held}
    return max((sum(gib for other, gib in held if other.first_gpu <= gpu < other.end) for gpu in edges), default=0.0)


def expert_ranks(work: CallWork, layouts: Layouts) -> Values:
    """Over how many ranks the experts of a layer are cut."""
    if not work.setting.shape.experts:
        return 1
    if work.call.does == "generate":
        return maximum(layouts.ep, layouts.tp)
    return layouts.ep * shard_step(work.setting, layouts.as_floats()).shard.expert_tp
