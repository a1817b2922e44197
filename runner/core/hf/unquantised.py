"""Which of a model's matrices a quantised checkpoint leaves in 16 bits, from the names of modules in its config."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from runner.core.architecture import Architecture
from runner.core.block import LAYER_SLOTS
from runner.core.model import Model
from runner.core.quantisation import Modules, Scheme

Matrix = tuple[int, str]
"""A layer's number, and the name of a Weight in it."""
_STACKS = (
    "model.layers",
    "model.language_model.layers",
    "language_model.model.layers",
    "backbone.layers",
    "transformer.h",
)
_LAYER = re.compile(r"(?:.*?[.*])??(?:layers|h)\.(\d{1,6}|\*)(?:\.|(?=\*)|$)(.*)")
_LATER_EXPERT = re.compile(r"(?<=experts\.)[1-9]\d*")
_OUTSIDE = re.compile(r"vis|modal|projector|mlp1|audio|\bmtp")
"""Parts beside the decoder, whose layers have the same names as its own."""
_SLIGHT = re.compile(
    r"lm_head|\boutput\b|embed|\bw[tp]e\b|norm|\bln_|\bgate\b|router|expert_gate|conv|bias|sinks|rotary|A_log|\.D$"
    r"|in_proj_(a|b|ba)\b|kv_a_proj|(weights|indexers|eh)_proj|shared_head|linear_attn\W*$|mamba\W*$"
)
"""What is never quantised, is too small to count, or is not in the model at all."""
_MAY_BACKTRACK = re.compile(r"\)[*+{]|(?:[*+{][^*+{]*){6}")
"""A config comes from a stranger, and such an expression could take years to match."""
_LONGEST_PATTERN = 1000


class Names(NamedTuple):
    """What the families of transformers call a Weight, as paths within a layer."""

    own: tuple[str, ...]
    joined: tuple[str, ...] = ()
    """A server multiplies these with the former as one matrix, so they have to share its format."""
    whole: tuple[str, ...] = ()
    """That one matrix, where a checkpoint has it so."""


class Unquantised(NamedTuple):
    matrices: frozenset[Matrix]
    unread: Modules | None
    """An entry that names no known module, or only a part of a matrix."""


class _Family(NamedTuple):
    """All of a model that decides its modules' names."""

    recurrence: str
    one_block_layers: bool
    experts_beside_mlp: bool


def layer_matrices(architecture: Architecture) -> dict[Matrix, float]:
    """Those that a narrow precision applies to, with their counts of weights."""
    sizes: dict[Matrix, float] = {}
    layers = (run.blocks for run in architecture.runs if run.blocks[0].slot in LAYER_SLOTS for _ in range(run.repeats))
    for layer, blocks in enumerate(layers):
        for weight in (weight for block in blocks for weight in block.weights):
            if weight.gemms and weight.name != "router":
                sizes[layer, weight.name] = sizes.get((layer, weight.name), 0.0) + weight.copies * weight.size
    return sizes


def is_routed(matrix: Matrix) -> bool:
    return matrix[1].startswith("expert_")


def module_names(arch: Model) -> dict[str, Names]:
    return _names(_family(arch))


def unquantised(arch: Model, scheme: Scheme) -> Unquantised:
    if not (scheme.exempt or scheme.targets):
        return Unquantised(frozenset(), None)
    config = arch.hf_config or {}
    # An entry may be for the layer of multi-token prediction, or for one that `arch.layers` has cut off.
    depth = max(arch.layers, (config.get("text_config") or config).get("num_hidden_layers") or 0) + 1
    return _unquantised(arch.architecture, _family(arch), depth, scheme)


def _family(arch: Model) -> _Family:
    recurrence = "linear_attn" if arch.delta_net else "mamba mixer" if arch.mamba else ""
    return _Family(recurrence, "_" in arch.mixer_letters, arch.family.startswith("gemma4"))


@lru_cache(maxsize=16)
def _names(family: _Family) -> dict[str, Names]:
    def under(parents: str, *children: str) -> Names:
        return Names(*(tuple(map(".".join, product(parents.split(), names.split()))) for names in children))

    alone = " mixer" * family.one_block_layers
    attention, mlp = f"self_attn attn attention self_attention{alone}", f"mlp feed_forward{alone}"
    mixtures = f"{mlp} block_sparse_moe".split()
    experts = " ".join(f"{parent}.experts" for parent in mixtures)
    shared = " ".join(f"{parent}.shared_expert{plural}" for parent in mixtures for plural in ("", "s"))
    if family.experts_beside_mlp:
        experts, shared = "experts moe.experts", "mlp"
    first, later = (" ".join(f"{parent}.{number}" for parent in experts.split()) for number in (0, 1))
    up, gate, down = "up_proj w3 c_fc fc1 dense_h_to_4h", "gate_proj w1", "down_proj w2 c_proj fc2 dense_4h_to_h"
    return {
        "qkv": under(attention, "q_proj q_a_proj", "k_proj v_proj", "qkv_proj query_key_value c_attn fused_qkv_a_proj"),
        "q_up": under(attention, "q_b_proj"),
        "kv_up": under(attention, "kv_b_proj"),
        "attention_gate": under(attention, "q_proj g_proj"),
        "attention_out": under(attention, "o_proj dense c_proj" + " out_proj" * (not family.recurrence)),
        "index_queries": under(attention, "indexer.wq_b"),
        "index_keys": under(attention, "indexer.wk indexer.wk_weights_proj"),
        "scan_in": under(family.recurrence, "in_proj in_proj_qkv", "in_proj_z", "in_proj_qkvz"),
        "selection": under(family.recurrence, "x_proj"),
        "step_size": under(family.recurrence, "dt_proj"),
        "scan_out": under(family.recurrence, "out_proj"),
        "mlp_up": under(mlp, up, gate, "gate_up_proj"),
        "mlp_down": under(mlp, down),
        "shared_up": under(shared, up, gate, "gate_up_proj"),
        "shared_down": under(shared, down),
        "expert_up": Names(
            under(first, up).own,
            under(first, gate).own + under(later, f"{up} {gate}").own,
            under(experts, "gate_up_proj").own,
        ),
        "expert_down": Names(under(first, down).own, under(later, down).own, under(experts, "down_proj").own),
        "latent_in": under(mlp, "fc1_latent_proj"),
        "latent_out": under(mlp, "fc2_latent_proj"),
        "layer_gate": Names(("per_layer_input_gate",)),
        "layer_out": Names(("per_layer_projection",)),
    }


@lru_cache(maxsize=64)
def _unquantised(architecture: Architecture, family: _Family, depth: int, scheme: Scheme) -> Unquantised:
    matrices = layer_matrices(architecture).keys()
    exempt, unread = _listed(scheme.exempt, matrices, family, depth)
    if not scheme.targets:
        return Unquantised(exempt, unread)
    targets, unread_target = _listed(scheme.targets, matrices, family, depth)
    return Unquantised(exempt | (matrices - targets), unread or unread_target)


def _listed(
    entries: Iterable[Modules], matrices: Iterable[Matrix], family: _Family, depth: int
) -> tuple[frozenset[Matrix], Modules | None]:
    naming: dict[tuple[int, str], Modules] = {}
    unread = None
    for entry in entries:
        found = None if _is_risky(entry.pattern) else dict.fromkeys(_modules(entry.pattern, family, depth), entry)
        naming |= found or {}
        if found is None or not (found or _OUTSIDE.search(entry.pattern) or _SLIGHT.search(entry.pattern)):
            unread = unread or entry
    listed, names = set(), _names(family)
    for layer, name in matrices:
        own, joined, whole = (
            next((naming[layer, path] for path in paths if (layer, path) in naming), None)
            for paths in names.get(name, Names(()))
        )
        if own or (whole and not joined):
            listed.add((layer, name))
        elif joined:
            unread = unread or joined
    return frozenset(listed), unread


def _is_risky(pattern: str) -> bool:
    return len(pattern) > _LONGEST_PATTERN or bool(_MAY_BACKTRACK.search(pattern))


def _modules(pattern: str, family: _Family, depth: int) -> Iterator[tuple[int, str]]:
    """The layers and paths that an entry names, itself or as a module above them."""
    if pattern.startswith("re:"):
        try:
            matches = re.compile(pattern[3:]).match
        except re.error:
            return
        for layer, path in product(range(depth), _paths(family)):
            if any(matches(f"{stack}.{layer}.{path}") for stack in _STACKS):
                yield layer, path
    elif not _OUTSIDE.search(pattern):
        pattern = _LATER_EXPERT.sub("1", pattern.removesuffix(".weight").strip("."))
        number, rest = placed.groups() if (placed := _LAYER.fullmatch(pattern)) else ("*", pattern)
        layers = range(depth) if number == "*" else [int(number)]
        yield from product(layers, _paths_like(rest, family, from_the_layer=bool(placed)))


@lru_cache(maxsize=16)
def _paths(family: _Family) -> tuple[str, ...]:
    return tuple({path: None for names in _names(family).values() for paths in names for path in paths})


@lru_cache(maxsize=1024)
def _paths_like(glob: str, family: _Family, *, from_the_layer: bool) -> tuple[str, ...]:
    """A name stands for whole parts of a path, so that `mlp.gate` is not `mlp.gate_proj`."""
    parts = ".*".join(map(re.escape, f".{glob}.".split("*"))) if glob else ""
    expression = re.compile(parts.removeprefix(r"\." if glob.startswith("*") else ""))
    found = expression.match if from_the_layer else expression.search
    return tuple(path for path in _paths(family) if found(f".{path}."))
