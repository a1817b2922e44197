"""An MLP, split by columns and then by rows (Shoeybi et al. 2019, section 3)."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import ClassVar, TypeVar

from runner.core.blocks.mlp import MlpBlock
from runner.estimate.block import BlockCost, RankWork, Redone, Tensors
from runner.estimate.operators import Linear, Operator, Pointwise, repeated
from runner.estimate.values import Values, any_, ceil, maximum, where

M = TypeVar("M", bound=MlpBlock)

LOOP_KERNELS = 8.0
"""A row of the mask, `where`, picks of the tokens and of their weights, a third GEMM, a product, a cast and a sum."""


class MlpCost(BlockCost[M]):
    ends_in_gemm = True
    input_readers: ClassVar[tuple[str, ...]] = ("mlp_up",)
    modules: ClassVar[Mapping[str, Redone]] = {"mlp": Redone(all_reduces=True)}

    def operators(self, work: RankWork) -> list[Operator]:
        if not any_(work.tiled_mlp):
            return self._tile(work, 1.0)
        tiles = self._tiles(work)
        return [repeated(operator, tiles) for operator in self._tile(work, tiles)]

    def _tile(self, work: RankWork, tiles: Values) -> list[Operator]:
        return self.mlp("mlp", work, work.shard.tokens / tiles, self.block.width / work.shard.tp)

    def _tiles(self, work: RankWork) -> Values:
        """Each has at most `hidden` tokens, as in Bekman et al. 2025."""
        return where(work.tiled_mlp, ceil(work.shard.tokens / self.block.hidden), 1.0)

    def repeats_forward(self, work: RankWork) -> Values:
        return work.tiled_mlp

    def mlp(
        self, name: str, work: RankWork, rows: Values, width: Values, groups: Values = 1.0, foreign_rows: Values = 0.0
    ) -> list[Operator]:
        """So many MLPs of one width, each over `rows` rows."""
        hidden, gated, grouped = self.block.hidden, self.block.gated, work.framework.grouped_experts
        calls, unfused = where(grouped, 1.0, groups) * (width > 0), self._unfused_activation(work)
        width_bytes = rows * width * (groups * work.device.value_bytes)
        width, groups = maximum(width, 1.0), where(grouped, groups, 1.0)
        routed = name == "expert"
        linear = partial(Linear, groups=groups, kernels=calls, routed=routed, foreign_rows=foreign_rows)
        return [
            *(self._expert_loop(work, calls) if routed else ()),
            linear(f"{name}_up", rows, hidden, width * (1 + gated)),
            Pointwise(
                f"{name}_activation",
                width_bytes * (2 + gated + 2 * unfused),
                width_bytes * (3 + 2 * gated + 4 * unfused),
                calls * (1 + unfused),
                routed,
            ),
            linear(f"{name}_down", rows, width, hidden),
        ]

    def _expert_loop(self, work: RankWork, experts: Values) -> list[Operator]:
        """What transformers' loop adds for each expert. The gradient of a pick of tokens is as large as all."""
        framework = work.framework
        if not any_(loops := framework.transformers_modules * (1 - framework.grouped_experts)):
            return []
        state_bytes = work.shard.tokens * (self.block.hidden * work.device.value_bytes)
        return [Pointwise("expert_loop", 0.0, loops * experts * 4 * state_bytes, loops * experts * LOOP_KERNELS)]

    def _unfused_activation(self, work: RankWork) -> Values:
        """The factors of its own that the activation keeps, for the multiplications that it is made of."""
        block, framework = self.block, work.framework
        factors = block.gated + block.quick_gelu + 3 * block.tanh_gelu * framework.transformers_modules
        return factors * (1 - framework.fused_activation)

    def inner_values(self, work: RankWork) -> Values:
        """Those that the activation gives."""
        return work.shard.tokens * self.block.width / work.shard.tp

    def saved(self, work: RankWork) -> Tensors:
        inner = where(work.tiled_mlp, 0.0, self.inner_values(work))
        return self.saved_by("mlp", inner, work.gemm_input_bytes, work)

    def saved_by(self, name: str, inner: Values, input_bytes: Values, work: RankWork) -> Tensors:
        """By MLPs whose activations give so many values, which the down projection keeps in `input_bytes`."""
        value_bytes, input_bytes = work.device.value_bytes, input_bytes * self.keeps_input(f"{name}_down", work)
        inner_bytes = inner * value_bytes
        return Tensors(
            kept_bytes=inner_bytes * (1 + self.block.gated),
            cheap_bytes=inner * (input_bytes + self._unfused_activation(work) * value_bytes),
            alternate_bytes=inner_bytes,
            # An adapter's result exists beside that of its matrix.
            forward_bytes=2 * inner_bytes if f"{name}_up" in self.adapters else inner_bytes,
        )

    def widest_bytes(self, work: RankWork, saved: Tensors) -> Values:
        """The activation's gradient; or its output's, beside the down projection's own until that is summed."""
        inner, value_bytes = self.inner_values(work), work.device.value_bytes
        loose: Values = (1 - work.framework.fused_accumulation) * (not work.serving)
        more_bytes = 0.0
        if any_(tiled := self.repeats_forward(work)):
            inner = inner / self._tiles(work)
            more_bytes = tiled * self._tile_bytes(inner, work)
        if self.trainable:
            # A frozen matrix has no gradient, but a 4-bit one has a wide copy. An unkept input frees nothing.
            down = "expert_down" if "expert_down" in self.trainable else "mlp_down"
            loose = 1.0 if self.packed else loose * self.trainable.get(down, 1.0)
            if down not in self.adapters:
                more_bytes = more_bytes + inner * value_bytes * (1 - self.keeps_input(down, work))
        widest_bytes = (inner + maximum(inner * self.block.gated, loose * self.largest_weight(work))) * value_bytes
        return widest_bytes + more_bytes if any_(more_bytes) else widest_bytes

    def _tile_bytes(self, inner: Values, work: RankWork) -> Values:
        """What one tile keeps as it runs again, and the whole input's gradient, which the tiles fill in."""
        tile = self.saved_by("mlp", inner, work.gemm_input_bytes, work)
        adapters_bytes = self.adapters_bytes(self._tile(work, self._tiles(work)), work)
        gradient_bytes = work.shard.tokens * self.block.hidden * work.device.value_bytes
        return tile.kept_bytes + tile.cheap_bytes + adapters_bytes + gradient_bytes

    def largest_weight(self, work: RankWork) -> Values:
        return self.block.hidden * self.block.width / work.shard.tp

    def prefill_values(self, work: RankWork) -> Values:
        return self.block.width * (2 + self.block.gated) / work.shard.tp

    @property
    def has_dropout(self) -> bool:
        return not self.block.gated

    @property
    def code_path(self) -> Hashable:
        return self.block.kind, self.block.gated
