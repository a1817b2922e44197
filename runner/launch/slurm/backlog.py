"""The tasks of a sweep that wait to be submitted. They are kept in its folder, so any command can go on with them."""

import json
import time
from collections.abc import Callable, Collection, Sequence

from pydantic import Field

from runner.core.record import Record
from runner.core.store import read_versioned, write_atomically
from runner.core.sweep import Sweep
from runner.launch.base import Task

FORMAT = 1
BACKLOG_FILE = "backlog.json"
RETRY_S = 15
"""How often a full queue is tried again while none of the sweep's own jobs has left it."""
Send = Callable[[Sequence[Task]], tuple[Sequence[Task], str | None]]
"""Submits tasks. Gives those for which the queue had no room, with sbatch's words."""


class Backlog(Record):
    format: int = FORMAT
    tasks: list[list[int]] = Field(default_factory=list)
    why: str = "a command that ended as it submitted"


def read_backlog(sweep: Sweep) -> Backlog:
    path = sweep.folder / BACKLOG_FILE
    return Backlog.parse(read_versioned(path, FORMAT), f"{path} is damaged: ") if path.exists() else Backlog()


class Feeder:
    """Submits a backlog as the queue has room. Use it with the sweep locked, and `refresh` it first."""

    def __init__(self) -> None:
        self.backlog = Backlog()
        self._queued_when_full, self._retry_at = 0, 0.0

    def refresh(self, sweep: Sweep, in_queue: Collection[int]) -> None:
        """Drops what was cancelled, and what a command submitted just before it was killed."""
        self.backlog = read_backlog(sweep)
        tasks = self.backlog.tasks
        self._keep(sweep, [task for task in tasks if task[0] not in in_queue and not sweep.result(task[0], fresh=True)])

    def add(self, sweep: Sweep, tasks: Sequence[Task]) -> None:
        self._keep(sweep, [*self.backlog.tasks, *tasks])
        self._retry_at = 0.0

    def feed(self, sweep: Sweep, queued: int, send: Send) -> None:
        """`queued` counts the sweep's jobs. With none, all go at once, and their arrays keep to `max_running`.

        Slurm has no cap across the arrays of two submissions, so beside earlier jobs only as many go as the cap leaves.
        """
        tasks: list[Task] = list(self.backlog.tasks)
        if not tasks or (queued >= self._queued_when_full and time.monotonic() < self._retry_at):
            return
        cap = min(sweep.points[task[0]].spec["launcher"]["max_running"] for task in tasks)
        most, why = len(tasks), f"launcher.max_running={cap}"
        while chunk := tasks[: max(min(most, cap - queued), 0) if queued else most]:
            left, refusal = send(chunk)
            tasks, queued = [*left, *tasks[len(chunk) :]], queued + len(chunk) - len(left)
            if refusal:  # sbatch refuses a whole array, and does not say how much room there is
                most, why = len(left) // 2, f"the limit on submitted jobs ({refusal.partition(';')[0]})"
                self._queued_when_full, self._retry_at = queued, time.monotonic() + RETRY_S
        self._keep(sweep, tasks, why)

    def _keep(self, sweep: Sweep, tasks: Sequence[Task], why: str | None = None) -> None:
        kept = Backlog(tasks=list(map(list, tasks)), why=why or self.backlog.why) if tasks else Backlog()
        if kept != self.backlog and tasks:
            write_atomically(sweep.folder / BACKLOG_FILE, json.dumps(kept.model_dump()))
        elif kept != self.backlog:
            (sweep.folder / BACKLOG_FILE).unlink()
        self.backlog = kept
