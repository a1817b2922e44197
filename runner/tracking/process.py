"""Starts the publisher, in a process of its own, so that nothing W&B does can reach a measurement."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.core.errors import BadInput
from runner.core.sweep import Sweep
from runner.launch.base import Activity
from runner.launch.drive import Observer
from runner.reporting.console import command, console
from runner.tracking.options import Tracking, remembered

LOG = "wandb/publish.log"
QUIET_START_S = 3.0
"""An engine loads for longer than this before it times anything."""
FAREWELL_S = 2.0
# These belong to some other run, such as that of a script or an agent which started this command.
_OF_ANOTHER_RUN = ("RUN_ID", "NAME", "RESUME", "RESUME_FROM", "FORK_FROM", "SWEEP_ID", "SWEEP_PARAM_PATH", "SERVICE")


def _start(folder: Path, options: Tracking, *flags: str, **how: Any) -> subprocess.Popen[bytes]:
    folder = folder.resolve()
    (folder / LOG).parent.mkdir(exist_ok=True)
    env = {key: value for key, value in os.environ.items() if key not in [f"WANDB_{end}" for end in _OF_ANOTHER_RUN]}
    env |= {"WANDB_DATA_DIR": str(folder / "wandb" / "data"), "WANDB_CACHE_DIR": str(folder / "wandb" / "cache")}
    # With no image named, wandb asks Kubernetes for it.
    env |= {"WANDB_ERROR_REPORTING": "false", "WANDB_DOCKER": "", "WANDB_LAUNCH": "false", "OMP_NUM_THREADS": "1"}
    argv = [sys.executable, "-P", "-m", "runner.tracking.publisher", str(folder), options.model_dump_json(), *flags]
    with (folder / LOG).open("ab") as log:
        how.setdefault("stdout", log)
        return subprocess.Popen(["nice", "-n", "19"] * bool(flags) + argv, env=env, stderr=log, **how)


def publish(folder: Path, options: Tracking) -> int:
    """Sends all that is new, and waits for that. Gives an exit code."""
    with _start(folder, options, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        for line in process.stdout or ():
            console.print(line.decode(errors="replace").rstrip())
    if process.returncode in (0, 2):
        return process.returncode
    what = "W&B stopped answering" if process.returncode == -signal.SIGALRM else "Publishing to W&B failed"
    console.print(
        f"{what}; the results are safe. Log: {folder / LOG}\n"
        f"  Try again, or add --offline: {command(['publish', str(folder)])}",
        style="yellow",
    )
    return 1


def publish_if_tracked(folder: Path, options: Tracking | None = None) -> None:
    """For the end of a command, whose outcome it never changes. Without `options`, as the folder remembers."""
    try:
        if options:
            options.remember(folder)
        if (tracking := remembered(folder)).on:
            publish(folder, tracking)
    except (OSError, BadInput) as error:
        console.print(f"Nothing was published to W&B: {error}", style="yellow")


class _Follower:
    def __init__(self, options: Tracking) -> None:
        self._options = options
        self._process: subprocess.Popen[bytes] | None = None
        self._running: set[int] = set()
        self._unfinished: set[int] = set()

    def observe(self, sweep: Sweep, active: Mapping[int, Activity]) -> None:
        """Even at the lowest priority a process takes cache and bandwidth, so beside CPU runs it works between them."""
        running = {number for number, activity in active.items() if activity.state == "running"}
        unfinished = {number for number in active if number not in running or not sweep.result(number)}
        specs = [sweep.points[number].spec for number in running]
        if any(spec["device"] == "cpu" and spec["launcher"]["name"] == "local" for spec in specs):
            if running - self._running:
                self._give_leave(sweep, time.monotonic() + QUIET_START_S)
        elif active and unfinished != self._unfinished:
            self._give_leave(sweep, math.inf)
        self._running, self._unfinished = running, unfinished

    def _give_leave(self, sweep: Sweep, until: float) -> None:
        with contextlib.suppress(OSError):  # it has failed or is stuck; the end of the command tells
            if self._process is None:
                self._process = _start(sweep.folder, self._options, "--follow", stdin=subprocess.PIPE, bufsize=0)
            if pipe := self._process.stdin:
                os.set_blocking(pipe.fileno(), False)
                pipe.write(f"{until}\n".encode())

    def close(self) -> None:
        if self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=FAREWELL_S)
            self._process.kill()
            self._process.wait()


@contextlib.contextmanager
def tracked(sweep: Sweep, observe: Observer) -> Iterator[Observer]:
    """The observer, which also has results published as points finish, if the sweep is tracked."""
    try:
        options = remembered(sweep.folder)
    except BadInput:  # the runs matter more, and `publish_if_tracked` tells of it after them
        options = Tracking(name="none")
    if sweep.single or not options.on:
        yield observe
        return
    with contextlib.closing(_Follower(options)) as follower:

        def both(sweep: Sweep, active: Mapping[int, Activity]) -> None:
            observe(sweep, active)
            follower.observe(sweep, active)

        yield both
