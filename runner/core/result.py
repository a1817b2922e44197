"""The record of one run."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from runner.core.record import Record
from runner.core.secrets import blanked_override, scrub, without_secrets
from runner.core.workloads import WORKLOADS, Workload

FORMAT = 2
"""The newest, which a rehearsal and a profiled run have. All else is format 1, so older commands can wait for a job."""
Status = Literal["ok", "estimated", "traced", "invalid", "pruned", "oom", "timeout", "diverged", "cancelled", "crashed"]
SUCCESSES = ("ok", "estimated", "traced")
INFEASIBLE = ("invalid", "pruned", "oom")
"""Failures of a single run that are answers in a sweep."""
RETRYABLE = ("cancelled", "crashed", "timeout")
"""Endings that `resume` runs again."""
Fit = Literal["yes", "maybe", "no"]


class MemoryNeed(Record):
    """A prediction for the fullest device."""

    tensors_gib: float
    context_gib: float
    reserve_gib: float

    @property
    def device_gib(self) -> float:
        return self.tensors_gib + self.context_gib + self.reserve_gib


class Rehearsal(Record):
    """Marks a point that is traced and not run. It holds what joins the trace to the real run."""

    lacks: list[str] = Field(default_factory=list)
    """The GPU-only kernels that the real run would use, and that the trace goes without."""
    capacity_gib: float | None = None
    """What one rank can have; None where the hardware is not known."""
    predicted_as_traced: MemoryNeed | None = None
    predicted_as_run: MemoryNeed | None = None
    """Only where the real software is not that of the trace."""

    device_memory_gib: float | None = None
    """The traced tensors, with the predicted context and reserve. This and the rest are set once there is a trace."""
    real_device_memory_gib: float | None = None
    """The same for the real software: that, and the difference of the two predictions."""
    least_memory_gib: float | None = None
    """What the run needs even with no reserve, and with all that its kernels may save."""
    fit: Fit | None = None

    @property
    def need_gib(self) -> float | None:
        """What the real run needs on the device."""
        return self.real_device_memory_gib or self.device_memory_gib


class Measurement(Record):
    """What an engine measured. What it did not measure is absent, and names carry units."""

    metrics: dict[str, float] = Field(default_factory=dict)
    memory_kind: Literal["allocated", "reserved", "device"] | None = None
    intervals: dict[str, tuple[float, float]] = Field(default_factory=dict)
    """95% intervals of metrics."""
    statistics: dict[str, dict[str, int | float]] = Field(default_factory=dict)
    samples: dict[str, list[float]] = Field(default_factory=dict)
    breakdown_s: dict[str, float] = Field(default_factory=dict, exclude_if=lambda parts: not parts)
    """Of the profiled step, under the names of a prediction's parts, with `data` and `idle`."""
    ranks: list[dict[str, Any]] = Field(default_factory=list)
    """Each rank's host, memory and own times."""
    method: dict[str, Any] = Field(default_factory=dict)
    """How it was measured: warm-up, why timing stopped, the FLOP convention, the kernels."""
    environment: dict[str, Any] = Field(default_factory=dict)
    model: dict[str, Any] = Field(default_factory=dict)

    def step_breakdown_s(self) -> dict[str, float]:
        """The profiled step's parts, for the median timed step. The profiler's own cost falls on the host first."""
        parts, step_s = dict(self.breakdown_s), self.metrics.get("step_time_s", 0.0)
        if "host" in parts:
            parts["host"] -= min(max(sum(parts.values()) - step_s, 0.0), parts["host"])
        return {part: seconds * step_s / sum(parts.values()) for part, seconds in parts.items() if seconds}


class Result(Measurement):
    format: int = 1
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
    traced: dict[str, Any] = Field(default_factory=dict, exclude_if=lambda traced: not traced)
    """A rehearsal's figures, for the fullest rank and one step."""
    rehearsal: Rehearsal | None = Field(None, exclude_if=lambda rehearsal: rehearsal is None)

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

    def rehearsal_figures(self) -> Iterator[tuple[str, str, Any]]:
        """The block, name and value of each, for a flat table. A slash leads into a part."""
        traced, sent = self.traced, Counter[str]()
        yield from (("traced", name, value) for name, value in traced.items() if not isinstance(value, dict | list))
        yield from (("traced", f"{part}_gib", gib) for part, gib in traced.get("memory_gib", {}).items())
        for collective in traced.get("collectives", ()):
            sent[f"{collective['group']}/bytes"] += collective["bytes"]
            sent[f"{collective['group']}/{collective['kind']}_bytes"] += collective["bytes"]
        yield from (("traced", name, amount) for name, amount in sent.items())
        for stage in traced.get("stages", ()):
            yield from (("traced", f"stage_{stage['stage']}/{key}", stage[key]) for key in ("peak_memory_gib", "flops"))
        if found := self.rehearsal:
            said = {"fit": found.fit, "device_memory_gib": found.need_gib, "lacks": ", ".join(found.lacks)}
            yield from (("rehearsal", name, value) for name, value in said.items() if value)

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
