"""A plan on the terminal: the answer and its command, and the next best. The report has the rest."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from runner.comparing.entries import Entry, engine_of
from runner.core.errors import either
from runner.core.spec import IN_FLIGHT_KEYS, LOAD_KEYS
from runner.core.sweep import TABLE_FILE
from runner.core.workloads import WORKLOADS
from runner.planning.export import WINNER_FOLDER
from runner.planning.plan import Candidate, Plan
from runner.reporting import cluster_table
from runner.reporting.columns import COSTS, metric_column
from runner.reporting.console import command, console, figure, gibibytes, labels, printable, say, say_command, span
from runner.reporting.dataset_words import dataset_words
from runner.reporting.heading import model_words, profile_words, work_words
from runner.reporting.plan_rows import ALL_TIGHT, bill_words, candidate_entry, first_runnable, unsure
from runner.reporting.served_plan import (
    capacity_words,
    deployment_words,
    is_simulated,
    served_columns,
    tuning_overrides,
    waits_words,
)
from runner.reporting.table import Column, Table


def show_plan(plan: Plan, folder: Path, flags: Sequence[str] = ()) -> None:
    if plan.best:
        _show_answer(plan, plan.best[0], flags)
    else:
        verdict = "keeps the limits" if plan.limited else "is likely to fit" if unsure(plan) else "fits"
        say(f"No layout {verdict}.", "bold yellow")
    say("\n" * bool(plan.best) + plan_heading(plan), "bold")
    if plan.compares_clusters:
        cluster_table.table(plan).show_narrow()
    elif len(plan.best) > 1:
        _table(plan).show_narrow()
    for sentence in (*_cautions(plan), *plan.ways_out, *plan.lighter_work):
        say(sentence)
    if not plan.best and (pick := next(iter(unsure(plan)), None)) and pick.overrides:
        verb = ["rehearse"] * pick.traceable
        say_command("This one may fit", command([*verb, *flags, *pick.overrides]))
    profile = (
        [profile_words(plan.best[0].predicted, "its", plan.spec["profile"])]
        if plan.best and plan.spec.get("profile")
        else []
    )
    for sentence in (*dataset_words(plan.spec), *cluster_table.brief(plan), *profile):
        say(sentence, "dim")
    console.print()
    if (winner := folder / WINNER_FOLDER).is_dir():
        console.print(f"Files for a real job: {winner}")
    console.print(f"Ranking: {folder / TABLE_FILE}")


def plan_heading(plan: Plan) -> str:
    spec = plan.spec
    gpus = "" if _waits(plan) and "gpus" not in plan.fixed else f"{spec['gpus']} x "
    where = "" if plan.compares_clusters else f" for {gpus}{spec['hardware']['name']}"
    engine = f" with {either(plan.engines or [spec['engine']['name']])}" * engine_of(spec).measures
    what = f"{model_words(spec, plan.model)} {spec['workload']}{engine}, {spec['precision']}"
    given = spec | dict.fromkeys((*IN_FLIGHT_KEYS, *LOAD_KEYS)) | (plan.load or {})
    given |= {"global_batch": None} if cluster_table.batches_differ(plan) else {}
    work = " ".join(work_words(given, ("work", "limit")))
    return printable(f"{what}\n{work}\nPredicted{where}: not measurements")


def _waits(plan: Plan) -> bool:
    """Whether it is for requests, so that it chooses the number of GPUs and trades latency for throughput."""
    return WORKLOADS[plan.spec["workload"]].has("latency")


def _show_answer(plan: Plan, best: Candidate, flags: Sequence[str]) -> None:
    entry, served = candidate_entry(plan, best), is_simulated(plan)
    layout = deployment_words(best.layout) if served else entry.name
    if plan.compares_clusters:
        say(": ".join(cluster_table.verdict(plan)), "bold yellow" if plan.is_late(best) else "bold green")
        say(f"Its best layout: {layout}")
    else:
        say(f"Predicted best: {layout}", "bold green")
    say(" ".join([*capacity_words(plan), waits_words(plan, best)]) if served else _speed_words(entry))
    say(bill_words(plan, best))
    if plan.server_command:
        say_command("To start a replica", plan.server_command)
    if served and (overrides := tuning_overrides(plan)):
        say_command("To measure a replica's highest rate", command(["tune", *flags, *overrides]))
    elif runnable := first_runnable(plan):
        say_command(f"To {runnable.purpose}", command([*flags, *runnable.overrides]))
        if best.remark:
            say(best.remark)


def _speed_words(entry: Entry) -> str:
    time = f"{entry.time_label} {span(entry.time_key, [entry.time_s])}"
    ends = f" (90% interval {span(entry.time_key, entry.interval_s)})" if entry.interval_s else ""
    memory = f", {gibibytes(entry.memory_gib)} a GPU" if entry.memory_gib else ""
    host = f" and {gibibytes(gib)} a host" if (gib := entry.figures.get("host_memory_gib")) and _offloads(entry) else ""
    return f"{time[0].upper()}{time[1:]}{ends}, {figure(entry.rate)} {entry.unit}{memory}{host}."


def _offloads(entry: Entry) -> bool:
    return any(key.endswith("_offload") and value == "true" for key, value in entry.keys.items())


def _table(plan: Plan) -> Table[Entry]:
    entries = [candidate_entry(plan, candidate) for candidate in plan.best]
    places = {entry: str(place) for place, entry in enumerate(entries, 1)}
    names = dict(zip(entries, labels([entry.name.split() for entry in entries]), strict=True))
    figures = served_columns(plan) if is_simulated(plan) else _figures(plan, entries[0])
    columns: list[Column[Entry]] = [
        Column("#", places.get, left=True, wraps=False),
        Column("where the layouts differ", lambda entry: names[entry].replace("(defaults)", "-"), left=True),
    ]
    return Table([*columns, *(replace(column, wraps=False) for column in figures)], entries)


def _figures(plan: Plan, first: Entry) -> list[Column[Entry]]:
    return [
        Column("GPUs", lambda entry: entry.gpus if _waits(plan) else None, optional=True),
        *map(metric_column, (*("ttft_s", "tpot_s") * _waits(plan), first.time_key)),
        Column("tokens/s\na GPU", lambda entry: entry.rate, figure),
        Column("memory\na GPU", lambda entry: entry.memory_gib, gibibytes),
        *COSTS[2:],
    ]


def _cautions(plan: Plan) -> list[str]:
    if not plan.best:
        return []
    if plan.compares_clusters:
        return [*[ALL_TIGHT] * plan.best[0].tight, *cluster_table.cautions(plan)]
    faster = [plan.best[0].gpu_hours / pick.gpu_hours - 1 for pick in unsure(plan)]
    risky = f"The report has a layout that is {max(faster, default=0):.0%} faster, but might run out of memory."
    return [*[ALL_TIGHT] * plan.best[0].tight, *[risky] * bool(faster)]
