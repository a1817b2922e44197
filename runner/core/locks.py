"""Locks between commands, on any file system."""

import contextlib
import errno
import fcntl
import hashlib
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

# Lustre mounted without `flock`, NFS with no lock daemon, FUSE, and the kernel's own ENOTSUPP.
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)
LEASE_S = 20.0
"""With no flock, how long a holder on another machine may show no sign of life before it is taken for dead."""


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[int]:
    """Gives a descriptor: a child that inherits it holds the lock too. Raises BlockingIOError where it may not wait."""
    with contextlib.ExitStack() as held:
        descriptor = held.enter_context(path.open("a")).fileno()
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            descriptor = held.enter_context(_on_this_machine(path, wait)).fileno()
            held.enter_context(_between_machines(path, wait))
        yield descriptor


@contextlib.contextmanager
def _on_this_machine(path: Path, wait: bool) -> Iterator[socket.socket]:
    """A socket's abstract name. Like a flock, and unlike a lease, it is inherited, and dies with its last holder."""
    name = f"\0meshrunner-{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()}"
    with socket.socket(socket.AF_UNIX) as claim:
        while True:
            try:
                claim.bind(name)
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                if not wait:
                    raise BlockingIOError(errno.EAGAIN, f"{path} is locked") from None
                time.sleep(0.02)
        yield claim


def _between_machines(path: Path, wait: bool) -> contextlib.AbstractContextManager[object]:
    from filelock import SoftFileLease, Timeout  # late: few file systems need it

    lease = SoftFileLease(path.with_suffix(".lease"), lease_duration=LEASE_S)
    try:
        return lease.acquire(timeout=-1 if wait else LEASE_S + 1)  # it takes that long to tell the living from the dead
    except Timeout:
        raise BlockingIOError(errno.EAGAIN, f"{path} is locked") from None
