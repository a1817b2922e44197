"""A point: one run as it was frozen, before anything started."""

import json
from pathlib import Path
from typing import Any

from pydantic import Field

from runner.core.record import Record
from runner.core.result import FORMAT as RESULT_FORMAT
from runner.core.result import Measurement, Rehearsal, Result, Status
from runner.core.spec import RunSpec
from runner.core.store import read_versioned, write_atomically

POINT_FILE = "point.json"
LAUNCH_LOG = "launch.log"
FORMAT = 2
"""The newest, which a rehearsal has. A release that knows only format 1 would run its point for real."""


class Point(Record):
    format: int = 1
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
    rehearsal: Rehearsal | None = Field(None, exclude_if=lambda rehearsal: rehearsal is None)

    def rehearsed(self, rehearsal: Rehearsal) -> "Point":
        return self.model_copy(update={"format": FORMAT, "rehearsal": rehearsal})

    def run_spec(self) -> RunSpec:
        return RunSpec.model_validate(self.spec)

    def ended(self, status: Status, reason: str | None = None, measured: Measurement | None = None) -> Result:
        """This point's result."""
        measured = measured or Measurement()
        frozen = {name: getattr(self, name) for name in ("overrides", "spec", "repeat", "predicted")}
        frozen |= {"format": RESULT_FORMAT, "rehearsal": self.rehearsal} if self.rehearsal else {}
        frozen |= {"format": RESULT_FORMAT} if measured.breakdown_s else {}
        both = {"model": measured.model or self.model, "environment": self.environment | measured.environment}
        return Result(status=status, reason=reason, **frozen, **(dict(measured) | both))


def write_point(folder: Path, point: Point) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / POINT_FILE, json.dumps(point.model_dump(mode="json")))


def read_point(folder: Path) -> Point:
    return Point.model_validate(read_versioned(folder / POINT_FILE, FORMAT))
