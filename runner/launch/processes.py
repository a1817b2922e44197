"""Finds and ends all processes of a run, including those that left their parent, group or session."""

import contextlib
import os
import time
from collections.abc import Iterable

import psutil

from runner.launch.rank import PATIENCE_S

MARK_VARIABLE = "MESHRUNNER_MARK"
"""Each launch gets a random value, which all of its processes inherit."""


def new_mark() -> str:
    return os.urandom(8).hex()


def marked(mark: str) -> list[psutil.Process]:
    marked = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(MARK_VARIABLE, "").startswith(mark):
                marked.append(process)
    return marked


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def end_all(mark: str, also: Iterable[psutil.Process] = ()) -> None:
    """Kills until none is left, since one may be starting another. Gives up on those stuck in the kernel."""
    deadline = time.monotonic() + PATIENCE_S
    doomed = {*also, *marked(mark)}
    while doomed and time.monotonic() < deadline:
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
        doomed = {*filter(_holds_on, doomed), *marked(mark)}


def _holds_on(process: psutil.Process) -> bool:
    """A dying process loses its environment first, and its GPU only when its last thread has ended."""
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False


def resident_bytes(processes: Iterable[psutil.Process]) -> int:
    """Memory that is the processes' own: libraries and mapped files, which ranks share, do not count."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total
