"""A plan's layouts and placements as entries, for the terminal, the report and W&B."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from runner.comparing.entries import Entry, engine_of
from runner.core.errors import BadInput
from runner.core.examples import Epoch
from runner.core.knobs import with_keys
from runner.core.overrides import format_overrides, format_value
from runner.core.result import Result
from runner.core.spec import KNOBS, LAYOUT_KNOBS
from runner.core.sweep import TABLE_FILE
from runner.core.workloads import WORKLOADS
from runner.estimate.setting import software
from runner.planning.plan import PART_COLUMNS, BasePlan, Candidate, Plan
from runner.reporting.console import count, figure, printable
from runner.reporting.estimate_table import PARTS
from runner.reporting.heading import layout_name, price_words
from runner.reporting.served_plan import is_simulated, replica_words
from runner.rlhf.planning.plan import RlhfPlan
from runner.tables.csv_files import read_table

ALL_TIGHT = "Every layout that fits is tight, and may run out of memory."
_PREFIX = "predicted_"
_WORDS = {"true": True, "false": False, "": None}
_RATE = "tokens_per_s_per_gpu"


def candidate_entry(plan: Plan, candidate: Candidate) -> Entry:
    """Its figures include the plan's own, such as `headroom_share`, `tight` and `gpu_hours`."""
    figures = {name: getattr(candidate, name) for name in ("headroom_share", "tight", "gpu_hours", "days", "cost")}
    own = {"spec": candidate.cluster.spec} if candidate.cluster else {}
    asked = _of_engine(plan, candidate.engine).model_copy(update={"reason": candidate.remark} | own)
    entry = _layout_entry(plan, asked, candidate.layout, candidate.predicted | figures)
    entry.overrides = candidate.overrides
    if is_simulated(plan):
        entry.name = replica_words(candidate.layout)
    return entry


def cluster_name(candidate: Candidate) -> str:
    assert candidate.cluster
    return printable(f"{candidate.layout['gpus']:,} x {candidate.cluster.spec['hardware']['name']}")


def work_words_of(plan: Plan) -> str:
    """What its GPU-hours, days and cost are for."""
    epoch = Epoch.of(plan.spec)
    whole = "an epoch of " * bool(epoch and epoch.tokens == plan.total_tokens)
    return f"{whole}{count(plan.total_tokens)}{' generated' * WORKLOADS[plan.spec['workload']].has('latency')} tokens"


def bill_words(plan: Plan, candidate: Candidate) -> str:
    def amount(name: str) -> str:
        ends = candidate.interval(name)
        return figure(getattr(candidate, name)) + (f" ({' to '.join(map(figure, ends))})" if ends else "")

    price = candidate.cluster.price_per_gpu_hour if candidate.cluster else plan.price_per_gpu_hour
    days = f"{amount('days')} days and " if candidate.days else ""
    cost = f", at a cost of {amount('cost')}{price_words(price)}" if candidate.cost else ""
    return f"For {work_words_of(plan)}: {days}{figure(candidate.gpu_hours)} GPU-hours{cost}."


def unsure(plan: Plan) -> list[Candidate]:
    """The layouts that would beat the best if they fit, the fastest first."""
    return sorted([*filter(None, [plan.risky]), *plan.may_fit], key=lambda candidate: candidate.gpu_hours)


def commands_do(plan: Plan) -> str:
    """Those of an older plan, which names no engines, are an engine's whatever it was costed as."""
    return "estimate" if plan.engines and not engine_of(plan.spec).measures else "measure"


class Runnable(NamedTuple):
    purpose: str
    overrides: list[str]


def first_runnable(plan: Plan) -> Runnable | None:
    """The best layout's run. In an older plan that may have none, and then it is the fastest that has."""
    runnable = (candidate for candidate in (*plan.best, *plan.measurable) if candidate.overrides)
    if not (first := min(runnable, key=lambda one: (one is not plan.best[0], one.gpu_hours), default=None)):
        return None
    which = "it" if first is plan.best[0] else f"the best that an engine can run, {candidate_entry(plan, first).name}"
    return Runnable(f"{commands_do(plan)} {which}", first.overrides)


def tightness(plan: Plan) -> list[str]:
    """What there is to say of the layouts that leave little memory to spare, or none."""
    sentences = [ALL_TIGHT] * any(pick.tight for pick in plan.best)
    for pick in unsure(plan):
        name, flaw = candidate_entry(plan, pick).name, f"with only {pick.headroom_share:.0%} of memory free"
        if not pick.predicted["fits"]:
            flaw = "it is not likely to fit, though it may"
        elif WORKLOADS[plan.spec["workload"]].has("latency"):
            flaw = "it nearly fills the server's share of memory"
        gain = plan.best and f"would be {plan.best[0].gpu_hours / pick.gpu_hours - 1:.0%} faster, but {flaw}"
        sentences.append(f"{name} {gain or 'may fit, but is not likely to'}.")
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
    if not plan.best or plan.compares_clusters or is_simulated(plan) or not (path := folder / TABLE_FILE).exists():
        return []
    like = plan.best[0]
    time = candidate_entry(plan, like).time_key
    # A layout leaves out the knobs that are null in it, so those need no cell.
    optional = [knob.key for knob in LAYOUT_KNOBS if knob.blank is not None or knob.role == "software"]
    names = {key: KNOBS[key].name if key in KNOBS else key for key in like.layout if key not in optional}
    needed = (_RATE, time, f"{time}_low", f"{time}_high")
    numbers = (name for name, value in like.predicted.items() if isinstance(value, float))
    numeric = {_PREFIX + name for name in (*needed, *numbers, "gpu_hours", "days", "cost")}
    numeric |= {
        pattern.format(part) for pattern in PART_COLUMNS.values() for part in (*PARTS, *like.predicted["memory_gib"])
    }
    entries, asked = [], {_framework(one): one for one in (_of_engine(plan, name) for name in reversed(plan.engines))}
    usual = _of_engine(plan, like.engine)
    try:
        known = ["status", "framework", *names.values(), *(KNOBS[key].name for key in optional), *numeric]
        table = read_table(path, known, numeric)
        chosen = [KNOBS[key] for key in optional if KNOBS[key].name in table.columns and _is_chosen(plan, key)]
        parts = {block: _part_columns(table.columns, pattern) for block, pattern in PART_COLUMNS.items()}
        numeric |= {_PREFIX + name for names_of_parts in parts.values() for name, _ in names_of_parts}
        predicted = [
            (column, column.removeprefix(_PREFIX), float if column in numeric else _value)
            for column in table.columns
            if column.startswith(_PREFIX)
        ]
        for row in (row for row in table.rows if row["status"].strip().lower() == "estimated"):  # not a row of totals
            layout = {key: _setting(row[name], whole=type(like.layout[key]) is int) for key, name in names.items()}
            if empty := [key for key, value in layout.items() if value is None and like.layout[key] is not None]:
                raise ValueError(f"a row has no {empty[0]}")
            layout |= {knob.key: _knob(row[knob.name]) for knob in chosen if row[knob.name].strip()}
            figures = {name: read(row[column]) for column, name, read in predicted if row[column]}
            figures |= {name: float(row[_PREFIX + name]) for name in needed}
            figures["tokens_per_s"] = figures[_RATE] * layout["gpus"]
            for block, names_of_parts in parts.items():
                figures[block] = {part: size for name, part in names_of_parts if (size := figures.pop(name, 0))}
            entry = _layout_entry(plan, asked.get(row.get("framework"), usual), layout, figures)
            if not (entry.rate > 0 and entry.rates):
                raise ValueError(f"{entry.name} has no speed")
            entries.append(entry)
    except (KeyError, ValueError, ZeroDivisionError) as error:
        raise BadInput(f"{path} is not as the plan wrote it ({error!r:.80}). Remove it, or plan again.") from None
    return entries


def _part_columns(columns: Sequence[str], pattern: str) -> list[tuple[str, str]]:
    """Each one's figure, and its part."""
    found = (re.fullmatch(pattern.format(r"(\w+)"), column) for column in columns)
    return [(match[0].removeprefix(_PREFIX), match[1]) for match in found if match]


@functools.lru_cache(maxsize=1024)
def _setting(cell: str, *, whole: bool) -> Any:
    return int(float(cell)) if whole else _value(cell)


@functools.lru_cache(maxsize=1024)
def _knob(cell: str) -> Any:
    return int(value) if type(value := _value(cell)) is float else value


def _is_chosen(plan: Plan, key: str) -> bool:
    """Whether a column is the search's. That of a switch may only repeat what its engine always has."""
    shown = (*plan.best, *plan.front)
    return KNOBS[key].blank is not None or any(key in candidate.layout for candidate in shown)


def _value(cell: str) -> Any:
    if (word := cell.strip().lower()) in _WORDS:
        return _WORDS[word]
    try:
        return float(word)
    except ValueError:
        return word


def _layout_entry(plan: Plan, asked: Result, layout: Mapping[str, Any], figures: dict[str, Any]) -> Entry:
    """Where the plan is for several engines, its name and keys say which."""
    estimate = asked.model_copy(update={"spec": with_keys(asked.spec, layout), "predicted": figures})
    engine = {"engine": asked.spec["engine"]["name"]} if len(plan.engines) > 1 else {}
    keys = engine | {key: format_value(value) for key, value in layout.items()}
    entry = Entry([estimate], keys, " ".join([*format_overrides(engine), layout_name(layout)]), per_gpu=True)
    entry.overrides = []
    return entry


def _asked(plan: BasePlan) -> Result:
    """What the estimates of all its layouts share."""
    return Result(status="estimated", overrides=plan.overrides, spec=plan.spec, model=plan.model)


def _of_engine(plan: Plan, name: str | None) -> Result:
    engine = plan.engines.get(name or "", plan.spec["engine"])
    return _asked(plan).model_copy(update={"spec": plan.spec | {"engine": engine}})


def _framework(asked: Result) -> Any:
    """As the plan's table names an engine."""
    return software(asked.spec["engine"], asked.spec["workload"])["framework"]
