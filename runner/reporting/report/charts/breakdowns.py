"""Where the time and the memory go."""

from collections.abc import Callable, Mapping, Sequence

from runner.comparing.entries import CPU, PREDICTED, TRACED, Entry, FigureKind, kinds_of
from runner.reporting.console import gibibytes, seconds
from runner.reporting.estimate_table import PARTS, gap_words
from runner.reporting.report.charts import marks
from runner.reporting.report.charts.marks import Spec
from runner.reporting.report.document import Chart

MOST_BARS = 6
# Paul Tol's palette "muted", for colour-blind readers. A part has one colour in every chart, and these set the order.
_INDIGO, _CYAN, _TEAL, _GREEN, _OLIVE = "#332288", "#88ccee", "#44aa99", "#117733", "#999933"
_SAND, _ROSE, _WINE, _PURPLE, _GREY = "#ddcc77", "#cc6677", "#882255", "#aa4499", "#dddddd"
_TIME_COLOURS = {"compute": _INDIGO, "prefill": _INDIGO, "decode": _CYAN, "tp": _TEAL, "sp": _CYAN, "cp": _GREEN}
_TIME_COLOURS |= {"ep": _PURPLE, "pp": _OLIVE, "dp": _ROSE, "bubble": _SAND, "optimizer": _WINE, "host": "#777777"}
_TIME_COLOURS |= {"data": "#ee7733", "stragglers": "#bbbbbb"}
_MEMORY_COLOURS = {"weights": _INDIGO, "gradients": _CYAN, "optimizer": _WINE, "activations": _SAND, "logits": _ROSE}
_MEMORY_COLOURS |= {"kv_cache": _TEAL, "buffers": _GREEN, "reserve": "#777777"}
_RESERVE, _CONTEXT = "predicted reserve", "predicted context"


def time_breakdown(entries: Sequence[Entry]) -> Chart | None:
    if all("ttft_s" in entry.figures and entry.kind is not PREDICTED for entry in entries):
        return _measured_phases(entries[:MOST_BARS])
    shown = _predicted(entries, "breakdown_s")
    if not shown:
        return None
    parts = [entry.predicted["breakdown_s"] for entry in shown]
    unit, scale = marks.time_unit(max(sum(row.values()) for row in parts))
    data = _stacked(parts, _TIME_COLOURS, seconds, scale)
    whole = "request" if shown[0].has("load") else "batch" if shown[0].has("latency") else "step"
    caption = f"The cost model's account of one {whole}."
    if measured := _measured(shown, lambda entry: entry.figures.get(entry.time_key), scale):
        data, caption = [*data, measured], f"{caption} Only the diamonds were measured."
    drawn = _bars(data, f"predicted {shown[0].time_label}, {unit}", shown)
    return Chart("Where the time goes", caption, _kinds(shown, measured), drawn, wide=True)


def profiled_steps(entries: Sequence[Entry]) -> Chart | None:
    """Each above its prediction, where it has one."""
    shown = [entry for entry in entries if entry.first.breakdown_s][: MOST_BARS // 2]
    if not shown:
        return None
    rows: dict[str, Mapping[str, float]] = {}
    for entry in shown:
        rows[f"{entry.name}, measured"] = entry.first.step_breakdown_s()
        rows |= (
            {f"{entry.name}, predicted": entry.predicted["breakdown_s"]} if _predicted([entry], "breakdown_s") else {}
        )
    unit, scale = marks.time_unit(max(sum(row.values()) for row in rows.values()))
    caption, first = "The parts of one profiled step, scaled to the median timed step.", shown[0]
    if _predicted([first], "breakdown_s"):
        caption += f" {gap_words(first.first.step_breakdown_s(), first.predicted['breakdown_s'])}"
        caption += f" That is for {first.name}." * (len(shown) > 1)
    drawn = _bars(_stacked(list(rows.values()), _TIME_COLOURS, seconds, scale), f"step time, {unit}", list(rows))
    kinds = [*kinds_of(shown), *[PREDICTED] * (len(rows) > len(shown))]
    return Chart("Where the time went", caption, kinds, drawn, wide=True)


def memory_breakdown(entries: Sequence[Entry]) -> Chart | None:
    shown = _predicted(entries, "memory_gib")
    if not shown:
        return None
    # A process's fixed overhead is not in a CPU run's measured peak, and would dwarf a small model.
    left_out = ("context",) if shown[0].spec.get("device") == "cpu" else ()
    parts = [
        {name: gib for name, gib in entry.predicted["memory_gib"].items() if name not in left_out} for entry in shown
    ]
    unit, scale = marks.memory_unit(max(sum(row.values()) for row in parts))
    data = _stacked(parts, _MEMORY_COLOURS, gibibytes, scale)
    caption = "The cost model's account of the fullest rank at its peak."
    if measured := _measured(shown, lambda entry: entry.memory_gib, scale):
        data, caption = [*data, measured], f"{caption} Only the diamonds were measured."
        if shown[0].kind is not CPU and shown[0].memory_kind == "allocated":
            caption += " They count tensors, and leave out the reserve and the context."
    data += marks.capacity(shown, [-1, len(shown)], scale)
    drawn = _bars(data, f"predicted memory, {unit}", shown)
    return Chart("Where the memory goes", caption, _kinds(shown, measured), drawn, wide=True)


def traced_memory(traces: Sequence[Entry]) -> Chart:
    shown, parts = traces[:MOST_BARS], []
    for result in (entry.first for entry in shown):
        outside = result.rehearsal.predicted_as_traced if result.rehearsal and result.spec["device"] != "cpu" else None
        predicted = {_RESERVE: outside.reserve_gib, _CONTEXT: outside.context_gib} if outside else {}
        parts.append(result.traced["memory_gib"] | predicted)
    unit, scale = marks.memory_unit(max(sum(row.values()) for row in parts))
    data = _stacked(parts, _MEMORY_COLOURS | {_RESERVE: _MEMORY_COLOURS["reserve"]}, gibibytes, scale)
    data += marks.capacity(shown, [-1, len(shown)], scale) if shown[0].spec["device"] != "cpu" else []
    caption = "The traced tensors of the fullest rank at its peak."
    if any(entry.first.rehearsal and entry.first.rehearsal.lacks for entry in shown):
        caption += " They are those of the trace's kernels, and the real run's may take less."
    kinds = [TRACED, *[PREDICTED] * any(_CONTEXT in row for row in parts)]
    return Chart("Where the memory goes", caption, kinds, _bars(data, f"traced memory, {unit}", shown), wide=True)


def _kinds(shown: Sequence[Entry], measured: Spec | None) -> list[FigureKind]:
    return [PREDICTED, *kinds_of(shown)] if measured else [PREDICTED]


def _predicted(entries: Sequence[Entry], key: str) -> list[Entry]:
    """Those of the first few that have a breakdown."""
    return [entry for entry in entries[:MOST_BARS] if entry.predicted.get(key) and is_for_its_device(entry)]


def is_for_its_device(entry: Entry) -> bool:
    """A prediction for a GPU says nothing of a run that fell back to the CPU."""
    return entry.spec.get("device") != "cpu" or (entry.spec.get("hardware") or {}).get("vendor") == "cpu"


def _measured_phases(entries: Sequence[Entry]) -> Chart | None:
    if not entries[0].has("batch"):
        return None
    waits = [(entry.figures["ttft_s"], entry.time_s) for entry in entries]
    parts = [{"prefill": first_s, "decode": max(all_s - first_s, 0)} for first_s, all_s in waits]
    (unit, scale), kinds = marks.time_unit(max(all_s for _, all_s in waits)), kinds_of(entries)
    drawn = _bars(_stacked(parts, _TIME_COLOURS, seconds, scale), marks.measure(kinds, f"latency, {unit}"), entries)
    return Chart(
        "Where the time goes", "Prefill is the time to the first token, and decode the rest.", kinds, drawn, True
    )


def _stacked(
    parts: Sequence[Mapping[str, float]], colours: Mapping[str, str], written: Callable[[float], str], scale: float
) -> list[Spec]:
    totals, bars = [sum(row.values()) for row in parts], []
    for name in dict.fromkeys([*colours, *(name for row in parts for name in row)]):
        amounts, label = [row.get(name, 0) for row in parts], marks.text(PARTS.get(name, name))
        shares = [amount / total for amount, total in zip(amounts, totals, strict=True)]
        if max(shares) > 0.001:
            bars.append(
                {"type": "bar", "orientation": "h", "name": label, "width": 0.66, "y": list(range(len(parts)))}
                | {"x": [amount * scale for amount in amounts]}
                | {"marker": {"color": colours.get(name, _GREY), "line": {"color": "#ffffff", "width": 1}}}
                | {"text": [f"{s:.0%}" * (a > 0.045 * max(totals)) for a, s in zip(amounts, shares, strict=True)]}
                | {"textposition": "inside", "insidetextanchor": "middle", "textangle": 0, "hoverinfo": "text"}
                | {"hovertext": [f"{label}: {written(a)}, {s:.1%}" for a, s in zip(amounts, shares, strict=True)]}
            )
    return bars


def _measured(entries: Sequence[Entry], value_of: Callable[[Entry], float | None], scale: float) -> Spec | None:
    values = {
        row: value for row, entry in enumerate(entries) if entry.kind is not PREDICTED and (value := value_of(entry))
    }
    if not values:
        return None
    marker = {"symbol": "diamond", "size": 11, "color": marks.INK, "line": {"color": "#ffffff", "width": 1.5}}
    name = marks.measure(kinds_of(entries[row] for row in values), "").strip()
    x, y = [value * scale for value in values.values()], [row - 0.33 for row in values]  # clear of the bar's text
    return {"type": "scatter", "mode": "markers", "name": name, "x": x, "y": y, "marker": marker, "hoverinfo": "x"}


def _bars(data: list[Spec], title: str, rows: Sequence[Entry | str]) -> Spec:
    x, names = marks.axis(title, rangemode="tozero"), [row if isinstance(row, str) else row.name for row in rows]
    return marks.plot(data, x, marks.rows(names), marks.rows_height(names) + 44, barmode="stack", showlegend=True)
