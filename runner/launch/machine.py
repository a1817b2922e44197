"""This machine's cores and GPUs, found without torch."""

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

GIB = 2**30
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


@dataclass(frozen=True)
class Gpu:
    key: str
    """The same in every process, whatever is visible to it."""
    handle: str
    """What selects it in CUDA_VISIBLE_DEVICES, which ROCm honours too."""
    name: str
    memory_gib: float | None = None
    near_cpus: frozenset[int] = frozenset()
    """Those of its NUMA node; none where that is not known."""


def cpu_list(text: str) -> frozenset[int]:
    """Linux's way to write them, such as 0-55,112-167."""
    spans = (part.split("-") for part in text.strip().split(",") if part)
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


@functools.cache
def visible_gpus() -> list[Gpu]:
    if gpus := _nvidia():
        return select(gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))
    # HIP numbers the devices that the ROCm runtime has let through.
    through = select(_amd(), os.environ.get("ROCR_VISIBLE_DEVICES"))
    gpus = [replace(gpu, handle=str(index)) for index, gpu in enumerate(through)]
    return select(gpus, os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES")))


def select(gpus: Sequence[Gpu], visible: str | None) -> list[Gpu]:
    """CUDA's rule: a list of indices or UUID prefixes, which ends at the first that names no device."""
    if visible is None:
        return list(gpus)
    chosen = []
    for word in (word.strip() for word in visible.split(",")):
        if word.startswith("MIG-") and gpus:
            return [Gpu(word, word, f"a MIG slice ({word})")]  # a process can use only one
        named = [
            gpu
            for index, gpu in enumerate(gpus)
            if word == str(index) or (word.startswith("GPU-") and gpu.key.startswith(word))
        ]
        if len(named) != 1 or named[0] in chosen:
            break
        chosen += named
    return chosen


def _nvidia() -> list[Gpu]:
    if not (Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()):  # saves loading the library
        return []
    import pynvml

    gpus = []
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            device = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid, memory_gib = pynvml.nvmlDeviceGetUUID(device), None
            with contextlib.suppress(pynvml.NVMLError):  # devices with unified memory do not say
                memory_gib = pynvml.nvmlDeviceGetMemoryInfo(device).total / GIB
            near = frozenset[int]()
            with contextlib.suppress(pynvml.NVMLError):  # a mask, in words of 64 bits
                mask = pynvml.nvmlDeviceGetCpuAffinity(device, (max(os.cpu_count() or 1, *usable_cores()) // 64) + 1)
                near = frozenset(64 * at + bit for at, word in enumerate(mask) for bit in range(64) if word >> bit & 1)
            gpus.append(Gpu(uuid, uuid, pynvml.nvmlDeviceGetName(device), memory_gib, near))
    return gpus


def _amd() -> list[Gpu]:
    gpus: list[Gpu] = []
    for node in sorted(_AMD_NODES.glob("[0-9]*"), key=lambda node: int(node.name)):
        with contextlib.suppress(OSError, KeyError):  # a device outside this cgroup cannot be read
            facts = dict(line.split() for line in (node / "properties").read_text().splitlines())
            if int(facts["simd_count"]):
                card = Path(f"/sys/class/drm/renderD{facts['drm_render_minor']}/device")
                name = (card / "product_name").read_text().strip() if (card / "product_name").exists() else "AMD GPU"
                memory_gib = int((card / "mem_info_vram_total").read_text()) / GIB
                near = cpu_list((card / "local_cpulist").read_text() if (card / "local_cpulist").exists() else "")
                key = f"GPU-{int(facts.get('unique_id', node.name)):016x}"
                gpus.append(Gpu(key, str(len(gpus)), name, memory_gib, near))
    return gpus


def busy_gpus() -> set[str]:
    """The keys of NVIDIA GPUs on which some process is computing now."""
    if not any(gpu.handle.startswith("GPU-") for gpu in visible_gpus()):
        return set()
    import pynvml

    busy = set()
    for gpu in visible_gpus():
        with contextlib.suppress(pynvml.NVMLError):
            if pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(gpu.key)):
                busy.add(gpu.key)
    return busy
