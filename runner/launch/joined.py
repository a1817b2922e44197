"""A run whose ranks mpirun or torchrun has started: each copy of the command supervises its own rank."""

import time
from collections.abc import Sequence
from pathlib import Path

from runner.core.errors import BadInput
from runner.core.point import POINT_FILE
from runner.core.spec import RunSpec
from runner.core.store import RESULT_FILE
from runner.core.sweep import Sweep
from runner.engines.base import load_engine
from runner.engines.worker_protocol import SHARED_DISK_LAG_S
from runner.launch.base import Task
from runner.launch.local import Local
from runner.launch.placement import RankPlacement
from runner.launch.supervisor import on_signals, supervise
from runner.launch.watch import TICK_S, Stopped


class Joined(Local):
    """The first rank's launcher."""

    def __init__(self, place: RankPlacement) -> None:
        super().__init__()
        self._place = place

    def gpus(self, spec: RunSpec) -> int | None:
        here = super().gpus(spec) or 0
        return self._place.nodes if here >= self._place.ranks_here else 0

    def check(self, spec: RunSpec, *, dry_run: bool) -> None:
        if spec.gpus != self._place.nodes:
            ranks = self._place.nodes
            raise BadInput(f"{ranks} ranks were started, and the layout has {spec.gpus}. Give gpus={ranks}.")
        if not load_engine(spec.engine.name).resources(spec).torchrun:
            raise BadInput(f"engine={spec.engine.name} starts its own ranks. Run it without mpirun or torchrun.")
        super().check(spec, dry_run=dry_run)

    def start(self, sweep: Sweep, tasks: Sequence[Task], lock: int) -> None:
        try:
            supervise([sweep.folder], self._place, on_signals())
        except Stopped as stop:
            sweep.settle(0, "cancelled", str(stop))


def join(folder: Path, place: RankPlacement) -> int:
    """What the other ranks do. They exit 0 and leave the verdict to the first, which a failure would cut short."""
    stop_reason, deadline = on_signals(), time.monotonic() + 2 * SHARED_DISK_LAG_S
    if (folder / RESULT_FILE).exists():  # the first rank refuses such a folder
        return 0
    while not (folder / POINT_FILE).exists():
        if stop_reason() or time.monotonic() > deadline:
            return 1
        time.sleep(TICK_S)
    try:
        supervise([folder], place, stop_reason)
    except Stopped:
        return 1
    return 0
