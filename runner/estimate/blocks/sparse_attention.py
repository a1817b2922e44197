"""Sparse attention, in the absorbed form that its fused kernels take: all heads attend to the latent itself."""

from collections.abc import Hashable

from runner.core.block import causal_pairs
from runner.core.blocks.sparse_attention import SparseAttentionBlock
from runner.estimate.block import NO_COLLECTIVES, Exposed, Passes, RankWork, Tensors
from runner.estimate.blocks.mla import MlaCost
from runner.estimate.kernels import Pass
from runner.estimate.operators import Attention, CachedAttention, Fused, Linear, Operator
from runner.estimate.values import Values, any_, maximum, minimum, where

SCORE_BYTES = 8.0
"""The indexer writes each pair's score in fp32, and the choice of the best reads it."""
INDEX_BYTES = 4.0


class SparseAttentionCost(MlaCost[SparseAttentionBlock]):
    """With no fused kernel it is dense attention under a mask, as in transformers."""

    checked = False

    def operators(self, work: RankWork) -> list[Operator]:
        if work.context is not None:
            work = work._replace(cached_keys=minimum(work.context, self.block.top_k))
        operators, fused = self._indexer(work), work.framework.flash_attention
        for operator in super().operators(work):
            if isinstance(operator, Attention):
                operators += [self._chosen(work), operator._replace(kernels=(1 - fused) * operator.kernels)]
            else:
                operators.append(operator)
        return operators

    def expanded_again(self, work: RankWork) -> Values:
        return (1 - work.framework.flash_attention) * super().expanded_again(work)

    def _indexer(self, work: RankWork) -> list[Operator]:
        block, shard, present = self.block, work.shard, 1.0 * (self.block.index_heads > 0)
        if not any_(present):
            return []
        if work.context is None:
            pairs = shard.sequences * (work.within * causal_pairs(work.length) + work.length * work.before) / work.cp
            moved_bytes = pairs * SCORE_BYTES
        else:
            pairs = shard.sequences * work.context
            moved_bytes = pairs * (SCORE_BYTES + block.index_key_bytes)
        queries, keys = maximum(block.index_heads * block.index_dim, 1), maximum(block.index_dim + block.index_heads, 1)
        # A server's kernel scores in fp8.
        flops, slowdown = block.scoring_flops(pairs), 0.5 if work.serving else 1.0
        return [
            Linear("index_queries", shard.tokens, block.q_lora_rank, queries, kernels=present),
            Linear("index_keys", shard.tokens, block.hidden, keys, kernels=present),
            Fused("index", present * moved_bytes, 0.0, flops, 8 * present, slowdown, learns=False, family="sparse"),
        ]

    def _chosen(self, work: RankWork) -> Fused:
        """Each query gathers the latents of its own keys, so a rank's heads share that traffic and no more."""
        block, shard, fused = self.block, work.shard, work.framework.flash_attention
        pairs = block.chosen_pairs(work.before + work.within * work.length) - block.chosen_pairs(work.before)
        pairs = fused * shard.sequences * pairs / (work.within * work.cp)
        dims, absorbed_dims = block.head_dim + block.v_head_dim, block.latent_width + block.kv_lora_rank
        flops = 2 * pairs * block.heads / shard.tp * dims
        # The kernels work on 64 heads at a time, however few the rank has.
        slowdown = absorbed_dims / dims * maximum(64 * shard.tp / block.heads, 1.0)
        moved_bytes = pairs * INDEX_BYTES
        return Fused("attention", moved_bytes, moved_bytes, flops, 1.0 * fused, slowdown, attends=True, family="sparse")

    def decoding(self, work: RankWork, heads: Values, kv_heads: Values) -> CachedAttention:
        return super().decoding(work, heads, kv_heads)._replace(cache_width=self.block.latent_width)

    def saved(self, work: RankWork) -> Tensors:
        """The absorbed queries and outputs, what they are made from and into, all latents, and the chosen keys."""
        block, shard, dense = self.block, work.shard, super().saved(work)
        heads, value_bytes = block.heads / shard.tp, work.device.value_bytes
        absorbed = heads * (block.latent_width + block.kv_lora_rank)
        around = heads * (block.head_dim + block.v_head_dim) + 2 * (block.kv_lora_rank + block.q_lora_rank)
        choice_bytes = block.index_heads * block.index_dim * value_bytes
        choice_bytes = choice_bytes + (block.index_heads > 0) * minimum(work.length, block.top_k) * INDEX_BYTES
        kept_bytes = shard.tokens * ((absorbed + around) * value_bytes + choice_bytes)
        kept_bytes = kept_bytes + shard.sequences * work.length * block.latent_width * value_bytes
        return dense._replace(kept_bytes=where(work.framework.flash_attention, kept_bytes, dense.kept_bytes))

    def dropped_bytes(self, module: str, work: RankWork, saved: Tensors) -> Values:
        """In the absorbed form the up projections make only the queries, at both their widths."""
        block, dense = self.block, super().dropped_bytes(module, work, saved)
        if module != "mla_up_proj":
            return dense
        queries = work.shard.tokens * block.heads / work.shard.tp * (block.head_dim + block.latent_width)
        return where(work.framework.flash_attention, queries * work.device.value_bytes, dense)

    def collectives(self, work: RankWork, passes: Passes, times: Pass) -> Exposed:
        """A query may choose any key, so context ranks gather all the latents and the indexer's keys."""
        shard, network, size = work.shard, passes.network, work.cp
        if not any_(size > 1):
            return NO_COLLECTIVES
        values = shard.sequences * work.length * (self.block.latent_width + self.block.index_dim)
        each_s = network.all_gather(network.group(size, shard.tp), values * work.device.value_bytes)
        return Exposed(cp=passes.total * each_s, dispatches=2.0 * (size > 1))

    def prefill_values(self, work: RankWork) -> Values:
        block = self.block
        return super().prefill_values(work) + block.heads / work.shard.tp * (block.latent_width + block.kv_lora_rank)

    @property
    def code_path(self) -> Hashable:
        return self.block.kind
