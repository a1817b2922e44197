"""Reads text files of any size. Workers import this, so it needs the standard library alone."""

import contextlib
import gzip
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from runner.core.errors import BadInput

BLOCK = 2**20
"""Characters read at once. A longer line is read as several."""


@contextlib.contextmanager
def opened(path: Path, name: str | None = None, errors: str = "replace") -> Iterator[TextIO]:
    """A file of UTF-8, gzipped if its name says so. What goes wrong while it is read comes out as BadInput."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig", errors=errors) as file:
            yield file
    except UnicodeDecodeError:
        raise BadInput(f"{name or path} is not UTF-8 text. Save it as UTF-8; if it is gzipped, name it .gz.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"{name or path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def blocks(path: Path) -> Iterator[str]:
    """The file in pieces of whole lines."""
    with opened(path) as file:
        while block := file.read(BLOCK):
            yield block + file.readline(BLOCK)


def lines_with(block: str, marks: Sequence[str]) -> Iterator[str]:
    """The lines that hold any mark, in order. Most lines of a log hold none, and `find` passes them fastest."""
    spans = set()
    for mark in marks:
        end = 0
        while (at := block.find(mark, end)) >= 0:
            end = block.find("\n", at) % (len(block) + 1)
            spans.add((block.rfind("\n", 0, at) + 1, end))
    return (block[start:end] for start, end in sorted(spans))
