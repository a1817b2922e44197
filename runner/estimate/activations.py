"""The tensors that a layer keeps for its backward pass, in bytes on one rank for one micro-batch."""

from typing import NamedTuple

from runner.estimate import operators
from runner.estimate.operators import LocalBatch
from runner.estimate.shape import Shape
from runner.estimate.step import ShardedStep
from runner.estimate.values import Values, any_, maximum, where


class Saved(NamedTuple):
    kept_bytes: Values
    """Until the backward pass, after recompute has dropped what it will make again."""
    working_bytes: Values
    """Besides, while this layer runs: what is made again, and the gradients of its widest tensors."""


def saved(step: ShardedStep, shape: Shape, shard: LocalBatch, length: Values, pairs: Values, *, experts: bool) -> Saved:
    """For GPT's block this is the usual sbh(34 + 5as/h); grouped heads, gates, experts and fusion change the terms."""
    framework, device, cp = step.setting.framework, step.setting.device, step.layouts.cp
    value_bytes, drops = device.value_bytes, operators.dropout(shape, framework)
    # A product in fp8 keeps its input in fp8.
    input_bytes = where(device.quantises_inputs * (1 - framework.fsdp), 1.0, value_bytes)
    state = shard.residual_tokens * shape.hidden

    # An eager RMS norm keeps its input in fp32, and its output before the gain.
    norm_bytes = value_bytes + 4 * shape.rms_norm * (1 - framework.fused_norm)
    core = operators.attention(shape, shard, length / cp, pairs, pairs, drops)
    attended = core.sequences * core.queries
    kv_heads = where(framework.flash_attention * (1 - framework.expands_kv), core.kv_heads, core.heads)
    qkv = attended * (core.heads * core.qk_dim + kv_heads * (core.qk_dim + core.v_dim))
    context = attended * core.heads * core.v_dim
    # The output projection keeps a copy of its own where its input came back from other ranks, or was cast.
    context_bytes = (
        value_bytes + input_bytes * maximum(shard.sp > 1, input_bytes < value_bytes) * framework.flash_attention
    )
    normed_heads = shape.qk_norm * attended * (core.heads + core.kv_heads) * core.qk_dim
    latents = 2 * shard.tokens * (shape.kv_lora_rank + shape.q_lora_rank)
    scores_bytes = (1 - framework.flash_attention) * (value_bytes + drops * (1 + value_bytes)) / cp
    scores_bytes = scores_bytes * core.sequences * core.heads * pairs

    inner = shard.tokens * shape.ffn_hidden / shard.tp
    routed = 0.0
    if experts:
        rows = operators.routed_rows(shape, shard) * step.expert_load
        inner = rows * shape.expert_ffn_hidden / shard.expert_tp
        inner = inner + shard.tokens * shape.shared_expert_ffn_hidden / shard.tp
        routed = rows * shape.hidden
    unfused = operators.unfused_activation(shape, framework)

    cheap_bytes = (2 * state + inner) * input_bytes + inner * (unfused * value_bytes)
    all_bytes = (
        cheap_bytes
        + state * (shape.norms * norm_bytes + 2 * drops)
        + (qkv + latents + inner * (1 + shape.gated_mlp)) * value_bytes
        + normed_heads * norm_bytes
        + context * context_bytes
        + routed * input_bytes
        + scores_bytes
    )
    widest_bytes = maximum(inner * ((1 + shape.gated_mlp) * value_bytes), scores_bytes / 2) + 2 * state * value_bytes
    if not step.training:
        return Saved(0.0, widest_bytes + (inner + routed + qkv) * value_bytes)

    kept_bytes = where(step.full_recompute, state * value_bytes, all_bytes)
    if any_(step.selective_recompute):
        # The block's input, attention's output, and the results of the query, value, gate and down products.
        alternate_bytes = (2 * state + 2 * context + attended * kv_heads * core.v_dim + inner + routed) * value_bytes
        with_flash_bytes = all_bytes - (framework.selective == "pointwise") * cheap_bytes
        with_flash_bytes = where(framework.selective == "alternate", alternate_bytes, with_flash_bytes)
        selective_bytes = where(framework.flash_attention, with_flash_bytes, all_bytes - scores_bytes)
        kept_bytes = where(step.selective_recompute, selective_bytes, kept_bytes)
    return Saved(kept_bytes, all_bytes - kept_bytes + widest_bytes)
