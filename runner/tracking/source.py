"""A folder of any kind, as the points and the table to publish."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from runner.comparing.ranking import rank
from runner.core.errors import BadInput
from runner.core.result import Result
from runner.core.store import read_versioned
from runner.core.sweep import Sweep
from runner.planning.plan import FORMAT, PLAN_FILE, Plan
from runner.reporting.folder import Folder, open_folder
from runner.reporting.plan_rows import candidate_entry, listed_entries, placement_entries
from runner.reporting.tune_table import tuned_rates
from runner.tuning.record import TUNE_FILE, Tuning, read_tuning

NEVER_RAN = ("estimated", "pruned", "invalid")


@dataclass(frozen=True)
class Source:
    identity: str
    """The same for a folder and its copies."""
    results: Mapping[str, Result]
    """By their place in the folder."""
    overrides: Sequence[Sequence[str]]
    """Of all points, finished or not."""
    single: bool = False
    layouts: Sequence[Result] = ()
    """All that a plan ranked; its `results` are the best few."""
    faults: Sequence[str] = field(default_factory=list)
    tuning: Tuning | None = None

    @cached_property
    def tuned(self) -> dict[str, dict[str, float]]:
        """By place, where each run stands in a tuning."""
        if not self.tuning:
            return {}
        rates = tuned_rates(
            {int(place): one for place, one in self.results.items()}, by_load=self.tuning.searches_a_rate
        )
        figures = {place: rates[int(place)]._asdict() if int(place) in rates else {} for place in self.results}
        return {
            place: {"tune/run": int(place)} | {f"tune/{key}": value for key, value in own.items() if value}
            for place, own in figures.items()
        }

    @property
    def summary(self) -> dict[str, object]:
        outcome = self.tuning and self.tuning.outcome
        told = (
            outcome.model_dump(include={"stop", "winner", "lead", "chance", "runs", "gpu_hours"}, exclude_none=True)
            if outcome
            else {}
        )
        return {f"tune/{key}": value for key, value in told.items()}

    @cached_property
    def shared_overrides(self) -> set[str]:
        return set.intersection(*map(set, self.overrides)) if self.overrides else set()

    def chosen(self, most_unmeasured: int) -> dict[str, Result]:
        """The points that get a run: all that ran, and of the rest the fastest of each kind of work first."""
        unmeasured = [result for result in self.results.values() if result.status in NEVER_RAN]
        if len(unmeasured) > most_unmeasured:
            places = {id(entry.first): place for group in rank(unmeasured) for place, entry in enumerate(group)}
            unmeasured.sort(key=lambda result: places.get(id(result), len(places)))
        left_out = set(map(id, unmeasured[most_unmeasured:]))
        return {place: result for place, result in self.results.items() if id(result) not in left_out}


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def of_sweep(sweep: Sweep) -> Source:
    """As it stands now. Only new results are read."""
    results = {str(number): result.shown() for number, result in sweep.results().items()}
    overrides = [point.overrides for point in sweep.points]
    tuning = read_tuning(sweep.folder) if (sweep.folder / TUNE_FILE).exists() else None
    return Source(sweep.identity, results, overrides, sweep.single, faults=list(sweep.damaged.values()), tuning=tuning)


def read_source(path: Path) -> Source:
    folder = open_folder(path)
    if folder.resumable:
        return of_sweep(folder.sweep)
    if folder.kind == "plan":
        return _of_plan(folder)
    if not folder.results:
        raise BadInput(folder.faults[0] if folder.faults else f"{path} holds no results.")
    results = {str(place.relative_to(path)): result.shown() for place, result in folder.results.items()}
    overrides = [result.overrides for result in folder.results.values()]
    return Source(digest(path.resolve().name), results, overrides, folder.kind == "run", faults=folder.faults)


def _of_plan(folder: Folder) -> Source:
    plan = folder.plan
    identity = digest(read_versioned(folder.path / PLAN_FILE, FORMAT))  # as stored, which no later release changes
    asked = Result(status="estimated", overrides=plan.overrides, spec=plan.spec).shown()
    plan = plan.model_copy(update={"overrides": asked.overrides, "spec": asked.spec})
    if not isinstance(plan, Plan):
        placements = {
            str(place): entry.first.model_copy(update={"overrides": [f"placement={placement.names[0]}"]})
            for place, (placement, entry) in enumerate(zip(plan.placements, placement_entries(plan), strict=True))
        }
        return Source(identity, placements, [])
    shown = (*plan.best, *plan.front)
    best = {
        json.dumps([one.engine, one.layout, one.cluster and one.cluster.overrides]): candidate_entry(plan, one).first
        for one in shown
    }
    results = {str(place): result.model_copy(update={"reason": None}) for place, result in enumerate(best.values())}
    layouts = [entry.first for entry in listed_entries(plan, folder.path)]
    return Source(identity, results, [asked.overrides], layouts=layouts)
