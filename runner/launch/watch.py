"""Watches a node's ranks until a run ends, by itself or because it has to."""

import contextlib
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from runner.core.spec import RunSpec
from runner.engines.worker_protocol import (
    SHARED_DISK_LAG_S,
    EventReader,
    RunFailed,
    events_path,
    host_name,
    read_events,
)
from runner.launch.failures import memory_advice, overdue, root_cause
from runner.launch.processes import descendants, resident_bytes
from runner.launch.suspension import RunningClock

GIB = 2**30
TICK_S = 0.25
HOST_RESERVE_BYTES = 256 * 2**20
"""With less than this free, Linux thrashes for minutes before it kills anything."""
TEARDOWN_S = 3.0
"""How long the other ranks get to say what they saw, after one has failed."""


class Stopped(Exception):
    """The run was told to stop, and the message says by what."""


class Watch:
    """One started process tree, which may run several cases one after another."""

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        lead: Path,
        ranks: int,
        *,
        all_here: bool,
        stop_reason: Callable[[], str | None],
    ) -> None:
        self._process, self._lead, self._all_here, self._stop_reason = process, lead, all_here, stop_reason
        self._readers = [EventReader(events_path(lead, rank)) for rank in range(ranks)]
        self._latest: list[dict[str, dict[str, Any]]] = [{} for _ in range(ranks)]
        self.alive = True
        """Whether later cases can still expect to be run."""
        self.suspensions_s: list[float] = []
        """Those of the latest case."""

    def until_done(self, spec: RunSpec, folder: Path, *, shared: bool) -> None:
        """Returns when the run in `folder` has finished its work. Raises RunFailed or Stopped if it does not."""
        clock = RunningClock()
        self.suspensions_s = clock.suspensions_s
        case = EventReader(events_path(folder, 0))
        exited_at = None
        self.alive = False
        while True:
            code, elapsed_s = self._process.poll(), clock.elapsed_s()
            self._read()
            if shared and any(event["event"] == "done" for event in case.new_events()):
                self.alive = True
                return
            if reason := self._stop_reason():
                raise Stopped(reason)
            exits = [rank["exit"]["code"] for rank in self._latest if "exit" in rank]
            if code or any(exits):
                raise self._failure(spec, folder)
            if code == 0:
                exited_at = exited_at or elapsed_s
                if len(exits) == len(self._latest):
                    return
                if self._all_here or elapsed_s > exited_at + SHARED_DISK_LAG_S:
                    raise self._failure(spec, folder)
            elif elapsed_s > spec.time_limit_s:
                time.sleep(1)  # workers print their stacks at the limit
                raise overdue(spec, self._events(folder), self._lead)
            self._guard_memory(spec)
            self._wait(TICK_S)

    def _read(self) -> None:
        for latest, reader in zip(self._latest, self._readers, strict=True):
            latest.update((event["event"], event) for event in reader.new_events())

    def _wait(self, seconds: float) -> None:
        if self._process.returncode is not None:
            time.sleep(seconds)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def _events(self, folder: Path) -> dict[int, list[dict[str, Any]]]:
        """A later case's own events, with those of the process that runs it."""
        events = read_events(self._lead)
        if folder == self._lead:
            return events
        current = read_events(folder)
        return {
            rank: current.get(rank, []) + [event for event in process if event["event"] in ("start", "exit")]
            for rank, process in events.items()
        }

    def _failure(self, spec: RunSpec, folder: Path) -> Exception:
        self._wait(TEARDOWN_S if self._process.returncode is None else 0.1)
        # A scheduler signals every process of a job, and this one may have been the last.
        if reason := self._stop_reason():
            return Stopped(reason)
        self._process.terminate()
        self._wait(TEARDOWN_S if self._process.returncode is None else 0)
        events = self._events(folder)
        if not self._all_here:  # ranks that are still running on other nodes have not fallen
            events = {
                rank: history
                for rank, history in events.items()
                if any(e["event"] in ("exit", "failure") for e in history)
            }
        return root_cause(spec, events, self._lead)

    def _guard_memory(self, spec: RunSpec) -> None:
        limit_gib, host = getattr(spec.launcher, "memory_gib", None), psutil.virtual_memory()
        if limit_gib is None and host.available > HOST_RESERVE_BYTES:
            return
        held = resident_bytes(descendants(self._process.pid))
        if limit_gib is not None and held > limit_gib * GIB:
            cause = f"more than launcher.memory_gib={limit_gib:g}"
        elif host.available <= HOST_RESERVE_BYTES and held > host.total / 4:
            cause = f"and the host, which has {host.total / GIB:.0f} GiB, had none left"
        else:
            return
        text = f"The ranks on {host_name()} held {held / GIB:.1f} GiB of host memory, {cause}."
        raise RunFailed("oom", f"{text} {memory_advice(spec)}\nLogs: {self._lead / 'ranks'}")
