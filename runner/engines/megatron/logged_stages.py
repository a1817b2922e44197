"""How a log's pipeline is split, and the keys that give that split."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from runner.core.model import MOST_LAYERS
from runner.core.spec import RunSpec
from runner.core.stages import BALANCED, Stack, layer_counts
from runner.engines.megatron.arguments import Arguments
from runner.engines.megatron.logged_layers import logged_pattern, stack_stages
from runner.engines.megatron.pipeline import dealt_layers

ENDS = {
    "first_stage_layers": "decoder_first_pipeline_num_layers",
    "last_stage_layers": "decoder_last_pipeline_num_layers",
}
_AS_LAYERS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
_AS_LAYERS_KEY = "engine.ends_as_layers"
_LAYOUT = "pipeline_model_parallel_layout"
SPLIT_ARGUMENTS = (*ENDS.values(), *_AS_LAYERS, _LAYOUT)
_LONGEST_LAYOUT = 16 * MOST_LAYERS
_REPEATS = (re.compile(r"\(([^()]+)\)\*(\d{1,4})"), re.compile(r"([a-z|])\*(\d{1,4})"))
_WHOLE = re.compile(r"e[t|]*m*l")
"""The embedding comes first, and the last stage has the multi-token prediction beside the loss."""


def logged_split(args: Arguments, pp: int, vpp: int) -> tuple[int, ...] | None:
    """The layers of each virtual stage. None where they are laid out as no keys could say, or cannot be read."""
    if len(stages := stack_stages(args)) > 1:
        return tuple(map(len, stages)) if len(stages) == pp * vpp else None
    if not args.is_set(_LAYOUT):
        first, last = (args.count(name) or None for name in ENDS.values())
        embedding, loss = map(args.is_set, _AS_LAYERS)
        return dealt_layers(args.count("num_layers"), pp, vpp, first, last, (embedding, loss))
    layout = written_out(args.printed[_LAYOUT])
    counts = tuple(stage.count("t") for stage in layout.split("|"))
    return counts if _WHOLE.fullmatch(layout) and len(counts) == pp * vpp else None


def uneven_arguments(args: Arguments) -> list[str]:
    """Those by which the log splits its pipeline in a way of its own."""
    pattern = logged_pattern(args) if len(stack_stages(args)) > 1 else None
    return [*filter(args.is_set, SPLIT_ARGUMENTS), *filter(None, [pattern])]


def end_layers(counts: tuple[int, ...], pp: int) -> dict[str, int]:
    """Those of the first and the last rank, by their keys."""
    return {key: sum(counts[rank::pp]) for key, rank in zip(ENDS, (0, pp - 1), strict=True)}


def keys_of_split(args: Arguments, spec: RunSpec, typed: Collection[str]) -> dict[str, Any] | None:
    """The fewest dotted keys that give the log's split, with those that it or the user named. None if none do."""
    counts = logged_split(args, spec.pp, spec.vpp)
    if counts is None or sum(counts) != spec.arch.layers:
        return None
    if spec.pp == 1:
        return {}
    ends, stack = end_layers(counts, spec.pp), Stack.of(spec)
    named = {key for key, name in ENDS.items() if key in typed or args.count(name)}
    first, last = ENDS
    for more in ((), (_AS_LAYERS_KEY,), (last,), (first,), (first, last)):
        keys = {key: ends.get(key, True) for key in sorted(named.union(more))}
        tried = replace(stack, ends_as_layers=stack.ends_as_layers or _AS_LAYERS_KEY in keys)
        given = [keys.get(key, BALANCED) for key in ENDS]
        if (
            not (tried.ends_as_layers and keys.keys() & ENDS)
            and layer_counts(tried, spec.pp, spec.vpp, *given) == counts
        ):
            return keys
    return None


def written_out(layout: str) -> str:
    """A letter for each part, with `|` between stages. It was a string as in Et*3|(tt|)*2,mL, or lists of names."""
    layout = layout[:_LONGEST_LAYOUT].lower()
    if layout.startswith("["):
        letters = {"embedding": "e", "decoder": "t", "mtp": "m", "loss": "l"}
        stages = re.split(r"\],\s?\[", layout)
        return "|".join("".join(letters.get(name, "?") for name in re.findall("[a-z]+", stage)) for stage in stages)
    layout = re.sub(r"[,'\"\s]", "", layout)
    for repeat in _REPEATS:
        if sum(len(part) * int(times) for part, times in repeat.findall(layout)) > _LONGEST_LAYOUT:
            return ""
        layout = repeat.sub(lambda found: found[1] * int(found[2]), layout)
    return layout
