"""The uncertainty of memory. Each part has its own, in bytes, by how well the software is known."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from runner.estimate.setting import Setting
from runner.estimate.values import Values, minimum, where

LEVELS = ("traced", "fixed", "open", "unknown")
"""How well a framework's memory is known, as Framework.state_known explains."""
# At each level, the shares of a part by which it may be smaller and larger, before the calibration's scales.
# fmt: off
STATE_DOUBT = {
    "weights":     ((0.01, 0.01), (0.02, 0.03), (0.03, 0.05), (0.05, 0.30)),
    "gradients":   ((0.01, 0.01), (0.02, 0.03), (0.50, 0.10), (0.50, 0.70)),
    "optimizer":   ((0.01, 0.01), (0.02, 0.03), (0.33, 0.05), (0.33, 0.50)),
    "kv_cache":    ((0.01, 0.01), (0.02, 0.03), (0.05, 0.05), (0.50, 0.10)),
}
LAYERS_DOUBT = {
    "activations": ((0.03, 0.03), (0.12, 0.08), (0.35, 0.25), (0.50, 0.80)),
    "logits":      ((0.03, 0.03), (0.15, 0.08), (0.80, 0.50), (0.90, 1.50)),
    "buffers":     ((0.15, 0.15), (0.50, 0.50), (0.60, 0.80), (0.80, 1.50)),
    "reserve":     ((1.00, 0.50), (1.00, 0.50), (1.00, 1.00), (1.00, 7.00)),
    "context":     ((0.60, 0.60), (0.60, 1.00), (0.60, 1.00), (0.60, 1.00)),
}
# fmt: on
EXPERTS_RESERVE_DOUBT = 2.0
"""Added above. Routing gives each micro-batch tensors of other sizes, which the cached blocks may not suit."""
BELOW, ABOVE = 0, 1


class Memory(NamedTuple):
    allocated_gib: Values
    """Tensors alone."""
    reserved_gib: Values
    """With the allocator's reserve."""
    device_gib: Values
    """With the driver's context too."""


def totals(parts_gib: Mapping[str, Values]) -> Memory:
    device_gib = sum(parts_gib.values())
    reserved_gib = device_gib - parts_gib["context"]
    return Memory(reserved_gib - parts_gib["reserve"], reserved_gib, device_gib)


def low_end(setting: Setting, parts_gib: Mapping[str, Values], middle: Memory) -> Memory:
    reach = _reach(setting, parts_gib, BELOW)
    return Memory(middle[0] - reach[0], middle[1] - reach[1], middle[2] - reach[2])


def high_end(setting: Setting, parts_gib: Mapping[str, Values], middle: Memory) -> Memory:
    reach = _reach(setting, parts_gib, ABOVE)
    return Memory(middle[0] + reach[0], middle[1] + reach[1], middle[2] + reach[2])


def doubt(setting: Setting, side: int) -> Mapping[str, Values]:
    """The share of each part by which it may be smaller (BELOW) or larger (ABOVE)."""
    state, layers = setting.framework.state_known, setting.framework.layers_known
    routed = setting.shape.experts > 0
    shares = _shares if np.ndarray in (type(state), type(layers), type(routed)) else _remembered_shares
    return shares(state, layers, routed, side, setting.memory_scales[side])


def _reach(setting: Setting, parts_gib: Mapping[str, Values], side: int) -> Memory:
    """The parts err independently, so their squares add."""
    shares, squares = doubt(setting, side), {}
    for name, gib in parts_gib.items():
        reach_gib = gib * shares[name]
        squares[name] = reach_gib * reach_gib
    reserve, context = squares.pop("reserve"), squares.pop("context")
    tensors = sum(squares.values())
    reserved = tensors + reserve
    return Memory(tensors**0.5, reserved**0.5, (reserved + context) ** 0.5)


def _shares(state: Values, layers: Values, routed: Values, side: int, scale: float) -> dict[str, Values]:
    shares: dict[str, Values] = {}
    layers = where(layers == "at_least", ("fixed", "unknown")[side], layers)
    for table, level in ((STATE_DOUBT, state), (LAYERS_DOUBT, layers)):
        row = LEVELS.index(level) if type(level) is str else np.argmax(level[:, None] == np.array(LEVELS), axis=1)
        for name, ends in table.items():
            shares[name] = scale * (ends[row][side] if type(row) is int else np.array(ends)[row, side])
    if side == ABOVE:
        return shares | {"reserve": shares["reserve"] + scale * EXPERTS_RESERVE_DOUBT * routed}
    return {name: minimum(share, 1.0) for name, share in shares.items()}


_remembered_shares = lru_cache(maxsize=64)(_shares)
