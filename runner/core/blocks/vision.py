"""A vision tower (Dosovitskiy et al. 2021): an embedding of patches, and layers that attend within each image."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from runner.core.block import ONCE, Block, Example, Place, Weight, linear, norm
from runner.core.blocks.attention import AttentionBlock
from runner.core.blocks.mlp import MlpBlock
from runner.core.blocks.residual import ResidualBlock
from runner.core.images import window_pairs
from runner.core.model import Model, Vision


@dataclass(frozen=True, kw_only=True)
class VisionBlock(Block):
    slot = "encoder"

    tower: Vision
    quick_gelu: bool = False

    @classmethod
    def of(cls, model: Model) -> Iterator[tuple[Self, Place]]:
        if tower := model.vision:
            yield cls(hidden=tower.hidden, tower=tower, quick_gelu=model.family == "qwen2_vl"), ONCE

    @property
    def patch_values(self) -> int:
        return self.tower.patch_values

    @property
    def merged_patches(self) -> int:
        return self.tower.merge**2

    @property
    def inner_layers(self) -> tuple[tuple[Block, ...], int]:
        tower, rms_norm = self.tower, self.tower.norm == "rms"
        shared: dict[str, Any] = {"hidden": self.hidden, "frozen": self.frozen}
        attention = AttentionBlock(
            **shared,
            heads=tower.heads,
            kv_heads=tower.heads,
            head_dim=tower.head_dim,
            v_head_dim=tower.head_dim,
            rope=tower.image_size is None,  # towers that take any size have RoPE; those of fixed tiles have a table
            rms_norm=rms_norm,
            qkv_bias=tower.bias,
            out_bias=tower.bias,
        )
        mlp = MlpBlock(
            **shared, width=tower.ffn_hidden, gated=tower.gated_mlp, bias=tower.bias, quick_gelu=self.quick_gelu
        )
        return (ResidualBlock(**shared, norms=2, rms_norm=rms_norm), attention, mlp), tower.layers

    def declare_weights(self) -> Iterator[Weight]:
        """All of them count as split evenly over the tensor-parallel group."""
        tower, (layer, layers) = self.tower, self.inner_layers
        yield from linear("patches", tower.patch_values, self.hidden)
        yield Weight("positions", (tower.position_embeddings + tower.class_token, self.hidden), gemms=0)
        for weight in (weight for block in layer for weight in block.weights):
            yield weight._replace(split="tp", tp_limit=math.inf, copies=layers, gemms=layers * weight.gemms)
        yield norm("norm", self.hidden, rms=tower.norm == "rms")._replace(split="tp")

    def rows(self, weight: Weight, example: Example) -> int:
        """A class token is no patch."""
        patches = sum(example.images) * self.tower.merge**2
        return patches + (0 if weight.name == "patches" else len(example.images) * self.tower.class_token)

    def mixing_flops(self, example: Example) -> float:
        return 4 * self.pairs(example.images) * self.hidden

    def pairs(self, images: Sequence[int]) -> int:
        """Of positions that attend to one another, summed over the layers."""
        tower, whole_layers = self.tower, self.tower.layers - self.tower.window_layers
        return sum(
            repeats * (whole_layers * tower.positions(tokens) ** 2 + tower.window_layers * window_pairs(tower, tokens))
            for tokens, repeats in Counter(images).items()
        )
