"""What a folder has published to one destination, so that nothing is sent twice."""

import contextlib
import json
from pathlib import Path

from runner.core.locks import locked
from runner.core.store import read_versioned, write_atomically

FORMAT = 1


class Ledger:
    """A small file for each entry."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def locked(self) -> contextlib.AbstractContextManager[int]:
        """A running sweep and `publish` may both be at work."""
        return locked(self._folder / ".lock")

    def get(self, key: str) -> str | None:
        path = self._folder / f"{key}.json"
        return str(read_versioned(path, FORMAT)["value"]) if path.exists() else None

    def put(self, key: str, value: str) -> str:
        write_atomically(self._folder / f"{key}.json", json.dumps({"format": FORMAT, "value": value}))
        return value
