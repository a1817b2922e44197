"""Evidence of how fast the machine was during a run, taken off the clock. Standard library only.

The reference workload uses none of the libraries that a run measures, so it cannot share a slowdown of theirs.
"""

import contextlib
import functools
import hashlib
import mmap
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

HOST_REFERENCE = f"host 1, Python {sys.version}"
"""Two runs' references compare only if their names are equal, so a change of the workload needs a new number."""
PAUSE_S = 0.04
"""Of timed steps, between one reference and the next."""
CORES_A_TIME = 2
MOST_SAMPLES = 1000
WATCH_AROUND = "watch_around"
"""The key of a job that asks for `WatchAround`."""
_FRESH_BYTES = 2**21


class Reference(NamedTuple):
    name: str
    seconds: Callable[[], float]


@functools.cache
def _inputs() -> tuple[bytes, int, list[float]]:
    chance = random.Random(0)
    return bytes(2**20), 7**20_000, [chance.random() for _ in range(10_000)]


def _workload() -> None:
    """About a millisecond each of wide arithmetic, multiplication, branches and page faults."""
    block, large, unsorted = _inputs()
    hashlib.blake2b(block)
    _ = large * large, large * large, sorted(unsorted)
    with mmap.mmap(-1, _FRESH_BYTES, flags=mmap.MAP_PRIVATE) as fresh:
        fresh[:: mmap.PAGESIZE] = bytes(len(fresh) // mmap.PAGESIZE)


def _own_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else [0]


def _time_on_cores(turn: int) -> tuple[float, float]:
    """The mean time that the workload ran, and that it took, on the next cores in turn."""
    cores, spent = _own_cores(), []

    def visit() -> None:  # in a thread of its own, so that the step's threads stay where they are
        for place in range(turn * CORES_A_TIME, (turn + 1) * CORES_A_TIME):
            if sys.platform == "linux":
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(0, {cores[place % len(cores)]})
            began = time.thread_time(), time.perf_counter()
            _workload()
            spent.append((time.thread_time() - began[0], time.perf_counter() - began[1]))

    _inputs()
    (thread := threading.Thread(target=visit)).start()
    thread.join()
    return sum(ran for ran, _ in spent) / len(spent), sum(took for _, took in spent) / len(spent)


class _Counters(NamedTuple):
    """Seconds so far. Those but the first are 0 where Linux does not tell."""

    ran_s: float
    queued_s: float
    """This process's threads were ready to run, and had no core."""
    busy_s: float
    """Of its cores, with any process."""
    stolen_s: float
    """By the hypervisor."""

    @classmethod
    def now(cls) -> "_Counters":
        queued_ns = busy = stolen = 0
        for thread in Path("/proc/self/task").glob("*/schedstat"):
            with contextlib.suppress(OSError, IndexError):
                queued_ns += int(thread.read_text().split()[1])
        with contextlib.suppress(OSError):
            own = {f"cpu{core}" for core in _own_cores()}
            for name, *ticks in map(str.split, Path("/proc/stat").read_text().splitlines()):
                if name in own:
                    busy, stolen = busy + sum(map(int, ticks[:3])), stolen + int(ticks[7])
        tick_s = 1 / os.sysconf("SC_CLK_TCK")
        return cls(time.process_time(), queued_ns / 1e9, busy * tick_s, stolen * tick_s)


class MachineWatch:
    """Call `before` and `after` round each timed step, outside its clock."""

    def __init__(self, of_device: Reference | None = None, *, computes_here: bool = True) -> None:
        """`computes_here` is false where a GPU or other processes do the step's work."""
        self._of_device, self._follows = of_device, computes_here and of_device is None
        self._reference_s: list[float] = []
        self._crowded_s: list[float] = []
        self._steps_s = self._wanted_s = self._due_s = 0.0

    def before(self) -> None:
        if self._follows and len(self._crowded_s) < MOST_SAMPLES:
            self._before = _Counters.now()

    def after(self, step_s: float) -> None:
        if self._follows and len(self._crowded_s) < MOST_SAMPLES:
            used = _Counters(*(now - then for now, then in zip(_Counters.now(), self._before, strict=True)))
            # A library whose own threads wait for one another is slow by its own fault.
            self._crowded_s.append(max(min(used.queued_s, used.busy_s - used.ran_s), 0.0) + used.stolen_s)
            self._steps_s += step_s
            self._wanted_s += used.ran_s + self._crowded_s[-1]
        self._due_s -= step_s
        if self._due_s <= 0 and len(self._reference_s) < MOST_SAMPLES:
            self._due_s = PAUSE_S
            if self._of_device:
                self._reference_s.append(self._of_device.seconds())
            else:
                ran_s, took_s = _time_on_cores(len(self._reference_s))
                self._reference_s.append(ran_s if self._follows else took_s)

    def evidence(self) -> dict[str, Any]:
        """A result's `method.machine`; runner/comparing/machine.py explains it."""
        name = self._of_device.name if self._of_device else HOST_REFERENCE
        evidence = {"reference": name, "reference_s": [round(seconds, 7) for seconds in self._reference_s]}
        if not self._follows:
            return evidence
        crowded_s = [round(seconds, 5) for seconds in self._crowded_s]
        return evidence | {"crowded_s": crowded_s, "busy_share": min(self._wanted_s / max(self._steps_s, 1e-9), 1.0)}


class WatchAround:
    """For a program whose steps we cannot come between: make it before the program starts."""

    SAMPLES = 6

    def __init__(self) -> None:
        self._samples = [_time_on_cores(turn) for turn in range(self.SAMPLES)]
        self._began_s = time.perf_counter()

    def evidence(self, ran_s: float) -> dict[str, Any]:
        """`ran_s` is the CPU time that the program used."""
        share = ran_s / (time.perf_counter() - self._began_s)
        ran, took = zip(*self._samples, *map(_time_on_cores, range(self.SAMPLES, 2 * self.SAMPLES)), strict=True)
        reference_s = [round(seconds, 7) for seconds in took]
        return {
            "reference": HOST_REFERENCE,
            "reference_s": reference_s,
            "busy_share": min(share * sum(took) / sum(ran), 1.0),
        }
