"""The record of one run."""

from typing import Any, Literal

from pydantic import Field

from runner.core.record import Record
from runner.core.secrets import blanked_override, scrub, without_secrets
from runner.core.workloads import WORKLOADS, Workload

FORMAT = 1
Status = Literal["ok", "estimated", "invalid", "pruned", "oom", "timeout", "diverged", "cancelled", "crashed"]
SUCCESSES = ("ok", "estimated")
INFEASIBLE = ("invalid", "pruned", "oom")
"""Failures of a single run that are answers in a sweep."""
RETRYABLE = ("cancelled", "crashed", "timeout")
"""Endings that `resume` runs again."""


class Measurement(Record):
    """What an engine measured. What it did not measure is absent, and names carry units."""

    metrics: dict[str, float] = Field(default_factory=dict)
    memory_kind: Literal["allocated", "reserved", "device"] | None = None
    intervals: dict[str, tuple[float, float]] = Field(default_factory=dict)
    """95% intervals of metrics."""
    statistics: dict[str, dict[str, int | float]] = Field(default_factory=dict)
    samples: dict[str, list[float]] = Field(default_factory=dict)
    ranks: list[dict[str, Any]] = Field(default_factory=list)
    """Each rank's host, memory and own times."""
    method: dict[str, Any] = Field(default_factory=dict)
    """How it was measured: warm-up, why timing stopped, the FLOP convention, the kernels."""
    environment: dict[str, Any] = Field(default_factory=dict)
    model: dict[str, Any] = Field(default_factory=dict)


class Result(Measurement):
    format: int = FORMAT
    status: Status
    reason: str | None = None
    overrides: list[str] = Field(default_factory=list)
    """They ask for this run alone."""
    spec: dict[str, Any] = Field(default_factory=dict)
    """A dumped RunSpec; for an invalid point, what was asked for."""
    repeat: int = 0
    """Which of a point's `repeats` this is, from 0."""
    predicted: dict[str, Any] = Field(default_factory=dict)
    prediction_error: dict[str, float] = Field(default_factory=dict)
    """Predicted / measured - 1, where the run was on the hardware that the prediction is for."""

    @property
    def workload(self) -> Workload:
        """Training, for an invalid point that names none."""
        return WORKLOADS.get(str(self.spec.get("workload")), WORKLOADS["train"])

    @property
    def time_key(self) -> str:
        """The name of the time by which runs of this workload are ranked."""
        return self.workload.time_metric

    @property
    def unmodelled(self) -> list[str]:
        """The settings that changed the job in a way that the spec does not describe. It then has no prediction."""
        return [scrub(str(setting)) for setting in self.method.get("unmodelled") or ()]

    def shown(self) -> "Result":
        """For a page, a table or W&B. An earlier release may have stored a secret that would now be refused."""
        groups = {key: without_secrets(self.spec[key]) for key in ("engine", "env", "launcher") if key in self.spec}
        safe = {"spec": self.spec | groups, "reason": self.reason and scrub(self.reason)}
        changed: dict[str, Any] = safe | {"overrides": list(map(blanked_override, self.overrides))}
        return self if all(getattr(self, key) == changed[key] for key in changed) else self.model_copy(update=changed)

    def errors_of_prediction(self) -> dict[str, float]:
        """What goes in `prediction_error`. Memory counts only where both sides have the same kind."""
        both = {name: value for name, value in self.metrics.items() if value and name in self.predicted}
        if self.memory_kind != self.predicted.get("memory_kind", "allocated"):
            both.pop("peak_memory_gib", None)
        return {name: self.predicted[name] / value - 1 for name, value in both.items()}
