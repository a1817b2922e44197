"""The charts that a ranking gets, of runs or of a plan's layouts."""

from collections.abc import Iterable, Sequence

from runner.comparing.entries import Entry
from runner.reporting.report.charts import breakdowns, curves, load, maps, pipeline, placement, speed
from runner.reporting.report.document import Chart


def charts_of(ranked: Sequence[Entry], leading: Sequence[Entry] = ()) -> list[Chart]:
    """Of points that do the same work. `leading` are the few to draw as bars, where they are not the first."""
    leading = leading or ranked
    return present(
        [
            speed.ranking(leading),
            curves.scaling(ranked),
            *speed.latency_fronts(ranked),
            *load.under_load(ranked),
            speed.speed_against_memory(ranked),
            maps.landscape(ranked),
            *breakdowns_of(leading),
            pipeline.pipeline(leading),
        ]
    )


def present(charts: Iterable[Chart | None]) -> list[Chart]:
    return [chart for chart in charts if chart]


def breakdowns_of(entries: Sequence[Entry]) -> list[Chart | None]:
    if entries[0].has("graph"):
        return [placement.timeline(entries[0]), placement.calls_memory(entries[0])]
    return [
        breakdowns.profiled_steps(entries),
        breakdowns.time_breakdown(entries),
        breakdowns.memory_breakdown(entries),
    ]
