"""What `explain` finds, as explain.json holds it."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from runner.core.record import Record
from runner.core.store import write_atomically

EXPLANATION_FILE = "explain.json"


class Edit(Record):
    """A change in the user's own terms."""

    remove: list[str] = Field(default_factory=list)
    add: list[str] = Field(default_factory=list)
    """Megatron's flags, each with its values."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Settings of the DeepSpeed config, by their dotted names."""
    overrides: list[str] = Field(default_factory=list)
    """What none of those can say."""


class Change(Record):
    overrides: list[str]
    gain: float
    """The share of the step's time that it is predicted to save."""
    gain_low: float
    gain_high: float
    """With `gain_low`, a 90% interval."""
    memory_gib: float
    """What the fullest GPU needs more."""
    device_memory_gib: float
    """What it then needs in all."""
    edit: Edit


class Cause(Record):
    kind: Literal["data", "slow_rank", "part", "change"]
    seconds: float
    """What it costs each step."""
    part: str | None = None
    """The one that takes so much longer than predicted."""
    rank: int | None = None
    """The slow one, where that is known."""


class Explanation(Record):
    format: int = 1
    source: str
    spec: dict[str, Any] = Field(default_factory=dict)
    model: dict[str, Any] = Field(default_factory=dict)
    predicted: dict[str, Any] = Field(default_factory=dict)
    """As in a result. Empty for a trace, and for a run that the estimator cannot describe."""
    measured: dict[str, Any] = Field(default_factory=dict)
    """What the source has of `step_time_s`, `peak_memory_gib`, `memory_kind`, `breakdown_s`, `gpu_use`, `timers` and
    `out_of_memory`."""
    causes: list[Cause] = Field(default_factory=list)
    """Of a measured step's time, the largest first. That of the kind `change` is the first of `changes`."""
    changes: list[Change] = Field(default_factory=list)
    """Each is made alone. The best comes first."""
    best_layout: Change | None = None
    """For the same GPUs and batch. None where none is better than the job's own."""
    remarks: list[str] = Field(default_factory=list)

    def write(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / EXPLANATION_FILE, self.model_dump_json(indent=1) + "\n")
        return folder / EXPLANATION_FILE
