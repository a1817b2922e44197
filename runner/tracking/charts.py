"""Which charts a sweep's results support. The sweep's run and the dashboard both draw these."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from runner.comparing.entries import Entry, grouped, is_ranked
from runner.core.metrics import METRICS
from runner.core.result import Result
from runner.core.spec import KNOBS
from runner.core.workloads import WORKLOADS
from runner.reporting.estimate_table import PARTS
from runner.reporting.table import Column, Table
from runner.tracking.content import columns, figures, kind, name

FRONT, TUNING = "Latency and throughput", "Tuning"
_OF_A_TUNING = {"tune/rate": "What each run reached (measured)", "tune/best": "The best so far (measured)"}
_SAID = {"predicted": "predicted", "cpu": "measured on the CPU", "gpu": "measured"}
_TRACED_PEAK, _TRACED_NEED = "traced/peak_memory_gib", "rehearsal/device_memory_gib"

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Panel:
    section: str
    title: str
    x: str
    y: str
    rows: Sequence[Row]


@dataclass(frozen=True)
class Overview:
    rows: list[Row]
    """One for each point."""
    varied: list[str]
    """The settings in which points differ."""
    charts: list[Panel]
    outcomes: list[str]
    """The throughput and memory that the layouts are judged by."""
    series: list[str]
    summary: Row
    """Of the whole sweep: how its tuning ended."""


def setting_names() -> list[str]:
    """What a point is set up with, as W&B's config names it: the layout, then the work, then the software."""
    by_role = grouped(KNOBS.values(), lambda knob: "layout" if knob.role == "degree" else knob.role)
    layout, work, software = ([knob.name for knob in by_role[role]] for role in ("layout", "work", "software"))
    return ["arch", "engine", "hardware", *layout, "gpus", *work, *software, "node"]


def _table(results: Sequence[Result], shared_overrides: set[str]) -> Table[Entry]:
    """Each point's settings, and every figure that any point has."""
    entries = [Entry([result], name=name(result, shared_overrides)) for result in results]
    settings, measures = ({entry: of(entry.first) for entry in entries} for of in (columns, figures))

    def column(values: Mapping[Entry, Row], key: str) -> Column[Entry]:
        return Column(key, lambda entry: values[entry].get(key))

    return Table(
        [
            Column("point", lambda entry: entry.name),
            Column("kind", lambda entry: kind(entry.first)),
            *(column(settings, key) for key in setting_names()),
            *(column(measures, key) for key in dict.fromkeys(key for row in measures.values() for key in row)),
        ],
        entries,
    )


def overview(
    results: Sequence[Result], shared_overrides: set[str], tuned: Sequence[Row] = (), summary: Row | None = None
) -> Overview:
    """`tuned` has each result's place in a tuning."""
    rows: list[Row] = [
        row | dict(own or {}) for row, own in zip_longest(_table(results, shared_overrides).records(), tuned)
    ]
    timed = [row for result, row in zip(results, rows, strict=True) if is_ranked(result)]
    charts = [
        Panel(TUNING, title, "tune/run", key, own)
        for key, title in _OF_A_TUNING.items()
        if (own := [row for row in rows if key in row])
    ]
    outcomes = []
    for origin, alike in grouped(timed, lambda row: row["kind"]).items():
        prefix = "predicted/" * (origin == "predicted")
        # A script or a log may tell a step's sequences and not their length.
        counted = "tokens" if any(f"{prefix}tokens_per_s" in row for row in alike) else "samples"
        charts += _charts(alike, prefix, _SAID[origin], counted)
        outcomes += [_memory_key(alike, prefix), f"{prefix}{counted}_per_s"]
    traced = [row for row in rows if _TRACED_PEAK in row]
    charts += _trace_charts(traced)
    outcomes = [_TRACED_PEAK, _TRACED_NEED, *outcomes]
    series = list(dict.fromkeys(f"steps/{key}" for result in results for key in result.samples))
    outcomes = [key for key in dict.fromkeys(outcomes) if any(key in row for row in rows)]
    return Overview(rows, _varied(timed + traced, setting_names()), charts, outcomes, series, summary or {})


def _varied(rows: Sequence[Row], keys: Sequence[str]) -> list[str]:
    return [key for key in keys if len({row[key] for row in rows if key in row}) > 1]


def _sizes(rows: Sequence[Row]) -> list[str]:
    """The settings that vary and are numbers."""
    varied = _varied(rows, setting_names())
    return [key for key in varied if all(type(row.get(key, 0)) in (int, float) for row in rows)] or ["gpus"]


def _memory_key(rows: Sequence[Row], prefix: str) -> str:
    """What a prediction needs on the device, or the peak that a run measured."""
    needed = f"{prefix}device_memory_gib"
    return needed if prefix and any(needed in row for row in rows) else f"{prefix}peak_memory_gib"


def _trace_charts(rows: Sequence[Row]) -> Iterator[Panel]:
    memory, said = _TRACED_PEAK, "GiB of tensors against {} (traced)"
    if any(_TRACED_NEED in row for row in rows):
        memory, said = _TRACED_NEED, "GiB on the device against {} (traced, with the predicted context and reserve)"
    wanted = [("Memory", said.format(key), key, memory) for key in _sizes(rows)]
    wanted.append(("Memory", "GiB of tensors: predicted against traced", _TRACED_PEAK, "predicted/peak_memory_gib"))
    for section, title, x, y in wanted:
        if drawn := [row for row in rows if x in row and y in row]:
            yield Panel(section, title, x, y, drawn)


def _charts(rows: Sequence[Row], prefix: str, said: str, counted: str) -> Iterator[Panel]:
    rate, memory = f"{prefix}{counted}_per_s", _memory_key(rows, prefix)
    gib = "GiB on the device" if memory.endswith("device_memory_gib") else "Peak GiB"
    speed = f"{counted.capitalize()}/s"
    wanted = []
    for key in _sizes(rows):
        wanted += [
            ("Throughput", f"{speed} against {key}", key, rate, rows),
            ("Memory", f"{gib} against {key}", key, memory, rows),
        ]
    for key, metric in METRICS.items():
        if metric.fitted:
            title = f"{metric.label[0].upper()}{metric.label[1:]}: predicted against measured"
            alike = [row for row in rows if f"prediction_error/{key}" in row]
            wanted.append(("Predicted against measured", title, key, f"predicted/{key}", alike))
    for load in (key for key in ("rate", "concurrency") if len({row.get(key) for row in rows}) > 1):
        for key in ("ttft_percentile_s", "tpot_percentile_s", "within_limits_share"):
            wanted.append(("Served loads", f"{METRICS[key].label} against {load}", load, prefix + key, rows))
    for part in dict.fromkeys(key for row in rows for key in row if key.startswith("breakdown_s/")):
        label = PARTS.get(part.partition("/")[2], part).capitalize()
        both = any(f"predicted/{part}" in row for row in rows)
        x, y, against = (
            (part, f"predicted/{part}", "predicted against measured")
            if both
            else ("step_time_s", part, "against step time")
        )
        wanted.append(("Parts of a profiled step", f"{label}: {against}", x, y, rows))
    times = [
        prefix + workload.time_metric for workload in sorted(WORKLOADS.values(), key=lambda w: not w.has("latency"))
    ]
    time = next(time for time in times if any(time in row for row in rows))
    each = f"{rate}_per_gpu"
    wanted += [
        (FRONT, "Tokens/s a device against time", time, each, rows),
        (FRONT, f"{speed} against memory", memory, rate, rows),
    ]
    for section, title, x, y, among in wanted:
        if drawn := [row for row in among if x in row and y in row]:
            yield Panel(section, f"{title} ({said})", x, y, drawn)


def front(chart: Panel) -> list[Row]:
    """The rows that no other beats in both a lower x and a higher y."""
    best: list[Row] = []
    for row in sorted(chart.rows, key=lambda row: (row[chart.x], -row[chart.y])):
        if not best or row[chart.y] > best[-1][chart.y]:
            best.append(row)
    return best
