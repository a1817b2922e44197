"""A folder of any kind, as the points and the table to publish."""

import csv
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.comparing.ranking import rank
from runner.core.errors import BadInput
from runner.core.result import Result
from runner.core.sweep import SWEEP_FILE, TABLE_FILE, Sweep, load_results
from runner.planning.plan import PLAN_FILE
from runner.rlhf.planning.plan import RlhfPlan, read_any_plan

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

    @cached_property
    def shared_words(self) -> set[str]:
        return set.intersection(*map(set, self.overrides)) if self.overrides else set()

    def chosen(self, most_unmeasured: int) -> dict[str, Result]:
        """The points that get a run: all that ran, and of the rest the fastest of each kind of work first."""
        unmeasured = [result for result in self.results.values() if result.status in NEVER_RAN]
        if len(unmeasured) > most_unmeasured:
            places = {id(one.results[0]): one.place for contest in rank(unmeasured) for one in contest}
            unmeasured.sort(key=lambda result: places.get(id(result), len(places) + 1))
        left_out = set(map(id, unmeasured[most_unmeasured:]))
        return {place: result for place, result in self.results.items() if id(result) not in left_out}


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def of_sweep(sweep: Sweep) -> Source:
    """As it stands now. Only new results are read."""
    results = {str(number): result.shown() for number, result in sweep.results().items()}
    overrides = [point.overrides for point in sweep.points]
    return Source(sweep.identity, results, overrides, sweep.single, faults=list(sweep.damaged.values()))


def read_source(folder: Path) -> Source:
    if (folder / SWEEP_FILE).exists():
        return of_sweep(Sweep.open(folder))
    if (folder / PLAN_FILE).exists():
        return _of_plan(folder)
    found, faults = load_results(folder)
    if not found:
        raise BadInput(faults[0] if faults else f"{folder} holds no results. Give the folder that was `out=`.")
    results = {str(place.relative_to(folder)): result.shown() for place, result in found.items()}
    overrides = [result.overrides for result in found.values()]
    return Source(digest(folder.resolve().name), results, overrides, folder in found, faults=faults)


def _of_plan(folder: Path) -> Source:
    plan = read_any_plan(folder)
    identity = digest(plan.model_dump(mode="json"))
    asked = Result(status="estimated", overrides=plan.overrides, spec=plan.spec, model=plan.model).shown()

    def estimate(layout: Mapping[str, Any], predicted: dict[str, Any]) -> Result:
        spec = asked.spec | dict(layout)
        return asked.model_copy(update={"spec": spec, "predicted": predicted})

    if isinstance(plan, RlhfPlan):
        placements = {
            str(place): estimate({}, one.predicted).model_copy(update={"overrides": [f"placement={one.names[0]}"]})
            for place, one in enumerate(plan.placements)
        }
        return Source(identity, placements, [])
    picks = {json.dumps(pick.layout): estimate(pick.layout, pick.predicted) for pick in (*plan.best, *plan.front)}
    layouts = []
    if plan.best:
        with (folder / TABLE_FILE).open(newline="", encoding="utf-8-sig") as file:
            for row in csv.DictReader(file):
                cells = {column: _value(cell) for column, cell in row.items() if cell}
                layout = {key: cells[key] for key in plan.best[0].layout if key in cells}
                predicted = {key[10:]: cell for key, cell in cells.items() if key.startswith("predicted_")}
                predicted["tokens_per_s"] = predicted["tokens_per_s_per_gpu"] * layout["gpus"]
                layouts.append(estimate(layout, predicted))
    results = {str(place): result for place, result in enumerate(picks.values())}
    return Source(identity, results, [asked.overrides], layouts=layouts)


def _value(cell: str) -> Any:
    try:
        return json.loads(cell.lower())
    except ValueError:
        return cell
