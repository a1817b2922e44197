"""A plan as it is stored and shown."""

import json
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from runner.core.errors import BadInput
from runner.core.paths import own_configs
from runner.core.record import Record
from runner.core.store import write_atomically

PLAN_FILE = "plan.json"
POINTS_FILE = "points.yaml"
FORMAT = 2
PART_COLUMNS = {"breakdown_s": "predicted_time_{}_s", "memory_gib": "predicted_memory_{}_gib"}
"""How a plan's table names the parts of a layout's time and memory."""
OWN_COLUMNS = re.compile(
    "|".join([*PART_COLUMNS.values(), "predicted_(gpu_hours|days|cost)", "headroom_share"]).replace("{}", r"\w+")
)
"""The figures of a plan's table that only a plan works out."""
TRAINING_HEADROOM = 0.10
"""Of a GPU, for the allocator's reserve and the error of the estimate."""


class ClusterChoice(Record):
    """One kind and count of GPUs."""

    spec: dict[str, Any]
    """In place of the plan's."""
    price_per_gpu_hour: float | None
    overrides: list[str]
    """Those of a plan for it alone."""


class Candidate(Record):
    """One layout. All its figures are predictions."""

    engine: str | None = None
    """The one that it is costed as. In an older plan it is null, and that of the plan's `spec`."""
    layout: dict[str, Any]
    """The values that ask for it, by their dotted keys."""
    predicted: dict[str, Any]
    """As in a result."""
    headroom_share: float
    """Of a GPU's memory, free of tensors and context."""
    tight: bool
    gpu_hours: float
    """For the plan's `total_tokens`."""
    days: float | None = None
    """Where `total_tokens` or `deadline_days` was given. For training, all three include failures and checkpoints."""
    cost: float | None = None
    cluster: ClusterChoice | None = None
    """Where the plan compares clusters."""
    overrides: list[str] = Field(default_factory=list)
    """Those of its command. An older plan may have none."""
    traceable: bool = False
    """Whether `rehearse` takes them."""
    remark: str | None = None
    """How that command differs from the layout."""

    def interval(self, name: str) -> tuple[float, float] | None:
        """Of its `gpu_hours`, `days` or `cost`. A served load's follow from its rate, and have none."""
        time = next((key for key in ("step_time_s", "latency_s") if f"{key}_low" in self.predicted), None)
        if not (value := getattr(self, name)) or not time or "requests_per_s" in self.predicted:
            return None
        low, high = (value * self.predicted[f"{time}_{end}"] / self.predicted[time] for end in ("low", "high"))
        return low, high


class BasePlan(Record):
    """What every kind of plan holds. A workload's planner makes one with `write_plan(space, folder)`."""

    format: int = FORMAT
    kind: str
    overrides: list[str]
    own_configs: str = Field(default_factory=own_configs)
    """The user's config folders, which its commands need."""
    spec: dict[str, Any]
    """A dumped RunSpec of the work. With a candidate's `layout` laid over it (`with_keys`), it is that one's spec."""
    model: dict[str, Any]
    assumptions: list[str]
    """The defaults that stood in for what was not given, as sentences."""
    total_tokens: float
    price_per_gpu_hour: float | None = None
    ways_out: list[str] = Field(default_factory=list)
    """Where nothing is safe or the best is poor: how near it came, and what would do."""


class Plan(BasePlan):
    kind: Literal["layouts"] = "layouts"
    lighter_work: list[str] = Field(default_factory=list)
    """Where memory is short: what LoRA and QLoRA would need, as sentences."""
    engines: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """The `engine` group of each that was searched. A candidate's takes the place of the one in `spec`."""
    fixed: dict[str, Any]
    load: dict[str, Any] | None = None
    """The keys of a served load that hold for every layout."""
    considered: int
    dropped: dict[str, int]
    """How many of those considered are not ranked, by reason."""
    limited: bool = False
    """Whether some that fit in memory were dropped for a limit on latency, or for falling short of the rate."""
    best: list[Candidate]
    """Best first, and no two alike. Where it compares clusters, the best of each."""
    deadline_days: float | None = None
    other_sizes: list[Candidate] = Field(default_factory=list)
    """The best layouts on the round counts of GPUs that were tried on the way to the fewest that keep the deadline."""
    risky: Candidate | None = None
    """A tight layout that would beat the best."""
    may_fit: list[Candidate] = Field(default_factory=list)
    """Layouts that would beat the best, and are not likely to fit, but might."""
    measurable: list[Candidate] = Field(default_factory=list)
    """Only in an older plan, of whose best few could be run: the best of an engine that runs the model."""
    front: list[Candidate] = Field(default_factory=list)
    """The Pareto front of generation, from the lowest latency to the highest throughput for each GPU."""
    curve: list[dict[str, float]] = Field(default_factory=list)
    """Of a served load's best layout: its figures at loads from light to too heavy, each with its `rate` or clients."""
    server_command: str | None = None
    """Starts one replica of that layout."""
    sweep_overrides: list[str] = Field(default_factory=list)
    """With `-m points=FILE`, these run the `points`, which are the `best` in their order."""
    points: list[dict[str, Any]] = Field(default_factory=list)

    @property
    def compares_clusters(self) -> bool:
        return any(candidate.cluster for candidate in self.best)

    def is_late(self, candidate: Candidate) -> bool:
        return bool(self.deadline_days and (candidate.days or 0) > self.deadline_days)


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored Plan in today's terms. Its layouts stay as they are in its table and its sentences."""
    if stored["format"] > 1:
        return stored
    limited = any(reason.startswith(("would break", "would not keep up")) for reason in stored["dropped"])
    spec = stored["spec"]
    if stored.get("load") is not None:  # format 1 has a served load as a batch of the requests in flight
        spec = spec | stored["load"] | {"workload": "serve", "rate": None, "batch": None, "concurrency": spec["batch"]}
    return stored | {"limited": limited, "spec": spec}


def write_plan_file(folder: Path, plan: BasePlan) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / PLAN_FILE, json.dumps(plan.model_dump(mode="json"), indent=1) + "\n", durable=False)
    except OSError as error:
        raise BadInput(f"out={folder} cannot be written: {error.strerror}.") from None
