"""One command's work on a tuning run: a round at a time, until the search stops or the user does."""

import contextlib
import shlex
import time
from collections.abc import Iterator, Sequence

from runner.cli.overrides import parse
from runner.cli.session import Detached, Interrupted, run_sweep
from runner.core.errors import BadInput
from runner.core.sweep import Sweep
from runner.launch import drive
from runner.reporting.console import console
from runner.reporting.summarize import summarize
from runner.reporting.tune_table import show_outcome, show_round
from runner.resolve.freeze import Cluster
from runner.tracking.process import publish_if_tracked
from runner.tuning.options import TuneOptions
from runner.tuning.record import Outcome, read_tuning
from runner.tuning.tuner import Tuner

_LOCK = "tune"


def run_tuning(sweep: Sweep, tuner: Tuner, *, wait: bool | None = None) -> int:
    """Gives the exit code: 0 where there is a winner, though some run may have failed, or the jobs were left to run."""
    folder, launcher = sweep.folder, tuner.site.launcher
    try:
        with _alone(sweep), contextlib.suppress(Interrupted):
            sweep = Sweep.open(folder)  # as the last command to hold the lock left it
            drive.look(sweep, launcher)
            # On a cluster each round may be resumed, and a layout that always crashes would hold up the next for ever.
            again = not launcher.detached or tuner.tuning.outcome is not None or _was_cancelled(sweep)
            tuner.tuning.model_copy(update={"outcome": None}).write(folder)
            run_sweep(sweep, launcher, again=again, wait=wait)
            while not _was_cancelled(sweep):
                decision = tuner.next_round(sweep)
                if isinstance(decision, Outcome):
                    tuner.tuning.model_copy(update={"outcome": decision}).write(folder)
                    break
                show_round(decision, len(sweep.points))
                sweep.extend(decision.points)
                run_sweep(sweep, launcher, wait=wait)
    except Detached as left:
        return left.code
    console.print()
    summarize(folder)
    show_outcome(sweep, tuning := read_tuning(folder))
    publish_if_tracked(folder)
    return int(tuning.outcome is None or tuning.outcome.winner is None or tuning.outcome.stop == "failures")


def resume_tuning(sweep: Sweep, words: Sequence[str], *, wait: bool) -> int:
    """`words` change the options, such as a budget that was spent."""
    tuning = read_tuning(sweep.folder)
    changes = {
        one.key_or_group: one.get_value_string() if one.is_sweep_override() else one.value()
        for one in map(parse, words)
    }
    tuning = tuning.model_copy(update={"options": TuneOptions.parse(tuning.options.model_dump() | changes)})
    return run_tuning(sweep, Tuner(sweep.folder, tuning, Cluster(drive.launcher_of(sweep))), wait=wait)


def cancel_tuning(sweep: Sweep) -> None:
    """Returns when nothing runs and no command is left that could start a further round."""
    launcher = drive.launcher_of(sweep)
    while True:
        driven = _is_driven(sweep)
        drive.cancel(Sweep.open(sweep.folder), launcher)
        if not driven:
            break
        time.sleep(0.2)
    console.print("Cancelled. Its results are kept, and `resume` goes on with the tuning.")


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
