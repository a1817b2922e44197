"""Which points are fastest, and what their speed costs in memory or latency."""

from collections.abc import Callable, Iterator, Sequence

from runner.comparing.entries import PREDICTED, Entry, kinds_of
from runner.reporting.columns import label_of
from runner.reporting.console import figure
from runner.reporting.report.charts import marks
from runner.reporting.report.charts.marks import Spec
from runner.reporting.report.document import Chart

MOST_BARS = 10


def ranking(ranked: Sequence[Entry]) -> Chart | None:
    if len(ranked) < 2:
        return None
    shown, best, kinds = ranked[:MOST_BARS], ranked[0], kinds_of(ranked)
    rates, names, colour = (
        [entry.rate for entry in shown],
        [entry.name for entry in shown],
        marks.KIND_COLOURS[kinds[0]],
    )
    ends = [entry.rates[1] if entry.rates else entry.rate for entry in shown]
    leading = [entry is best or (entry.tied and entry.place == best.place) for entry in shown]
    fill: Spec = {"color": colour, "opacity": [1 if leads else 0.45 for leads in leading]}
    if best.kind is PREDICTED:
        hatching = {"shape": "/", "size": 7, "solidity": 0.35, "bgcolor": "#ffffff", "fgcolor": colour}
        fill |= {"pattern": hatching, "line": {"color": colour, "width": 1}}
    places = list(range(len(shown)))
    bars = {"type": "bar", "orientation": "h", "x": rates, "y": places, "marker": fill, "width": 0.62}
    bars |= {"error_x": marks.errors(rates, [entry.rates for entry in shown], color=marks.INK)} | marks.hovering(shown)
    notes = [
        "tied" if leads and entry.tied else _behind(entry, best) for entry, leads in zip(shown, leading, strict=True)
    ]
    texts = [f"  <b>{figure(rate)}</b>  {note}" for rate, note in zip(rates, notes, strict=True)]
    labels: Spec = {"type": "scatter", "mode": "text", "x": ends, "y": places, "text": texts, "hoverinfo": "skip"}
    labels |= {"textposition": "middle right", "cliponaxis": False}
    x = marks.axis(marks.measure(kinds, best.unit), range=[0, max(ends) * 1.2])
    caption = f"The best {len(shown)} of {len(ranked):,}. " * (len(ranked) > len(shown))
    caption += "In the order of requests served within the limits. " * ("goodput_per_s" in best.figures)
    if any(entry.rates for entry in shown):
        caption += f"Whiskers are {kinds[0].interval} intervals."
    drawn = marks.plot([bars, labels], x, marks.rows(names), marks.rows_height(names), showlegend=False)
    return Chart("Ranking", caption, kinds, drawn, wide=True)


def _behind(entry: Entry, best: Entry) -> str:
    return "" if entry is best else f"{entry.rate / best.rate - 1:+.1%}".replace("-", "\N{MINUS SIGN}")


def speed_against_memory(ranked: Sequence[Entry]) -> Chart | None:
    # Allocated, reserved and device memory do not compare, so one kind is drawn: the best point's.
    memory_kind = ranked[0].memory_kind
    known = [entry for entry in ranked if entry.memory_gib and entry.memory_kind == memory_kind]
    if len({entry.memory_gib for entry in known}) < 2:
        return None
    unit, scale = marks.memory_unit(max(entry.memory_gib or 0 for entry in known))
    data, note = _cloud(known, lambda entry: (entry.memory_gib or 0) * scale)
    rates = [entry.rate for entry in known]
    data += marks.capacity(known, [min(rates) * 0.95, max(rates) * 1.05], scale)
    kinds = kinds_of(known)
    x = marks.axis(marks.measure(kinds, f"peak memory, {unit} ({memory_kind})"), rangemode="tozero")
    y = marks.axis(marks.measure(kinds, known[0].unit))
    caption = f"Up and to the left is better. Nothing on the front is beaten on both counts.{note}"
    return Chart("Speed against memory", caption, kinds, marks.plot(data, x, y))


def latency_fronts(ranked: Sequence[Entry]) -> Iterator[Chart]:
    if len(ranked) < 2 or not (ranked[0].has("batch") or (ranked[0].has("load") and ranked[0].per_gpu)):
        return
    for name, title in ((ranked[0].time_key, "Latency"), ("ttft_s", "TTFT")):
        if all(name in entry.figures for entry in ranked):
            yield _front(ranked, name, title)


def _front(ranked: Sequence[Entry], name: str, title: str) -> Chart:
    (unit, scale), label = marks.time_unit(max(entry.figures[name] for entry in ranked)), label_of(name)
    data, note = _cloud(ranked, lambda entry: entry.figures[name] * scale)
    kinds = kinds_of(ranked)
    x = marks.spanning(marks.measure(kinds, f"{label}, {unit}"), (entry.figures[name] * scale for entry in ranked))
    y = marks.axis(marks.measure(kinds, ranked[0].unit), rangemode="tozero")
    caption = f"Up and to the left is better. Along the front, throughput is paid for in {label}.{note}"
    return Chart(f"{title} and throughput", caption, kinds, marks.plot(data, x, y))


def _cloud(entries: Sequence[Entry], cost: Callable[[Entry], float]) -> tuple[list[Spec], str]:
    """Speed against a cost, with the front and the first entry marked; and a sentence if some are left out."""
    front: list[Entry] = []
    beaten: list[Entry] = []
    for entry in sorted(entries, key=lambda entry: (cost(entry), -entry.rate)):
        (beaten if front and entry.rate <= front[-1].rate else front).append(entry)
    shown = [marks.thinned(beaten), marks.thinned(front)]
    kind, crowded = entries[0].kind, len(entries) > 40

    def dots(name: str, some: Sequence[Entry], marker: Spec) -> Spec:
        x, y = [cost(entry) for entry in some], [entry.rate for entry in some]
        made = {"type": "scatter", "mode": "markers", "name": name, "x": x, "y": y, "marker": marker}
        if not crowded and kind is not PREDICTED:
            made["error_y"] = marks.errors(y, [entry.rates for entry in some], color=marker["color"])
        return made | marks.hovering(some)

    others = dots("beaten", shown[0], marks.marker(kind, size=5 if crowded else 8) | {"color": "#aab2bf"})
    edge = dots("the front", shown[1], marks.marker(kind, size=7 if crowded else 9))
    edge |= {"mode": "lines+markers", "line": {"shape": "hv", "width": 1.3, "color": edge["marker"]["color"]}}
    if len(front) <= 6 and all(len(entry.name) <= 24 for entry in front):
        room = max(map(cost, entries)) * 0.3
        edge |= {"mode": "lines+markers+text", "text": [f"   {marks.text(entry.name)}   " for entry in front]}
        edge["textposition"] = ["top left" if cost(entry) > room else "bottom right" for entry in front]
        edge |= {"textfont": {"size": 11, "color": marks.MUTED}, "cliponaxis": False}
    ring = {"symbol": "circle-open", "size": 20, "color": marks.INK, "line": {"width": 1.5}}
    first = dots("best", entries[:1], ring) | {"error_y": {"visible": False}, "cliponaxis": False}
    drawn = sum(map(len, shown))
    note = f" {drawn:,} of {len(entries):,} points are drawn, evenly spaced." * (drawn < len(entries))
    return [*([others] if beaten else []), edge, first], note
