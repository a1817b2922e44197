"""A layer's norms and residual sums."""

from collections.abc import Hashable, Mapping
from typing import ClassVar

from runner.core.blocks.residual import ResidualBlock
from runner.estimate.block import BlockCost, RankWork, Redone, Tensors
from runner.estimate.operators import Operator, Pointwise
from runner.estimate.values import Values


def norm_operator(name: str, input_bytes: Values, norms: Values, rms: Values, work: RankWork) -> Pointwise:
    """An eager RMS norm widens, squares, averages, scales, narrows and weighs, each in a pass of its own."""
    eager = rms * (1 - work.framework.fused_norm)
    moved_bytes = input_bytes * (norms * (2 + 16 * eager))
    return Pointwise(name, moved_bytes, 2 * moved_bytes, norms * (1 + 6 * eager))


def norm_saved_bytes(rms: Values, work: RankWork, frozen: bool = False) -> Values:
    """For each value. An eager RMS norm keeps its input in fp32, and its output before a gain that trains."""
    value_bytes = work.device.value_bytes
    return value_bytes + (4 - value_bytes if frozen else 4) * rms * (1 - work.framework.fused_norm)


class ResidualCost(BlockCost[ResidualBlock]):
    modules: ClassVar[Mapping[str, Redone]] = {"layernorm": Redone(("norm",))}

    def operators(self, work: RankWork) -> list[Operator]:
        block, dropout = self.block, work.dropout
        state_bytes = work.shard.residual_tokens * (block.hidden * work.device.value_bytes)
        # Unfused, each sum follows a pass for the bias and one for dropout.
        loose_passes = (1 - work.framework.fused_residual) * (block.bias + dropout)
        # A sum forward, and one of gradients backward; dropout adds a mask, and a pass backward.
        forward, backward = block.sums * (3 + dropout / 2 + 2 * loose_passes), block.sums * (3 + 2.5 * dropout)
        norm = norm_operator("norm", state_bytes, block.norms, block.rms_norm, work)
        sums = Pointwise("residual", state_bytes * forward, state_bytes * backward, block.sums * (1.0 + loose_passes))
        return self._joined(norm, sums, state_bytes, work) if work.serving else [norm, sums]

    def _joined(self, norm: Pointwise, sums: Pointwise, state_bytes: Values, work: RankWork) -> list[Operator]:
        """A server's sum is part of the next norm, as in fused_add_rms_norm, and that may be of an all-reduce."""
        framework, device, tp = work.framework, work.device, work.shard.tp
        joined = framework.fused_norm * framework.fused_residual * self.block.sums
        reduced = framework.fused_all_reduce * (tp > 1) * (tp <= device.domain) * (1 - device.pcie) * (1 - device.cpu)
        return [
            norm._replace(kernels=norm.kernels - reduced * joined),
            sums._replace(forward_bytes=sums.forward_bytes - joined * state_bytes, kernels=sums.kernels - joined),
        ]

    def saved(self, work: RankWork) -> Tensors:
        """The norms' inputs, dropout's masks, and the input of each of the layer's other blocks."""
        block = self.block
        state = work.shard.residual_tokens * block.hidden
        norm_bytes = norm_saved_bytes(block.rms_norm, work, "norm" in self.trainable)
        return Tensors(
            kept_bytes=state * (block.norms * norm_bytes + block.sums * work.dropout),
            cheap_bytes=state * (block.sums * work.gemm_input_bytes),
            alternate_bytes=state * (block.sums * work.device.value_bytes),
        )

    def dropped_bytes(self, module: str, work: RankWork, saved: Tensors) -> Values:
        return saved.cheap_bytes

    def global_buffer_bytes(self, work: RankWork) -> Values:
        shard = work.shard
        return (shard.residual_tokens < shard.tokens) * shard.tokens * (self.block.hidden * work.device.value_bytes)

    def all_reduces(self, work: RankWork) -> Values:
        return 0.0

    def prefill_values(self, work: RankWork) -> Values:
        return 2 * self.block.sums * self.block.hidden

    @property
    def code_path(self) -> Hashable:
        return self.block.rms_norm
