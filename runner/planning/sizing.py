"""How many GPUs a plan is for when none are given, and the least change that would make something fit."""

import math
from collections.abc import Iterator

from runner.core.spec import WORKLOAD_KEYS
from runner.estimate.setting import capacity_gib
from runner.planning.search import Search, node_gpus, search, token_times_s
from runner.planning.space import MOST_GPUS, SearchSpace

MOST_GROWTH = 4096
"""No cluster is tried that is more than so many times the first."""
_THRIFTY = {"micro_batch": 1, "recompute": "full", "vpp": 1}


def sized(space: SearchSpace) -> SearchSpace:
    """With `gpus` and the global batch decided: unless given, one node, or the fewest more on which it fits well.

    Generation keeps `gpus` open, since its search sizes a replica.
    """
    if "gpus" in space.fixed:
        return space.on(space.fixed["gpus"])
    if space.generates:
        return space
    fewest = space.fewest_gpus()
    if all(key in space.fixed for key in ("tp", "pp", "dp")):
        return space.on(fewest)
    first = fewest if space.spec.device == "cpu" and fewest > 1 else math.lcm(node_gpus(space), fewest)
    return space.on(fewest_that_fit(space, first) or first)


def fewest_that_fit(space: SearchSpace, first: int) -> int | None:
    """The first count, from `first` up, on which some layout is safe."""
    if space.spec.device == "cpu":
        return None
    thrifty = {key: value for key, value in _THRIFTY.items() if key in WORKLOAD_KEYS[space.spec.workload]}
    lean = space.holding(**thrifty | dict(space.fixed))
    return next((gpus for gpus in growing_counts(space, first) if len(search(lean.on(gpus)).safe)), None)


def growing_counts(space: SearchSpace, first: int) -> Iterator[int]:
    """Powers of two inside a node; then whole nodes, in powers of two and three times those."""
    node, fewest = node_gpus(space), space.fewest_gpus()
    inside = (1 << power for power in range(node.bit_length()))
    nodes = (node * factor << power for power in range(21) for factor in (1, 3))
    counts = {math.lcm(count, fewest) for count in (*inside, *nodes)}
    return (count for count in sorted(counts) if first <= count <= min(MOST_GROWTH * first, MOST_GPUS))


def ways_out(found: Search) -> list[str]:
    """For a search with no safe layout: how near it came, and each single change that would give one."""
    space, told = found.space, []
    if len(found.slow) and not len(found.tight):
        slow = found.slow
        ttft_s, tpot_s = token_times_s(space, slow.setting, slow.layouts, slow.estimate)
        rate = (slow.layouts.batch / slow.estimate.time_s).max()
        told.append(
            f"Of the layouts that fit, the quickest first token takes {ttft_s.min():.3g} s, "
            f"the quickest later token {tpot_s.min():.3g} s, and the most requests a second are {rate:.3g}."
        )
    elif not len(found.tight):
        layout, need_gib = found.leanest.layout(0), found.leanest.estimate.device_gib[0]
        words = " ".join(f"{key}={str(value).lower()}" for key, value in layout.items() if value not in (1, 0, "none"))
        has_gib = capacity_gib(found.leanest.setting, layout["gpus"])
        told.append(f"The leanest layout needs {need_gib:,.1f} GiB on a GPU that has {has_gib:,.1f}: {words or 'tp=1'}")
    gpus = space.fixed.get("gpus")
    if not len(found.slow) and (enough := fewest_that_fit(space, gpus + 1 if gpus else node_gpus(space))):
        told.append(f"The fewest GPUs on which it fits with room to spare: gpus={enough}")
    for key, value in space.fixed.items():
        if key not in ("gpus", "global_batch") and len(search(space.holding(**{key: None})).safe):
            told.append(f"A layout would do if {key}={str(value).lower()} were left out.")
    return told
