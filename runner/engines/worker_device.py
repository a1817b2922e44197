"""A rank's device under torch: its process group, clock, energy counter and peak memory."""

import contextlib
import importlib.metadata
import platform
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from runner.engines.worker_cpu_memory import cpu_peak_bytes
from runner.engines.worker_machine import Reference
from runner.engines.worker_protocol import PEER_PATIENCE_S, RunFailed, Worker

GIB = 2**30
REFERENCE_WIDTH, REFERENCE_GEMMS = 2048, 50


def join_ranks(worker: Worker, packages: Iterable[str]) -> torch.device:
    """Picks this rank's device, joins the other ranks, and records the device and the packages' versions."""
    if worker.spec["device"] == "cuda":
        if worker.local_rank >= torch.cuda.device_count():
            seen = f"torch {torch.__version__} sees {torch.cuda.device_count()} GPUs"
            raise RunFailed("crashed", f"{seen}, and this rank needs GPU {worker.local_rank}. Run `doctor` there.")
        device = torch.device("cuda", worker.local_rank)
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
    # ROCm's torch answers to the names "cuda" and "nccl" with HIP and RCCL.
    backend = "nccl" if device.type == "cuda" else "gloo"
    # The launcher owns the time limit, so that a hang ends as `timeout` and not as a crash in a collective.
    dist.init_process_group(backend, timeout=timedelta(seconds=worker.spec["time_limit_s"] + PEER_PATIENCE_S))
    versions = {package: importlib.metadata.version(package) for package in packages}
    worker.report(environment={"backend": backend, "versions": versions, **describe_device(device)})
    return device


def describe_device(device: torch.device) -> dict[str, Any]:
    if device.type == "cpu":
        return {"device": "cpu", "device_name": platform.machine(), "threads_per_rank": torch.get_num_threads()}
    return {
        "device": "cuda",
        "device_name": torch.cuda.get_device_name(device),
        "device_memory_gib": torch.cuda.get_device_properties(device).total_memory / GIB,
        "runtime": f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}",
        "nccl": ".".join(map(str, torch.cuda.nccl.version())),
    }


def gemm_reference(device: torch.device) -> Reference:
    """Its speed depends on torch too, so its name has torch's version."""

    def seconds() -> float:
        factor = torch.full((REFERENCE_WIDTH, REFERENCE_WIDTH), 1 / REFERENCE_WIDTH, dtype=torch.half, device=device)
        product = factor @ factor
        float(product[0, 0])  # waits for the device
        began_s = time.perf_counter()
        for _ in range(REFERENCE_GEMMS):
            torch.mm(factor, factor, out=product)
        float(product[0, 0])
        return time.perf_counter() - began_s

    return Reference(f"GEMM 1, torch {torch.__version__}", seconds)


class TorchClock:
    """CUDA events on a GPU, the monotonic clock on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if device.type == "cuda" else []
        self._started_s = 0.0
        self.reference = gemm_reference(device) if self._events else None

    def slowest(self, seconds: float) -> float:
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return seconds
        shared = torch.tensor(seconds, dtype=torch.float64, device=self._device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return float(shared)

    def start(self) -> None:
        self.slowest(0.0)  # a barrier
        if self._events:
            torch.cuda.synchronize()
            self._events[0].record()
        self._started_s = time.perf_counter()

    def stop(self) -> tuple[float, float]:
        if self._events:
            torch.cuda.synchronize()  # side streams too, which the event alone would not wait for
            self._events[1].record()
            self._events[1].synchronize()
            seconds = self._events[0].elapsed_time(self._events[1]) / 1000
        else:
            seconds = time.perf_counter() - self._started_s
        return seconds, self.slowest(seconds)

    def energy_j(self) -> float | None:
        if self._device.type == "cuda" and not torch.version.hip:
            with contextlib.suppress(ImportError):
                import pynvml

                with contextlib.suppress(pynvml.NVMLError):  # older cards and MIG slices have no counter
                    pynvml.nvmlInit()
                    uuid = f"GPU-{torch.cuda.get_device_properties(self._device).uuid}"
                    return (
                        float(pynvml.nvmlDeviceGetTotalEnergyConsumption(pynvml.nvmlDeviceGetHandleByUUID(uuid))) / 1e3
                    )
        return None


def report_peak_memory(worker: Worker, device: torch.device, step: Callable[[], object]) -> None:
    """Records the most bytes that live tensors held during one more, untimed step."""
    worker.phase("measuring memory")
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        step()
        torch.cuda.synchronize()
        reserved = {"peak_reserved_gib": torch.cuda.max_memory_reserved() / GIB}
        worker.report(rank={"peak_memory_gib": torch.cuda.max_memory_allocated() / GIB, **reserved})
    else:
        worker.report(rank={"peak_memory_gib": cpu_peak_bytes(step) / GIB})
    if dist.is_initialized():
        TorchClock(device).slowest(0.0)  # a rank that left now could cut a peer's last transfer short
