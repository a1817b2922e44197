"""Hardware at one precision, as plain numbers in bytes, FLOPs and seconds."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

from runner.core.errors import BadInput, either
from runner.core.hardware import Hardware
from runner.core.quantisation import MX_GROUP, MXFP4_BITS, QUANTISED
from runner.core.software import FULL_PRECISIONS, Software
from runner.estimate.rates import (
    AttentionRates,
    Chip,
    DecodeRates,
    ExpertRates,
    Figures,
    FusedRates,
    GemmRates,
    as_experts,
    chip_of,
    widened,
)
from runner.estimate.values import GIB

# Four-bit weights carry a 16-bit scale and a zero point for each group of 128, and NVFP4 an 8-bit scale for 16.
VALUE_BYTES = {"fp32": 4.0, "fp16": 2.0, "bf16": 2.0, "fp8": 1.0, "fp4": 0.5625, "int8": 1.0, "int4": 0.52}
BLOCK_SCALE_BYTES = 1 / 32
"""For each value of fp8 that is scaled in blocks: a byte for 32 of them, or four for 128."""


class ServedWeights(NamedTuple):
    """How a server keeps quantised weights. The switches of Software explain the fields."""

    weight_bits: float | None = None
    dequantize: bool = False
    unquantized_share: float = 0.0
    unquantized_experts_share: float = 0.0

    @classmethod
    def of(cls, options: Software) -> Self:
        given = {name: value for name in cls._fields if (value := getattr(options, name))}
        return cls(8 + 8 / MX_GROUP if options.fp8_recipe == "mxfp8" else None)._replace(**given)


@dataclass(frozen=True)
class Device:
    cpu: float
    """Its ranks share one machine's cores and memory."""
    amd: float
    capacity_bytes: float
    memory_bytes_s: float
    peak_flops_s: float
    """At the precision of the activations."""
    block_peak_flops_s: float
    """Of the blocks' linear layers, which alone are quantised."""
    matmul_fraction: float
    watts_per_tflops: float
    """The power limit, over the speed of the best 16-bit burst and the chip's energy for a FLOP."""
    timed_watts_per_tflops: float
    """The same of the GPU whose timings it has."""
    portable_fraction: float
    compute_units: float
    borrowed: float
    """Its rates are its own timings (0), a GPU's of its architecture (1), or another architecture's or vendor's (2)."""
    gemm: GemmRates
    block_gemm: GemmRates
    """At the precision of the blocks' linear layers, as is the next."""
    expert_gemm: ExpertRates
    """A server's fused kernels. In training, grouped GEMMs are the library's dense ones."""
    trains: float
    attention: AttentionRates
    decode: DecodeRates
    latent_decode: DecodeRates
    scan: FusedRates
    scan_step: FusedRates
    sparse: FusedRates

    value_bytes: float
    """Of one activation."""
    weight_bytes: float
    """Of one weight of a block, as a GEMM reads it."""
    kv_bytes: float
    quantises_inputs: float
    any_fp8_layout: float
    """Whether an fp8 GEMM takes its operands either way round: Transformer Engine's is_non_tn_fp8_gemm_supported."""
    only_experts: float
    """1 where routed experts alone are quantised: the share of the other linear layers that keep 16 bits."""
    dense_weight_bytes: float
    """As `weight_bytes`, of the weights that are not a routed expert's."""
    stored_bytes: float
    """Of one quantised weight, as a server keeps it. There a block of 128 x 128 has one scale."""
    mxfp4: float
    dequantises: float
    """Whether a server widens a whole matrix first, so that its GEMM reads 16 bits."""
    wide_share: float
    """Of the linear weights that a server would quantise but for routed experts, those that keep 16 bits."""
    wide_experts_share: float

    node_gpus: float
    domain: float
    """Devices joined by the fast link."""
    mesh: float
    pcie: float
    link_bytes_s: float
    network_bytes_s: float
    """One device's share of its node's."""
    host_link_bytes_s: float
    host_speed: float
    dependent_launches: float
    """Whether it can start a kernel while the one before it ends."""


def describe(
    hardware: Hardware,
    precision: str,
    kv_precision: str | None,
    *,
    training: bool,
    only_experts: bool = False,
    block_scales: bool = False,
    weight_only: bool = False,
    served: ServedWeights = ServedWeights(),  # noqa: B008 (it is a tuple)
    server: str = "",
    mxfp4_kernels: bool = True,
    chip: Chip | None = None,
) -> Device:
    """With `weight_only`, inputs keep 16 bits though the chip could multiply narrow ones.

    `server` names whose kernels run. A fit gives its own `chip`.
    """
    peaks = {str(name): tflops * 1e12 for name, tflops in hardware.peak_tflops.items()}
    # Quantised weights run anywhere, since a kernel can widen them as it reads.
    narrow_weights = () if training else QUANTISED
    usable = [name for name in VALUE_BYTES if name in narrow_weights or (name in peaks and name != "int8")]
    if precision not in usable:
        raise BadInput(
            f"precision={precision} cannot {'train' if training else 'run'} on hardware={hardware.name}. "
            f"Try {either(f'precision={name}' for name in usable or ['bf16'])}."
        )
    activations = (
        precision if precision in FULL_PRECISIONS else next((n for n in FULL_PRECISIONS[::-1] if n in peaks), precision)
    )
    peak = peaks.get(activations) or min(peaks.values())
    block_peak = peak if weight_only or served.dequantize else max(peaks.get(precision, peak), peak)
    value_bytes = max(VALUE_BYTES[activations], 2.0)
    stored_bytes = served.weight_bits / 8 if served.weight_bits else VALUE_BYTES[precision]
    weight_bytes = value_bytes if served.dequantize else max(stored_bytes, block_scales * (1 + BLOCK_SCALE_BYTES))
    burst_tflops = Figures.of(hardware).tflops * hardware.matmul_fraction
    chip = chip or chip_of(hardware)
    rates = partial(chip.rates, server=server)
    if block_peak > peak:
        narrow = f"_{precision}_block" if block_scales and precision == "fp8" else f"_{precision}"
        block_gemm = rates(f"gemm{narrow}")
    elif weight_bytes < value_bytes:
        narrow = "_widened_fp4" if precision == "fp4" and mxfp4_kernels else "_widened"
        block_gemm = widened(chip, weight_bytes, VALUE_BYTES["int4"])
    else:
        narrow, block_gemm = "", rates("gemm")
    cache = "_fp8" if kv_precision == "fp8" else ""
    return Device(
        cpu=float(hardware.vendor == "cpu"),
        amd=float(hardware.vendor == "amd"),
        capacity_bytes=hardware.memory_gib * GIB,
        memory_bytes_s=hardware.memory_gb_s * 1e9,
        peak_flops_s=peak,
        block_peak_flops_s=block_peak,
        matmul_fraction=hardware.matmul_fraction,
        watts_per_tflops=(hardware.power_w or math.inf) / (burst_tflops * chip.energy),
        timed_watts_per_tflops=chip.timed_watts_per_tflops,
        portable_fraction=hardware.portable_fraction,
        compute_units=hardware.compute_units,
        borrowed=chip.borrowed,
        gemm=rates("gemm"),
        block_gemm=block_gemm,
        expert_gemm=as_experts(block_gemm) if training else rates(f"experts{narrow}"),
        trains=float(training),
        attention=rates("attention" if training else f"prefill{cache}"),
        decode=rates(f"decode{cache}"),
        latent_decode=rates(f"latent_decode{cache}"),
        scan=rates("scan"),
        scan_step=rates("scan_step"),
        sparse=rates("sparse"),
        value_bytes=value_bytes,
        weight_bytes=weight_bytes,
        kv_bytes=VALUE_BYTES[kv_precision or activations],
        quantises_inputs=float(block_peak > peak),
        any_fp8_layout=float(hardware.generation == "blackwell"),
        only_experts=float(only_experts),
        dense_weight_bytes=value_bytes if only_experts else weight_bytes,
        stored_bytes=stored_bytes,
        mxfp4=float(precision == "fp4" and served.weight_bits == MXFP4_BITS),
        dequantises=float(served.dequantize),
        wide_share=served.unquantized_share * (not only_experts),
        wide_experts_share=served.unquantized_experts_share,
        node_gpus=hardware.gpus_per_node,
        domain=hardware.domain,
        mesh=float(hardware.link == "mesh"),
        pcie=float(hardware.link == "pcie"),
        link_bytes_s=hardware.link_gb_s * 1e9,
        network_bytes_s=hardware.internode_gbps_per_node * 1e9 / 8 / hardware.gpus_per_node,
        host_link_bytes_s=hardware.host_link_gb_s * 1e9,
        host_speed=hardware.host_speed,
        dependent_launches=float(hardware.vendor == "nvidia" and hardware.capability >= (9, 0)),
    )
