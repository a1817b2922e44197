"""The rounds of a tuning run, until the search stops or the user does. One command at a time drives them."""

import contextlib
import shlex
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from runner.core.errors import BadInput
from runner.core.sweep import Sweep
from runner.launch import drive
from runner.launch.base import Launcher
from runner.resolve.freeze import Cluster
from runner.tuning.layout_tuner import LayoutTuner
from runner.tuning.rate_tuner import RateTuner
from runner.tuning.record import Outcome, Tuning
from runner.tuning.rounds import Round, Tuner

_LOCK = "tune"


class RunSweep(Protocol):
    """Starts the points that are due, and returns when all have ended. `again` is as for `drive.start`."""

    def __call__(self, sweep: Sweep, launcher: Launcher, *, again: bool = False) -> None: ...


def tuner_of(folder: Path, tuning: Tuning, cluster: Cluster) -> Tuner:
    return (RateTuner if tuning.searches_a_rate else LayoutTuner)(folder, tuning, cluster)


def run_rounds(
    sweep: Sweep, tuner: Tuner, launcher: Launcher, run_sweep: RunSweep, announce: Callable[[Round, int], None]
) -> None:
    """`announce` is given each further round, and the count of points before it."""
    folder = sweep.folder
    with _alone(sweep):
        sweep = Sweep.open(folder)  # as the last command to hold the lock left it
        drive.look(sweep, launcher)
        # On a cluster each round may be resumed, and a layout that always crashes would hold up the next for ever.
        again = not launcher.detached or tuner.tuning.outcome is not None or _was_cancelled(sweep)
        tuner.tuning.model_copy(update={"outcome": None}).write(folder)
        run_sweep(sweep, launcher, again=again)
        while not _was_cancelled(sweep):
            decision = tuner.next_round(sweep)
            if isinstance(decision, Outcome):
                tuner.tuning.model_copy(update={"outcome": decision}).write(folder)
                return
            announce(decision, len(sweep.points))
            sweep.extend(decision.points)
            run_sweep(sweep, launcher)


def cancel_tuning(sweep: Sweep) -> None:
    """Returns when nothing runs and no command is left that could start a further round."""
    launcher = drive.launcher_of(sweep)
    while True:
        driven = _is_driven(sweep)
        drive.cancel(Sweep.open(sweep.folder), launcher)
        if not driven:
            return
        time.sleep(0.2)


def _was_cancelled(sweep: Sweep) -> bool:
    """By `cancel`, or a run of it by the cluster or by hand."""
    statuses = [result.status for result in sweep.results().values()]
    return sweep.cancelled or "cancelled" in statuses


def _is_driven(sweep: Sweep) -> bool:
    with contextlib.suppress(BlockingIOError), sweep.locked(_LOCK, wait=False):
        return False
    return True


@contextlib.contextmanager
def _alone(sweep: Sweep) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(sweep.locked(_LOCK, wait=False))
        except BlockingIOError:
            where = shlex.quote(str(sweep.folder))
            raise BadInput(f"Another command is tuning {where} now. `status {where}` shows how it stands.") from None
        yield
