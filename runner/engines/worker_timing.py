"""The one way of measuring: which steps count, and when there are enough. Standard library only."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol, SupportsFloat

from runner.core.statistics import median_interval
from runner.engines.worker_machine import MachineWatch, Reference
from runner.engines.worker_protocol import RunFailed, Worker

TIGHT = 0.01
"""Half the interval's width, as a share of its middle, at which timing stops."""
FEWEST_WHEN_TIGHT = 10
FEWEST_WHEN_SLOW = 3
MOST_SKIPPED_IN_A_ROW = 50


class Sampler:
    """Takes a run's steps one by one. Every rank that gives it the same times gets the same answers."""

    def __init__(self, spec: Mapping[str, Any]) -> None:
        self.samples: list[float] = []
        self.stopped_by: str | None = None
        self._spec = spec
        self._warmups_left: int = spec["warmup"]
        self._spent_s = 0.0
        self._next_look = FEWEST_WHEN_TIGHT

    @property
    def warming_up(self) -> bool:
        return self._warmups_left > 0

    def add(self, seconds: float) -> None:
        if self.warming_up:
            self._warmups_left -= 1
            return
        self.samples.append(seconds)
        self._spent_s += seconds
        count = len(self.samples)
        if self._spec["iters"] is not None:
            self.stopped_by = "iters" if count >= self._spec["iters"] else None
        elif count >= self._next_look and self._is_tight():
            self.stopped_by = "interval"
        elif self._spent_s >= self._spec["budget_s"] and count >= FEWEST_WHEN_SLOW:
            self.stopped_by = "budget"

    def _is_tight(self) -> bool:
        # Each look is a chance to stop on a lucky streak, so they are few.
        self._next_look *= 2
        interval = median_interval(self.samples)
        return interval is not None and interval[1] - interval[0] <= TIGHT * sum(interval)


class Clock(Protocol):
    reference: Reference | None
    """A fixed workload for its device. With none, that of the host stands in."""

    def start(self) -> None:
        """Waits until every rank's device is idle."""

    def stop(self) -> tuple[float, float]:
        """Waits for the device. Gives this rank's seconds since the start, and the slowest rank's."""

    def energy_j(self) -> float | None:
        """The device's energy counter, where it has one."""


class WallClock:
    """For one process whose step returns only when its work is done."""

    reference: Reference | None = None

    def start(self) -> None:
        self._started_s = time.perf_counter()

    def stop(self) -> tuple[float, float]:
        seconds = time.perf_counter() - self._started_s
        return seconds, seconds

    def energy_j(self) -> float | None:
        return None


class StepTimer:
    """Times and records steps, for a loop that someone else owns: `start()`, the step, `stop()`, `record()`."""

    def __init__(self, worker: Worker, clock: Clock) -> None:
        self._worker, self._clock = worker, clock
        self._sampler = Sampler(worker.spec)
        self._machine = MachineWatch(clock.reference, computes_here=worker.spec.get("device") != "cuda")
        self._skipped_in_a_row = 0
        self._energy_at_start_j: float | None = None
        self._metered_from_s = 0.0
        self._seconds = (0.0, 0.0)

    @property
    def done(self) -> bool:
        return self._sampler.stopped_by is not None

    def start(self) -> None:
        if not self._sampler.warming_up and not self._sampler.samples:
            self._energy_at_start_j, self._metered_from_s = self._clock.energy_j(), time.perf_counter()
        self._machine.before()
        self._clock.start()

    def stop(self) -> None:
        self._seconds = self._clock.stop()
        if not self._sampler.warming_up:
            self._machine.after(self._seconds[1])

    def record(self, values: Mapping[str, SupportsFloat] | None) -> None:
        """`values` are the step's loss and the like; None for a step that fp16 skipped, which is not timed."""
        own_s, slowest_s = self._seconds
        if values is None:
            self._worker.emit("step", kind="skipped", seconds=own_s, values={})
            self._skipped_in_a_row += 1
            if self._skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
                raise RunFailed("diverged", f"{MOST_SKIPPED_IN_A_ROW} steps in a row overflowed. Try precision=bf16.")
            return
        self._skipped_in_a_row = 0
        numbers = {name: float(value) for name, value in values.items()}
        for name, number in numbers.items():
            if not math.isfinite(number):
                raise RunFailed("diverged", f"{name} is {number}. Try a lower learning rate or a wider precision.")
        self._worker.emit("step", kind="warmup" if self._sampler.warming_up else "timed", seconds=own_s, values=numbers)
        self._sampler.add(slowest_s)
        if self.done:
            before_j, after_j = self._energy_at_start_j, self._clock.energy_j()
            # The counter is too coarse to read round each step, so the time between steps is taken off in proportion.
            timed_share = min(sum(self._sampler.samples) / (time.perf_counter() - self._metered_from_s), 1)
            energy = {} if before_j is None or after_j is None else {"energy_j": (after_j - before_j) * timed_share}
            self._worker.report(method={"stopped_by": self._sampler.stopped_by}, rank=energy)
            self._worker.emit("machine", **self._machine.evidence())


def time_steps(
    worker: Worker,
    clock: Clock,
    step: Callable[[], object],
    values: Callable[[], Mapping[str, SupportsFloat] | None] = dict,
) -> None:
    """Runs `step` until there are enough samples. `values` is called after each step, off the clock."""
    timer = StepTimer(worker, clock)
    while not timer.done:
        timer.start()
        step()
        timer.stop()
        timer.record(values())
