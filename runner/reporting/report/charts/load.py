"""Latency against load, measured and predicted, with its limit."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from runner.comparing.entries import PREDICTED, Entry, FigureKind
from runner.core.limits import LatencyLimits
from runner.core.metrics import metric_of
from runner.core.spec import LIMIT_KEYS
from runner.reporting.report.charts import marks
from runner.reporting.report.charts.curves import curves_of, first_few
from runner.reporting.report.document import Chart
from runner.reporting.report.entries import varying

_TITLES = {"ttft": "Wait for the first token", "tpot": "Time for each later token"}
_LOADS = {"rate": "requests a second", "concurrency": "clients"}


class _Line(NamedTuple):
    name: str
    kind: FigureKind | None
    series: int | None
    figures: Mapping[float, Mapping[str, Any]]
    """At each load."""


def under_load(ranked: Sequence[Entry]) -> list[Chart]:
    """Of runs that differ in their load. A measured line has its prediction beside it."""
    load = next((key for key in _LOADS if len({entry.spec.get(key) for entry in ranked} - {None}) > 1), None)
    if not load:
        return []
    known = [entry for entry in ranked if entry.spec.get(load)]
    others = [key for key in varying([entry.keys for entry in known]) if key not in (load, "requests")]
    curves, note = first_few(curves_of(known, lambda entry: entry.spec[load], others))
    lines = []
    for index, (name, curve) in enumerate(curves.items()):
        kind, series = next(iter(curve.values())).kind, index if len(curves) > 1 else None
        lines.append(_Line(name, kind, series, {size: entry.figures for size, entry in curve.items()}))
        if kind is not PREDICTED:  # as elsewhere, only a prediction for what it ran on
            predicted = {size: entry.predicted for size, entry in curve.items() if entry.prediction_error is not None}
            lines.append(_Line(name, PREDICTED, series, predicted))
    return list(_charts(lines, load, known[0].spec, note))


def of_curve(curve: Sequence[Mapping[str, float]], best: Entry) -> list[Chart]:
    """Of a plan's best layout."""
    load = next(key for key in _LOADS if key in curve[0])
    line = _Line("", PREDICTED, None, {figures[load]: figures for figures in curve})
    return list(_charts([line], load, best.spec, " It is for the best layout, with all its replicas."))


def _charts(lines: Sequence[_Line], load: str, spec: Mapping[str, Any], note: str) -> Iterator[Chart]:
    for wait, title in _TITLES.items():
        name, at = f"{wait}_percentile_s", LatencyLimits.of(spec).percentile
        if not any(name in figures for figures in lines[0].figures.values()):
            name, at = f"{wait}_p99_s", 99  # an older result has only this
        points = [{size: one[name] for size, one in sorted(line.figures.items()) if name in one} for line in lines]
        if max(map(len, points)) < 2:
            continue
        limit_s, times_s = spec.get(LIMIT_KEYS[f"{wait}_s"]), [time_s for each in points for time_s in each.values()]
        unit, scale = marks.time_unit(max(times_s))
        data = [_drawn(line, each, name, scale) for line, each in zip(lines, points, strict=True) if each]
        if limit_s:
            data.append(marks.guide("the limit", [0, max(map(max, filter(None, points)))], [limit_s * scale] * 2))
        y_title = f"p{at:g} {metric_of(f'{wait}_s').label}, {unit}"
        y = marks.spanning(y_title, (time_s * scale for time_s in (*times_s, limit_s or times_s[0])))
        kinds = list(dict.fromkeys(line.kind for line, each in zip(lines, points, strict=True) if line.kind and each))
        caption = f"{at:g}% of requests lie under each mark, queueing included.{note}"
        yield Chart(
            title, caption, kinds, marks.plot(data, marks.axis(_LOADS[load], rangemode="tozero"), y, showlegend=True)
        )


def _drawn(line: _Line, points: Mapping[float, float], name: str, scale: float) -> marks.Spec:
    sizes, marker = marks.thinned(list(points), 300), marks.marker(line.kind, line.series)
    y = [points[size] * scale for size in sizes]
    ends = [[line.figures[size].get(f"{name}_{end}") for end in ("low", "high")] for size in sizes]
    intervals = [(low * scale, high * scale) if low and high else None for low, high in ends]
    label = " ".join(filter(None, [line.kind and line.kind.adjective, line.name]))
    style = {"color": marker["color"], "width": 2, "dash": "dot" if line.kind is PREDICTED else "solid"}
    return {"type": "scatter", "mode": "lines+markers", "name": marks.text(label, 60), "x": sizes, "y": y} | {
        "marker": marker,
        "line": style,
        "error_y": marks.errors(y, intervals, color=marker["color"]),
    }
