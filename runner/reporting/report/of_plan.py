"""The report of a plan."""

import math
from collections.abc import Sequence
from pathlib import Path

import yaml

from runner.comparing.entries import PREDICTED, Entry
from runner.core.overrides import format_overrides
from runner.planning.plan import Candidate, Plan
from runner.reporting import cluster_table
from runner.reporting.columns import label_of
from runner.reporting.console import command, figure, printable, quantity, span
from runner.reporting.dataset_words import dataset_words
from runner.reporting.heading import price_words, profile_words
from runner.reporting.plan_rows import (
    bill_words,
    candidate_entry,
    cluster_name,
    commands_do,
    first_runnable,
    listed_entries,
    tightness,
    unsure,
    work_words_of,
)
from runner.reporting.plan_table import plan_heading
from runner.reporting.report.answer import cost_facts, facts, of_predictions, trade_offs
from runner.reporting.report.charts import clusters, load, marks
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
    if plan.compares_clusters:
        return _of_clusters(name, plan)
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
    about = plan_heading(plan).replace("\n", " \N{MIDDLE DOT} ")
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
        sections=[Section("", about, _answer(plan, shortlist, ranked), shortlist, charts)],
        entries=ranked,
        charts=[_dropped(plan)] if plan.dropped else [],
        table_note=capped
        + _costs_note(plan)
        + " The shortlist above skips layouts that are nearly the same as a better one." * bool(listed),
        origin=[Fact("command", command(["plan", *plan.overrides]))],
    )


def _of_clusters(name: str, plan: Plan) -> Report:
    best, entries = plan.best[0], [candidate_entry(plan, candidate) for candidate in plan.best]
    layout = deployment_words(best.layout) if is_simulated(plan) else entries[0].name
    for place, (entry, candidate) in enumerate(zip(entries, plan.best, strict=True), 1):
        assert candidate.cluster
        price = f"{price:g}" if (price := candidate.cluster.price_per_gpu_hour) else ""
        entry.keys = {"hardware": entry.spec["hardware"]["name"], "price_per_gpu_hour": price} | entry.keys
        entry.keys |= {"deadline": "missed" if plan.is_late(candidate) else "kept"} if plan.deadline_days else {}
        entry.place, entry.name = place, cluster_name(candidate)
    free = {"hardware", "gpus", "price_per_gpu_hour", "deadline", *varying([entry.keys for entry in entries])}
    for entry in entries:
        entry.keys = {key: value for key, value in entry.keys.items() if key in free and value}
    sentences = [bill_words(plan, best), *cluster_table.cautions(plan), *tightness(plan), *plan.ways_out]
    sentences += [*plan.assumptions, *dataset_words(plan.spec)]
    figures = [*_bill_facts(plan), *(_served_facts(best) if is_simulated(plan) else facts(entries[0]))]
    assert best.cluster
    commands = [*_of_the_best(plan), ShellLine("Rank its layouts", command(["plan", *best.cluster.overrides]))]
    lead, cluster = cluster_table.verdict(plan)
    answer = Answer(lead, [cluster, layout], PREDICTED, "", False, sentences, figures, commands)
    charts = present([clusters.costs(plan), *breakdowns_of(entries)])
    return Report(
        title=f"Clusters for {printable(plan.spec['arch']['name'])}",
        subtitle=f"{name} \N{MIDDLE DOT} the best layout of each",
        sections=[Section("", plan_heading(plan).replace("\n", " \N{MIDDLE DOT} "), answer, entries, charts)],
        entries=entries,
        table_note=f"GPU-hours and cost are for {work_words_of(plan)}.",
        origin=[Fact("command", command(["plan", *plan.overrides]))],
    )


def _costs_note(plan: Plan) -> str:
    cost = f", and so is the cost,{price_words(plan.price_per_gpu_hour)} in the price's currency"
    return f"GPU-hours are for {work_words_of(plan)}{cost * bool(plan.price_per_gpu_hour)}."


def _bill_facts(plan: Plan) -> list[Fact]:
    best, ends = plan.best[0], plan.best[0].interval("days")
    days = (
        [Fact("days", figure(best.days), f"90%: {' to '.join(map(figure, ends))}" if ends else "")] if best.days else []
    )
    return [*days, *cost_facts(best.gpu_hours, best.cost, work_words_of(plan), plan.price_per_gpu_hour)]


def _answer(plan: Plan, shortlist: Sequence[Entry], ranked: Sequence[Entry]) -> Answer:
    if not shortlist:
        sentences = [*tightness(plan), *plan.ways_out, *plan.lighter_work, *plan.assumptions]
        return Answer("Nothing to rank", ["No layout will do"], PREDICTED, sentences=sentences)
    best = plan.best[0]
    if is_simulated(plan):
        return _deployment(plan)
    certainty, sentences = of_predictions(shortlist, whole=False) if len(shortlist) > 1 else ("", [])
    sentences += trade_offs([shortlist[0], *ranked])
    sentences += tightness(plan)
    sentences += [*filter(None, [reason_of(shortlist[0])]), *plan.ways_out, *plan.lighter_work, *plan.assumptions]
    sentences += dataset_words(plan.spec)
    sentences.append(profile_words(best.predicted, "its"))
    figures, commands = [*facts(shortlist[0]), *_bill_facts(plan)], _commands(plan)
    return Answer("Predicted best", [shortlist[0].name], PREDICTED, certainty, False, sentences, figures, commands)


def _served_facts(best: Candidate) -> list[Fact]:
    predicted, figures = best.predicted, [Fact("GPUs", f"{best.layout['gpus']:,}")]
    for name in (highest_of(predicted), "ttft_percentile_s", "tpot_percentile_s"):
        if name and name in predicted:
            ends = span(name, [predicted[f"{name}_{end}"] for end in ("low", "high")])
            figures.append(Fact(label_of(name), quantity(name, predicted[name]), f"90%: {ends}"))
    return figures


def _deployment(plan: Plan) -> Answer:
    best = plan.best[0]
    sentences = [*capacity_words(plan), waits_words(plan, best), *plan.ways_out, *plan.assumptions]
    sentences += [*dataset_words(plan.spec), profile_words(best.predicted, "its")]
    name, figures = deployment_words(best.layout), [*_served_facts(best), *_bill_facts(plan)]
    return Answer("Predicted best", [name], PREDICTED, "", False, sentences, figures, _commands(plan))


def _of_the_best(plan: Plan) -> list[ShellLine]:
    commands = [ShellLine("Start a replica", printable(plan.server_command))] if plan.server_command else []
    if is_simulated(plan) and (overrides := tuning_overrides(plan)):
        commands.append(ShellLine("Measure a replica's highest rate", command(["tune", *overrides])))
    if runnable := first_runnable(plan):
        commands.append(ShellLine(runnable.purpose[0].upper() + runnable.purpose[1:], command(runnable.overrides)))
    return commands


def _commands(plan: Plan) -> list[ShellLine]:
    """The points are in the commands, since a page is read far from its folder."""
    commands, does = _of_the_best(plan), commands_do(plan).capitalize()
    points = yaml.safe_dump(plan.points, default_flow_style=True, sort_keys=False, width=math.inf).strip()
    sweep = ["-m", *plan.sweep_overrides, f"points={points}"]
    if len(plan.points) > 1:
        commands.append(ShellLine(f"{does} the best {len(plan.points)} as one sweep", command(sweep)))
    if any(candidate.traceable for candidate in plan.best):
        commands.append(ShellLine("Check first, with no GPU, that they run and fit", command(["rehearse", *sweep])))
    for pick in (pick for pick in unsure(plan) if pick.overrides):
        purpose = f"Find out whether {candidate_entry(plan, pick).name} fits"
        commands.append(ShellLine(purpose, command([*["rehearse"] * pick.traceable, *pick.overrides])))
    return commands


def _dropped(plan: Plan) -> Chart:
    reasons, numbers = list(plan.dropped), list(plan.dropped.values())
    bars = {"type": "bar", "orientation": "h", "x": numbers, "y": list(range(len(numbers))), "width": 0.62}
    bars |= {"marker": {"color": "#aab2bf"}, "text": [f"{number:,}" for number in numbers], "hoverinfo": "skip"}
    bars |= {"textposition": "outside", "cliponaxis": False}
    x = marks.axis("layouts", range=[0, max(numbers) * 1.12])
    drawn = marks.plot([bars], x, marks.rows(reasons, 64), marks.rows_height(reasons, 64))
    return Chart("What was dropped", f"{sum(numbers):,} of {plan.considered:,} layouts, by reason.", [], drawn, True)
