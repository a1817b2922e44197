"""What the adapter tells the worker. Standard library only."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class AutoSpJob:
    """A step of a real model."""

    config: dict[str, Any]
    """The model, as transformers describes it."""
    seq_len: int
    image_grids: list[tuple[int, int]]
    """Rows and columns of visual tokens in each image or tile of a sequence."""
    image_gap: int
    """Tokens of text between one image and the next."""
    micro_batch: int
    global_batch: int
    sp: int
    dp: int
    zero: int
    recompute: bool
    train: bool
    precision: str
    loss_tile: int
    """Tokens whose logits exist at once; zero for all of a rank's."""
    lr: float
    seed: int

    @property
    def accumulation(self) -> int:
        """Micro-batches that a rank runs in a step."""
        return self.global_batch // (self.dp * self.micro_batch)


@dataclass(frozen=True)
class StockJob:
    """A forward pass of the skeleton that DeepSpeed benchmarks."""

    family: str
    hidden: int
    layers: int
    seq_len: int
    visual_tokens: int
    micro_batch: int
    precision: str
    seed: int
