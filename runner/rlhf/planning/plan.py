"""An RLHF plan as it is stored and shown."""

import contextlib
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from runner.core.record import Record
from runner.core.store import read_versioned
from runner.planning.plan import FORMAT, PLAN_FILE, BasePlan, Plan, upgraded

BEST, COLOCATED, VERL, ONE_LAYOUT = "best", "colocated", "verl", "one layout"
VERL_FILE = "verl.sh"


class Placement(Record):
    names: list[str]
    """The kinds of placement of which it is the quickest."""
    predicted: dict[str, Any]
    """As in the result of its `overrides`. `calls` is the timeline."""
    overrides: list[str]
    """The overrides that have the estimator cost it."""
    gpu_hours: float
    """For the plan's `total_tokens`."""
    cost: float | None = None


class MeasuringCommand(Record):
    """A run that measures one call of the best placement."""

    call: str
    overrides: list[str] = Field(default_factory=list)
    """Empty where no engine can."""
    expected_s: float | None = None
    """What is predicted for that run."""
    remark: str


class RlhfPlan(BasePlan):
    kind: Literal["rlhf"] = "rlhf"
    placements: list[Placement] = Field(default_factory=list)
    """Best first; none if nothing fits."""
    lower_bound_s: float | None = None
    """No placement on the offered meshes is predicted to be quicker."""
    gain_over_one_layout: float | None = None
    """That placement's time over the best one's, less 1. None if no single layout fits."""
    measuring: list[MeasuringCommand] = Field(default_factory=list)
    verl: list[str] = Field(default_factory=list)
    """What follows `python -m`, for the placement named `verl`."""
    verl_remark: str | None = None
    """Why there is no such command, or what it leaves out."""


def read_any_plan(folder: Path) -> Plan | RlhfPlan:
    stored = read_versioned(path := folder / PLAN_FILE, FORMAT)
    if stored.get("kind") == "rlhf":
        return RlhfPlan.parse(stored, f"{path} is damaged: ")
    with contextlib.suppress(KeyError, TypeError, AttributeError):  # parsing names what is damaged
        stored = upgraded(stored)
    return Plan.parse(stored, f"{path} is damaged: ")
