"""Attention that no mask narrows."""

from typing import TypeVar

from runner.core.block import causal_pairs
from runner.core.blocks.global_attention import GlobalAttentionBlock
from runner.estimate.block import RankWork
from runner.estimate.blocks.attention import AttentionCost
from runner.estimate.operators import Linear, Operator
from runner.estimate.values import Values

G = TypeVar("G", bound=GlobalAttentionBlock)


class GlobalAttentionCost(AttentionCost[G]):
    def operators(self, work: RankWork) -> list[Operator]:
        if not self.block.attends:
            pairs = work.within * causal_pairs(work.length) + work.length * work.before
            work = work._replace(pairs=pairs, cached_keys=work.context)
        return super().operators(work)

    def projections(self, work: RankWork, heads: Values, kv_heads: Values) -> list[Operator]:
        block = self.block
        return [Linear("qkv", work.shard.tokens, block.hidden, heads * block.head_dim + kv_heads * block.kv_dim)]
