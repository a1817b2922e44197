"""What the loop of a tuning run asks of its search."""

from dataclasses import dataclass
from typing import Any, Protocol

from runner.core.point import Point
from runner.core.sweep import Sweep
from runner.tuning.record import Outcome, Tuning

CALIBRATION_FILE = "calibration.json"
MOST_FAILURES = 3
"""So many runs in a row that neither finish nor run out of memory point to a fault that no layout will mend."""
HOUR_S = 3600


@dataclass(frozen=True)
class Round:
    points: list[Point]
    layouts: list[dict[str, Any]]


class Tuner(Protocol):
    """It keeps nothing between rounds, so a later shell goes on exactly where an earlier one stopped."""

    tuning: Tuning

    def first_round(self, *, dry_run: bool = False) -> Round:
        """Raises BadInput where not one run can start."""

    def next_round(self, sweep: Sweep) -> Round | Outcome:
        """Every point of the sweep has ended."""
