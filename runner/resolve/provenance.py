"""Which code asked for a run."""

import functools
import importlib.metadata
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from runner.core.paths import CHECKOUT


@functools.cache
def provenance() -> dict[str, Any]:
    """Meshrunner's version and commit, the commit of the folder it was called in, and the time."""
    facts = {
        "meshrunner": importlib.metadata.version("meshrunner"),
        "meshrunner_commit": _commit(CHECKOUT) if (CHECKOUT / ".git").exists() else None,
        "git_commit": _commit(Path.cwd()),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    return {name: value for name, value in facts.items() if value}


@functools.cache
def _commit(folder: Path) -> str | None:
    """It ends in `-dirty` where tracked files have changes."""
    asked = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(asked, cwd=folder, capture_output=True, text=True, timeout=10).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return None
