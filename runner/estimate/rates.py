"""How fast a GPU runs each family of kernels. Nine GPUs were timed, and any other borrows from the nearest of them.

`benchmarks/kernel_refit.py` fits data/kernel_rates.json. The formulas that read the rates are in rooflines.py.
A `speed` is a share of the best burst, which is the peak at the kernel's precision times `hardware.matmul_fraction`.
"""

import json
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from runner.core.hardware import Hardware

_DATA = Path(__file__).parent / "data"
FITTED = _DATA / "kernel_rates.json"
OWN_TIMINGS, SAME_ARCHITECTURE, OTHER_ARCHITECTURE = 0.0, 1.0, 2.0
USUAL_WIDTH = 256
"""Of a query and a value together, at which attention's `speed` is given."""
_STAND_INS = {"volta": "ampere", "cdna2": "ampere", "cdna3": "hopper", "cdna4": "blackwell"}
"""For an architecture that was not timed, the timed one of its years."""
_INSTEAD = {
    "gemm_int8": "gemm_fp8",
    "gemm_fp4": "gemm_fp8",
    "gemm_fp8_block": "gemm_fp8",
    "gemm_fp8": "gemm",
    "experts_int8": "experts_fp8",
    "experts_fp4": "experts_fp8",
    "experts_fp8_block": "experts_fp8",
    "experts_fp8": "experts",
    "experts_widened_fp4": "experts_widened",
    "experts_widened": "experts",
    "prefill_fp8": "prefill",
    "prefill": "attention",
    "decode_fp8": "decode",
    "latent_decode_fp8": "latent_decode",
    "latent_decode": "decode",
}
"""The family that stands for one that was not timed on a GPU."""


@dataclass(frozen=True, eq=False)
class GemmRates:
    speed: float
    """Of a product with no ramp, tail or padding."""
    ramp_depth: float
    """A tile's start and end cost as much as this much more inner dimension."""
    tail_waves: float
    """Waves of tiles lost to the last, partly filled one."""
    padding: float
    """The share of the empty rows of the last tile that is paid for. Smaller tiles save the rest."""
    memory_share: float
    """Of the bandwidth, when it streams weights."""
    activation_cost: float
    """A byte of its input or output, over one of its weights."""
    ridge: float
    """0 where the longer of math and traffic wholly hides the other, and 1 where they add in squares."""
    latency_s: float
    """Of a product that does next to nothing."""
    chain_s: float
    """Added for each root of the inner dimension, which is walked in splits that are then summed."""
    cast_share: float
    """Of the bandwidth, in the kernel that makes its input narrow."""


@dataclass(frozen=True, eq=False)
class ExpertRates(GemmRates):
    """A server's experts are timed whole, and their kernels may do the routing, the activation and the casts too."""

    traffic: float = 1.0
    launches: float = 1.0
    """With `traffic`, factors on the bytes and the kernels that those steps would take apart."""
    foreign_passes: float = 0.0
    """Over the places of other ranks' tokens in the outputs, which many kernels zero, activate and sum too."""


@dataclass(frozen=True, eq=False)
class AttentionRates:
    speed: float
    """On long sequences, with heads 128 wide."""
    softmax_width: float
    """A score's softmax costs as much as this much more width of query and value."""
    ramp_keys: float
    """A block of queries starts and ends at the cost of this many more keys."""
    tail_waves: float
    """Waves of such blocks lost to the last, partly filled one."""
    least_waves: float
    """With fewer waves than this, the keys are split over the idle units."""
    least_queries: float
    """A sequence with fewer costs as much as one with so many."""
    latency_s: float
    query_passes: float
    """Over the queries at the memory's bandwidth, that the products do not hide."""
    cache_passes: float
    """The same over what a server writes to its cache."""


@dataclass(frozen=True, eq=False)
class DecodeRates:
    memory_share: float
    """Of the bandwidth, when it streams the cache."""
    value_s: float
    """What a compute unit takes to load and widen one cached value."""
    speed: float
    """Of its products."""
    ridge: float
    """As for a GEMM."""
    head_s: float
    """What a compute unit takes to start and finish one KV head of one sequence, 128 wide."""
    latency_s: float
    chain_s: float
    """Added for each root of the keys, which are walked in splits that are then merged."""


@dataclass(frozen=True, eq=False)
class FusedRates:
    """The first three are factors on what a block's own count of bytes, FLOPs and kernels would take."""

    traffic: float = 1.0
    products: float = 1.0
    launches: float = 1.0
    step_s: float = 0.0
    """For each token of a sequence, where one must follow another however many units are idle."""


@dataclass(frozen=True, eq=False)
class Chip:
    """The rates of one device, by family. Those of a server's own kernels follow its name, as in `vllm/decode`."""

    families: Mapping[str, Any]
    energy: float = 1.0
    """For a FLOP under a lasting load, where 1 is what the constant `ample_watts_per_tflops` is given for."""
    timed_watts_per_tflops: float = math.inf
    """As Device's `watts_per_tflops`, of the GPU that was timed."""
    borrowed: float = OWN_TIMINGS

    def rates(self, family: str, server: str = "") -> Any:
        """Where the server's own kernels were not timed, those of all servers together stand in."""
        while family not in self.families:
            if kind_of(family) is FusedRates:
                return _AS_COUNTED
            family = _INSTEAD[family]
        return self.families.get(f"{server}/{family}") or self.families[family]


_AS_COUNTED = FusedRates()


class Figures(NamedTuple):
    """Those by which two GPUs are near or far."""

    tflops: float
    fp32_tflops: float | None
    memory_gb_s: float
    compute_units: int
    power_w: float | None

    @classmethod
    def of(cls, hardware: Hardware) -> "Figures":
        peaks = hardware.peak_tflops
        tflops = peaks.get("bf16") or peaks.get("fp16") or peaks.get("fp32") or min(peaks.values())
        return cls(tflops, peaks.get("fp32"), hardware.memory_gb_s, hardware.compute_units, hardware.power_w)

    def distance(self, other: "Figures") -> float:
        return sum(abs(math.log(a / b)) for a, b in zip(self, other, strict=True) if a and b)


def kind_of(family: str) -> type:
    if "gemm" in family:
        return GemmRates
    if "experts" in family:
        return ExpertRates
    if "scan" in family or "sparse" in family:
        return FusedRates
    return DecodeRates if "decode" in family else AttentionRates


def chip_of(hardware: Hardware) -> Chip:
    if hardware.vendor == "cpu":
        return _cpu()
    # Figures alone do not make an accelerator of no named vendor one of NVIDIA's.
    named = hardware.vendor == "nvidia" or hardware.architecture is not None
    return _borrowed(hardware.generation, Figures.of(hardware), named=named)


def portable_attention() -> AttentionRates:
    """FlashAttention 2, on the chip that it was written for."""
    rates: AttentionRates = timed_chip("a100-80gb").rates("attention")
    return rates


@lru_cache(maxsize=256)
def widened(chip: Chip, weight_bytes: float, timed_bytes: float) -> GemmRates:
    """Of a dense GEMM that widens its weights as it reads them, at the cost for each that the experts' kernels show."""
    plain: GemmRates = chip.rates("gemm")
    slower = max(1 / chip.rates("experts_widened").memory_share - 1 / chip.rates("experts").memory_share, 0.0)
    share = 1 / (1 / plain.memory_share + slower * timed_bytes / weight_bytes)
    return replace(plain, memory_share=share, activation_cost=plain.activation_cost * share / plain.memory_share)


@lru_cache(maxsize=256)
def as_experts(rates: GemmRates) -> ExpertRates:
    """Of experts that are plain GEMMs, with kernels of their own around them."""
    return ExpertRates(**vars(rates))


@cache
def timed_chip(name: str) -> Chip:
    entry = _timed()[name]
    families = {family: kind_of(family)(*values) for family, values in entry["families"].items()}
    return Chip(families, entry["energy"], entry["watts_per_tflops"])


@lru_cache(maxsize=256)
def _borrowed(architecture: str, figures: Figures, *, named: bool) -> Chip:
    wanted = _STAND_INS.get(architecture, architecture)
    relatives = {name: Figures(**gpu["figures"]) for name, gpu in _timed().items() if gpu["architecture"] == wanted}
    name, theirs = min(relatives.items(), key=lambda relative: figures.distance(relative[1]))
    chip = timed_chip(name)
    if wanted != architecture or not named:
        return replace(chip, borrowed=OTHER_ARCHITECTURE)
    if figures == theirs:
        return chip
    families = dict(chip.families)
    if figures.fp32_tflops and theirs.fp32_tflops:
        ratio = (figures.tflops / figures.fp32_tflops) / (theirs.tflops / theirs.fp32_tflops)
        families |= {name: _softmax_scaled(r, ratio) for name, r in families.items() if type(r) is AttentionRates}
    return replace(chip, families=families, borrowed=SAME_ARCHITECTURE)


def _softmax_scaled(rates: AttentionRates, ratio: float) -> AttentionRates:
    """The softmax runs on the plain cores, so it weighs less beside tensor cores that were cut down, as an H20's."""
    width = rates.softmax_width * ratio
    speed = rates.speed * (USUAL_WIDTH + rates.softmax_width) / (USUAL_WIDTH + width)
    return replace(rates, softmax_width=width, speed=min(speed, max(rates.speed, 1.0)))


@cache
def _timed() -> dict[str, Any]:
    gpus: dict[str, Any] = json.loads(FITTED.read_text(encoding="utf-8"))["gpus"]
    return gpus


@cache
def _cpu() -> Chip:
    entries = tomllib.loads((_DATA / "cpu_rates.toml").read_text(encoding="utf-8"))
    families = {family: kind_of(family)(**values) for family, values in entries.items()}
    return Chip(families | {"experts": as_experts(families["gemm"])})
