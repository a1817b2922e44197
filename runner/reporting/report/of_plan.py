"""The report of a plan."""

from collections.abc import Sequence
from pathlib import Path

from runner.comparing.entries import PREDICTED, Entry
from runner.core.overrides import format_overrides
from runner.planning.plan import POINTS_FILE, Plan
from runner.reporting.columns import label_of
from runner.reporting.console import command, figure, printable, quantity, span
from runner.reporting.dataset_words import dataset_words
from runner.reporting.heading import profile_words
from runner.reporting.plan_rows import candidate_entry, commands_do, listed_entries, tightness
from runner.reporting.plan_table import plan_heading
from runner.reporting.report.answer import cost_facts, facts, of_predictions, trade_offs
from runner.reporting.report.charts import load, marks
from runner.reporting.report.charts.of_ranking import breakdowns_of, charts_of, present
from runner.reporting.report.document import Answer, Chart, Fact, Report, Section, ShellLine
from runner.reporting.report.entries import reason_of, varying
from runner.reporting.served_plan import (
    capacity_words,
    deployment_words,
    highest_of,
    is_simulated,
    tuning_overrides,
    waits_words,
)


def of_plan(name: str, folder: Path, plan: Plan) -> Report:
    shortlist, front = ([candidate_entry(plan, candidate) for candidate in some] for some in (plan.best, plan.front))
    known = {entry.name: entry for entry in (*front, *shortlist)}
    listed = [known.pop(entry.name, entry) for entry in listed_entries(plan, folder)]
    if is_simulated(plan) or (plan.load or {}).get(
        "rate"
    ):  # it ranks by the GPUs that the rate needs, so its own order stands
        ranked = list(dict.fromkeys([*listed, *shortlist, *known.values()]))
    else:
        ranked = sorted([*listed, *known.values()], key=lambda entry: -entry.rate)
    free = varying([entry.keys for entry in ranked])
    for place, entry in enumerate(ranked, 1):
        entry.place, entry.keys = place, {key: entry.keys[key] for key in free if key in entry.keys}
        if not entry.overrides:  # a plan of one layout gives the command that measures it
            entry.overrides = ["plan", *plan.overrides, *format_overrides(entry.keys)]
    what, _, work = plan_heading(plan).partition("\n")
    if is_simulated(plan):
        charts = present([*load.of_curve(plan.curve, shortlist[0]), *breakdowns_of(shortlist)])
    else:
        charts = charts_of(ranked, shortlist) if shortlist else []
    kept = plan.considered - sum(plan.dropped.values())
    capped = f"The best {len(ranked):,} of {kept:,} ranked layouts; the charts draw on the same. " * (
        kept > len(ranked)
    )
    return Report(
        title=f"Plan for {printable(plan.spec['arch']['name'])} on {printable(plan.spec['hardware']['name'])}",
        subtitle=f"{name} \N{MIDDLE DOT} {plan.considered:,} layouts considered, {kept:,} ranked",
        sections=[
            Section("", f"{what} \N{MIDDLE DOT} {work}", _answer(folder, plan, shortlist, ranked), shortlist, charts)
        ],
        entries=ranked,
        charts=[_dropped(plan)] if plan.dropped else [],
        table_note=capped
        + "The shortlist above skips layouts that are nearly the same as a better one." * bool(listed),
        origin=[Fact("command", command(["plan", *plan.overrides]))],
    )


def _answer(folder: Path, plan: Plan, shortlist: Sequence[Entry], ranked: Sequence[Entry]) -> Answer:
    if not shortlist:
        sentences = [*tightness(plan), *plan.ways_out, *plan.lighter_work, *plan.assumptions]
        return Answer("Nothing to rank", ["No layout will do"], PREDICTED, sentences=sentences)
    best = plan.best[0]
    if is_simulated(plan):
        return _deployment(folder, plan)
    certainty, sentences = of_predictions(shortlist, whole=False) if len(shortlist) > 1 else ("Not measured", [])
    sentences += trade_offs([shortlist[0], *ranked])
    sentences += tightness(plan)
    sentences += [*filter(None, [reason_of(shortlist[0])]), *plan.ways_out, *plan.lighter_work, *plan.assumptions]
    sentences += dataset_words(plan.spec)
    sentences.append(profile_words(best.predicted, "its"))
    figures = [*facts(shortlist[0]), *cost_facts(best.gpu_hours, best.cost, plan.total_tokens)]
    figures += [Fact("days", figure(best.days), f"on {best.layout['gpus']:,} GPUs")] if best.days else []
    commands = _commands(folder, plan)
    return Answer("Predicted best", [shortlist[0].name], PREDICTED, certainty, False, sentences, figures, commands)


def _deployment(folder: Path, plan: Plan) -> Answer:
    best = plan.best[0]
    predicted, figures = best.predicted, [Fact("GPUs", f"{best.layout['gpus']:,}")]
    for name in (highest_of(predicted), "ttft_percentile_s", "tpot_percentile_s"):
        if name and name in predicted:
            ends = span(name, [predicted[f"{name}_{end}"] for end in ("low", "high")])
            figures.append(Fact(label_of(name), quantity(name, predicted[name]), f"90%: {ends}"))
    figures += cost_facts(best.gpu_hours, best.cost, plan.total_tokens)
    sentences = [*capacity_words(plan), waits_words(plan, best), *plan.ways_out, *plan.assumptions]
    sentences += [*dataset_words(plan.spec), profile_words(predicted, "its")]
    commands = [ShellLine("Start a replica", printable(plan.server_command))] if plan.server_command else []
    if overrides := tuning_overrides(plan):
        commands.append(ShellLine("Measure a replica's highest rate", command(["tune", *overrides])))
    commands += _commands(folder, plan)
    name = deployment_words(best.layout)
    return Answer("Predicted best", [name], PREDICTED, "Not measured", False, sentences, figures, commands)


def _commands(folder: Path, plan: Plan) -> list[ShellLine]:
    commands = []
    does = commands_do(plan).capitalize()
    if first := next((candidate for candidate in (*plan.best, *plan.measurable) if candidate.overrides), None):
        which = "it" if first is plan.best[0] else "the next best that an engine can run"
        commands.append(ShellLine(f"{does} {which}", command(first.overrides)))
    sweep = ["-m", *plan.sweep_overrides, f"points={folder.absolute() / POINTS_FILE}"]
    if len(plan.points) > 1:
        commands.append(ShellLine(f"{does} the best {len(plan.points)} as one sweep", command(sweep)))
    if any(candidate.traceable for candidate in plan.best):
        commands.append(ShellLine("Check first, with no GPU, that they run and fit", command(["rehearse", *sweep])))
    return commands


def _dropped(plan: Plan) -> Chart:
    reasons, numbers = list(plan.dropped), list(plan.dropped.values())
    bars = {"type": "bar", "orientation": "h", "x": numbers, "y": list(range(len(numbers))), "width": 0.62}
    bars |= {"marker": {"color": "#aab2bf"}, "text": [f"{number:,}" for number in numbers], "hoverinfo": "skip"}
    bars |= {"textposition": "outside", "cliponaxis": False}
    x = marks.axis("layouts", range=[0, max(numbers) * 1.12])
    drawn = marks.plot([bars], x, marks.rows(reasons, 64), marks.rows_height(reasons, 64))
    return Chart("What was dropped", f"{sum(numbers):,} of {plan.considered:,} layouts, by reason.", [], drawn, True)
