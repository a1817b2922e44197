"""The figures of a run. Each is declared once, for every table, chart, comparison and fit."""

from dataclasses import dataclass
from typing import Literal

Unit = Literal["s", "ms", "gib", "j", "per_s", "share", "count"]


@dataclass(frozen=True)
class Metric:
    name: str
    """Its key in a result's `metrics` and `predicted`, and its column in a table."""
    label: str
    unit: Unit
    higher_is_better: bool | None = False
    """None where neither is, or it is not known."""
    fitted: bool = False
    """Whether a calibration is fitted to it."""


METRICS = {
    metric.name: metric
    for metric in (
        Metric("step_time_s", "step time", "s", fitted=True),
        Metric("latency_s", "latency", "s", fitted=True),
        Metric("ttft_s", "TTFT", "s", fitted=True),
        Metric("tpot_s", "TPOT", "s", fitted=True),
        Metric("peak_memory_gib", "peak memory", "gib", fitted=True),
        Metric("tokens_per_s", "tokens/s", "per_s", higher_is_better=True),
    )
}
