"""Attention, with its projections, and what Ulysses and the ring add to it."""

from collections.abc import Hashable, Mapping
from typing import ClassVar, TypeVar

from runner.core.blocks.attention import AttentionBlock
from runner.estimate.block import NO_COLLECTIVES, BlockCost, Exposed, Passes, RankWork, Redone, Tensors
from runner.estimate.blocks.residual import norm_operator, norm_saved_bytes
from runner.estimate.kernels import Pass
from runner.estimate.operators import Attention, CachedAttention, Linear, Operator, Pointwise
from runner.estimate.values import Values, added, any_, ceil, maximum, where

A = TypeVar("A", bound=AttentionBlock)


class AttentionCost(BlockCost[A]):
    modules: ClassVar[Mapping[str, Redone]] = {"core_attn": Redone(("attention",), collectives=True)}
    input_readers = ("qkv",)
    one_projection: ClassVar[bool] = True
    """Whether one GEMM makes the queries, keys and values."""

    def operators(self, work: RankWork) -> list[Operator]:
        block, shard, framework = self.block, work.shard, work.framework
        heads, kv_heads = block.heads / shard.tp, block.local_kv_heads(shard.tp)
        qk_bytes = shard.tokens * (heads + kv_heads) * (block.head_dim * work.device.value_bytes)
        # Eager RoPE negates, joins, multiplies twice and adds.
        rope_passes = block.rope * where(framework.fused_rope, 2, 10)
        rope_bytes = qk_bytes * rope_passes
        operators: list[Operator] = [
            # Queries, keys and values are split and laid out for the kernel, and their gradients joined again.
            Pointwise("rope", rope_bytes, rope_bytes + 3 * qk_bytes, rope_passes),
            *self.projections(work, heads, kv_heads),
            self._scores(work) if work.cached_keys is None else self.decoding(work, heads, kv_heads),
            Linear("attention_out", shard.tokens, heads * block.v_head_dim, block.hidden),
        ]
        if any_(framework.expands_kv) and any_(expands := framework.expands_kv * (kv_heads < heads)):
            # Keys and values are each read once and written for every query head; their gradients are summed back.
            operators.append(Pointwise("expand_kv", 2 * expands * qk_bytes, 2 * expands * qk_bytes, 2.0 * expands))
        if any_(block.qk_norm):
            operators.append(norm_operator("qk_norm", qk_bytes / 2, 2 * block.qk_norm, block.rms_norm, work))
        return operators

    def projections(self, work: RankWork, heads: Values, kv_heads: Values) -> list[Operator]:
        """Those that make the rank's queries, keys and values."""
        block = self.block
        width = heads * block.head_dim + kv_heads * (block.head_dim + block.v_head_dim)
        return [Linear("qkv", work.shard.tokens, block.hidden, width)]

    def decoding(self, work: RankWork, heads: Values, kv_heads: Values) -> CachedAttention:
        sizes = work.shard.sequences, work.cached_keys, heads, kv_heads
        return CachedAttention("decode", *sizes, self._cache_width(work))

    def _attending_heads(self, work: RankWork) -> tuple[Values, Values]:
        """Query and KV heads. Under Ulysses a rank has whole sequences and a share of the heads, rounded up."""
        shard = work.shard
        heads, kv_heads = self.block.heads / shard.tp, self.block.local_kv_heads(shard.tp)
        return (ceil(heads / shard.sp), ceil(kv_heads / shard.sp)) if any_(shard.sp > 1) else (heads, kv_heads)

    def _scores(self, work: RankWork) -> Attention:
        """The ring cuts attention into cp kernels, each over one rank's keys."""
        cp, cuts = work.cp, work.cp * work.cp
        sizes = work.shard.sequences, work.length / cp, work.pairs / cuts, work.square / cuts
        dims = self.block.head_dim, self.block.v_head_dim
        cache_width = self._cache_width(work) if work.serving else 0.0
        return Attention("attention", *sizes, *self._attending_heads(work), *dims, work.dropout, cp, cache_width)

    def _cache_width(self, work: RankWork) -> Values:
        return self.block.cache_bytes(tokens=1, tp=work.shard.tp, value_bytes=1)

    def saved(self, work: RankWork) -> Tensors:
        block, framework, value_bytes = self.block, work.framework, work.device.value_bytes
        heads, kv_heads = self._attending_heads(work)
        tokens, input_bytes = work.shard.sequences * (work.length / work.cp), work.gemm_input_bytes
        kept_kv_heads = where(framework.flash_attention * (1 - framework.expands_kv), kv_heads, heads)
        qkv_bytes = (
            tokens * (heads * block.head_dim + kept_kv_heads * (block.head_dim + block.v_head_dim)) * value_bytes
        )
        context = tokens * heads * block.v_head_dim
        # The output projection keeps a copy of its own where its input came back from other ranks, or was cast.
        copied = maximum(work.shard.sp > 1, input_bytes < value_bytes) * framework.flash_attention
        kept_bytes = qkv_bytes + context * (
            value_bytes + copied * (input_bytes * self.keeps_input("attention_out", work))
        )
        joined = framework.joins_projections * self.one_projection
        if any_(viewed := framework.expands_kv * joined * block.rope * (kv_heads == heads)):
            # Values that need no copy stay a view of the projection's output, and so keep the unrotated rest of it.
            kept_bytes = kept_bytes + viewed * tokens * 2 * heads * (block.head_dim * value_bytes)
        if any_(block.qk_norm):
            normed = block.qk_norm * tokens * (heads + kv_heads) * block.head_dim
            kept_bytes = kept_bytes + normed * norm_saved_bytes(block.rms_norm, work, "qk_norm" in self.trainable)
        scores_bytes = 0.0
        if any_(unfused := 1 - framework.flash_attention):
            # The softmax's output, and dropout's mask and output: the 5 a s^2 b of Korthikanti et al. 2022.
            each_bytes = unfused * (value_bytes + work.dropout * (1 + value_bytes))
            scores_bytes = each_bytes * work.shard.sequences * heads * work.square / work.cp
        return Tensors(
            kept_bytes=kept_bytes,
            scores_bytes=scores_bytes,
            # The queries, the values and attention's output.
            alternate_bytes=(2 * context + tokens * kept_kv_heads * block.v_head_dim) * value_bytes,
            forward_bytes=qkv_bytes,
        )

    def dropped_bytes(self, module: str, work: RankWork, saved: Tensors) -> Values:
        """A fused kernel keeps no scores, so then nothing is saved (Korthikanti et al. 2022, section 5)."""
        return saved.scores_bytes

    def widest_bytes(self, work: RankWork, saved: Tensors) -> Values:
        """Scores that are masked in place are copied three times on their way back."""
        return saved.scores_bytes * where(work.framework.fused_softmax, 0.5, 3.0)

    def global_buffer_bytes(self, work: RankWork) -> Values:
        return self.saved(work).scores_bytes if any_(1 - work.framework.flash_attention) else 0.0

    def collectives(self, work: RankWork, passes: Passes, times: Pass) -> Exposed:
        ulysses, ring = any_(work.shard.sp > 1), any_(work.cp > 1)
        if not (ulysses or ring):
            return NO_COLLECTIVES
        block, network, stream = self.block, passes.network, passes.kernels.stream
        (heads, kv_heads), tp, sp, cp = self._attending_heads(work), work.shard.tp, work.shard.sp, work.cp
        head_bytes = work.shard.sequences * (work.length / cp) * work.device.value_bytes
        head_bytes = head_bytes * (block.head_dim + block.v_head_dim)
        exposed = []
        if ulysses:
            # Jacobs et al. 2023: queries, keys, values and outputs each change hands, and are packed for it.
            sent_bytes = (sp > 1) * head_bytes * (heads + kv_heads)
            exchange_s = 4 * network.all_to_all(network.group(sp, tp), sent_bytes / 4)
            exposed.append(Exposed(sp=passes.total * (exchange_s + stream(4 * sent_bytes)), dispatches=12.0 * (sp > 1)))
        if ring:
            exposed.append(self._ring(work, passes, times, head_bytes))
        return added(exposed)

    def _ring(self, work: RankWork, passes: Passes, times: Pass, head_bytes: Values) -> Exposed:
        """Liu et al. 2023: keys and values travel beside the kernels; backward, so do their gradients."""
        network, eager, steps = passes.network, work.framework.eager_ring, work.cp - 1
        heads, kv_heads = self._attending_heads(work)
        kv_heads = where(work.framework.expands_kv, heads, kv_heads)
        ring_s = steps * network.send(network.group(work.cp, work.shard.tp * work.shard.sp), head_bytes * kv_heads)
        # A step's output is merged with the earlier ones'. In eager code it is widened, and takes three passes in fp32.
        merge_bytes, merge_kernels = where(eager, 9.5, 1.5) * head_bytes * heads, where(eager, 8.0, 2.0)
        merge_s = steps * passes.kernels.stream(merge_bytes, merge_kernels)
        cp_s = passes.forward * (network.exposed(ring_s, times.attention_s) + merge_s)
        if passes.backward:
            gradients_s = ring_s * where(eager, 4 / work.device.value_bytes, 1.0)
            sums_s = steps * passes.kernels.stream(head_bytes * where(eager, 2.5, 1.5) * (heads + 2 * kv_heads), 3.0)
            cp_s = cp_s + network.exposed(ring_s + gradients_s, times.attention_backward_s) + sums_s
        return Exposed(cp=cp_s, dispatches=merge_kernels * steps)

    def prefill_values(self, work: RankWork) -> Values:
        return (1 - work.framework.flash_attention) * work.length * self.block.heads / work.shard.tp

    @property
    def has_dropout(self) -> bool:
        return not self.block.rope

    @property
    def code_path(self) -> Hashable:
        return "attention"
