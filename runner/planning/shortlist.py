"""The few layouts of a ranking that are worth showing."""

import numpy as np

from runner.planning.search import SPLIT, Ranked

NEAR_SHARE = 0.05
MOST_VARIANTS = 40
LEAST_GAIN = 0.02
"""A point is on the Pareto front only if it gives this much more throughput than the quicker one before it."""


def distinct(ranked: Ranked, count: int) -> list[int]:
    """Positions of the best layout of each way to split the model, so that variants of one do not fill the top.

    A layout that only cuts the sequence finer than a faster one is a variant too. Variants fill what places are left.
    """
    layouts = ranked.layouts
    splits = np.broadcast_arrays(layouts.cp * layouts.sp, *(getattr(layouts, key) for key in SPLIT))
    seen: dict[tuple[int, ...], set[int]] = {}
    new, finer, same = list[int](), list[int](), list[int]()
    for position, (context, *split) in enumerate(zip(*(column.tolist() for column in splits), strict=True)):
        contexts = seen.setdefault(tuple(split), set())
        (same if context in contexts else finer if context > min(contexts, default=context) else new).append(position)
        contexts.add(context)
        if len(new) == count:
            break
    return sorted([*new, *finer, *same][:count])


def near_variants(ranked: Ranked, position: int) -> list[int]:
    """Positions of the layouts that split the model as this one does, and are hardly slower. It comes first."""
    layouts, costs = ranked.layouts, ranked.gpu_s_per_token
    columns = np.broadcast_arrays(layouts.gpus, layouts.dp, *(getattr(layouts, key) for key in SPLIT))
    alike = [column == column[position] for column in columns]
    near = np.logical_and.reduce([*alike, costs <= costs[position] * (1 + NEAR_SHARE)])
    return [position + int(step) for step in np.flatnonzero(near[position:])[:MOST_VARIANTS]]


def pareto_front(ranked: Ranked) -> list[int]:
    """Positions, quickest first, of the layouts that none beats on both latency and throughput for each GPU."""
    costs, positions = ranked.gpu_s_per_token, list[int]()
    for position in np.lexsort((costs, ranked.estimate.time_s)).tolist():
        if not positions or position == 0 or costs[position] * (1 + LEAST_GAIN) < costs[positions[-1]]:
            positions.append(position)
    return positions
