"""A plan on the terminal: the best few, the commands that measure them, and what was dropped."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from string import ascii_lowercase

from runner.comparing.entries import Entry, engine_of
from runner.core.errors import either
from runner.core.examples import Epoch
from runner.core.spec import IN_FLIGHT_KEYS, LOAD_KEYS
from runner.core.sweep import TABLE_FILE
from runner.core.workloads import WORKLOADS
from runner.planning.export import WINNER_FOLDER
from runner.planning.plan import PLAN_FILE, POINTS_FILE, Candidate, Plan
from runner.reporting.columns import COSTS, further_metrics, metric_column
from runner.reporting.console import command, console, count, figure, gibibytes, printable
from runner.reporting.dataset_words import dataset_words
from runner.reporting.heading import model_words, profile_words, work_words
from runner.reporting.plan_rows import ALL_TIGHT, candidate_entry, commands_do, unsure
from runner.reporting.served_plan import (
    capacity_words,
    deployment_words,
    is_simulated,
    served_columns,
    tuning_overrides,
    waits_words,
)
from runner.reporting.table import Column, Table

MOST_FRONT_ROWS = 12
LEAST_LAYOUT_WIDTH = 40
"""In characters. Where a table leaves less, its layouts are listed above it."""


def show_plan(plan: Plan, folder: Path, flags: Sequence[str] = ()) -> None:
    console.print(plan_heading(plan), style="bold")
    for sentence in (*dataset_words(plan.spec), *plan.assumptions):
        console.print(sentence)
    labelled = {str(place): candidate for place, candidate in enumerate(plan.best, 1)}
    labelled |= {f"m{place}": candidate for place, candidate in enumerate(plan.measurable, 1)}
    others = dict(zip(ascii_lowercase, unsure(plan), strict=False))
    if not plan.best:
        verdict = "keeps the limits" if plan.limited else "is likely to fit" if others else "fits"
        console.print(f"\nNo layout {verdict}.", style="bold yellow")
    elif is_simulated(plan):
        _show_deployment(plan, flags)
    if shown := labelled | others:
        console.print()
        _show_table(plan, shown)
    if plan.best:
        _show_verdict(plan, list(others))
    for sentence in (*plan.ways_out, *plan.lighter_work):
        console.print(sentence)
    if len(plan.front) > 1:
        console.print("\nThe front, from the lowest latency to the highest throughput", style="bold")
        step = max((len(plan.front) - 1) / (MOST_FRONT_ROWS - 1), 1)
        places = sorted({min(round(row * step), len(plan.front) - 1) for row in range(MOST_FRONT_ROWS)})
        _show_table(plan, {f"f{row}": plan.front[place] for row, place in enumerate(places, 1)})
    _show_dropped(plan)
    _show_commands(plan, labelled, others, folder, flags)
    console.print()
    if (winner := folder / WINNER_FOLDER).is_dir():
        console.print(f"To launch the first as a real job: {winner}")
    console.print(f"Plan: {folder / PLAN_FILE}\nRanking: {folder / TABLE_FILE}")


def plan_heading(plan: Plan) -> str:
    spec = plan.spec
    gpus = "" if _waits(plan) and "gpus" not in plan.fixed else f"{spec['gpus']} x "
    engine = f" with {either(plan.engines or [spec['engine']['name']])}" * engine_of(spec).measures
    what = f"{model_words(spec, plan.model)} {spec['workload']}{engine}, {spec['precision']}"
    given = spec | dict.fromkeys((*IN_FLIGHT_KEYS, *LOAD_KEYS)) | (plan.load or {})
    work = " ".join(work_words(given, ("work", "limit")))
    return printable(f"{what}, predicted for {gpus}{spec['hardware']['name']}: not measurements\n{work}")


def _waits(plan: Plan) -> bool:
    """Whether it is for requests, so that it chooses the number of GPUs and trades latency for throughput."""
    return WORKLOADS[plan.spec["workload"]].has("latency")


def _show_deployment(plan: Plan, flags: Sequence[str]) -> None:
    best = plan.best[0]
    console.print(f"\nBest: {deployment_words(best.layout)}", style="bold green")
    console.print(" ".join([*capacity_words(plan), waits_words(plan, best)]))
    if plan.server_command:
        console.print(printable(f"To start a replica:\n    {plan.server_command}"))
    if overrides := tuning_overrides(plan):
        console.print(f"To measure a replica's highest rate:\n    {command(['tune', *flags, *overrides])}")


def _show_table(plan: Plan, candidates: Mapping[str, Candidate]) -> None:
    labelled = {candidate_entry(plan, candidate): label for label, candidate in candidates.items()}
    columns = served_columns(plan) if is_simulated(plan) else _figures(plan, next(iter(labelled)))
    figures = [replace(column, wraps=False) for column in columns]
    label = Column[Entry]("#", labelled.get, left=True, wraps=False)
    layout = Column[Entry]("layout", _marked_name, left=True, style=lambda entry: "yellow" * bool(_mark(entry)))
    table = Table([label, *figures], list(labelled))
    needed = min(max(len(_marked_name(entry)) for entry in labelled), LEAST_LAYOUT_WIDTH)
    if console.measure(table.for_terminal()).maximum + needed < console.width:
        table = replace(table, columns=[label, layout, *figures])
    else:
        Table([label, layout], list(labelled)).show()
        console.print()
    table.show()


def _figures(plan: Plan, first: Entry) -> list[Column[Entry]]:
    def interval(ends: Sequence[float]) -> str:
        return "-".join(map(figure, ends))

    return [
        Column("GPUs", lambda entry: entry.gpus if _waits(plan) else None, optional=True),
        *map(metric_column, (*further_metrics(first), first.time_key)),
        Column("90%\ninterval", lambda entry: entry.interval_s, lambda ends: f"{interval(ends)} s"),
        Column("tokens/s\na GPU", lambda entry: entry.figures["tokens_per_s"] / entry.gpus, figure),
        Column("memory\na GPU", lambda entry: entry.memory_gib, gibibytes),
        Column("90%\ninterval", _memory_ends, lambda ends: f"{interval(ends)} GiB", optional=True),
        metric_column("host_memory_gib", "memory\na host"),
        *(replace(column, title=column.title.replace("-", "-\n")) for column in COSTS),
        Column("days", lambda entry: entry.figures["days"], figure, optional=True),
    ]


def _memory_ends(entry: Entry) -> list[float] | None:
    """An older plan has none."""
    ends = [entry.figures.get(f"device_memory_gib_{end}", 0.0) for end in ("low", "high")]
    return ends if all(ends) else None


def _mark(entry: Entry) -> str:
    return "may fit" if not entry.figures["fits"] else "tight" * entry.figures["tight"]


def _marked_name(entry: Entry) -> str:
    return f"({mark}) {entry.name}" if (mark := _mark(entry)) else entry.name


def _show_verdict(plan: Plan, unsure_labels: Sequence[str]) -> None:
    best, generated = plan.best[0], " generated" * _waits(plan)
    price = f" at {plan.price_per_gpu_hour:g} a GPU-hour" if plan.price_per_gpu_hour else ""
    hours = best.gpu_hours / best.layout["gpus"]
    lasting = f"{figure(hours / 24)} days" if hours > 48 else f"{figure(hours)} hours"
    epoch = Epoch.of(plan.spec)
    whole = "an epoch of " * bool(epoch and epoch.tokens == plan.total_tokens)
    through = f", which the first layout gets through in {lasting}" * (not is_simulated(plan) or bool(best.days))
    what = f"{whole}{count(plan.total_tokens)}{generated} tokens{price}"
    console.print(f"GPU-hours{' and cost' * bool(price)} are for {what}{through}.", style="dim")
    console.print(profile_words(best.predicted, "its", plan.spec.get("profile")), style="dim")
    if best.tight:
        console.print(ALL_TIGHT, style="yellow")
    if plan.measurable:
        console.print("The rows marked m are the best that an engine could run when this plan was made.")
    if unsure_labels:
        console.print(f"Row {either(unsure_labels)} would be faster, but might run out of memory.")


def _show_dropped(plan: Plan) -> None:
    dropped = sum(plan.dropped.values())
    console.print(f"\n{plan.considered:,} layouts: {plan.considered - dropped:,} ranked, {dropped:,} dropped")
    for reason, number in plan.dropped.items():
        console.print(f"{number:>12,}  {reason}", style="dim")


def _show_commands(
    plan: Plan, best: Mapping[str, Candidate], others: Mapping[str, Candidate], folder: Path, flags: Sequence[str]
) -> None:
    """Whether one of the `others` fits is for a rehearsal to tell, where its engine has one."""
    if commanded := {**best, **others}:
        console.print(f"\nTo {commands_do(plan)}", style="bold")
    for label, pick in commanded.items():
        verb = ["rehearse"] * (label in others and pick.traceable)
        lines = [pick.overrides and command([*verb, *flags, *pick.overrides]), pick.remark and printable(pick.remark)]
        if told := "\n    ".join(line for line in lines if line):
            console.print(f"{label:>2}  {told}")
    sweep = ["-m", *flags, *plan.sweep_overrides, f"points={folder / POINTS_FILE}"]
    if len(plan.points) > 1:
        console.print(f"The best {len(plan.points)} as one sweep:\n    {command(sweep)}")
    if any(pick.traceable for pick in plan.best):
        console.print(f"To check first, with no GPU, that they run and fit:\n    {command(['rehearse', *sweep])}")
