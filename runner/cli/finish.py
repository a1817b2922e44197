"""The end of every command that leaves a folder."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from runner.tracking.options import Tracking


class Detached(Exception):
    """The command ends with this code while the sweep is unfinished, on purpose."""

    def __init__(self, code: int) -> None:
        self.code = code


class Interrupted(Exception):
    """Ctrl-C or `cancel` has stopped the sweep, and no run of it is left."""


def finish(
    folder: Path,
    work: Callable[[], object] = lambda: None,
    *,
    tracking: Tracking | None = None,
    flags: Sequence[str] = (),
) -> int:
    """Does the work that fills the folder. Then shows it, writes its report, publishes it, and gives the exit code.

    With no `tracking`, that is as the folder remembers. `flags` go into the commands that a plan prints.
    """
    try:
        with contextlib.suppress(Interrupted):
            work()
    except Detached as detached:
        return detached.code
    from runner.reporting.summarize import summarize  # late: a refusal should not wait for the views
    from runner.tracking.process import publish_if_tracked

    code = summarize(folder, flags)
    publish_if_tracked(folder, tracking)
    return code
