"""The table of all points, and what is shown of the one that is picked."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from runner.comparing.entries import PREDICTED, TRACED, Entry, kinds_of
from runner.core.knobs import top_level
from runner.core.metrics import METRICS
from runner.core.overrides import format_value
from runner.core.spec import KNOBS
from runner.reporting import columns
from runner.reporting.console import command, printable, quantity
from runner.reporting.heading import note_of
from runner.reporting.report.charts import breakdowns, placement, runs
from runner.reporting.report.document import Chart, Fact, Report
from runner.reporting.report.entries import reason_of
from runner.reporting.table import Column, Table
from runner.reporting.trace_table import fit_words, trace_columns, trace_notes, trace_tables

MOST_DETAILED = 300
"""Points whose samples, ranks or timeline go into the page."""
MOST_LEADING_KEYS = 7
"""More columns of keys would push the speed off a laptop's screen, so it then stands before them."""
_GROUPS = ("arch", "engine", "hardware")


def points_table(entries: Sequence[Entry], *, brief: bool = False) -> Table[Entry]:
    """With the columns that any entry has a value for. If `brief`, one name stands for the swept keys."""

    keys = () if brief else dict.fromkeys(key for entry in entries for key in entry.keys)
    shown = [columns.PLACE, *(_key_column(key, entries) for key in keys)]
    if not keys:
        shown.append(Column("point", lambda entry: entry.name, left=True, code=True))
    if not all(entry.rate or entry.kind is TRACED for entry in entries):
        shown.append(Column("status", lambda entry: entry.status, left=True))
    if len(kinds_of(entries)) > 1:
        shown.append(Column("figures", lambda entry: entry.kind and entry.kind.adjective, left=True))
    rates = columns.rate_columns(entries)
    shown = [*shown, *rates] if len(keys) <= MOST_LEADING_KEYS else [shown[0], *rates, *shown[1:]]
    times = {entry.time_key for entry in entries}
    for name in (name for name, metric in METRICS.items() if metric.shown == "column"):
        shown += columns.memory_columns(entries) if name == columns.MEMORY else [columns.metric_column(name)]
        shown += [columns.interval_column(name, entries)] * (name in times)
    shown += [*columns.COSTS, *trace_columns()]
    shown.append(columns.error_column("prediction error"))
    shown.append(Column("runs", lambda entry: len(entry.results) if len(entry.results) > 1 else None, optional=True))
    return Table(shown, entries, notes=trace_notes(entries))


def _key_column(key: str, entries: Sequence[Entry]) -> Column[Entry]:
    """Its values as they were typed. Whole numbers sort as numbers."""
    texts = {entry.keys.get(key) for entry in entries}
    values = {text: int(text) if text.isdecimal() and len(text) < 16 else text for text in texts if text}
    return Column(
        key,
        lambda entry: entry.keys.get(key),
        left=any(isinstance(value, str) for value in values.values()),
        optional=True,
        sorted_by=lambda entry: values.get(entry.keys.get(key, "")),
        setting=True,
    )


class Detail(NamedTuple):
    name: str
    status: str
    command: str
    reason: str
    facts: list[Fact]
    charts: list[Chart]
    tables: list[Table[Any]]
    parts: dict[str, dict[str, float]]
    """A prediction's time in seconds and its memory in GiB, which the page draws itself."""


def details(document: Report) -> tuple[list[Detail], str]:
    """One for each entry; and a sentence if some lack their charts."""
    entries = document.entries
    rich = [
        entry
        for entry in entries
        if entry.status == "ok" or entry.first.traced or ("calls" in entry.figures and len(entries) > 1)
    ]
    # By place, so that each kind of work keeps its best.
    full = set(sorted(rich, key=lambda entry: entry.place or 1)[:MOST_DETAILED])
    made = [
        Detail(
            entry.label,
            entry.status,
            document.runnable(command(entry.overrides)),
            _remark(entry),
            [],
            [],
            [],
            _parts(entry),
        )
        for entry in entries
    ]
    for entry, detail in zip(entries, made, strict=True):
        if entry in full and entry.kind is TRACED:
            detail.tables.extend(trace_tables(entry.first))
        elif entry in full:
            detail.facts.extend(_facts(entry) if entry.kind is not PREDICTED else ())
            charts = (
                breakdowns.profiled_steps([entry] * (len(entries) > 1)),
                placement.timeline(entry),
                runs.samples(entry),
                runs.ranks(entry, "step_time_s", "Step time of each rank"),
                runs.ranks(entry, "peak_memory_gib", "Memory of each rank"),
            )
            detail.charts.extend(filter(None, charts))
    note = f"The best {len(full)} points have charts of their own. For another, make a report of its folder."
    return made, note * (len(full) < len(rich))


def _parts(entry: Entry) -> dict[str, dict[str, float]]:
    if entry.kind is TRACED or entry.has("graph") or not breakdowns.is_for_its_device(entry):
        return {}
    blocks = ((name, entry.predicted.get(name)) for name in ("breakdown_s", "memory_gib"))
    return {name: {part: round(size, 6) for part, size in block.items()} for name, block in blocks if block}


def settings(entries: Sequence[Entry]) -> dict[str, str | list[str]]:
    """For the filter: the value of each key that all have alike, and the values of each that differs."""
    found: dict[str, str | list[str]] = {}
    keys = list(dict.fromkeys(("gpus", "workload", *top_level(KNOBS), *_GROUPS)))
    for key, values in zip(keys, zip(*(map(entry.spec.get, keys) for entry in entries), strict=True), strict=False):
        if key in _GROUPS:
            values = tuple(isinstance(group, dict) and group.get("name") for group in values)
        if {dict, list}.isdisjoint(map(type, values)) and (alike := set(values)) - {None}:
            texts = {value: "" if value is None else printable(format_value(value)) for value in alike}
            found[key] = texts[values[0]] if len(texts) == 1 else [texts[value] for value in values]
    return found


def _remark(entry: Entry) -> str:
    return f"{fit_words(entry.first)} {note_of(entry.first)}".strip() if entry.kind is TRACED else reason_of(entry)


def _facts(entry: Entry) -> list[Fact]:
    names = columns.in_order(entry.figures)
    return [Fact(columns.label_of(name, entry.kind), quantity(name, entry.figures[name])) for name in names]
