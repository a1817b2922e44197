"""How a figure moves as one swept key grows."""

from collections.abc import Callable, Collection, Sequence

from runner.comparing.entries import CPU, PREDICTED, Entry, kinds_of
from runner.core.spec import DEGREES
from runner.reporting.report.charts import marks
from runner.reporting.report.charts.marks import Spec
from runner.reporting.report.document import Chart
from runner.reporting.report.entries import format_keys, varying

MOST_CURVES = 6
Curves = dict[str, dict[float, Entry]]
"""By name, each with its entry at each x."""


def scaling(ranked: Sequence[Entry]) -> Chart | None:
    ranked = [entry for entry in ranked if entry.gpus]
    counts = sorted({entry.spec["gpus"] for entry in ranked})
    # Steps of unknown size, or a rate that is for each GPU already, have no such ideal.
    if len(counts) < 2 or ranked[0].unit not in ("tokens/s", "samples/s") or ranked[0].has("load"):
        return None
    on_cpu, kinds = ranked[0].kind is CPU, kinds_of(ranked)
    others = [key for key in varying([entry.keys for entry in ranked]) if key not in (*DEGREES, "gpus")]
    curves = curves_of(ranked, lambda entry: entry.spec["gpus"], others)
    if len(curves) > MOST_CURVES or all(len(curve) == 1 for curve in curves.values()):
        curves = curves_of(ranked, lambda entry: entry.spec["gpus"], ())
    first, last = (
        max((one for one in ranked if one.gpus == n), key=lambda one: one.rate) for n in (counts[0], counts[-1])
    )
    ideal = [first.rate * count / counts[0] for count in counts]
    data = [*_lines(curves, lambda entry: entry.rate, lambda entry: entry.rates), marks.guide("ideal", counts, ideal)]
    devices = "CPU ranks" if on_cpu else "GPUs"
    caption = f"The ideal grows from {first.name}, the best on the fewest {devices}. "
    caption += f"The best on {counts[-1]:,}, {last.name}, reaches {last.rate / ideal[-1]:.0%} of it."
    caption += " Ranks share the machine's cores, so this says little of GPUs." * on_cpu
    caption += " Each mark is the best at its size." * (sum(map(len, curves.values())) < len(ranked))
    y = marks.logarithmic(marks.measure(kinds, ranked[0].unit), ideal[-1] / min(entry.rate for entry in ranked))
    return Chart("Scaling", caption, kinds, marks.plot(data, marks.doubling(devices, counts), y))


def trends(ranked: Sequence[Entry], work_keys: Sequence[str]) -> list[Chart]:
    """Speed and memory against a number that changes the work, such as `seq_len`."""
    values = {key: {entry.keys.get(key, "") for entry in ranked} for key in work_keys}
    numeric = [
        key for key, seen in values.items() if len(seen) > 1 and all(v.isdecimal() and len(v) < 16 for v in seen)
    ]
    if not numeric or len({entry.unit for entry in ranked}) > 1:
        return []
    key = max(numeric, key=lambda key: len(values[key]))
    others = [name for name in varying([entry.keys for entry in ranked]) if name != key]
    curves, note = curves_of(ranked, lambda entry: int(entry.keys[key]), others), ""
    if len(curves) > MOST_CURVES:
        curves, note = first_few(curves_of(ranked, lambda entry: int(entry.keys[key]), set(work_keys) - {key}))
        note = f"Each mark is the fastest layout at its {key}.{note}"
    if all(len(curve) == 1 for curve in curves.values()):
        return []
    shown = [entry for curve in curves.values() for entry in curve.values()]
    kinds, x = kinds_of(shown), marks.doubling(key, map(int, values[key]))
    y = marks.spanning(marks.measure(kinds, shown[0].unit), (entry.rate for entry in shown))
    speed = marks.plot(_lines(curves, lambda entry: entry.rate, lambda entry: entry.rates), x, y)
    charts = [Chart(f"Speed against {key}", note, kinds, speed)]
    if all(entry.memory_gib and entry.memory_kind == shown[0].memory_kind for entry in shown):
        unit, scale = marks.memory_unit(max(entry.memory_gib or 0 for entry in shown))
        y = marks.axis(marks.measure(kinds, f"peak memory, {unit} ({shown[0].memory_kind})"), rangemode="tozero")
        memory = marks.plot(_lines(curves, lambda entry: (entry.memory_gib or 0) * scale), x, y)
        charts.append(Chart(f"Memory against {key}", note, kinds, memory))
    return charts


def curves_of(entries: Sequence[Entry], x_of: Callable[[Entry], float], keys: Collection[str]) -> Curves:
    """A curve for each setting of the keys, and each kind of figure. At each x the first entry counts."""
    curves: Curves = {}
    mixed, ordered = len(kinds_of(entries)) > 1, sorted(keys)
    for entry in entries:
        name = format_keys(entry.keys, ordered) + (f" ({entry.kind.adjective})" if mixed and entry.kind else "")
        curves.setdefault(name, {}).setdefault(x_of(entry), entry)
    return curves


def first_few(curves: Curves) -> tuple[Curves, str]:
    note = f" The first {MOST_CURVES} of {len(curves):,} curves are drawn." * (len(curves) > MOST_CURVES)
    return dict(list(curves.items())[:MOST_CURVES]), note


def _lines(
    curves: Curves,
    y_of: Callable[[Entry], float],
    interval_of: Callable[[Entry], tuple[float, float] | None] = lambda _: None,
) -> list[Spec]:
    lines = []
    for index, name in enumerate(sorted(curves, key=lambda name: (len(name), name))):
        steps = marks.thinned(sorted(curves[name]), marks.MOST_MARKS // MOST_CURVES)
        entries = [curves[name][step] for step in steps]
        marker, y = marks.marker(entries[0].kind, index if len(curves) > 1 else None), list(map(y_of, entries))
        line = {"color": marker["color"], "width": 2, "dash": "dot" if entries[0].kind is PREDICTED else "solid"}
        lines.append(
            {"type": "scatter", "mode": "lines+markers", "name": marks.text(name or "best layout", 60)}
            | {"x": steps, "y": y, "marker": marker, "line": line}
            | {"error_y": marks.errors(y, list(map(interval_of, entries)), color=marker["color"])}
            | marks.hovering(entries)
        )
    return lines
