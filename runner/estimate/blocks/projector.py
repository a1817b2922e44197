"""The projector from a vision tower to the decoder, as one GEMM with as many weights as all of its own."""

from runner.core.blocks.projector import ProjectorBlock
from runner.estimate.block import BlockCost, RankWork, Tensors
from runner.estimate.operators import Linear, Operator
from runner.estimate.values import Values, maximum


class ProjectorCost(BlockCost[ProjectorBlock]):
    def operators(self, work: RankWork) -> list[Operator]:
        block, rows = self.block, maximum(work.shard.tokens * work.visual_share, 1.0)
        outputs = block.matrix_values / block.inputs / work.shard.tp
        return [Linear("projector", rows, block.inputs, outputs, quantised=False)]

    def saved(self, work: RankWork) -> Tensors:
        """The tower counts them."""
        return Tensors()

    def all_reduces(self, work: RankWork) -> Values:
        return 0.0
