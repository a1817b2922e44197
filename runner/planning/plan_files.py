"""A plan's table of layouts, and the points that measure its best."""

from pathlib import Path
from typing import Any

import numpy as np
import yaml

from runner.core.knobs import with_keys
from runner.core.spec import KNOBS
from runner.core.store import write_atomically
from runner.core.sweep import TABLE_FILE
from runner.core.workloads import WORKLOADS
from runner.estimate.predict import figures
from runner.planning.bill import Bill, bill
from runner.planning.plan import PART_COLUMNS, POINTS_FILE, Candidate, Plan
from runner.planning.ranking import Rows
from runner.planning.search import Ranked
from runner.planning.space import SearchSpace
from runner.tables.columns import prediction_cells, spec_row
from runner.tables.csv_files import write_table

MOST_ROWS = 2000


def write_points(folder: Path, plan: Plan) -> None:
    if plan.points:
        text = yaml.safe_dump(plan.points, default_flow_style=None, sort_keys=False, width=1000)
        write_atomically(folder / POINTS_FILE, text, durable=False)


def write_ranking(folder: Path, plan: Plan, rows: Rows) -> None:
    places, run = rows.places(MOST_ROWS), {"sweep": folder.absolute().name, "status": "estimated"}
    heading, of_groups = spec_row(plan.spec) | run, []
    for group, (space, ranked) in enumerate(rows.groups):
        count = np.count_nonzero(places[:, 0] == group)
        shared = spec_row(plan.spec | {"engine": plan.engines[space.spec.engine.name]}) | run
        columns = _columns(space, ranked.take(slice(count))) if count else {}
        of_groups.append([shared | dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)])
        heading |= shared | columns if count else {}
    starts = tuple(column.partition("{")[0] for column in PART_COLUMNS.values())
    absent = {column: 0.0 for column in heading if column.startswith(starts)}  # a part that only another engine has
    ranking = [absent | of_groups[group][position] for group, position in places.tolist()]
    write_table(folder / TABLE_FILE, ranking, heading)


def _columns(space: SearchSpace, ranked: Ranked) -> dict[str, list[Any]]:
    columns = {}
    for key, column in ranked.columns().items():
        knob, cells = KNOBS.get(key), column.tolist()
        if knob and knob.blank is not None:
            if (column == knob.blank).all():
                continue
            cells = list(map(knob.stated, cells))
        columns[knob.name if knob else key] = cells
    arrays = prediction_cells(figures(space.spec.workload, ranked.estimate), bool(space.in_flight_key), None)
    arrays |= {"predicted_tokens_per_s_per_gpu": 1 / ranked.gpu_s_per_token, "headroom_share": ranked.headroom}
    billed = bill(space, ranked.layouts.gpus, ranked.gpu_s_per_token)._asdict().items()
    arrays |= {f"predicted_{name}": array for name, array in billed if array is not None}
    for block, column in PART_COLUMNS.items():
        parts = getattr(ranked.estimate, block).items()
        arrays |= {column.format(part): np.round(array, 6) for part, array in parts if np.any(array > 5e-7)}
    return columns | {name: np.broadcast_to(array, len(ranked)).tolist() for name, array in arrays.items()}


def write_candidates(folder: Path, plan: Plan, **cells: Any) -> None:
    """A row for each of its best, with `cells` in all."""
    shared = {"sweep": folder.absolute().name, "status": "estimated"} | cells
    rows = [_row(plan, candidate) | shared for candidate in plan.best]
    write_table(folder / TABLE_FILE, rows, None if rows else spec_row(plan.spec) | shared)


def _row(plan: Plan, candidate: Candidate) -> dict[str, Any]:
    figures, cluster = candidate.predicted, candidate.cluster
    spec = with_keys(cluster.spec if cluster else plan.spec, candidate.layout)
    row = spec_row(spec) | prediction_cells(figures, WORKLOADS[spec["workload"]].has("latency"), None)
    row["predicted_tokens_per_s_per_gpu"] = figures["tokens_per_s"] / candidate.layout["gpus"]
    row["headroom_share"] = candidate.headroom_share
    for name in (name for name in Bill._fields if getattr(candidate, name)):
        ends = zip(("_low", "_high"), candidate.interval(name) or (), strict=False)
        row |= {f"predicted_{name}{end}": value for end, value in (("", getattr(candidate, name)), *ends)}
    return row | ({"predicted_keeps_deadline": not plan.is_late(candidate)} if plan.deadline_days else {})
