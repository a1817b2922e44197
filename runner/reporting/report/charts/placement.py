"""An RLHF iteration: when and where each call runs, and the memory that it takes."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.comparing.entries import PREDICTED, Entry
from runner.reporting.console import gibibytes, printable, seconds
from runner.reporting.report.charts import marks
from runner.reporting.report.charts.marks import Spec
from runner.reporting.report.document import Chart
from runner.reporting.rlhf_table import call_gpus, call_layout

Call = Mapping[str, Any]
_COLOURS = {"generate": "#8fc6e8", "score": "#f5d48f", "train": "#86cfb5"}
_MOVING = "moving weights and data"


def timeline(entry: Entry) -> Chart | None:
    if not (calls := entry.predicted.get("calls")):
        return None
    running = [(call, call["start_s"] + call["load_s"] + call["move_s"], call["run_s"]) for call in calls]
    moving = [(call, call["start_s"], call["load_s"] + call["move_s"]) for call in calls]
    after_s = [call.get("controller_s", 0.0) + call["offload_s"] for call in calls]
    moving += [(call, call["end_s"] - seconds, seconds) for call, seconds in zip(calls, after_s, strict=True)]
    groups = {does: [span for span in running if span[0]["does"] == does] for does in _COLOURS}
    groups[_MOVING] = [span for span in moving if span[2]]
    data = [_spans(name, spans) for name, spans in groups.items() if spans]
    edges = sorted({0, entry.spec["gpus"], *(call["first_gpu"] + n * call["gpus"] for call in calls for n in (0, 1))})
    y = marks.axis("GPUs", range=[edges[-1], 0], tickvals=edges, showgrid=False, fixedrange=True)
    caption = f"For {entry.name}. White is idle: {entry.predicted['idle_share']:.1%} of the GPUs' time."
    drawn = marks.plot(data, marks.axis("predicted time, s", rangemode="tozero"), y, 380, barmode="overlay")
    return Chart("Timeline of an iteration", caption, [PREDICTED], drawn, wide=True)


def _spans(name: str, spans: Sequence[tuple[Call, float, float]]) -> Spec:
    """Each is a call, a start and a length."""
    calls, starts_s, lengths_s = map(list, zip(*spans, strict=True))
    edge = {"color": "#ffffff", "width": 1.5 * (name != _MOVING)}
    hovers = [f"{marks.text(_described(call))}<br>{name}: {seconds(length_s)}" for call, _, length_s in spans]
    return {
        "type": "bar",
        "orientation": "h",
        "name": name,
        "base": starts_s,
        "x": lengths_s,
        "y": [call["first_gpu"] + call["gpus"] / 2 for call in calls],
        "width": [call["gpus"] for call in calls],
        "text": [marks.text(printable(call["name"])) * (name != _MOVING) for call in calls],
        "textposition": "inside",
        "insidetextanchor": "middle",
        "hoverinfo": "text",
        "hovertext": hovers,
        "marker": {"color": _COLOURS.get(name, marks.INK), "line": edge},
    }


def calls_memory(entry: Entry) -> Chart | None:
    if not (calls := entry.predicted.get("calls")):
        return None
    names = [f"{_described(call)}, {seconds(call['run_s'])}" for call in calls]
    data: list[Spec] = [
        {"type": "bar", "orientation": "h", "name": part, "width": 0.66, "marker": {"color": colour}}
        | {"x": [call[f"{part}_gib"] for call in calls], "y": list(range(len(calls))), "hoverinfo": "x+name"}
        | {"text": [gibibytes(call[f"{part}_gib"]) for call in calls], "textposition": "inside", "textangle": 0}
        for part, colour in (("resident", "#332288"), ("active", "#ddcc77"))
    ]
    data += marks.capacity([entry], [-1, len(calls)])
    x = marks.axis("predicted memory, GiB", rangemode="tozero")
    drawn = marks.plot(data, x, marks.rows(names, 76), marks.rows_height(names, 76) + 24, barmode="stack")
    caption = f"For {entry.name}: each call's GPUs, layout and time. Resident models stay while other calls run."
    return Chart("Each call and its memory", caption, [PREDICTED], drawn, wide=True)


def _described(call: Call) -> str:
    return printable(f"{call['name']} on {call_gpus(call)}, {call_layout(call)}")
