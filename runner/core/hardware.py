"""A device, the nodes that hold it and the links between them."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from runner.core.errors import BadInput, suggest
from runner.core.paths import group_options
from runner.core.presets import read_preset
from runner.core.record import Count, Positive, Record

Fraction = Annotated[Positive, Field(ge=1e-3, le=1)]
Figure = Annotated[Positive, Field(ge=1e-3, le=1e9)]
Architecture = Literal["volta", "ampere", "ada", "hopper", "blackwell", "blackwell-rtx", "cdna2", "cdna3", "cdna4"]
_CAPABILITIES = {
    "volta": (7, 0),
    "ampere": (8, 0),
    "ada": (8, 9),
    "hopper": (9, 0),
    "blackwell": (10, 0),
    "blackwell-rtx": (12, 0),
    "cdna2": (9, 0),
    "cdna3": (9, 4),
    "cdna4": (9, 5),
}
_HBM_GB_S = 1900
"""No card with GDDR has this bandwidth, and every Hopper and Blackwell with HBM has more."""
_NOT_PRESETS = ("detect",)
_MIG_SLICE = r"\dg-\d+gb"  # such as 3g.40gb, which has only a part of the chip
_MODEL = re.compile(r"\b(?:[abhlv]|g[bh]|mi|rtx)\d+")
_GPU_MEMORY = re.compile(r"(gpu-?(?:mem|ram)|vram|hbm|(?=\d+gb$))-?(\d+)(?:gi?b?)?")  # a bare 40g is a network
BLAS_WORKSPACE_BYTES = 2 * 32 * 2**20
"""What torch gives cuBLAS on a Hopper, for the forward thread and for the backward one (CublasHandlePool.cpp)."""


class Hardware(Record):
    """Bandwidths are those of one direction. Only the first four fields are needed."""

    name: str
    memory_gib: Figure
    """What a process can have of one device's memory, its own context included."""
    memory_gb_s: Figure
    """The bandwidth of one device's memory."""
    peak_tflops: dict[Literal["fp32", "fp16", "bf16", "fp8", "fp4", "int8"], Figure]
    """Dense matrix TFLOP/s of one device, by precision."""

    vendor: Literal["nvidia", "amd", "cpu", "other"] = "other"
    """For `cpu` the figures are those of the whole machine, which its ranks share."""
    architecture: Architecture | None = None
    """Whose kernels it runs; `blackwell-rtx` is that of the RTX cards. Unless given, it is told from the figures."""
    matmul_fraction: Fraction = 0.78
    """The share of the peak that the best-shaped matrix product reaches in a short burst."""
    power_w: Figure | None = None
    """The power limit, which lowers the clock under a lasting load. Unless given, it is taken never to."""
    portable_fraction: Fraction = 1.0
    """The share of the peak open to kernels written for Ampere, such as FlashAttention 2."""
    compute_units: Count = 108
    """Streaming multiprocessors, or what the vendor has in their place."""

    gpus_per_node: Count = 8
    """Devices in one machine."""
    link: Literal["switch", "mesh", "pcie"] = "pcie"
    """How neighbours are joined. In a mesh each pair has its own wire, so a small group gets only its share."""
    link_gb_s: Figure = 31.0
    """Of one device to all its neighbours."""
    link_domain: Count | None = None
    """Devices that those links join, where that is not one node."""
    internode_gbps_per_node: Figure = 200.0
    """In gigabits, as networks are sold."""
    host_link_gb_s: Figure = 31.0
    """Between a device and its host's memory."""
    host_speed: Figure = 1.0
    """How fast the host runs one Python thread; 1 is a server of 2023."""

    driver_names: tuple[str, ...] = ()
    """Regular expressions, searched in a driver's or Slurm's name for a device, in lower case with `-` for gaps."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.peak_tflops:
            raise ValueError("hardware.peak_tflops is empty. Give at least one precision, such as {bf16: 989}.")
        for pattern in self.driver_names:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"hardware.driver_names has {pattern!r}, no regular expression: {error}.") from None
        return self

    @property
    def domain(self) -> int:
        """Devices that the fast link joins."""
        return self.link_domain or self.gpus_per_node

    @property
    def generation(self) -> Architecture:
        """As given, or by its figures: Ampere brought bf16, Hopper fp8, and Blackwell fp4."""
        if self.architecture:
            return self.architecture
        peaks, hbm = self.peak_tflops, self.memory_gb_s >= _HBM_GB_S
        if self.vendor == "amd":
            return "cdna4" if "fp4" in peaks else "cdna3" if "fp8" in peaks else "cdna2"
        if "fp4" in peaks:
            return "blackwell" if hbm else "blackwell-rtx"
        if "fp8" in peaks or (hbm and peaks.get("bf16", 0) > 500):
            return "hopper" if hbm else "ada"
        return "ampere" if "bf16" in peaks else "volta"

    @property
    def capability(self) -> tuple[int, int]:
        """The compute capability of its generation's first chip, as torch gives it."""
        return _CAPABILITIES[self.generation]

    def describes(self, device_name: str, memory_gib: float | None = None) -> bool:
        """Whether a device that a driver or Slurm names is this one."""
        slug = _slug(device_name)
        # Drivers differ by a few percent in what they hold back.
        same_size = memory_gib is None or abs(self.memory_gib / memory_gib - 1) < 0.1
        whole = not re.search(_MIG_SLICE, slug)
        return same_size and whole and any(re.search(pattern, slug) for pattern in self.driver_names)


def preset_names() -> list[str]:
    return [name for name in group_options("hardware") if name not in _NOT_PRESETS]


def load_preset(name: str) -> Hardware:
    """By its file's name, from the user's config folders or ours."""
    if name not in (names := preset_names()):
        raise BadInput(f"hardware={name[:80]} is not a preset. {suggest(name[:80], names)}")
    return Hardware.parse({"name": name} | read_preset("hardware", name, Hardware), prefix=f"{name}.yaml: hardware.")


def match_preset(device_name: str, memory_gib: float | None = None) -> Hardware | None:
    """The preset for a name from NVML or Slurm, such as 'NVIDIA H100 80GB HBM3' or 'a100_80gb'.

    None where no preset matches, or where several do and the memory, if given, does not single one out.
    """
    matches = [preset for preset in map(load_preset, preset_names()) if preset.describes(device_name, memory_gib)]
    if len(matches) > 1 and memory_gib:  # the driver calls both the 94 GB and the 96 GB card 'NVIDIA H100'
        matches = [preset for preset in matches if abs(preset.memory_gib / memory_gib - 1) < 0.01]
    elif len(matches) > 1 and _slug(device_name).startswith("nvidia-"):  # a person means the usual card by that name
        return match_preset(_slug(device_name).removeprefix("nvidia-"))
    return matches[0] if len(matches) == 1 else None


def match_node(gpu_type: str, features: Sequence[str]) -> Hardware | None:
    """The preset for a Slurm node's type of GPU, which may be empty.

    Most features are about other things: `nvlink`, `pcie_gen5`, `mem_96g`. One counts only if it names this model of
    GPU, or is nothing but a form or a size that no name gives.
    """
    names, slugs = [_slug(gpu_type)], [_slug(feature) for feature in features]
    models = set(_MODEL.findall(names[0]))
    for slug in slugs:
        named = set(_MODEL.findall(slug))
        if named and (named & models or not models) and not re.search(_MIG_SLICE, slug):
            names.append(slug)
    all_names = " ".join(names)
    if not re.search(r"sxm|hbm3|pcie|nvl\b", all_names) and not any(slug.startswith("sxm") for slug in slugs):
        names += [slug for slug in slugs if slug in ("pcie", "nvl")]
    if not re.search(r"\dgb?\b", all_names):
        names += [f"{size[2]}gb" for slug in slugs if (size := _GPU_MEMORY.fullmatch(slug))]
    return match_preset(" ".join(names)) or match_preset(gpu_type)


@cache
def cpu_hardware(cores: int, memory_gib: float, processor: str | None = None) -> Hardware:
    """A machine with no GPU, taken to have usual cores. Real ones differ by a factor of three either way."""
    core_tflops = 0.1  # 3 GHz, two 8-wide multiply-add units
    return Hardware(
        name="cpu",
        vendor="cpu",
        memory_gib=memory_gib,
        memory_gb_s=min(20.0 * cores, 50 + 3.0 * cores),
        peak_tflops={"fp32": cores * core_tflops, "bf16": cores * core_tflops, "fp16": cores * core_tflops},
        matmul_fraction=0.9,
        compute_units=cores,
        gpus_per_node=1024,
        link="switch",
        link_gb_s=2.0,
        host_link_gb_s=20.0,
        host_speed=2.0,  # nothing is launched on a device
        driver_names=(processor_pattern(processor),) if processor else (),
    )


def processor_pattern(processor: str) -> str:
    """Matches that model of CPU, and no other."""
    return f"^{_slug(processor)}$"


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower())
