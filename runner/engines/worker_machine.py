"""Evidence of how fast the machine was during a run, taken off the clock. Standard library only.

The reference workload uses none of the libraries that a run measures, so it cannot share a slowdown of theirs.
"""

import contextlib
import functools
import hashlib
import mmap
import operator
import os
import random
import statistics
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
SEVERAL_CORES = 1.3
"""A rank that keeps more cores than this busy also depends on how fast they hand data to one another."""
HANDOVERS = 64
_FRESH_BYTES, _HANDED_BYTES, _STREAMED_BYTES = 2**21, 2**18, 2**23


class Reference(NamedTuple):
    name: str
    seconds: Callable[[], float]


@functools.cache
def _inputs() -> tuple[bytes, int, list[float]]:
    chance = random.Random(0)
    return bytes(2**20), 7**20_000, [chance.random() for _ in range(10_000)]


@functools.cache
def _pair(size: int) -> tuple[bytearray, bytearray]:
    return bytearray(b"1" * size), bytearray(b"2" * size)


def _workload() -> None:
    """About a millisecond each of the shared cache, wide arithmetic, multiplication, branches and page faults."""
    (block, large, unsorted), (source, copy) = _inputs(), _pair(_STREAMED_BYTES)
    for _ in range(3):
        copy[:] = source
    hashlib.blake2b(block)
    _results = large * large, large * large, sorted(unsorted)
    with mmap.mmap(-1, _FRESH_BYTES, flags=mmap.MAP_PRIVATE) as fresh:
        fresh[:: mmap.PAGESIZE] = bytes(len(fresh) // mmap.PAGESIZE)


def _own_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else [0]


class _Timed(NamedTuple):
    ran_s: float
    took_s: float
    """With `ran_s`, the workload's mean on a core."""
    handover_s: float
    """Of a buffer that goes back and forth between two cores. A hypervisor may move them apart at any time."""


def _time_on_cores(turn: int) -> _Timed:
    """On the next cores in turn."""
    own = _own_cores()
    cores = [own[(turn * CORES_A_TIME + n) % len(own)] for n in range(CORES_A_TIME)]
    spent, handovers = list[tuple[float, float]](), list[float]()

    def move_to(core: int) -> None:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, {core})

    def visit() -> None:  # in a thread of its own, so that the step's threads stay where they are
        for core in cores:
            move_to(core)
            copy[:] = source
            began = time.thread_time(), time.perf_counter()
            _workload()
            spent.append((time.thread_time() - began[0], time.perf_counter() - began[1]))
        for core in cores * 4:
            move_to(core)
            began_s = time.perf_counter()
            back[:] = forth
            forth[:] = back
            handovers.append(time.perf_counter() - began_s)

    _inputs()
    (source, copy), (back, forth) = _pair(_STREAMED_BYTES), _pair(_HANDED_BYTES)
    (thread := threading.Thread(target=visit)).start()
    thread.join()
    ran_s, took_s = map(statistics.fmean, zip(*spent, strict=True))
    return _Timed(ran_s, took_s, HANDOVERS * statistics.median(handovers[CORES_A_TIME:]))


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
        self._handovers_s: list[float] = []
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
                timed = _time_on_cores(len(self._reference_s))
                self._reference_s.append(timed.ran_s if self._follows else timed.took_s)
                self._handovers_s.append(timed.handover_s)

    def evidence(self) -> dict[str, Any]:
        """A result's `method.machine`; runner/comparing/machine.py explains it."""
        name, times_s = self._of_device.name if self._of_device else HOST_REFERENCE, self._reference_s
        if self._wanted_s > SEVERAL_CORES * self._steps_s:
            name, times_s = f"{name}, on several cores", list(map(operator.add, times_s, self._handovers_s))
        evidence = {"reference": name, "reference_s": [round(seconds, 7) for seconds in times_s]}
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
        ran, took, _ = zip(*self._samples, *map(_time_on_cores, range(self.SAMPLES, 2 * self.SAMPLES)), strict=True)
        reference_s = [round(seconds, 7) for seconds in took]
        return {
            "reference": HOST_REFERENCE,
            "reference_s": reference_s,
            "busy_share": min(share * sum(took) / sum(ran), 1.0),
        }
