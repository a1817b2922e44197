"""What each cluster would cost, and how long it would take."""

from runner.comparing.entries import PREDICTED, grouped
from runner.planning.plan import Candidate, Plan
from runner.reporting.console import figure
from runner.reporting.plan_rows import cluster_name, work_words_of
from runner.reporting.report.charts import marks
from runner.reporting.report.charts.marks import Spec
from runner.reporting.report.document import Chart


def costs(plan: Plan) -> Chart:
    name, label = ("cost", "cost") if plan.best[0].cost else ("gpu_hours", "GPU-hours")
    title, what = label[0].upper() + label[1:], f"predicted {label}"
    if not plan.best[0].days:
        names, amounts = list(map(cluster_name, plan.best)), [getattr(one, name) for one in plan.best]
        bars: Spec = {"type": "bar", "orientation": "h", "x": amounts, "y": list(range(len(names))), "width": 0.62}
        bars |= {"marker": {"color": marks.KIND_TINTS[PREDICTED]}, "text": list(map(figure, amounts)), "hoverinfo": "x"}
        bars["error_x"] = marks.errors(amounts, [one.interval(name) for one in plan.best], color=marks.INK)
        drawn = marks.plot(
            [bars | {"insidetextanchor": "start"}], marks.axis(what), marks.rows(names), marks.rows_height(names)
        )
        return Chart(f"{title} of each cluster", f"For {work_words_of(plan)}.", [PREDICTED], drawn, wide=True)
    sizes = sorted([*plan.best, *plan.other_sizes], key=lambda one: one.layout["gpus"])
    kinds = grouped(sizes, lambda one: cluster_name(one).partition(" x ")[2])
    data = [_line(kind, own, series, name, plan) for series, (kind, own) in enumerate(kinds.items())]
    highest = max((one.interval(name) or [getattr(one, name)])[-1] for one in sizes)
    data += [marks.guide("the deadline", [plan.deadline_days] * 2, [0, highest])] if plan.deadline_days else []
    caption = (
        f"For {work_words_of(plan)}. Down and to the left is better. Whiskers are 90% intervals, and a label is GPUs."
    )
    x, y = marks.spanning("predicted days", (one.days or 0 for one in sizes)), marks.axis(what, rangemode="tozero")
    return Chart(f"{title} against days", caption, [PREDICTED], marks.plot(data, x, y, 420, showlegend=True), wide=True)


def _line(kind: str, sizes: list[Candidate], series: int, name: str, plan: Plan) -> Spec:
    """Only those of the plan's table have intervals and labels."""
    marker, listed = marks.marker(PREDICTED, series % len(marks.SERIES)), [one in plan.best for one in sizes]
    x, y = [one.days or 0 for one in sizes], [getattr(one, name) for one in sizes]

    def whiskers(values: list[float], of: str) -> Spec:
        ends = [one.interval(of) if is_listed else None for one, is_listed in zip(sizes, listed, strict=True)]
        return marks.errors(values, ends, color=marker["color"])

    hovers = [
        f"{marks.text(cluster_name(one))}: {figure(one.days or 0)} days, {figure(getattr(one, name))}" for one in sizes
    ]
    return {
        "type": "scatter",
        "mode": "lines+markers+text",
        "name": marks.text(kind),
        "x": x,
        "y": y,
        "marker": marker,
        "text": [f"{one.layout['gpus']:,}" * is_listed for one, is_listed in zip(sizes, listed, strict=True)],
        "textposition": "top left",
        "line": {"color": marker["color"], "width": 1.5, "dash": "dot"},
        "error_x": whiskers(x, "days"),
        "error_y": whiskers(y, name),
        "hoverinfo": "text",
        "hovertext": hovers,
    }
