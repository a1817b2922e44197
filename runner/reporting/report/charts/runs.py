"""What measured runs saw: their samples, their ranks, and how far off the predictions were."""

import statistics
from collections.abc import Sequence

from runner.comparing.entries import CPU, PREDICTED, Entry, kinds_of
from runner.reporting.console import quantity
from runner.reporting.report.charts import marks
from runner.reporting.report.charts.marks import Spec
from runner.reporting.report.document import Chart

MOST_SAMPLES = 500
MOST_RANKS = 256


def samples(entry: Entry) -> Chart | None:
    series = [result.samples[entry.time_key] for result in entry.results if result.samples.get(entry.time_key)]
    if not series:
        return None
    shown, (unit, scale) = series[: len(marks.SERIES)], marks.time_unit(max(map(max, series)))
    data: list[Spec] = []
    for index, times in enumerate(shown):
        steps = marks.thinned(range(len(times)), MOST_SAMPLES // len(shown))
        marker = marks.marker(entry.kind, index if len(shown) > 1 else None, 6 if len(steps) < 80 else 3)
        data.append(
            {"type": "scatter", "mode": "lines+markers", "name": f"run {index + 1}" if len(shown) > 1 else "samples"}
            | {"x": [step + 1 for step in steps], "y": [float(f"{times[step] * scale:.5g}") for step in steps]}
            | {"marker": marker, "line": {"width": 1, "color": marker["color"]}, "hoverinfo": "x+y"}
        )
    data.append(marks.guide("median", [1, max(map(len, shown))], [entry.time_s * scale] * 2))
    taken, drawn = sum(map(len, series)), sum(len(trace["x"]) for trace in data[:-1])
    caption = f"{taken:,} in the order taken." + f" {drawn:,} are drawn, evenly spaced." * (drawn < taken)
    kinds = kinds_of([entry])
    x = marks.axis("request" if entry.has("load") else "iteration" if entry.has("batch") else "timed step")
    y = marks.axis(marks.measure(kinds, f"{entry.time_label}, {unit}"), rangemode="tozero")
    return Chart("Samples", caption, kinds, marks.plot(data, x, y, 260))


def ranks(entry: Entry, name: str, title: str) -> Chart | None:
    """One figure of each rank, in the first repeat."""
    known = [rank for rank in entry.first.ranks if rank.get(name)] if entry.kind else []
    if len(known) < 2:
        return None
    worst = max(known, key=lambda rank: rank[name])
    shown = sorted(known, key=lambda rank: -rank[name])[:MOST_RANKS]
    unit, scale = (marks.memory_unit if name.endswith("_gib") else marks.time_unit)(worst[name])
    numbers = {id(rank): rank.get("rank", number) for number, rank in enumerate(known)}
    names = {
        id(rank): f"rank {numbers[id(rank)]}" + (f" on {rank['host']}" if "host" in rank else "") for rank in shown
    }
    kinds = kinds_of([entry])
    bars: Spec = {
        "type": "bar",
        "x": [numbers[id(rank)] for rank in shown],
        "y": [rank[name] * scale for rank in shown],
    }
    bars |= {"marker": {"color": marks.KIND_COLOURS[kinds[0]]}, "width": 0.6, "hoverinfo": "text"}
    bars["hovertext"] = [marks.text(f"{names[id(rank)]}: {quantity(name, rank[name])}") for rank in shown]
    excess = worst[name] / statistics.median(rank[name] for rank in known) - 1
    caption = f"The highest is {names[id(worst)]}, {excess:.1%} above the median."
    caption += f" The highest {len(shown)} of {len(known):,} are drawn." * (len(shown) < len(known))
    x = marks.axis("rank", **({"dtick": 1} if len(known) <= 16 else {}))
    return Chart(title, caption, kinds, marks.plot([bars], x, marks.axis(marks.measure(kinds, unit)), 260))


def accuracy(ranked: Sequence[Entry]) -> Chart | None:
    """Only for runs on the hardware that their prediction is for."""
    known = [entry for entry in ranked if entry.prediction_error is not None]
    if len(known) < 2:
        return None
    shown, kinds = marks.thinned(known), kinds_of(known)
    unit, scale = marks.time_unit(max(entry.time_s for entry in shown))
    measured = [entry.time_s * scale for entry in shown]
    predicted = [entry.predicted[entry.time_key] * scale for entry in shown]
    dots: Spec = {"type": "scatter", "mode": "markers", "name": "runs", "x": measured, "y": predicted}
    dots |= {"marker": marks.marker(CPU if CPU in kinds else kinds[0], size=8)} | marks.hovering(shown)
    if len(shown) <= 100:
        dots["error_y"] = marks.errors(predicted, [_interval(entry, scale) for entry in shown], color="#aab2bf")
    ends = [min(*measured, *predicted) * 0.9, max(*measured, *predicted) * 1.1]
    error = statistics.median(abs(entry.prediction_error or 0) for entry in known)
    inside = sum(low <= entry.time_s <= high for entry in known for low, high in [_interval(entry) or (0, 0)])
    caption = f"The median error is {error:.1%}, and {inside:,} of {len(known):,} lie inside their 90% interval."
    caption += f" {len(shown):,} are drawn." * (len(shown) < len(known))
    words = shown[0].time_label
    x, y = (
        marks.spanning(measure, ends) for measure in (marks.measure(kinds, f"{words}, {unit}"), f"predicted, {unit}")
    )
    drawn = marks.plot([dots, marks.guide("exact", ends, ends)], x, y)
    return Chart("Predicted against measured", caption, [*kinds, PREDICTED], drawn)


def _interval(entry: Entry, scale: float = 1) -> tuple[float, float] | None:
    low_s, high_s = (entry.predicted.get(f"{entry.time_key}_{end}") for end in ("low", "high"))
    return (low_s * scale, high_s * scale) if low_s and high_s else None
