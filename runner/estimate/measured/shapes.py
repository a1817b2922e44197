"""Between the cost model's operators and the whole-numbered shapes that are timed."""

from collections.abc import Mapping
from typing import NamedTuple

from runner.core.hardware import Hardware
from runner.estimate.device import Device
from runner.estimate.frameworks import Framework
from runner.estimate.operators import Attention, CachedAttention, GemmOperator, Linear
from runner.estimate.values import Values

KINDS: dict[type, str] = {Linear: "linear", Attention: "attention", CachedAttention: "decode"}
STREAM, ADAM = "stream", "adam"
ADAM_BYTES = 28
"""Moved for each parameter: it reads four values of 32 bits, and writes three."""
_FLOATS = ("bf16", "fp16", "fp32")


class Variants(NamedTuple):
    """Which timings stand for a run's kernels; None where none that we can time does."""

    values: str
    """The precision of the activations."""
    blocks: str | None
    """That of the blocks' linear layers."""
    attention: str | None
    decode: str | None
    only_experts: bool = False
    """Whether `blocks` is that of routed experts alone."""

    @classmethod
    def of(cls, hardware: Hardware, precision: str, device: Device, framework: Framework) -> "Variants":
        values = precision if precision in _FLOATS else next((p for p in _FLOATS if p in hardware.peak_tflops), "bf16")
        timeable = precision in _FLOATS or (precision == "fp8" and device.quantises_inputs)
        # On chips that FlashAttention 2 cannot fill, torch's nearest to a native kernel is cuDNN's.
        native = framework.attention_kernel == "fa3_or_cudnn" and device.portable_fraction < 1 and not device.amd
        fused = framework.flash_attention and framework.attention_kernel != "fa1"
        plain_cache = framework.grouped_decode and device.kv_bytes == device.value_bytes
        attention = f"{values} {'cudnn' if native else 'sdpa'}"
        return cls(
            values,
            precision if timeable else None,
            attention if fused else None,
            values if plain_cache else None,
            bool(device.only_experts),
        )

    def of_operator(self, op: GemmOperator) -> str | None:
        if isinstance(op, Linear):
            return self.blocks if op.routed or (op.quantised and not self.only_experts) else self.values
        return self.attention if isinstance(op, Attention) else self.decode


def can_time(op: GemmOperator, variant: str) -> Values:
    """torch has no kernel for grouped 8-bit GEMMs, nor for a latent cache."""
    if isinstance(op, Linear):
        return 1.0 if variant != "fp8" else 1.0 * (op.groups == 1)
    return 1.0 * (op.kv_heads >= 1)


def features(op: GemmOperator) -> tuple[Values, ...]:
    """The dimensions by which two operators of a kind are near or far."""
    if isinstance(op, Linear):
        return op.rows, op.inputs, op.outputs, op.groups
    if isinstance(op, CachedAttention):
        return op.sequences, op.keys, op.heads, op.cache_width
    causal = op.pairs < op.square
    return op.sequences * op.heads * op.queries, op.pairs / op.queries, op.qk_dim + op.v_dim, 1.0 + causal


def shape_of(op: GemmOperator) -> dict[str, int]:
    """Of one operator of plain numbers. Attention within images or windows is timed as a batch of those."""
    if isinstance(op, Linear):
        shape = {"rows": op.rows, "inputs": op.inputs, "outputs": op.outputs, "groups": op.groups}
    else:
        kv_heads = max(round(op.kv_heads), 1)
        shape = {"heads": -(-op.heads // kv_heads) * kv_heads, "kv_heads": kv_heads}
    if isinstance(op, CachedAttention):
        shape |= {"sequences": op.sequences, "keys": op.keys, "dim": op.cache_width / (2 * op.kv_heads)}
    elif isinstance(op, Attention):
        causal = op.pairs < op.square
        length = op.queries if causal else op.pairs / op.queries
        shape |= {"sequences": op.sequences * op.queries / length, "length": length}
        shape |= {"qk_dim": op.qk_dim, "v_dim": op.v_dim} | ({"causal": 1} if causal else {})
    return {name: max(round(size), 1) for name, size in shape.items()}


def operator_of(kind: str, shape: Mapping[str, int], *, quantised: bool, only_experts: bool = False) -> GemmOperator:
    if kind == KINDS[Linear]:
        routed = shape["groups"] > 1 or (quantised and only_experts)
        return Linear(kind, shape["rows"], shape["inputs"], shape["outputs"], shape["groups"], quantised, routed=routed)
    sequences, heads = shape["sequences"], (shape["heads"], shape["kv_heads"])
    if kind == KINDS[CachedAttention]:
        return CachedAttention(kind, sequences, shape["keys"], *heads, 2 * shape["kv_heads"] * shape["dim"])
    square = float(shape["length"]) ** 2
    pairs = square / 2 if "causal" in shape else square
    return Attention(kind, sequences, shape["length"], pairs, square, *heads, shape["qk_dim"], shape["v_dim"])
