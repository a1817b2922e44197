"""A point: one run as it was frozen, before anything started."""

import json
from pathlib import Path
from typing import Any

from pydantic import Field

from runner.core.record import Record
from runner.core.result import Measurement, Result, Status
from runner.core.spec import RunSpec
from runner.core.store import read_versioned, write_atomically

POINT_FILE = "point.json"
LAUNCH_LOG = "launch.log"
FORMAT = 1


class Point(Record):
    format: int = FORMAT
    overrides: list[str]
    spec: dict[str, Any]
    repeat: int = 0
    model: dict[str, Any] = Field(default_factory=dict)
    predicted: dict[str, Any] = Field(default_factory=dict)
    environment: dict[str, Any] = Field(default_factory=dict)
    """What only the submitting side knows: versions and git commits."""
    status: Status | None = None
    """Set where the point ended without running: `invalid`, `pruned` or `estimated`."""
    reason: str | None = None

    def run_spec(self) -> RunSpec:
        return RunSpec.model_validate(self.spec)

    def ended(self, status: Status, reason: str | None = None, measured: Measurement | None = None) -> Result:
        """This point's result."""
        measured = measured or Measurement()
        frozen = {name: getattr(self, name) for name in ("overrides", "spec", "repeat", "predicted")}
        both = {"model": measured.model or self.model, "environment": self.environment | measured.environment}
        return Result(status=status, reason=reason, **frozen, **(dict(measured) | both))


def write_point(folder: Path, point: Point) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / POINT_FILE, json.dumps(point.model_dump(mode="json")))


def read_point(folder: Path) -> Point:
    return Point.model_validate(read_versioned(folder / POINT_FILE, FORMAT))
