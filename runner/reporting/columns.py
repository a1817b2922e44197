"""The columns that tables of entries share. A metric's label and unit come from its declaration."""

from collections.abc import Collection, Sequence
from functools import partial

from runner.comparing.entries import CPU, TRACED, Entry, FigureKind, kinds_of
from runner.core.metrics import METRICS, metric_of
from runner.reporting.console import figure, gibibytes, quantity, span
from runner.reporting.table import Column

MEMORY = "peak_memory_gib"
PLACE: Column[Entry] = Column(
    "#",
    lambda entry: entry.place and f"{entry.place}{'=' * entry.tied}",
    optional=True,
    sorted_by=lambda entry: entry.place,
)
COSTS: list[Column[Entry]] = [
    Column(
        title, partial(lambda name, entry: entry.figures.get(name) or None, name), figure, optional=True, wraps=False
    )
    for name, title in (("gpu_hours", "GPU-hours"), ("days", "days"), ("cost", "cost"))
]
"""Of a plan's entries."""


def label_of(name: str, kind: FigureKind | None = None) -> str:
    label = metric_of(name).label
    return label.replace("a GPU", "a rank").replace("GPU-hours", "rank-hours") if kind is CPU else label


def in_order(names: Collection[str]) -> list[str]:
    """The declared metrics among them first."""
    return [name for name in METRICS if name in names] + [name for name in names if name not in METRICS]


def further_metrics(entry: Entry) -> list[str]:
    """Those that get a column in a table of its workload, besides the time and the memory."""
    shown = (name for name, metric in METRICS.items() if metric.shown == "column" and metric.serves(entry.workload))
    return [name for name in shown if name not in (entry.time_key, MEMORY)]


def tail_of(name: str) -> str | None:
    """The metric that is its 99th percentile."""
    return next((metric.name for metric in METRICS.values() if metric.tail_of == name), None)


def metric_column(name: str, title: str = "") -> Column[Entry]:
    return Column(
        title or label_of(name),
        lambda entry: entry.figures.get(name),
        partial(quantity, name),
        optional=True,
        higher_is_better=metric_of(name).higher_is_better,
    )


def memory_label(memory_kind: str) -> str:
    return f"{label_of(MEMORY)} ({memory_kind})"


def memory_columns(entries: Sequence[Entry]) -> list[Column[Entry]]:
    """One for each kind of memory among them, as those do not compare. A trace has columns of its own."""

    def memory(kind: str, entry: Entry) -> float | None:
        return entry.memory_gib if entry.memory_kind == kind and entry.kind is not TRACED else None

    kinds = dict.fromkeys(entry.memory_kind for entry in entries)
    return [Column(memory_label(kind), partial(memory, kind), gibibytes, optional=True) for kind in kinds]


def interval_column(name: str, entries: Sequence[Entry]) -> Column[Entry]:
    """Of the time by which they are ranked."""
    levels = {kind.interval for kind in kinds_of(entries)}

    def interval(entry: Entry) -> tuple[float, float] | None:
        return entry.interval_s if entry.time_key == name and entry.rate else None

    return Column(
        f"{levels.pop()} interval" if len(levels) == 1 else "interval",
        interval,
        partial(span, name),
        optional=True,
        sorted_by=lambda entry: interval(entry) and entry.time_s,
    )


def rate_columns(entries: Sequence[Entry]) -> list[Column[Entry]]:
    """One for each unit in which they are ranked."""

    def rate(unit: str, entry: Entry) -> float | None:
        return entry.rate if entry.rate and entry.unit == unit else None

    units = dict.fromkeys(entry.unit for entry in entries if entry.rate)
    return [Column(unit, partial(rate, unit), figure, higher_is_better=True) for unit in units]


def error_column(title: str) -> Column[Entry]:
    return Column(
        title,
        lambda entry: entry.prediction_error,
        "{:+.1%}".format,
        optional=True,
        sorted_by=lambda entry: entry.prediction_error and abs(entry.prediction_error),
    )
