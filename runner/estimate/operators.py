"""The operators that one rank runs for one micro-batch, with their shapes and bytes."""

from dataclasses import dataclass
from typing import NamedTuple

from runner.estimate.device import Device
from runner.estimate.frameworks import Framework
from runner.estimate.shape import Shape, Tower
from runner.estimate.values import Values, any_, ceil, maximum, minimum, where


class Linear(NamedTuple):
    name: str
    rows: Values
    inputs: Values
    outputs: Values
    groups: Values = 1.0
    """Matrices that one kernel multiplies, each with `rows` rows."""
    quantised: bool = True
    """Whether it is in the run's precision where that is under 16 bits."""
    kernels: Values = 1.0
    """0 for a layout or model that lacks it."""


class Attention(NamedTuple):
    name: str
    sequences: Values
    queries: Values
    """Of each sequence."""
    pairs: Values
    """Of query and key that the mask lets through, in each sequence."""
    square: Values
    """The pairs that unfused attention computes: masked ones too."""
    heads: Values
    kv_heads: Values
    qk_dim: Values
    v_dim: Values
    dropout: Values = 0.0
    kernels: Values = 1.0


class CachedAttention(NamedTuple):
    """One new token of each sequence attends to the KV cache."""

    name: str
    sequences: Values
    keys: Values
    heads: Values
    kv_heads: Values
    cache_width: Values
    """Values cached for a token, over all the rank's heads."""
    kernels: Values = 2.0


class Pointwise(NamedTuple):
    """An operator that is bound by memory; bytes are those read and written."""

    name: str
    forward_bytes: Values
    backward_bytes: Values
    kernels: Values = 1.0


Product = Linear | Attention | CachedAttention
Operator = Product | Pointwise


@dataclass(frozen=True)
class LocalBatch:
    """One rank's part of one forward pass."""

    sequences: Values
    tokens: Values
    """Rows of a linear layer's input."""
    residual_tokens: Values
    """Rows of a norm's input: fewer, with Megatron's sequence parallelism."""
    tp: Values
    sp: Values = 1.0
    ep: Values = 1.0
    expert_tp: Values = 1.0
    """Ranks that split each expert's matrices."""


def local_heads(shape: Shape, tp: Values) -> tuple[Values, Values]:
    """Query and KV heads of a tensor-parallel rank. Past one KV head a rank, each is copied."""
    return shape.heads / tp, maximum(shape.kv_heads / tp, 1.0)


def qkv_width(shape: Shape, tp: Values) -> Values:
    heads, kv_heads = local_heads(shape, tp)
    return heads * shape.head_dim + kv_heads * (shape.head_dim + shape.v_head_dim)


def cache_width(shape: Shape, tp: Values) -> Values:
    """Values that a rank caches for a token in a layer. Latent attention's cache is whole on every rank."""
    per_head = local_heads(shape, tp)[1] * (shape.head_dim + shape.v_head_dim)
    return where(shape.kv_lora_rank, shape.kv_lora_rank + shape.rope_head_dim, per_head)


def dropout(shape: Shape, framework: Framework) -> Values:
    return framework.dropout * (1 - shape.gated_mlp) * (1 - shape.rotary)


def unfused_activation(shape: Shape, framework: Framework) -> Values:
    """Whether the MLP's activation is a product that keeps a factor of its own."""
    return (shape.gated_mlp + shape.quick_gelu) * (1 - framework.fused_activation)


def causal_pairs(shape: Shape, tokens: Values) -> Values:
    """Half the square, less the corner that a window leaves out; a mean over the layers."""
    beyond = maximum(tokens - shape.window, 0.0)
    return (tokens * tokens - shape.window_share * beyond * beyond) / 2


def attention(
    shape: Shape, shard: LocalBatch, queries: Values, pairs: Values, square: Values, drops: Values
) -> Attention:
    """Under Ulysses a rank has whole sequences and a share of the heads, rounded up."""
    heads, kv_heads = local_heads(shape, shard.tp)
    if any_(shard.sp > 1):
        heads, kv_heads = ceil(heads / shard.sp), ceil(kv_heads / shard.sp)
    dims = shape.head_dim, shape.v_head_dim
    return Attention("attention", shard.sequences, queries, pairs, square, heads, kv_heads, *dims, drops)


def around_attention(
    shape: Shape, shard: LocalBatch, device: Device, framework: Framework, drops: Values
) -> list[Operator]:
    """All of a block but attention itself and the MLP."""
    heads, kv_heads = local_heads(shape, shard.tp)
    state_bytes = shard.residual_tokens * (shape.hidden * device.value_bytes)
    qk_bytes = shard.tokens * (heads + kv_heads) * (shape.head_dim * device.value_bytes)
    # An eager RMS norm widens, squares, averages, scales, narrows and weighs, each in a pass of its own.
    eager_norm = shape.rms_norm * (1 - framework.fused_norm)
    norm_passes, norm_kernels = 2 + 16 * eager_norm, 1 + 6 * eager_norm
    # An eager rotation negates, joins, multiplies twice and adds.
    rotated_bytes = qk_bytes * (shape.rotary * where(framework.fused_rotation, 2, 10))
    # Unfused, each of the two sums follows a pass for the bias and one for dropout.
    loose_passes = 2 * (1 - framework.fused_residual) * (shape.mlp_bias + drops)
    operators: list[Operator] = [
        Pointwise(
            "norm",
            state_bytes * (shape.norms * norm_passes),
            state_bytes * (shape.norms * norm_passes * 2),
            shape.norms * norm_kernels,
        ),
        # Two sums forward, and two of gradients backward; dropout adds a mask, and a pass backward.
        Pointwise(
            "residual", state_bytes * (6 + drops + 2 * loose_passes), state_bytes * (6 + 5 * drops), 2.0 + loose_passes
        ),
        # Queries, keys and values are split and laid out for the kernel, and their gradients joined again.
        Pointwise(
            "rotation",
            rotated_bytes,
            rotated_bytes + 3 * qk_bytes,
            shape.rotary * where(framework.fused_rotation, 2, 10),
        ),
        *_to_heads(shape, shard),
        Linear("attention_out", shard.tokens, heads * shape.v_head_dim, shape.hidden),
    ]
    if any_(expands := framework.expands_kv * (kv_heads < heads)):
        # Keys and values are each read once and written for every query head; their gradients are summed back.
        operators.append(Pointwise("expand_kv", 2 * expands * qk_bytes, 2 * expands * qk_bytes, 2.0 * expands))
    if any_(shape.qk_norm):
        normed_bytes = qk_bytes * (shape.qk_norm * norm_passes)
        operators.append(Pointwise("qk_norm", normed_bytes, 2 * normed_bytes, 2 * shape.qk_norm * norm_kernels))
    return operators


def _to_heads(shape: Shape, shard: LocalBatch) -> list[Operator]:
    if not any_(shape.kv_lora_rank):
        return [Linear("qkv", shard.tokens, shape.hidden, qkv_width(shape, shard.tp))]
    # Down to latents and up to the heads. Every rank computes the latents whole.
    latent, ranked, heads = shape.kv_lora_rank > 0, shape.q_lora_rank > 0, shape.heads / shard.tp
    queries = heads * shape.head_dim
    keys_and_values = heads * (shape.head_dim - shape.rope_head_dim + shape.v_head_dim)
    down = where(ranked, shape.q_lora_rank, queries) + shape.kv_lora_rank + shape.rope_head_dim
    return [
        Linear("qkv", shard.tokens, shape.hidden, where(latent, down, qkv_width(shape, shard.tp))),
        Linear("q_up", shard.tokens, maximum(shape.q_lora_rank, 1.0), queries, kernels=1.0 * ranked),
        Linear("kv_up", shard.tokens, maximum(shape.kv_lora_rank, 1.0), keys_and_values, kernels=1.0 * latent),
    ]


def mlp(
    name: str, shape: Shape, rows: Values, width: Values, device: Device, framework: Framework, groups: Values = 1.0
) -> list[Operator]:
    calls = where(framework.grouped_experts, 1.0, groups) * (width > 0)
    unfused = unfused_activation(shape, framework)
    width_bytes = rows * width * (groups * device.value_bytes)
    width, groups = maximum(width, 1.0), where(framework.grouped_experts, groups, 1.0)
    return [
        Linear(f"{name}_up", rows, shape.hidden, width * (1 + shape.gated_mlp), groups, kernels=calls),
        Pointwise(
            f"{name}_activation",
            width_bytes * (2 + shape.gated_mlp + 2 * unfused),
            width_bytes * (3 + 2 * shape.gated_mlp + 4 * unfused),
            calls * (1 + unfused),
        ),
        Linear(f"{name}_down", rows, width, shape.hidden, groups, kernels=calls),
    ]


def dense_mlp(shape: Shape, shard: LocalBatch, device: Device, framework: Framework) -> list[Operator]:
    return mlp("mlp", shape, shard.tokens, shape.ffn_hidden / shard.tp, device, framework)


def routed_rows(shape: Shape, shard: LocalBatch) -> Values:
    """Copies of tokens that reach a rank's experts when the load is even."""
    return shard.tokens * shape.top_k * shard.expert_tp / shard.tp


def mixture(
    shape: Shape, shard: LocalBatch, device: Device, framework: Framework, load: Values, routing_kernels: float
) -> list[Operator]:
    """`load` is the busiest rank's over the mean."""
    rows = maximum(routed_rows(shape, shard) * load, 1e-3)
    local_experts = shape.experts / shard.ep
    # An expert that no token chose is not read.
    busy = maximum(local_experts * (1 - (1 - 1 / local_experts) ** rows), minimum(rows, 1.0))
    # Tokens are copied out by rank and sorted by expert, and both are undone. A scatter_add reads and writes its sum.
    copies = where(shard.ep > 1, 6, 2) + 2 * (1 - framework.fused_permutation)
    moved_bytes = rows * (shape.hidden * device.value_bytes) * copies
    moved_bytes += 2 * shard.residual_tokens * (shape.hidden * device.value_bytes)
    operators: list[Operator] = [
        Linear("router", shard.residual_tokens, shape.hidden, shape.experts, quantised=False),
        Pointwise("routing", moved_bytes, moved_bytes, routing_kernels),
        *mlp("expert", shape, rows / busy, shape.expert_ffn_hidden / shard.expert_tp, device, framework, busy),
    ]
    if any_(shape.shared_expert_ffn_hidden):
        operators += mlp("shared", shape, shard.tokens, shape.shared_expert_ffn_hidden / shard.tp, device, framework)
    return operators


def embedding(shape: Shape, shard: LocalBatch, device: Device, framework: Framework) -> list[Operator]:
    """Its gradient is made dense, and added to the sum."""
    table_bytes = shape.vocab * shape.hidden / shard.tp * (2 * device.value_bytes + 2 * framework.gradient_bytes)
    state_bytes = 2 * shard.tokens * (shape.hidden * device.value_bytes)
    return [Pointwise("embedding", state_bytes, state_bytes + table_bytes, 2.0)]


def head(shape: Shape, rows: Values, tp: Values, forward_bytes: Values, backward_bytes: Values) -> list[Operator]:
    """The bytes are those that the loss or the sampler moves for each logit."""
    logits = rows * (vocab := ceil(shape.vocab / tp))
    return [
        Linear("head", rows, shape.hidden, vocab, quantised=False),
        Pointwise("loss", logits * forward_bytes, logits * backward_bytes, 8.0),
    ]


def tower_ends(tower: Tower, shard: LocalBatch) -> list[Operator]:
    """The patch embedding and the projector."""
    present = 1.0 * (tower.positions > 0)
    visual_tokens = shard.tokens * tower.visual_tokens / maximum(tower.positions, 1.0)
    outputs = maximum(tower.projector_outputs, 1.0) / shard.tp
    return [
        Linear("patches", shard.tokens, maximum(tower.patch_values, 1.0), tower.blocks.hidden, 1.0, False, present),
        Linear("projector", maximum(visual_tokens, 1.0), tower.projector_inputs, outputs, 1.0, False, present),
    ]
