"""The report of an RLHF plan."""

import shlex
from collections.abc import Mapping
from typing import Any

from runner.comparing.entries import PREDICTED, Entry
from runner.reporting.console import command, count, printable, seconds
from runner.reporting.heading import heading
from runner.reporting.plan_rows import placement_entries
from runner.reporting.report.answer import cost_facts, facts, of_predictions
from runner.reporting.report.charts import placement, speed
from runner.reporting.report.charts.of_ranking import present
from runner.reporting.report.document import Answer, Fact, Report, Section, ShellLine
from runner.reporting.rlhf_table import placement_words, search_verdict, verl_lag
from runner.rlhf.planning.plan import BEST, ONE_LAYOUT, VERL, RlhfPlan

_NAMES = {BEST: "the best found", VERL: "the best that verl can take", ONE_LAYOUT: "one layout for everything"}


def of_rlhf_plan(name: str, plan: RlhfPlan) -> Report:
    entries = placement_entries(plan)
    for entry, stored in zip(entries, plan.placements, strict=True):
        entry.name = ", ".join(_NAMES.get(kind, kind) for kind in stored.names)
    best = entries[:1]
    charts = [*map(placement.timeline, best), *map(placement.calls_memory, best), speed.ranking(entries)]
    about = heading(plan.spec, plan.model, {}, predicted=True).replace("\n", " \N{MIDDLE DOT} ")
    return Report(
        title=printable(f"RLHF plan for {plan.spec['arch']['name']} on {plan.spec['hardware']['name']}"),
        subtitle=name,
        sections=[Section("", about, _answer(plan, entries), entries, present(charts))],
        entries=entries,
        origin=[Fact("command", command(["plan", *plan.overrides]))],
    )


def _answer(plan: RlhfPlan, entries: list[Entry]) -> Answer:
    closing = [*plan.ways_out, *plan.assumptions]
    if not entries:
        return Answer("Nothing to rank", ["No placement fits"], PREDICTED, sentences=closing)
    best, gain = plan.placements[0], plan.gain_over_one_layout
    certainty, margin = of_predictions(entries, whole=False) if len(entries) > 1 else ("", [])
    over_one = f"Predicted to be {gain or 0:.1%} faster than the best with one layout for everything."
    sentences = ["No single layout can run every call." if gain is None else over_one, *margin, search_verdict(plan)]
    sentences += ["It only just fits, and may run out of memory."] * bool(best.predicted.get("tight"))
    sentences += [printable(f"{check.call}: {check.remark}") for check in plan.measuring if not check.overrides]
    sentences += [plan.verl_remark] if plan.verl_remark else []
    figures = [*facts(entries[0]), Fact("idle", f"{best.predicted['idle_share']:.1%}", "of the GPUs' time")]
    work = f"{count(plan.total_tokens)} tokens of prompts and answers"
    figures += cost_facts(best.gpu_hours, best.cost, work, plan.price_per_gpu_hour)
    sentences = [_bottleneck_words(best.predicted), *sentences, *closing]
    layout = placement_words(best.predicted)
    return Answer("Predicted best", [layout], PREDICTED, certainty, False, sentences, figures, _commands(plan))


def _bottleneck_words(predicted: Mapping[str, Any]) -> str:
    name = predicted["bottleneck"]
    run_s = sum(call["run_s"] for call in predicted["calls"] if call["name"] == name)
    share = f": it runs for {seconds(run_s)} of an iteration's {seconds(predicted['step_time_s'])}" * bool(run_s)
    return printable(f"The bottleneck is {name}{share}.")


def _commands(plan: RlhfPlan) -> list[ShellLine]:
    best, commands = plan.placements[0], []
    if plan.verl:
        which = "it" if VERL in best.names else f"the best that verl can take, which is {verl_lag(plan):.0%} slower,"
        purpose = f"Run {which} in verl, with data and model paths added"
        commands.append(ShellLine(purpose, printable(f"python -m {shlex.join(plan.verl)}")))
    commands.append(ShellLine("Cost it again, or change it", command(best.overrides)))
    whole_s = {call["name"]: call["run_s"] for call in best.predicted["calls"]}
    for check in (check for check in plan.measuring if check.overrides):
        purpose = f"Measure {check.call}, which takes a predicted {seconds(whole_s[check.call])} in all. {check.remark}"
        purpose += f" The command alone is predicted to take {seconds(check.expected_s)}." if check.expected_s else ""
        commands.append(ShellLine(printable(purpose), command(check.overrides)))
    return commands
