"""Runs one rank's command, keeps its output, and records how it ended. It runs in the worker's interpreter."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO

from runner.core.secrets import scrub
from runner.engines.worker_machine import WATCH_AROUND, WatchAround
from runner.engines.worker_protocol import FOLDER_VARIABLE, JOB_FILE, emit, host_name, log_path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LONGEST_LINE_BYTES = 2**20
PATIENCE_S = 20
"""For killed processes to be gone."""


def die_with_parent(sent: int = signal.SIGKILL) -> None:
    """Has Linux signal this process when its parent ends, however that happens."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(sent))


def adopt_orphans() -> None:
    """Has Linux make this process the parent of any descendant whose own parent ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _kernel_oom_kills() -> int:
    """How many processes the kernel has killed for memory since boot, under cgroup limits too."""
    with contextlib.suppress(OSError):
        return int(dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines()).get("oom_kill", 0))
    return 0


def _copy_lines(source: IO[bytes], path: Path, lost: threading.Event) -> None:
    """On a full disk it keeps reading, or the rank would block."""
    with contextlib.ExitStack() as stack:
        log = None
        while line := source.readline(_LONGEST_LINE_BYTES):
            line = scrub(line.decode(errors="replace")).encode()
            try:
                log = log or stack.enter_context(path.open("ab", buffering=0))
                if log.write(line) < len(line):
                    lost.set()
            except OSError:
                lost.set()


def _children() -> list[int]:
    children = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(path.name))
    return children


def _end_descendants() -> None:
    """Each child that is killed leaves its own children to this process, whatever their group or session."""
    deadline = time.monotonic() + PATIENCE_S
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for pid in _children():
                    with contextlib.suppress(OSError):
                        os.kill(pid, signal.SIGKILL)
                time.sleep(0.01)


def _end_everything(*_: object) -> None:
    _end_descendants()
    os.killpg(0, signal.SIGKILL)


def _wait(child: "subprocess.Popen[bytes]") -> int:
    """Its exit code. Orphans that end before it are reaped on the way."""
    while (ended := os.wait())[0] != child.pid:
        pass
    child.returncode = os.waitstatus_to_exitcode(ended[1])
    return child.returncode


def main() -> int:
    # If everything above is killed at once, this is the last that can end the processes which the rank started.
    with contextlib.suppress(PermissionError):  # node.py has made it a leader already
        os.setpgid(0, 0)
    adopt_orphans()
    signal.signal(signal.SIGUSR1, _end_everything)
    die_with_parent(signal.SIGUSR1)
    folder, rank = Path(os.environ[FOLDER_VARIABLE]), int(os.environ["RANK"])
    job = json.loads((folder / JOB_FILE).read_bytes())
    with contextlib.suppress(
        OSError
    ):  # if the host runs out of memory, the kernel should take this and not a bystander
        Path("/proc/self/oom_score_adj").write_text("1000")
    oom_kills, machine = _kernel_oom_kills(), WatchAround() if job["job"].get(WATCH_AROUND) else None
    try:
        child = subprocess.Popen(
            job["argv"],
            cwd=job["cwd"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            preexec_fn=die_with_parent,
        )
    except OSError as error:
        emit(folder, rank, "failure", status="crashed", message=f"{job['argv'][0]} cannot be started: {error.strerror}")
        emit(folder, rank, "exit", code=127, stopped=False)
        return 1
    stopped, lost = threading.Event(), threading.Event()

    def stop(*_: object) -> None:
        stopped.set()
        if child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, signal.SIGTERM)

    signal.signal(signal.SIGTERM, stop)
    copier = threading.Thread(target=_copy_lines, args=(child.stdout, log_path(folder, rank), lost), daemon=True)
    copier.start()
    try:
        emit(folder, rank, "start", pid=child.pid, host=host_name())
        code = _wait(child)
        copier.join(timeout=2)  # a grandchild may hold the pipe open
        if machine and not code:
            emit(folder, rank, "machine", **machine.evidence(os.times().children_user + os.times().children_system))
        ending = {"stopped": stopped.is_set(), "oom_kill": _kernel_oom_kills() > oom_kills}
        emit(folder, rank, "exit", code=code, lost_output=lost.is_set(), **ending)
    finally:
        _end_descendants()
    return 1 if code else 0


if __name__ == "__main__":
    sys.exit(main())
