"""Under a Hydra launcher that waits for its jobs, such as `basic`, `submitit_local` or `joblib`."""

import functools
import os
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

import psutil
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from runner.cli.stock.carrier import Carrier
from runner.core.errors import BadInput
from runner.core.hardware import Hardware
from runner.core.record import PluginConfig
from runner.core.result import Status
from runner.core.secrets import scrub
from runner.core.spec import RunSpec
from runner.core.sweep import Sweep
from runner.launch.base import Activity, Task
from runner.launch.local import Local, unfinished

_ON_THIS_MACHINE = ("BasicLauncher", "LocalLauncher", "JoblibLauncher")


class Waiting(Local):
    def __init__(self, carrier: Carrier) -> None:
        super().__init__()
        self._carrier = carrier
        self._here = carrier.target.endswith(_ON_THIS_MACHINE)
        self._launched: Future[object] | None = None

    def hardware(self, options: PluginConfig, device: str | None) -> Hardware | None:
        return super().hardware(options, device) if self._here else None

    def gpus(self, spec: RunSpec) -> int | None:
        if not self._here:
            return None
        visible = super().gpus(spec) or 0
        return min(visible, self._carrier.params.get("gpus_per_node", visible) or 0)  # submitit hides all others

    def check(self, spec: RunSpec, *, dry_run: bool) -> None:
        if (self._carrier.params.get("tasks_per_node") or 1) > 1:
            raise BadInput("hydra.launcher.tasks_per_node must be 1: each job starts its own ranks.")
        given = self._carrier.params.get("gpus_per_node", spec.gpus) or 0
        if spec.device == "cuda" and given < spec.gpus:
            raise BadInput(
                f"hydra/launcher={self._carrier.name} gives a job {given} GPUs, and this run needs {spec.gpus}. "
                f"Give hydra.launcher.gpus_per_node={spec.gpus}."
            )
        if self._here:
            super().check(spec, dry_run=dry_run)

    def start(self, sweep: Sweep, tasks: Sequence[Task], lock: int) -> None:
        super().start(sweep, [], lock)
        job = functools.partial(_run_task, sweep.folder, tasks, sweep.last_cancel, (socket.gethostname(), os.getpid()))
        self._launched = launched = Future[object]()

        def launch() -> None:
            try:
                launched.set_result([ended.return_value for ended in self._carrier.launch(sweep, tasks, job)])
            except BaseException as error:
                launched.set_exception(error)

        threading.Thread(target=launch, daemon=True).start()

    def poll(self, sweep: Sweep) -> dict[int, Activity]:
        if self._launched and not self._launched.done():
            return unfinished(sweep)
        if self._launched:
            error, self._launched = self._launched.exception(), None
            cause = f"hydra/launcher={self._carrier.name} left no result: {scrub(str(error or 'it gave no reason'))}"
            status: Status = "cancelled" if sweep.cancelled else "crashed"
            if error:  # it waits for no other job after one has failed
                sweep.cancel()
            for number in range(len(sweep.points)):
                if not sweep.result(number):
                    sweep.settle(number, status, "It was cancelled." if status == "cancelled" else cause[:2000])
        return super().poll(sweep)

    def pause(self, sweep: Sweep) -> None:
        time.sleep(0.1)

    def cancel(self, sweep: Sweep) -> None:
        sweep.cancel()


def _run_task(folder: Path, tasks: Sequence[Task], last_cancel: bytes, command: tuple[str, int], _: DictConfig) -> None:
    """The launcher's task function. The config that Hydra composes for it is not used: the points are frozen."""
    sweep, (host, pid) = Sweep.open(folder), command
    sweep.last_cancel = last_cancel
    Local().run(sweep, tasks[HydraConfig.get().job.num], lambda: host == socket.gethostname() and not _lives(pid))


def _lives(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
