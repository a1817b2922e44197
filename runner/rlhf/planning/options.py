"""The ways in which each call could run on each number of GPUs, less those that another beats in every respect."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.core.knobs import divisors
from runner.core.layout import COMMON_RULES
from runner.core.rlhf import PLACEMENT_KEYS
from runner.engines.base import load_engine
from runner.estimate.layouts import Layouts
from runner.planning.candidates import joined, valid_layouts
from runner.rlhf.cost.calls import Cost, Work
from runner.rlhf.cost.iteration import Placed, expert_ranks
from runner.rlhf.cost.moves import Mesh, Shards

MEMORY_SHARES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
USUAL = {"vpp": 1, "sp": 1, "zero": 1}
"""Held unless given, as RLHF trainers built on Megatron hold them."""
_SPLIT = ("tp", "pp", "ep", "cp")


def options(work: Work, fixed: Mapping[str, Any], sizes: Sequence[int], usable_gib: float) -> dict[int, list[Placed]]:
    """For each size, the quickest first, on a mesh that starts at GPU 0. Each fits a GPU that holds nothing else."""
    found: dict[int, list[Placed]] = {size: [] for size in sizes}
    if (varied := variants(work, fixed, sizes)) is None:
        return found
    layouts, switches = varied
    cost = Cost(*np.broadcast_arrays(*work.cost(layouts, **switches)))
    keys = [key for key in PLACEMENT_KEYS[work.call.does] if key not in Mesh._fields]
    values = {key: switches[key] if key in switches else getattr(layouts, key) for key in keys}
    columns = dict(zip(keys, np.broadcast_arrays(*values.values(), cost.run_s), strict=False))
    groups = np.column_stack(np.broadcast_arrays(layouts.gpus, *(getattr(layouts, key) for key in _SPLIT)))
    ranks = np.broadcast_to(expert_ranks(work, layouts), len(layouts))
    for row in _unbeaten(groups, cost, usable_gib):
        layout, gpus = {key: column[row].item() for key, column in columns.items()}, int(groups[row, 0])
        shards = Shards(layout["tp"], layout["pp"], int(ranks[row]), layout.get("zero") == 3)
        found[gpus].append(Placed(Mesh(0, gpus), layout, shards, Cost(*(float(figure[row]) for figure in cost))))
    return found


def split_of(one: Placed) -> tuple[int, ...]:
    return tuple(one.layout.get(key, 1) for key in _SPLIT)


def variants(work: Work, fixed: Mapping[str, Any], sizes: Sequence[int]) -> tuple[Layouts, dict[str, Any]] | None:
    """Every valid layout, once with each value of the call's switch, and that switch. None if there is none."""
    does = work.call.does
    held = {key: value for key, value in fixed.items() if key in (*PLACEMENT_KEYS[does], "dp") and key != "gpus"}
    if not (blocks := list((_servers if does == "generate" else _passes)(work, held, sizes))):
        return None
    layouts = joined(blocks)
    switch = {"generate": ("memory_share", MEMORY_SHARES), "train": ("optimizer_offload", (False, True))}.get(does)
    if switch is None:
        return layouts, {}
    key, values = switch[0], [held[switch[0]]] if switch[0] in held else switch[1]
    return joined([layouts] * len(values)), {key: np.repeat(values, len(layouts))}


def _passes(work: Work, held: Mapping[str, Any], sizes: Sequence[int]) -> Iterator[Layouts]:
    scores = work.call.does == "score"
    fixed = USUAL | ({"zero": 0} if scores else {}) | dict(held) | {"global_batch": work.spec.global_batch}
    if scores and fixed["zero"] != 3:
        fixed["zero"] = 0
    fixed["sequence_parallel"] = held.get("sequence_parallel", True)
    for layouts in valid_layouts(work.spec, fixed, sizes, COMMON_RULES, Counter()):
        kept = layouts.replace(sequence_parallel=layouts.sequence_parallel & (layouts.tp > 1))
        yield kept if "recompute" in held else kept.take(kept.recompute != "selective")


def _servers(work: Work, held: Mapping[str, Any], sizes: Sequence[int]) -> Iterator[Layouts]:
    """A replica that vLLM can run, as often as the mesh holds it."""
    rules = load_engine("vllm").all_rules(work.spec)
    for gpus in sizes:
        replicas = [size for size in divisors(gpus) if held.get("dp", gpus // size) == gpus // size]
        for layouts in valid_layouts(
            work.spec, {**held, "dp": 1, "batch": work.spec.batch}, replicas, rules, Counter()
        ):
            yield layouts.replace(dp=gpus // layouts.gpus)


def _unbeaten(groups: NDArray[Any], cost: Cost, usable_gib: float) -> list[int]:
    """Rows, quickest first, that fit and that no quicker row of their group equals in all that `charge` reads."""
    state_gib = cost.weights_gib + cost.gradients_gib + cost.optimizer_gib
    beyond_gib = (cost.total_gib - state_gib, cost.total_gib - cost.weights_gib)
    burdens = np.column_stack((cost.total_gib, state_gib, cost.weights_gib, cost.optimizer_gib, *beyond_gib))
    rows = np.flatnonzero(cost.total_gib <= usable_gib)
    rows = rows[np.lexsort((cost.total_gib[rows], cost.run_s[rows], *groups[rows].T))]
    kept = []
    for group in np.split(rows, 1 + np.flatnonzero(np.diff(groups[rows], axis=0).any(axis=1))):
        no_more = (burdens[group, None] <= burdens[group] + 1e-9).all(axis=2)
        kept += group[~np.triu(no_more, 1).any(axis=0)].tolist()
    return sorted(kept, key=cost.run_s.__getitem__)
