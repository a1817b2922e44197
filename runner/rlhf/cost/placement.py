"""The placement that a spec gives: its open keys filled in, its rules checked, and each call costed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from runner.core.errors import BadInput
from runner.core.layout import COMMON_RULES, enforce
from runner.core.rlhf import PLACEMENT_KEYS
from runner.core.rule import Rule
from runner.core.spec import DEGREES, PLACED_KEYS, PLACED_KNOBS, PLAIN_LAYOUT, RunSpec
from runner.estimate.generation_memory import server_context_bytes
from runner.estimate.layouts import Layouts
from runner.estimate.values import GIB
from runner.rlhf.cost.calls import CallWork, Cost
from runner.rlhf.cost.iteration import USABLE_SHARE, Iteration, Placed, expert_ranks, resident_gib
from runner.rlhf.cost.moves import Mesh, Shards

MOST_GPUS = 16_384
_REPLICA = tuple(key for key in DEGREES if key != "dp")
_SWITCHES = tuple(knob.name for knob in PLACED_KNOBS if knob.role == "software")


def given_placement(iteration: Iteration) -> list[Placed]:
    """A key that a call lacks is the top-level one; a scoring call takes it from its role's last call first."""
    spec, placed = iteration.spec, dict[int, Placed]()
    refuse_too_many(spec.gpus)
    top = {key: getattr(spec, key) for key in PLACED_KEYS}
    top["optimizer_offload"] = bool(getattr(spec.engine, "optimizer_offload", False))
    if memory_share := getattr(spec.engine, "memory_share", None):
        top["memory_share"] = memory_share
    # Generation comes last, since by default it takes the memory that the others leave.
    kinds = ("train", "score", "generate")
    for position, work in sorted(enumerate(iteration.works), key=lambda pair: kinds.index(pair[1].call.does)):
        call, home = work.call, iteration.works[iteration.homes[position]].call
        explicit = given_keys(spec, call.name)
        keys = top | (given_keys(spec, home.name) if call.does == "score" else {}) | explicit
        first_gpu = keys.get("first_gpu", 0)
        mesh = Mesh(first_gpu, keys.get("gpus", max(spec.gpus - first_gpu, 1)))
        refuse_misplaced(spec, call.name, mesh)
        if call.does == "generate":
            others = [placed[other] for other in set(iteration.homes) if other in placed]
            free = USABLE_SHARE - resident_gib(mesh, others) / iteration.capacity_gib
            context_gib = server_context_bytes(work.setting, keys["tp"], keys["pp"], keys["ep"]) / GIB
            free -= (1 - work.setting.device.cpu) * context_gib / iteration.capacity_gib  # it lies outside the share
            keys.setdefault("memory_share", max(math.floor(100 * free + 1e-6) / 100, 0.01))
        layout = {key: keys[key] for key in PLACEMENT_KEYS[call.does] if key not in Mesh._fields}
        placed[position] = _costed(work, mesh, layout)._replace(offload=bool(explicit.get("offload")))
    return [placed[position] for position in range(len(placed))]


def given_keys(spec: RunSpec, call: str) -> dict[str, Any]:
    place = (spec.placement or {}).get(call)
    return place.given() if place else {}


def refuse_too_many(gpus: int) -> None:
    if gpus > MOST_GPUS:
        raise BadInput(f"workload=rlhf takes at most {MOST_GPUS:,} GPUs, and gpus={gpus}.")


def is_aligned(mesh: Mesh, node_gpus: int, all_gpus: int) -> bool:
    """The cost model counts a mesh's links from the start of a node."""
    inside = mesh.first_gpu // node_gpus == (mesh.end - 1) // node_gpus
    return inside or (mesh.first_gpu % node_gpus == 0 and (mesh.end % node_gpus == 0 or mesh.end == all_gpus))


def refuse_misplaced(spec: RunSpec, call: str, mesh: Mesh) -> None:
    assert spec.hardware
    where = f"placement.{call} has GPUs {mesh.first_gpu} to {mesh.end - 1}"
    if mesh.end > spec.gpus:
        raise BadInput(f"{where}, and there are gpus={spec.gpus}. Lower its first_gpu or gpus, or raise gpus.")
    if not is_aligned(mesh, node := spec.hardware.gpus_per_node, spec.gpus):
        raise BadInput(f"{where}. A mesh lies inside one node or is whole nodes: use multiples of {node}.")


def call_spec(work: CallWork, gpus: int, layout: dict[str, Any], rules: Sequence[Rule] = COMMON_RULES) -> RunSpec:
    """The call as a run of its own. Raises BadInput for a layout that is not valid."""
    values = PLAIN_LAYOUT | {key: value for key, value in layout.items() if key in PLACED_KEYS}
    replica = math.prod(values[key] for key in _REPLICA)
    try:
        if gpus % replica:
            raise BadInput(f"gpus={gpus} is not a multiple of {' * '.join(_REPLICA)}, which is {replica}.")
        spec = work.spec.model_copy(update=values | {"gpus": gpus, "dp": gpus // replica})
        enforce(rules, spec)
    except BadInput as error:
        batch = " Here global_batch is the sequences of one step." * ("global_batch" in str(error))
        raise BadInput(f"In placement.{work.call.name}: {error}{batch}") from None
    return spec


def call_layouts(spec: RunSpec, layout: Mapping[str, Any]) -> Layouts:
    """Of a `call_spec`, with the switches that its placement chooses."""
    return Layouts.of(spec, **{name: layout.get(name, False) for name in _SWITCHES})


def _costed(work: CallWork, mesh: Mesh, layout: dict[str, Any]) -> Placed:
    if "sequence_parallel" in layout:
        layout["sequence_parallel"] &= layout["tp"] > 1
    # Below stage 3, ZeRO has nothing to shard in a forward pass, so a framework need not have that stage.
    unsharded = {"zero": 0} if work.call.does == "score" and layout["zero"] < 3 else {}
    spec = call_spec(work, mesh.gpus, layout | unsharded, work.rules)
    layouts = call_layouts(spec, layout)
    cost = work.cost(layouts, layout.get("memory_share", 1.0))
    shards = Shards(layout["tp"], layout["pp"], int(expert_ranks(work, layouts)), layout.get("zero") == 3)
    return Placed(mesh, layout, shards, Cost(*map(float, cost)))
