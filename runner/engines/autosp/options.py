"""The keys under `engine.` for AutoSP."""

from typing import Literal

from runner.core.record import LengthOrZero, Positive
from runner.core.software import Optimizer
from runner.engines.base import EngineOptions


class AutoSPOptions(EngineOptions):
    strategy: Literal["ulysses", "stock"] = "ulysses"
    """`stock` is DeepSpeed's own wrapper, forward only, on the skeleton of its benchmark."""
    loss_tile: LengthOrZero = 1024
    lr: Positive = 1e-4
    """The learning rate."""
    profile: bool = False
    """Profiles one more, untimed step: traces go into `trace/`, and the result gets a measured breakdown."""
    optimizer: Optimizer | None = None
    optimizer_offload: bool | None = None
    param_offload: bool | None = None
    activation_offload: bool | None = None
    tiled_mlp: bool | None = None
