"""Multi-head latent attention: as attention, but for how its heads are made and what it caches."""

from collections.abc import Mapping
from typing import ClassVar, TypeVar

from runner.core.blocks.mla import MlaBlock
from runner.estimate.block import RankWork, Redone, Tensors
from runner.estimate.blocks.attention import AttentionCost
from runner.estimate.operators import CachedAttention, Fused, Linear, Operator, Pointwise
from runner.estimate.values import Values, any_, maximum, where

L = TypeVar("L", bound=MlaBlock)

LATENT_KV_HEADS = 0.5
"""All heads share one cache and read it twice, as keys and as values. A KV head has a cache for each."""
EXPANSION_KERNELS = 4.0
"""The latents are gathered, multiplied and joined to their RoPE part, and two attentions' results are merged."""


class MlaCost(AttentionCost[L]):
    modules: ClassVar[Mapping[str, Redone]] = {
        **AttentionCost.modules,
        "mla_up_proj": Redone(("q_up", "kv_up", "rope")),
    }
    one_projection, own_norm = False, True

    def widened_values(self, work: RankWork) -> Values:
        return self.block.attends * self.block.heads / work.shard.tp * self.block.kv_up_dim

    def operators(self, work: RankWork) -> list[Operator]:
        """A server decodes in the absorbed form: `kv_up`'s two halves go to the queries and to attention's output."""
        operators = super().operators(work)
        if not work.serving:
            return operators
        block, shard, value_bytes = self.block, work.shard, work.device.value_bytes
        latents_bytes = 2 * shard.tokens * (block.q_lora_rank + block.kv_lora_rank) * value_bytes
        operators.append(Pointwise("latent_norms", latents_bytes, 0.0, 1.0 + (block.q_lora_rank > 0)))
        width = block.heads / shard.tp * block.kv_up_dim
        if work.cached_keys is not None:
            absorbed_bytes = 4 * shard.sequences * block.heads / shard.tp * block.kv_lora_rank * value_bytes
            operators.append(Fused("absorb", absorbed_bytes, 0.0, 0.0, 1.0))
        elif any_(cached := self.expanded_again(work)):
            moved_bytes = cached * (2 * block.latent_width + 3 * width) * value_bytes
            flops = 2 * cached * block.kv_lora_rank * width
            operators.append(Fused("kv_up_cached", moved_bytes, 0.0, flops, EXPANSION_KERNELS * (cached > 0)))
        return operators

    def expanded_again(self, work: RankWork) -> Values:
        """Cached tokens whose keys and values a chunk makes anew, as in vLLM's _compute_prefill_context."""
        return work.shard.sequences * work.before

    def projections(self, work: RankWork, heads: Values, kv_heads: Values) -> list[Operator]:
        block, tokens = self.block, work.shard.tokens
        queries, has_query_latent = heads * block.head_dim, block.q_lora_rank > 0
        down = where(has_query_latent, block.q_lora_rank, queries) + block.latent_width
        return [
            Linear("qkv", tokens, block.hidden, down),
            Linear("q_up", tokens, maximum(block.q_lora_rank, 1.0), queries, kernels=1.0 * has_query_latent),
            Linear("kv_up", tokens, block.kv_lora_rank, heads * block.kv_up_dim),
        ]

    def decoding(self, work: RankWork, heads: Values, kv_heads: Values) -> CachedAttention:
        return super().decoding(work, heads, LATENT_KV_HEADS)

    def dropped_bytes(self, module: str, work: RankWork, saved: Tensors) -> Values:
        """The up projections make the queries, keys and values again from the latents."""
        return saved.forward_bytes if module == "mla_up_proj" else super().dropped_bytes(module, work, saved)

    def saved(self, work: RankWork) -> Tensors:
        """Each latent is kept before its norm and after."""
        tensors, latents = super().saved(work), self.block.kv_lora_rank + self.block.q_lora_rank
        latents_bytes = work.shard.residual_tokens * (2 * latents * work.device.value_bytes)
        return tensors._replace(kept_bytes=tensors.kept_bytes + latents_bytes)
