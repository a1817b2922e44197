"""Long work says what it is at. Only the command line shows that, and only once the work has lasted."""

import contextlib
import shutil
import sys
import time
from collections.abc import Callable, Iterator

FIRST_S, LOG_PAUSE_S = 1.0, 10.0
_CLEAR = "\r\x1b[K"
_listeners: list[Callable[[str], None]] = []


def doing(what: str) -> None:
    for listener in _listeners:
        listener(what)


@contextlib.contextmanager
def progress_shown() -> Iterator[None]:
    """On standard error: as one line that changes on a terminal, and as a line now and then in a log."""
    live, began_s = sys.stderr.isatty(), time.monotonic()
    due_s = FIRST_S if live else LOG_PAUSE_S

    def show(what: str) -> None:
        nonlocal due_s
        if (spent_s := time.monotonic() - began_s) >= due_s:
            due_s, line = spent_s + (0.1 if live else LOG_PAUSE_S), f"{what} ({spent_s:.0f} s)"
            sys.stderr.write(_CLEAR + line[: shutil.get_terminal_size().columns - 1] if live else f"{line}\n")
            sys.stderr.flush()

    _listeners.append(show)
    try:
        yield
    finally:
        _listeners.remove(show)
        sys.stderr.write(_CLEAR * (live and due_s > FIRST_S))
