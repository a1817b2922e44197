"""Which charts a sweep's results support. The sweep's run and the dashboard both draw these."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runner.comparing.ranking import is_ranked
from runner.core.result import Result
from runner.core.spec import DEGREES, LAYOUT_KEYS
from runner.tracking.content import columns, figures, kind, name

_SIZES = (*DEGREES, "ep", "vpp", "gpus")
_WORK = ("seq_len", "global_batch", "visual_tokens", "batch", "input_len", "output_len", "rate", "concurrency")
FRONT = "Latency and throughput"
_SAID = {"predicted": "predicted", "cpu": "measured on the CPU", "gpu": "measured"}
SETTINGS = tuple(dict.fromkeys(("arch", "engine", "hardware", "precision", *LAYOUT_KEYS, "gpus", *_WORK, "node")))

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Chart:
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
    charts: list[Chart]
    outcomes: list[str]
    """The throughput and memory that the layouts are judged by."""
    series: list[str]


def overview(results: Sequence[Result], shared_words: set[str]) -> Overview:
    rows: list[Row] = []
    for result in results:
        settings = {key: value for key, value in columns(result).items() if key in SETTINGS}
        rows.append({"point": name(result, shared_words), "kind": kind(result)} | settings | figures(result))
    timed = [(result, row) for result, row in zip(results, rows, strict=True) if is_ranked(result)]
    charts: list[Chart] = []
    outcomes = []
    for one in dict.fromkeys(row["kind"] for _, row in timed):
        prefix = "predicted/" * (one == "predicted")
        alike = [row for _, row in timed if row["kind"] == one]
        # A script or a log may tell a step's sequences and not their length.
        counted = "tokens" if any(f"{prefix}tokens_per_s" in row for row in alike) else "samples"
        charts += _charts(alike, prefix, _SAID[one], counted)
        outcomes += [f"{prefix}peak_memory_gib", f"{prefix}{counted}_per_s"]
    series = list(dict.fromkeys(f"steps/{key}" for result in results for key in result.samples))
    outcomes = [key for key in dict.fromkeys(outcomes) if any(key in row for row in rows)]
    return Overview(rows, _varied([row for _, row in timed], SETTINGS), charts, outcomes, series)


def _varied(rows: Sequence[Row], keys: Sequence[str]) -> list[str]:
    return [key for key in keys if len({row[key] for row in rows if key in row}) > 1]


def _charts(rows: Sequence[Row], prefix: str, said: str, counted: str) -> Iterator[Chart]:
    rate, memory, latency = (prefix + key for key in (f"{counted}_per_s", "peak_memory_gib", "latency_s"))
    speed = f"{counted.capitalize()}/s"
    wanted = []
    for key in _varied(rows, (*_SIZES, "micro_batch", *_WORK)) or ["gpus"]:
        wanted += [
            ("Throughput", f"{speed} against {key}", key, rate, rows),
            ("Memory", f"Peak GiB against {key}", key, memory, rows),
        ]
    for key, label in (("step_time_s", "Step time"), ("latency_s", "Latency"), ("peak_memory_gib", "Peak GiB")):
        alike = [row for row in rows if f"prediction_error/{key}" in row]
        wanted.append(
            ("Predicted against measured", f"{label}: predicted against measured", key, f"predicted/{key}", alike)
        )
    time = latency if any(latency in row for row in rows) else f"{prefix}step_time_s"
    each = f"{rate}_per_gpu"
    wanted += [
        (FRONT, "Tokens/s a device against time", time, each, rows),
        (FRONT, f"{speed} against memory", memory, rate, rows),
    ]
    for section, title, x, y, among in wanted:
        if drawn := [row for row in among if x in row and y in row]:
            yield Chart(section, f"{title} ({said})", x, y, drawn)


def front(chart: Chart) -> list[Row]:
    """The rows that no other beats in both a lower x and a higher y."""
    best: list[Row] = []
    for row in sorted(chart.rows, key=lambda row: (row[chart.x], -row[chart.y])):
        if not best or row[chart.y] > best[-1][chart.y]:
            best.append(row)
    return best
