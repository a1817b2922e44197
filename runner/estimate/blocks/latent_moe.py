"""A mixture whose routed tokens are narrowed to a latent before they travel, and widened when they are back."""

from functools import cached_property

from runner.core.blocks.latent_moe import LatentMoeBlock
from runner.core.blocks.mlp import MlpBlock
from runner.estimate.block import BlockCost, Exposed, Passes, RankWork, Tensors
from runner.estimate.blocks.mlp import MlpCost
from runner.estimate.blocks.moe import MoeCost
from runner.estimate.kernels import Pass
from runner.estimate.operators import Linear, Operator
from runner.estimate.values import Values, added


class LatentMoeCost(BlockCost[LatentMoeBlock]):
    static_shapes = False
    modules = MoeCost.modules
    input_readers = (*MoeCost.input_readers, "latent_in")

    @cached_property
    def _parts(self) -> tuple[MoeCost, MlpCost[MlpBlock]]:
        rest = self.key, self.backward, self.weights, self.trained, self.trainable, self.adapters, self.packed
        return MoeCost(self.block.routed, *rest), MlpCost(self.block.shared, *rest)

    def operators(self, work: RankWork) -> list[Operator]:
        block, shard, (routed, shared) = self.block, work.shard, self._parts
        return [
            Linear("router", shard.residual_tokens, block.hidden, block.experts, quantised=False),
            Linear("latent_in", shard.residual_tokens, block.hidden, block.latent),
            *(operator for operator in routed.operators(work) if operator.name != "router"),
            Linear("latent_out", shard.residual_tokens, block.latent, block.hidden),
            *shared.mlp("shared", work, shard.tokens, block.shared_width / shard.tp),
        ]

    def saved(self, work: RankWork) -> Tensors:
        input_bytes = work.gemm_input_bytes * self.keeps_input("latent_out", work)
        latent = Tensors(kept_bytes=work.shard.residual_tokens * self.block.latent * input_bytes)
        return added([latent, self._parts[0].saved(work), self._saved_by_shared(work)])

    def _saved_by_shared(self, work: RankWork) -> Tensors:
        shared = self._parts[1]
        return shared.saved_by("shared", shared.inner_values(work), work.gemm_input_bytes, work)

    def dropped_bytes(self, module: str, work: RankWork, saved: Tensors) -> Values:
        if module == "moe_act":
            return self._parts[0].dropped_bytes(module, work, saved)
        return super().dropped_bytes(module, work, self._saved_by_shared(work) if module == "shared_experts" else saved)

    def widest_bytes(self, work: RankWork, saved: Tensors) -> Values:
        return sum(part.widest_bytes(work._replace(tiled_mlp=0.0), saved) for part in self._parts)

    def all_reduces(self, work: RankWork) -> Values:
        return 1.0 if work.serving else 1.0 * (self.block.shared_width > 0)

    def collectives(self, work: RankWork, passes: Passes, times: Pass) -> Exposed:
        return self._parts[0].collectives(work, passes, times)

    def prefill_values(self, work: RankWork) -> Values:
        return self._parts[1].prefill_values(work)

    def workspace_values(self, work: RankWork) -> Values:
        return self._parts[0].workspace_values(work)

    @property
    def has_dropout(self) -> bool:
        return not self.block.gated
