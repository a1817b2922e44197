"""How many GPUs a plan is for when none are given, and the least change that would make something fit."""

import math
from collections.abc import Iterator

from runner.core.overrides import format_overrides
from runner.core.spec import DEGREES, WORKLOAD_KEYS
from runner.estimate.setting import capacity_gib
from runner.planning.measuring import briefly
from runner.planning.search import Search, limited_figure, node_gpus, search
from runner.planning.space import MOST_GPUS, SearchSpace

MOST_GROWTH = 4096
"""No cluster is tried that is more than so many times the first."""
_THRIFTY = {"micro_batch": 1, "recompute": "full", "vpp": 1}
"""If any layout fits, one with these does. Holding them only makes the question quicker."""


def sized(space: SearchSpace) -> SearchSpace:
    """With `gpus` and the global batch decided: unless given, one node, or the fewest more on which it fits well.

    More GPUs come before memory savers, which cost time. Generation keeps `gpus` open: its search sizes a replica.
    """
    if "gpus" in space.fixed:
        return space.on(space.fixed["gpus"])
    if space.in_flight_key:
        return space
    fewest = space.fewest_gpus()
    if space.fixed.keys() >= {"tp", "pp", "dp"} or space.held.keys() >= set(DEGREES):
        return space.on(fewest)
    first = fewest if space.spec.device == "cpu" and fewest > 1 else math.lcm(node_gpus(space), fewest)
    return space.on(fewest_that_fit(space, first, savers=False) or first)


def fewest_that_fit(space: SearchSpace, first: int, *, savers: bool | None = None) -> int | None:
    """The first count, from `first` up, on which some layout is safe."""
    if space.spec.device == "cpu":
        return None
    thrifty = {key: value for key, value in _THRIFTY.items() if key in WORKLOAD_KEYS[space.spec.workload]}
    lean = space.holding(**thrifty | space.held)
    counts = growing_counts(space, first)
    return next((gpus for gpus in counts if len(search(lean.on(gpus), savers=savers).safe)), None)


def growing_counts(space: SearchSpace, first: int) -> Iterator[int]:
    """Powers of two inside a node; then whole nodes, in powers of two and three times those."""
    node, fewest = node_gpus(space), space.fewest_gpus()
    inside = (1 << power for power in range(node.bit_length()))
    nodes = (node * factor << power for power in range(21) for factor in (1, 3))
    counts = {math.lcm(count, fewest) for count in (*inside, *nodes)}
    return (count for count in sorted(counts) if first <= count <= min(MOST_GROWTH * first, MOST_GPUS))


def suggestions(found: Search) -> list[str]:
    """For a search with no safe layout: how near it came, and each single change that would give one."""
    space, sentences = found.space, []
    if len(found.slow) and not len(found.tight):
        slow = found.slow
        ttft_s, tpot_s = (limited_figure(slow.estimate, metric).min() for metric in ("ttft_s", "tpot_s"))
        rate = (slow.layouts.gpus / slow.gpu_s_per_token / slow.layouts.output_len).max()
        sentences.append(
            f"Of the layouts that fit, the quickest first token takes {ttft_s:.3g} s, "
            f"the quickest later token {tpot_s:.3g} s, and the most requests a second are {rate:.3g}."
        )
    elif not len(found.tight):
        layout, need_gib = found.leanest.layout(0), found.leanest.estimate.device_gib[0]
        keys = " ".join(format_overrides(briefly(space, layout, space.spec.engine.name)))
        has_gib = capacity_gib(found.leanest.setting, layout["gpus"])
        sentences.append(f"The leanest layout needs {need_gib:,.1f} GiB on a GPU that has {has_gib:,.1f}: {keys}")
    gpus = space.fixed.get("gpus")
    if not len(found.slow) and (enough := fewest_that_fit(space, gpus + 1 if gpus else node_gpus(space))):
        sentences.append(f"The fewest GPUs on which it fits with room to spare: gpus={enough}")
    for key, given in zip(space.fixed, format_overrides(space.fixed), strict=True):
        if key not in ("gpus", "global_batch") and len(search(space.holding(**{key: None})).safe):
            sentences.append(f"A layout would do if {given} were left out.")
    return sentences


def without_savers(found: Search) -> list[str]:
    """For a search whose safe layouts all need a memory saver: the GPUs that would do without."""
    gpus, savers = found.space.fixed.get("gpus"), " or ".join(found.savers)
    enough = gpus and fewest_that_fit(found.space, gpus + 1, savers=False)
    return [f"The fewest GPUs on which it fits well without {savers}: gpus={enough}"] * bool(enough)
