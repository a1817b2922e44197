"""How many GPUs a plan is for when none are given, and the least change that would make something fit."""

import math
from collections.abc import Iterator, Sequence

from runner.core.overrides import format_overrides
from runner.core.spec import DEGREES, WORKLOAD_KEYS
from runner.estimate.setting import capacity_gib
from runner.planning.measuring import own_keys
from runner.planning.search import Search, fits_the_host, has_safe, node_gpus
from runner.planning.space import MOST_GPUS, SearchSpace

MOST_GROWTH = 4096
"""No cluster is tried that is more than so many times the first."""
_THRIFTY = {"micro_batch": 1, "recompute": "full", "vpp": 1}
"""If any layout fits, one with these does. Holding them only makes the question quicker."""


def sized(space: SearchSpace) -> SearchSpace:
    """With `gpus` and the global batch decided: unless given, one node, or the fewest more on which it fits well.

    More GPUs come before offload, which costs time. Generation keeps `gpus` open: its search sizes a replica.
    """
    return sized_alike([space])[0]


def sized_alike(spaces: Sequence[SearchSpace]) -> list[SearchSpace]:
    """The same work under several engines, each on the GPUs that the thriftiest of them needs."""
    space = spaces[0]
    if space.in_flight_key and "gpus" not in space.fixed:
        return list(spaces)
    gpus = space.fixed.get("gpus") or space.fewest_gpus()
    if "gpus" not in space.fixed and not all(map(_has_its_degrees, spaces)):
        first = gpus if space.spec.device == "cpu" and gpus > 1 else math.lcm(node_gpus(space), gpus)
        gpus = fewest_that_fit(spaces, first, savers=False) or first
    return [each.on(gpus) for each in spaces]


def _has_its_degrees(space: SearchSpace) -> bool:
    return space.fixed.keys() >= {"tp", "pp", "dp"} or space.held.keys() >= set(DEGREES)


def fewest_that_fit(spaces: Sequence[SearchSpace], first: int, *, savers: bool = True) -> int | None:
    """The first count, from `first` up, on which some layout of any of them is safe."""
    if spaces[0].spec.device == "cpu":
        return None
    thrifty = {key: value for key, value in _THRIFTY.items() if key in WORKLOAD_KEYS[spaces[0].spec.workload]}
    lean = [space.holding(**thrifty | space.held) for space in spaces]
    counts = growing_counts(spaces[0], first)
    return next((gpus for gpus in counts if any(has_safe(space.on(gpus), savers=savers) for space in lean)), None)


def growing_counts(space: SearchSpace, first: int, most_growth: float = MOST_GROWTH) -> Iterator[int]:
    """Powers of two inside a node; then whole nodes, in powers of two and three times those."""
    node, fewest = node_gpus(space), space.fewest_gpus()
    inside = (1 << power for power in range(node.bit_length()))
    nodes = (node * factor << power for power in range(21) for factor in (1, 3))
    counts = {math.lcm(count, fewest) for count in (*inside, *nodes)}
    return (count for count in sorted(counts) if first <= count <= min(most_growth * first, MOST_GPUS))


def suggestions(found: Search, *rivals: Search) -> list[str]:
    """For searches with no safe layout: how near the first came, and each single change that would give any one."""
    space, sentences = found.space, []
    spaces = [one.space for one in (found, *rivals)]
    if len(found.slow) and not len(found.tight):
        slow = found.slow
        ttft_s, tpot_s = (slow.estimate.metrics[metric].min() for metric in ("ttft_s", "tpot_s"))
        rate = (slow.layouts.gpus / slow.gpu_s_per_token / slow.layouts.output_len).max()
        sentences.append(
            f"Of the layouts that fit, the quickest first token takes {ttft_s:.3g} s, "
            f"the quickest later token {tpot_s:.3g} s, and the most requests a second are {rate:.3g}."
        )
    elif not len(found.tight):
        layout, need_gib = found.leanest.layout(0), found.leanest.estimate.device_gib[0]
        keys = " ".join(format_overrides(own_keys(space, layout)))
        has_gib = capacity_gib(found.leanest.setting, layout["gpus"])
        needs = f"{need_gib:,.1f} GiB on a GPU that has {has_gib:,.1f}"
        if not fits_the_host(found.leanest.estimate)[0]:
            needs += f", and {found.leanest.estimate.host_gib[0]:,.0f} GiB of a host, which is more than it may have"
        sentences.append(f"The leanest layout needs {needs} ({keys}).")
    gpus = space.fixed.get("gpus")
    if not len(found.slow) and (enough := fewest_that_fit(spaces, gpus + 1 if gpus else node_gpus(space))):
        sentences.append(f"The fewest GPUs on which it fits with room to spare: gpus={enough}.")
    for key, given in zip(space.fixed, format_overrides(space.fixed), strict=True):
        if key not in ("gpus", "global_batch") and any(has_safe(one.holding(**{key: None})) for one in spaces):
            sentences.append(f"A layout would do if {given} were left out.")
    return sentences


def without_savers(found: Search, *rivals: Search) -> list[str]:
    """For a search whose safe layouts all need a memory saver: the GPUs that would do without."""
    gpus, spaces = found.space.fixed.get("gpus"), [one.space for one in (found, *rivals)]
    enough = gpus and found.savers and fewest_that_fit(spaces, gpus + 1, savers=False)
    return [f"The fewest GPUs on which it fits well without {savers_words(found, 'or')}: gpus={enough}."] * bool(enough)


def savers_words(found: Search, joint: str) -> str:
    return "offload" + f" {joint} tiles" * ("engine.tiled_mlp" in found.savers)
