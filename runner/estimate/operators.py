"""The kinds of operator that blocks are made of, with their shapes and bytes on one rank."""

from dataclasses import dataclass
from typing import NamedTuple

from runner.estimate.values import Values


class Linear(NamedTuple):
    name: str
    rows: Values
    inputs: Values
    outputs: Values
    groups: Values = 1.0
    """Matrices that one kernel multiplies, each with `rows` rows."""
    quantised: bool = True
    """Whether it is in the run's precision where that is under 16 bits."""
    kernels: Values = 1.0
    """0 for a layout or model that lacks it."""
    trainable: float = 1.0
    """The share of its weights whose gradient is computed."""
    routed: bool = False
    """Whether it is a routed expert's."""
    foreign_rows: Values = 0.0
    """Places in its output for the tokens that went to other ranks' experts."""


class Attention(NamedTuple):
    name: str
    sequences: Values
    queries: Values
    """Of each sequence."""
    pairs: Values
    """Of query and key that the mask lets through, in each sequence."""
    square: Values
    """The pairs that unfused attention computes: masked ones too."""
    heads: Values
    kv_heads: Values
    qk_dim: Values
    v_dim: Values
    dropout: Values = 0.0
    kernels: Values = 1.0
    cache_width: Values = 0.0
    """Values that a server writes to its cache for each query, over all the rank's heads."""


class CachedAttention(NamedTuple):
    """One new token of each sequence attends to the KV cache."""

    name: str
    sequences: Values
    keys: Values
    heads: Values
    kv_heads: Values
    cache_width: Values
    """Values cached for a token, over all the rank's heads."""
    kernels: Values = 2.0


class Pointwise(NamedTuple):
    """An operator that is bound by memory; bytes are those read and written."""

    name: str
    forward_bytes: Values
    backward_bytes: Values
    kernels: Values = 1.0
    routed: bool = False
    """Whether it serves routed experts, whose own kernels may do it in a server."""


class Fused(NamedTuple):
    """The kernels of a scan or of sparse attention, whose traffic and products do not hide one another."""

    name: str
    forward_bytes: Values
    backward_bytes: Values
    flops: Values
    """Model FLOPs of the forward pass."""
    kernels: Values
    slowdown: Values = 1.0
    """The time of each, against one of fused attention."""
    learns: bool = True
    """Whether a gradient goes through its products."""
    attends: bool = False
    """Whether it is attention's core, to recompute."""
    family: str = ""
    """The field of Device that has the rates of these kernels, if they were timed."""
    steps: Values = 0.0
    """Tokens that it has to take one after another."""


GemmOperator = Linear | Attention | CachedAttention
Operator = GemmOperator | Pointwise | Fused


def repeated(operator: Operator, times: Values) -> Operator:
    """The same operator, run so many times in a row."""
    if isinstance(operator, Pointwise):
        name, forward_bytes, backward_bytes, kernels, routed = operator
        return Pointwise(name, times * forward_bytes, times * backward_bytes, times * kernels, routed)
    if isinstance(operator, Fused):
        sums = ("forward_bytes", "backward_bytes", "flops", "kernels", "steps")
        return operator._replace(**{name: times * getattr(operator, name) for name in sums})
    return operator._replace(kernels=times * operator.kernels)


@dataclass(frozen=True)
class LocalBatch:
    """One rank's part of one forward pass."""

    sequences: Values
    tokens: Values
    """Rows of a linear layer's input."""
    residual_tokens: Values
    """Rows of a norm's input: fewer, with Megatron's sequence parallelism."""
    tp: Values
    sp: Values = 1.0
    ep: Values = 1.0
    expert_tp: Values = 1.0
    """Ranks that split each expert's matrices."""
