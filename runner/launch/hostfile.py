"""Reads a hostfile: DeepSpeed's and Open MPI's `host slots=8`, MPICH's `host:8`, or a line for each slot."""

import re
from pathlib import Path

from runner.core.errors import Malformed
from runner.core.user_files import read_at_most

LARGEST_BYTES = 2**22
_LINE = re.compile(
    r"(\w[\w.@-]*)(?:(?:[\s,;]+(?:slots\s*=\s*)?|:)(\d{1,6}))?(?:\s+max[-_]slots\s*=\s*\d+)?[,;]?",
    re.ASCII | re.IGNORECASE,
)


def read_hostfile(path: Path) -> dict[str, int]:
    """Each host's slots, in the file's order."""
    content = read_at_most(path, LARGEST_BYTES, limit_of="a hostfile", key="launcher.hostfile=")
    try:
        lines = content.decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise Malformed(f"launcher.hostfile={path} cannot be read as UTF-8 text: {error}") from None
    slots: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        if text := " ".join(line.partition("#")[0].split()):
            if not (match := _LINE.fullmatch(text)):
                raise Malformed(f"Line {number} of {path}, {text[:60]!r}, is not a host. Write it as `node1 slots=8`.")
            slots[match[1]] = slots.get(match[1], 0) + int(match[2] or 1)
    if not (slots := {host: count for host, count in slots.items() if count}):
        raise Malformed(f"launcher.hostfile={path} names no host. Give a line such as `node1 slots=8` for each.")
    return slots
