"""A picture of one layout's pipeline schedule."""

from collections.abc import Sequence

from runner.comparing.entries import Entry
from runner.core.errors import BadInput
from runner.engines.base import load_engine
from runner.estimate.schedules import Schedule, ScheduledPass, schedule
from runner.reporting.report.charts import marks
from runner.reporting.report.charts.marks import Spec
from runner.reporting.report.document import Chart

LEGIBLE_PASSES = 128
"""In one row."""
MOST_PASSES = 10_000
_SHADES = {False: ("#0072b2", "#8fc6e8"), True: ("#d98a00", "#f5d48f")}


def pipeline(ranked: Sequence[Entry]) -> Chart | None:
    """Of the fastest layout that has one. A user's own script may follow any schedule."""
    if _runs_own_script(ranked[0].spec.get("engine", {}).get("name", "")):
        return None
    entry = next((entry for entry in ranked if entry.spec.get("pp", 1) > 1 and entry.has("sequences")), None)
    if entry is None or not all(map(entry.spec.get, ("vpp", "dp", "global_batch", "micro_batch"))):
        return None
    spec = entry.spec
    pp, vpp, in_step = spec["pp"], spec["vpp"], spec["global_batch"] // (spec["dp"] * spec["micro_batch"])
    drawn = min(in_step, max(LEGIBLE_PASSES // (2 * vpp * pp), 1) * pp)
    if not drawn or (vpp > 1 and in_step % pp) or 2 * pp * vpp * drawn > MOST_PASSES:
        return None
    backward_length = 0 if not entry.has("backward") else 3 if spec.get("recompute") == "full" else 2
    passes = schedule(pp, vpp, drawn, backward_length)
    groups: dict[tuple[bool, int], list[ScheduledPass]] = {}
    for turn in passes:
        groups.setdefault((turn.backward, turn.chunk % 2), []).append(turn)
    data = [_blocks(groups[key], vpp, drawn) for key in sorted(groups)]
    idle = Schedule(pp, vpp, in_step).idle_share
    caption = f"For {entry.name}. A diagram, not a trace: stages are equal and sends are free. "
    caption += f"White is the bubble, {idle:.1%} of a step of {in_step:,} micro-batch{'es' * (in_step > 1)}."
    caption += f" Only {drawn} are drawn, so it looks larger here." * (drawn < in_step)
    caption += f" The shade changes with each of a rank's {vpp} virtual stages." * (vpp > 1)
    x = marks.axis("time \N{RIGHTWARDS ARROW}", showticklabels=False, showgrid=False)
    y = marks.rows([f"rank {rank}" for rank in range(pp)])
    height = 70 + pp * (30 if pp <= 8 else 16)
    return Chart("Pipeline schedule", caption, [], marks.plot(data, x, y, height, barmode="overlay"), wide=True)


def _runs_own_script(engine: str) -> bool:
    try:
        return load_engine(engine).blocks is None
    except BadInput:  # a result outlives its plugin
        return False


def _blocks(passes: Sequence[ScheduledPass], vpp: int, micro_batches: int) -> Spec:
    first, roomy = passes[0], vpp * micro_batches <= 24
    name = "backward" if first.backward else "forward"
    edge = {"color": "#ffffff", "width": 1 if roomy else 0.5 if vpp * micro_batches <= LEGIBLE_PASSES / 2 else 0}
    return (
        {"type": "bar", "orientation": "h", "name": name, "legendgroup": name, "showlegend": first.chunk % 2 == 0}
        | {"y": [turn.rank for turn in passes], "base": [turn.start for turn in passes], "width": 0.82}
        | {"x": [first.length] * len(passes), "customdata": [turn.micro_batch + 1 for turn in passes]}
        | {"marker": {"color": _SHADES[first.backward][first.chunk % 2], "line": edge}}
        | {"hovertemplate": f"{name} pass of micro-batch %{{customdata}}<extra></extra>"}
        | ({"texttemplate": "%{customdata}", "insidetextanchor": "middle", "textangle": 0} if roomy else {})
    )
