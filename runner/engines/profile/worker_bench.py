"""Times short calls, one wanted shape after another, until the budget is spent."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from runner.engines.worker_device import TorchClock
from runner.engines.worker_protocol import Worker

Call = Callable[[], object]
Passes = Callable[[Mapping[str, Any], torch.device], Mapping[str, Call]]
"""Makes the operands of one wanted timing, and gives what to call for each of its passes."""
SAMPLE_S = {"cpu": 0.001, "cuda": 0.02}
"""A sample has as many calls as take this long. On a GPU that is long enough for the clock to feel the power limit."""
MOST_CALLS = 100
"""A GPU's queue holds about a thousand kernels, past which the host waits."""
SAMPLES, FEWEST_SAMPLES, AMPLE_S = 7, 3, 0.1
GPU_CYCLES_S = 2.5e9
"""No slower than any GPU's clock, so that a spin of so many cycles lasts long enough."""


def time_all(worker: Worker, device: torch.device, passes: Passes) -> None:
    """All ranks time the same thing at once, as they would run it in a step, and the slowest counts."""
    clock, spent_s = TorchClock(device), 0.0
    for index, wanted in enumerate(worker.job["wanted"]):
        if spent_s >= worker.spec["budget_s"]:
            break
        started_s = time.perf_counter()
        try:
            samples = {name: _samples(call, clock, device) for name, call in passes(wanted, device).items()}
        except RuntimeError as error:  # no kernel for it, or no room
            if worker.world_size > 1:  # the others are waiting for this rank
                raise
            reason = str(error).partition("\n")[0][:200]
            worker.emit("untimed", reason=f"{wanted['kind']} {wanted['shape']}: {reason}")
        else:
            worker.emit("timing", index=index, samples=samples)
        spent_s += clock.slowest(time.perf_counter() - started_s)
    dist.barrier()


def _samples(call: Call, clock: TorchClock, device: torch.device) -> list[float]:
    call()  # loads the kernel, and lets the allocator grow
    clock.start()
    launched_s = time.perf_counter()
    call()
    launch_s = time.perf_counter() - launched_s
    calls = min(math.ceil(SAMPLE_S[device.type] / clock.stop()[1]), MOST_CALLS)
    samples: list[float] = []
    while len(samples) < FEWEST_SAMPLES or (len(samples) < SAMPLES and sum(samples) * calls < AMPLE_S):
        clock.start()
        if device.type == "cuda":
            samples.append(clock.slowest(_queued_s(call, calls, launch_s)) / calls)
        else:
            for _ in range(calls):
                call()
            samples.append(clock.stop()[1] / calls)
    return samples


def _queued_s(call: Call, calls: int, launch_s: float) -> float:
    """The GPU spins while the host queues the calls, so that launching is not in their time: the model adds that."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int((1.5 * calls * launch_s + 1e-3) * GPU_CYCLES_S))
    if dist.get_world_size() > 1:  # the ranks' spins end at different times
        dist.all_reduce(torch.zeros(1, device="cuda"))
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000
