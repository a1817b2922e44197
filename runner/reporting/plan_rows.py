"""A plan's layouts and placements as entries, for the terminal, the report and W&B."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.comparing.entries import Entry
from runner.core.errors import BadInput
from runner.core.knobs import with_keys
from runner.core.overrides import format_value
from runner.core.result import Result
from runner.core.spec import KNOBS
from runner.core.sweep import TABLE_FILE
from runner.core.workloads import WORKLOADS
from runner.planning.plan import BasePlan, Candidate, Plan
from runner.reporting.heading import layout_name
from runner.rlhf.planning.plan import RlhfPlan
from runner.tables.csv_files import read_table

_PREFIX = "predicted_"
_WORDS = {"true": True, "false": False, "": None}
_RATE = "tokens_per_s_per_gpu"


def candidate_entry(plan: Plan, candidate: Candidate) -> Entry:
    """Its figures include the plan's own: `headroom_share`, `tight`, `gpu_hours` and `cost`."""
    figures = {name: getattr(candidate, name) for name in ("headroom_share", "tight", "gpu_hours", "cost")}
    entry = _layout_entry(_asked(plan, candidate.remark), candidate.layout, candidate.predicted | figures)
    entry.overrides = candidate.overrides
    return entry


def tightness(plan: Plan) -> list[str]:
    """What there is to say of the layouts that leave little memory to spare."""
    best, risky = plan.best[0], plan.risky
    sentences = ["Every layout that fits is tight, and may run out of memory."] * best.tight
    if risky:
        gain, flaw = best.gpu_hours / risky.gpu_hours - 1, f"with only {risky.headroom_share:.0%} of memory free"
        if WORKLOADS[plan.spec["workload"]].has("latency"):
            flaw = "it nearly fills the server's share of memory"
        sentences.append(f"{layout_name(risky.layout)} would be {gain:.0%} faster, but {flaw}.")
    return sentences


def placement_entries(plan: RlhfPlan) -> list[Entry]:
    entries = []
    for place, placement in enumerate(plan.placements, 1):
        figures = placement.predicted | {"gpu_hours": placement.gpu_hours, "cost": placement.cost}
        entries.append(
            Entry(
                [_asked(plan).model_copy(update={"predicted": figures})], name=", ".join(placement.names), place=place
            )
        )
        entries[-1].overrides = placement.overrides
    return entries


def listed_entries(plan: Plan, folder: Path) -> list[Entry]:
    """The layouts in the plan's table, which goes deeper than its candidates. A spreadsheet may have saved it since."""
    if not plan.best or not (path := folder / TABLE_FILE).exists():
        return []
    like = plan.best[0]
    time = candidate_entry(plan, like).time_key
    names = {key: KNOBS[key].name if key in KNOBS else key for key in like.layout}
    needed = (_RATE, time, f"{time}_low", f"{time}_high")
    numbers = (name for name, value in like.predicted.items() if isinstance(value, float))
    numeric = {_PREFIX + name for name in (*needed, *numbers, "gpu_hours", "cost")}
    entries, asked = [], _asked(plan)
    try:
        table = read_table(path, ["status", *names.values(), *numeric], numeric)
        predicted = [
            (column, column.removeprefix(_PREFIX), float if column in numeric else _value)
            for column in table.columns
            if column.startswith(_PREFIX)
        ]
        for row in (row for row in table.rows if row["status"].strip().lower() == "estimated"):  # not a row of totals
            layout = {key: _setting(row[name], whole=type(like.layout[key]) is int) for key, name in names.items()}
            if empty := [key for key, value in layout.items() if value is None and like.layout[key] is not None]:
                raise ValueError(f"a row has no {empty[0]}")
            figures = {name: read(row[column]) for column, name, read in predicted if row[column]}
            figures |= {name: float(row[_PREFIX + name]) for name in needed}
            entry = _layout_entry(asked, layout, figures | {"tokens_per_s": figures[_RATE] * layout["gpus"]})
            if not (entry.rate > 0 and entry.rates):
                raise ValueError(f"{entry.name} has no speed")
            entries.append(entry)
    except (KeyError, ValueError, ZeroDivisionError) as error:
        raise BadInput(f"{path} is not as the plan wrote it ({error!r:.80}). Remove it, or plan again.") from None
    return entries


@functools.lru_cache(maxsize=1024)
def _setting(cell: str, *, whole: bool) -> Any:
    return int(float(cell)) if whole else _value(cell)


def _value(cell: str) -> Any:
    if (word := cell.strip().lower()) in _WORDS:
        return _WORDS[word]
    try:
        return float(word)
    except ValueError:
        return word


def _layout_entry(asked: Result, layout: Mapping[str, Any], figures: dict[str, Any]) -> Entry:
    estimate = asked.model_copy(update={"spec": with_keys(asked.spec, layout), "predicted": figures})
    keys = {key: format_value(value) for key, value in layout.items()}
    entry = Entry([estimate], keys, layout_name(layout), per_gpu=True)
    entry.overrides = []
    return entry


def _asked(plan: BasePlan, remark: str | None = None) -> Result:
    """What the estimates of all its layouts share."""
    return Result(status="estimated", reason=remark, overrides=plan.overrides, spec=plan.spec, model=plan.model)
