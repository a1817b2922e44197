"""What all charts share: colours, marks, axes, and text that stays text."""

import html
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from runner.comparing.entries import CPU, ELSEWHERE, GPU, PREDICTED, Entry, FigureKind
from runner.reporting.console import figure, gibibytes, seconds

Spec = dict[str, Any]
MOST_MARKS = 2000
INK, MUTED, RULE = "#1b2430", "#5b6675", "#e4e8ee"
# Okabe and Ito's palette for colour-blind readers. Marks differ in shape as well.
SERIES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999999")
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "star", "x")
KIND_COLOURS = {GPU: "#0072b2", CPU: "#d98a00", ELSEWHERE: "#5b6675", PREDICTED: "#aa4499"}
KIND_TINTS = {GPU: "#7dbbe0", CPU: "#f2bf5e", ELSEWHERE: "#aab2bf", PREDICTED: "#dc9bd1"}

_AXIS = {
    "gridcolor": RULE,
    "linecolor": "#b8c0cc",
    "zeroline": False,
    "ticks": "",
    "minorloglabels": "complete",
    "automargin": True,
    "title": {"standoff": 8, "font": {"size": 12, "color": MUTED}},
}
TEMPLATE = {
    "layout": {
        "font": {"family": "system-ui, -apple-system, 'Segoe UI', Roboto, sans-serif", "size": 12, "color": INK},
        "margin": {"l": 8, "r": 16, "t": 12, "b": 8},
        "legend": {
            "orientation": "h",
            "x": 0,
            "y": 1.02,
            "yanchor": "bottom",
            "traceorder": "normal",
            "maxheight": 400,
        },
        "uniformtext": {"minsize": 9, "mode": "hide"},
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "#ffffff", "bordercolor": MUTED, "font": {"color": INK}, "align": "left"},
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    }
}


def text(plain: str, width: int = 0) -> str:
    """Plotly reads tags in every label."""
    lines = textwrap.wrap(plain, width, max_lines=4, break_on_hyphens=False) if 0 < width < len(plain) else [plain]
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def plot(data: list[Spec], x: Spec, y: Spec, height: int = 340, **layout: Any) -> Spec:
    return {"data": data, "layout": {"xaxis": x, "yaxis": y, "height": height, **layout}}


def axis(title: str, **more: Any) -> Spec:
    return {"title": {"text": text(title)}, **more}


def spanning(title: str, values: Iterable[float]) -> Spec:
    """From zero, unless the values span so much that only a logarithmic axis shows them all."""
    ordered = sorted(values)
    if ordered[0] > 0 and ordered[-1] > 30 * ordered[0]:
        return logarithmic(title, ordered[-1] / ordered[0])
    return axis(title, rangemode="tozero")


def logarithmic(title: str, span: float) -> Spec:
    """`span` is the largest value over the smallest."""
    ticks = {} if span < 6 else {"dtick": "D2" if span < 3000 else 1}
    return axis(f"{title} (log scale)", type="log", **ticks)


def doubling(title: str, values: Iterable[float]) -> Spec:
    """A logarithmic axis with its ticks at the swept values."""
    ticks = sorted(set(values))
    ticks = ticks[:: 1 + len(ticks) // 12]
    return axis(title, type="log" if ticks[0] > 0 else "linear", tickvals=ticks, ticktext=[f"{t:,.10g}" for t in ticks])


def rows(names: Sequence[str], width: int = 52) -> Spec:
    """An axis of rows 0, 1, ... from the top. Names may repeat."""
    ticks = {"tickvals": list(range(len(names))), "ticktext": [text(name, width) for name in names]}
    return {"range": [len(names) - 0.5, -0.5], "showgrid": False, "ticklabelstandoff": 8, "fixedrange": True, **ticks}


def rows_height(names: Sequence[str], width: int = 52) -> int:
    lines = 1 + max(text(name, width).count("<br>") for name in names)
    return 70 + len(names) * (12 + 16 * lines)


def time_unit(longest_s: float) -> tuple[str, float]:
    return ("ms", 1000) if longest_s < 1 else ("s", 1)


def memory_unit(largest_gib: float) -> tuple[str, float]:
    return ("MiB", 1024) if largest_gib < 1 else ("GiB", 1)


def marker(kind: FigureKind | None, series: int | None = None, size: int = 9) -> Spec:
    """A prediction's mark is hollow, and a measurement's is solid."""
    colour = KIND_COLOURS[kind or ELSEWHERE] if series is None else SERIES[series]
    symbol = SYMBOLS[int(kind is CPU) if series is None else series] + "-open" * (kind is PREDICTED)
    return {"color": colour, "symbol": symbol, "size": size, "line": {"width": 1.5 * (kind is PREDICTED)}}


def errors(values: Sequence[float], intervals: Sequence[tuple[float, float] | None], **style: Any) -> Spec:
    pairs = list(zip(values, intervals, strict=True))
    return {  # Plotly would draw a null as an interval of no width
        "array": [ends[1] - value if ends else "NaN" for value, ends in pairs],
        "arrayminus": [value - ends[0] if ends else "NaN" for value, ends in pairs],
        "visible": any(intervals),
        "thickness": 1.2,
        "width": 3,
        **style,
    }


def guide(name: str, x: Sequence[float], y: Sequence[float]) -> Spec:
    line = {"color": MUTED, "dash": "dash", "width": 1.3}
    return {"type": "scatter", "mode": "lines", "name": text(name), "x": x, "y": y, "line": line, "hoverinfo": "skip"}


def capacity(entries: Sequence[Entry], y: Sequence[float], scale: float = 1) -> list[Spec]:
    """A line at the GPU's memory, if all ran on one kind and any comes near enough to show on the same axis."""
    hardware = [entry.spec.get("hardware") or {} for entry in entries]
    gib = hardware[0].get("memory_gib")
    if not gib or any(gpu.get("memory_gib") != gib or gpu["vendor"] == "cpu" for gpu in hardware):
        return []
    near = any((entry.memory_gib or entry.predicted.get("peak_memory_gib", 0)) > gib / 4 for entry in entries)
    return [guide(f"the GPU's {gibibytes(gib)}", [gib * scale] * 2, y)] * (near and entries[0].kind is not CPU)


def hovering(entries: Iterable[Entry]) -> Spec:
    return {"hoverinfo": "text", "hovertext": [_hover(entry) for entry in entries]}


def _hover(entry: Entry) -> str:
    figures = [f"{figure(entry.rate)} {entry.unit}", f"{entry.time_label} {seconds(entry.time_s)}"]
    memory = [f"{gibibytes(entry.memory_gib)} ({entry.memory_kind})"] if entry.memory_gib else []
    return f"<b>{text(entry.label)}</b><br>{', '.join([*figures, *memory])}<br>{entry.kind and entry.kind.words}"


def thinned(items: Sequence[Any], most: int = MOST_MARKS) -> Sequence[Any]:
    """Evenly spaced, from the first."""
    return items[:: -(-len(items) // most)] if len(items) > most else items


def measure(kinds: Sequence[FigureKind], what: str) -> str:
    """An axis title that says where its figures come from, for a chart that is passed on alone."""
    return f"{' or '.join(dict.fromkeys(kind.adjective for kind in kinds))} {what}"
