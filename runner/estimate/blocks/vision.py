"""A vision tower's embedding of patches. Its layers are costed as blocks of their own kinds."""

from runner.core.blocks.vision import VisionBlock
from runner.estimate.block import BlockCost, RankWork, Tensors
from runner.estimate.operators import Linear, Operator
from runner.estimate.values import Values


class VisionCost(BlockCost[VisionBlock]):
    def operators(self, work: RankWork) -> list[Operator]:
        return [Linear("patches", work.shard.tokens, self.block.patch_values, self.block.hidden, quantised=False)]

    def saved(self, work: RankWork) -> Tensors:
        """The pixels, and four states for the last norm and the projector. Behind a frozen tower, it keeps two."""
        values = self.block.patch_values + (4 if self.backward else 2) * self.block.hidden
        return Tensors(kept_bytes=work.shard.tokens * (values * work.device.value_bytes))

    def all_reduces(self, work: RankWork) -> Values:
        return 0.0

    @property
    def patches_a_token(self) -> Values:
        return self.block.merged_patches
