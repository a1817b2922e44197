"""The report of a plan."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.core.errors import BadInput
from runner.core.sweep import TABLE_FILE
from runner.planning.plan import POINTS_FILE, Candidate, Plan
from runner.reporting.console import command, printable
from runner.reporting.heading import profile_words
from runner.reporting.plan_table import layout_name, plan_heading
from runner.reporting.report.answer import cost_facts, facts, of_predictions, trade_offs
from runner.reporting.report.charts import marks
from runner.reporting.report.document import Answer, Chart, Command, Document, Fact, Section
from runner.reporting.report.entries import PREDICTED, Entry, predicted_entry, varying
from runner.reporting.report.of_results import charts_of
from runner.tables.csv_files import read_table

UNIT = "tokens/s a GPU"
_RATE = "predicted_tokens_per_s_per_gpu"


def of_plan(name: str, folder: Path, plan: Plan) -> Document:
    picks = [_entry(plan, pick.layout, pick.predicted, pick) for pick in plan.best]
    front = [_entry(plan, pick.layout, pick.predicted, pick) for pick in plan.front]
    known = {entry.name: entry for entry in (*front, *picks)}
    listed = [known.pop(entry.name, entry) for entry in _listed(folder / TABLE_FILE, plan)] if picks else []
    ranked = sorted([*listed, *known.values()], key=lambda entry: -entry.rate)
    free = varying([entry.keys for entry in ranked])
    for place, entry in enumerate(ranked, 1):
        entry.place, entry.keys = place, {key: entry.keys[key] for key in free}
        if not entry.overrides:  # a plan of one layout gives the command that measures it
            entry.overrides = ["plan", *plan.overrides, *(f"{key}={value}" for key, value in entry.keys.items())]
    what, _, work = plan_heading(plan).partition("\n")
    charts = charts_of(ranked, picks) if picks else []
    kept = plan.considered - sum(plan.dropped.values())
    capped = f"The best {len(ranked):,} of {kept:,} ranked layouts; the charts draw on the same. " * (
        kept > len(ranked)
    )
    return Document(
        title=f"Plan for {printable(plan.spec['arch']['name'])} on {printable(plan.spec['hardware']['name'])}",
        subtitle=f"{name} \N{MIDDLE DOT} {plan.considered:,} layouts considered, {kept:,} ranked",
        sections=[Section("", f"{what} \N{MIDDLE DOT} {work}", _answer(folder, plan, picks, ranked), picks, charts)],
        entries=ranked,
        charts=[_dropped(plan)] if plan.dropped else [],
        table_note=capped + "The shortlist above skips layouts that are nearly the same as a better one." * bool(picks),
        origin=[Fact("command", command(["plan", *plan.overrides]))],
    )


def _entry(plan: Plan, layout: Mapping[str, Any], predicted: Mapping[str, Any], pick: Candidate | None = None) -> Entry:
    entry = predicted_entry(plan.spec | dict(layout), predicted, predicted["tokens_per_s"] / layout["gpus"])
    entry.keys = {key: str(value).lower() for key, value in layout.items()}
    entry.name, entry.unit = layout_name(layout), UNIT
    if pick:
        entry.overrides, entry.reason = pick.overrides, printable(pick.remark or "")
    return entry


def _listed(path: Path, plan: Plan) -> list[Entry]:
    """The layouts in the plan's table, which goes deeper than its picks."""
    if not path.exists():
        return []
    like = plan.best[0]
    time = "latency_s" if "latency_s" in like.predicted else "step_time_s"
    names = [time, f"{time}_low", f"{time}_high", "peak_memory_gib", *({"ttft_s", "tpot_s"} & like.predicted.keys())]
    numeric = [_RATE, *(f"predicted_{name}" for name in names)]
    entries = []
    try:
        rows = read_table(path, ["status", *like.layout, *numeric], numeric).rows
        for row in (row for row in rows if row["status"].strip().lower() == "estimated"):  # not a user's row of totals
            layout = {key: _like(example, row[key].strip().lower()) for key, example in like.layout.items()}
            predicted = {name: float(row[f"predicted_{name}"]) for name in names}
            entries.append(_entry(plan, layout, predicted | {"tokens_per_s": float(row[_RATE]) * layout["gpus"]}))
    except (KeyError, ValueError, ZeroDivisionError) as error:
        raise BadInput(f"{path} is not as the plan wrote it ({error!r:.80}). Remove it, or plan again.") from None
    return entries


def _like(example: object, cell: str) -> Any:
    return cell == "true" if isinstance(example, bool) else int(float(cell)) if isinstance(example, int) else cell


def _answer(folder: Path, plan: Plan, picks: Sequence[Entry], ranked: Sequence[Entry]) -> Answer:
    if not picks:
        sentences = [*plan.ways_out, *plan.assumptions]
        return Answer("Nothing to rank", ["No layout will do"], PREDICTED, sentences=sentences)
    best = plan.best[0]
    certainty, sentences = of_predictions(picks, whole=False) if len(picks) > 1 else ("Not measured", [])
    sentences += trade_offs([picks[0], *ranked])
    if best.tight:
        sentences.append("Every layout that fits is tight, and may run out of memory.")
    if plan.risky:
        gain, free = best.gpu_hours / plan.risky.gpu_hours - 1, plan.risky.headroom_share
        sentences.append(f"{layout_name(plan.risky.layout)} would be {gain:.0%} faster, with only {free:.0%} free.")
    sentences += [picks[0].reason] * bool(picks[0].reason) + plan.ways_out + plan.assumptions
    sentences.append(profile_words(best.predicted, "its"))
    figures = [*facts(picks[0]), Fact("memory free", f"{best.headroom_share:.0%}", "of the fullest GPU")]
    figures += cost_facts(best.gpu_hours, best.cost, plan.total_tokens)
    commands = _commands(folder, plan)
    return Answer("Predicted best", [picks[0].name], PREDICTED, certainty, False, sentences, figures, commands)


def _commands(folder: Path, plan: Plan) -> list[Command]:
    commands = []
    if first := next((pick for pick in (*plan.best, *plan.measurable) if pick.overrides), None):
        purpose = "Measure it" if first is plan.best[0] else "Measure the next best that an engine can run"
        commands.append(Command(purpose, command(first.overrides)))
    if len(plan.points) > 1:
        words = ["-m", *plan.sweep_overrides, f"points={folder.absolute() / POINTS_FILE}"]
        commands.append(Command(f"Measure the best {len(plan.points)} as one sweep", command(words)))
    return commands


def _dropped(plan: Plan) -> Chart:
    reasons, numbers = list(plan.dropped), list(plan.dropped.values())
    bars = {"type": "bar", "orientation": "h", "x": numbers, "y": list(range(len(numbers))), "width": 0.62}
    bars |= {"marker": {"color": "#aab2bf"}, "text": [f"{number:,}" for number in numbers], "hoverinfo": "skip"}
    bars |= {"textposition": "outside", "cliponaxis": False}
    x = marks.axis("layouts", range=[0, max(numbers) * 1.12])
    drawn = marks.plot([bars], x, marks.rows(reasons, 64), marks.rows_height(reasons, 64))
    return Chart("What was dropped", f"{sum(numbers):,} of {plan.considered:,} layouts, by reason.", [], drawn, True)
