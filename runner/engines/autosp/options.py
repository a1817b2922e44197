"""The keys under `engine.` for AutoSP."""

from typing import Literal

from runner.core.record import LengthOrZero, Positive
from runner.engines.base import EngineOptions


class AutoSPOptions(EngineOptions):
    strategy: Literal["ulysses", "stock"] = "ulysses"
    """`stock` is DeepSpeed's own wrapper, forward only, on the skeleton of its benchmark."""
    loss_tile: LengthOrZero = 1024
    lr: Positive = 1e-4
    """AdamW's learning rate."""
