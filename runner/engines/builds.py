"""The published builds of torch and vLLM, and which of them suits given GPUs.

`make` reads this before anything is installed, so it needs the standard library alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass

TORCH = "2.13.0"
VLLM = "0.31.0"
OLDEST_DRIVERS = {13: 580, 12: 525}
"""For each major version of CUDA: docs.nvidia.com/deploy/cuda-compatibility/minor-version-compatibility.html."""
DEVICES = {"nvidia": "cuda", "amd": "rocm", None: "cpu"}
"""What `make` calls each vendor's devices."""


@dataclass(frozen=True)
class Card:
    name: str
    vendor: str | None
    """`nvidia` or `amd`. Slurm may show a GPU without saying whose it is."""
    arch: str | None
    """Such as `sm_90` or `gfx942`, where known."""


@dataclass(frozen=True)
class Cards:
    """The kinds of GPU that runs will get."""

    kinds: tuple[Card, ...] = ()
    driver: str | None = None
    """The version of NVIDIA's driver, which a login node does not know."""
    here: bool = True
    """Whether they are this machine's, or else its cluster's."""

    @property
    def vendor(self) -> str | None:
        """That of the first kind that has one. GPUs with no name at all are taken for NVIDIA's."""
        return next((card.vendor for card in self.kinds if card.vendor), "nvidia" if self.kinds else None)

    def driver_runs(self, cuda: int | None) -> bool:
        """Whether the driver is new enough for a major version of CUDA, for all that is known."""
        return not (self.driver and cuda) or int(self.driver.split(".")[0]) >= OLDEST_DRIVERS.get(cuda, 0)


@dataclass(frozen=True)
class Build:
    name: str
    vendor: str | None
    cuda: int | None = None
    """The major version."""
    archs: tuple[str, ...] = ()
    """What its kernels are compiled for; empty where that is not known."""

    def has_kernels(self, card: Card) -> bool:
        if self.vendor is None or card.vendor not in (self.vendor, None):
            return False
        return not (card.arch and self.archs) or any(_runs_on(code, card.arch) for code in self.archs)


def _runs_on(code: str, card: str) -> bool:
    """NVIDIA's machine code runs on later cards of the same major version, and its PTX on all later cards."""
    if not card.startswith("sm_"):
        return code == card
    kind, _, number = code.partition("_")
    built, has = int(number.rstrip("af")), int(card.removeprefix("sm_"))
    return built <= has and (kind == "compute" or built // 10 == has // 10)


_TURING_TO_BLACKWELL = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")
# PYTORCH_ROCM_ARCH of PyTorch's wheels.
_AMD = "900 906 908 90a 942 950 1030 1100 1101 1102 1103 1150 1151 1200 1201"
CPU = Build("cpu", None)
CU130 = Build("cu130", "nvidia", 13, _TURING_TO_BLACKWELL)
CU129 = Build("cu129", "nvidia", 12, _TURING_TO_BLACKWELL)
CU126 = Build("cu126", "nvidia", 12, ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"))
ROCM = Build("rocm7.2", "amd", None, tuple(f"gfx{number}" for number in _AMD.split()))
BUILDS = {build.name: build for build in (CPU, CU130, CU129, CU126, ROCM)}


def _torch_from_its_index(build: Build) -> tuple[str, ...]:
    return f"torch=={TORCH}+{build.name}", "--extra-index-url", f"https://download.pytorch.org/whl/{build.name}"


# PyPI has the CUDA 13.0 builds, whose versions have no label. Unlike ==, === does not accept 2.13.0+cpu for 2.13.0.
PIP_WORDS: dict[str, dict[Build, tuple[str, ...]]] = {
    "torch": {CU130: (f"torch==={TORCH}",), **{build: _torch_from_its_index(build) for build in (CU126, CU129, ROCM)}},
    "vllm": {
        CU130: (f"vllm==={VLLM}", f"torch==={TORCH}"),
        CU129: (
            f"vllm=={VLLM}+cu129",
            *("--extra-index-url", f"https://wheels.vllm.ai/{VLLM}/cu129"),
            *_torch_from_its_index(CU129),
        ),
        ROCM: (f"vllm=={VLLM}+rocm723", "--extra-index-url", f"https://wheels.vllm.ai/rocm/{VLLM}/rocm723"),
    },
}
"""What `pip install` takes for each GPU build of a package. The builds are in order of preference."""


def suitable(package: str, vendor: str | None, cards: Cards) -> list[Build]:
    """The vendor's builds that the driver runs, the preferred one first.

    They serve every card that any build does. Where no one build can, as with Volta beside Blackwell, they serve some.
    """
    of_vendor = [card for card in cards.kinds if card.vendor in (vendor, None)]
    served = {
        build: set(filter(build.has_kernels, of_vendor))
        for build in PIP_WORDS[package]
        if build.vendor == vendor and cards.driver_runs(build.cuda)
    }
    useful = [build for build in served if served[build] or not of_vendor]
    return [build for build in useful if all(served[build] >= other for other in served.values())] or useful


def why_none(package: str, cards: Cards) -> str:
    """For where no build is suitable."""
    oldest = min(OLDEST_DRIVERS.values())
    if not cards.driver_runs(min(OLDEST_DRIVERS)):
        return f"No build of {package} runs on NVIDIA's driver {cards.driver}. Upgrade it to {oldest} or later."
    return f"No published build of {package} has kernels for {listed(cards.kinds)}."


def listed(cards: Sequence[Card]) -> str:
    return ", ".join(card.name + (f" ({card.arch})" if card.arch not in (None, card.name) else "") for card in cards)
