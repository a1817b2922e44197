"""A plan on the terminal: the best few, the commands that measure them, and what was dropped."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from runner.comparing.entries import Entry, engine_of
from runner.core.spec import LOAD_KEYS
from runner.core.sweep import TABLE_FILE
from runner.core.workloads import WORKLOADS
from runner.planning.plan import PLAN_FILE, POINTS_FILE, Candidate, Plan
from runner.reporting.columns import COSTS, MEMORY, further_metrics, metric_column
from runner.reporting.console import command, console, count, figure, printable
from runner.reporting.heading import IN_FLIGHT_KEYS, model_words, profile_words, work_words
from runner.reporting.plan_rows import candidate_entry, tightness
from runner.reporting.table import Column, Table

MOST_FRONT_ROWS = 12


def show_plan(plan: Plan, folder: Path, flags: Sequence[str] = ()) -> None:
    console.print(plan_heading(plan), style="bold")
    for sentence in plan.assumptions:
        console.print(sentence)
    labelled = {str(place): candidate for place, candidate in enumerate(plan.best, 1)}
    if plan.best:
        console.print()
        _table(plan, plan.best, list(labelled)).show()
        _show_verdict(plan)
    else:
        console.print(f"\nNo layout {'keeps the limits' if plan.limited else 'fits'}.", style="bold yellow")
    for sentence in plan.ways_out:
        console.print(sentence)
    if plan.measurable:
        console.print("\nThe best that an engine here can run, as predicted for that engine", style="bold")
        others = dict(zip("abc", plan.measurable, strict=False))
        _table(plan, list(others.values()), list(others)).show()
        labelled |= others
    if len(plan.front) > 1:
        console.print("\nThe front, from the lowest latency to the highest throughput", style="bold")
        step = max((len(plan.front) - 1) / (MOST_FRONT_ROWS - 1), 1)
        places = sorted({min(round(row * step), len(plan.front) - 1) for row in range(MOST_FRONT_ROWS)})
        _table(plan, [plan.front[place] for place in places], [""] * len(places)).show()
    _show_dropped(plan)
    _show_commands(plan, labelled, folder, flags)
    console.print(f"\nPlan: {folder / PLAN_FILE}\nRanking: {folder / TABLE_FILE}")


def plan_heading(plan: Plan) -> str:
    spec = plan.spec
    gpus = "" if _waits(plan) and "gpus" not in plan.fixed else f"{spec['gpus']} x "
    engine = f" with {spec['engine']['name']}" * engine_of(spec).measures
    what = f"{model_words(spec, plan.model)} {spec['workload']}{engine}, {spec['precision']}"
    given = spec | dict.fromkeys((*IN_FLIGHT_KEYS, *LOAD_KEYS)) | (plan.load or {})
    work = " ".join(work_words(given, ("work", "limit")))
    return printable(f"{what}, predicted for {gpus}{spec['hardware']['name']}: not measurements\n{work}")


def _waits(plan: Plan) -> bool:
    """Whether it is for requests, so that it chooses the number of GPUs and trades latency for throughput."""
    return WORKLOADS[plan.spec["workload"]].has("latency")


def _table(plan: Plan, candidates: Sequence[Candidate], labels: Sequence[str]) -> Table[Entry]:
    labelled = {candidate_entry(plan, candidate): label for candidate, label in zip(candidates, labels, strict=True)}
    first = next(iter(labelled))

    def free(entry: Entry) -> str:
        return f"{entry.figures['headroom_share']:.0%}{' tight' * entry.figures['tight']}"

    figures: list[Column[Entry]] = [
        Column("GPUs", lambda entry: entry.gpus if _waits(plan) else None, optional=True),
        *map(metric_column, (*further_metrics(first), first.time_key)),
        Column("90% interval", lambda entry: entry.interval_s, lambda ends: f"{'-'.join(map(figure, ends))} s"),
        Column("tokens/s\na GPU", lambda entry: entry.rate, figure),
        metric_column(MEMORY, "tensors"),
        Column("free", free),
        *(replace(column, title=column.title.replace("-", "-\n")) for column in COSTS),
    ]
    names: list[Column[Entry]] = [
        Column("#", labelled.get, left=True),
        Column("layout", lambda entry: entry.name, left=True),
    ]
    return Table([*names, *(replace(column, wraps=False) for column in figures)], list(labelled))


def _show_verdict(plan: Plan) -> None:
    best, generated = plan.best[0], " generated" * _waits(plan)
    price = f" at {plan.price_per_gpu_hour:g} a GPU-hour" if plan.price_per_gpu_hour else ""
    hours = best.gpu_hours / best.layout["gpus"]
    lasting = f"{figure(hours / 24)} days" if hours > 48 else f"{figure(hours)} hours"
    console.print(
        f"GPU-hours{' and cost' * bool(price)} are for {count(plan.total_tokens)}{generated} tokens{price}, "
        f"which the first layout gets through in {lasting}.",
        style="dim",
    )
    console.print(profile_words(best.predicted, "its", plan.spec.get("profile")), style="dim")
    for sentence in tightness(plan):
        console.print(sentence, style="yellow" if best.tight else None)


def _show_dropped(plan: Plan) -> None:
    dropped = sum(plan.dropped.values())
    console.print(f"\n{plan.considered:,} layouts: {plan.considered - dropped:,} ranked, {dropped:,} dropped")
    for reason, number in plan.dropped.items():
        console.print(f"{number:>12,}  {reason}", style="dim")


def _show_commands(plan: Plan, candidates: Mapping[str, Candidate], folder: Path, flags: Sequence[str]) -> None:
    if candidates:
        console.print("\nTo measure", style="bold")
    labels: dict[str, list[str]] = {}
    for label, candidate in candidates.items():
        lines = [command([*flags, *candidate.overrides])] if candidate.overrides else []
        labels.setdefault(
            "\n    ".join([*lines, *([printable(candidate.remark)] if candidate.remark else [])]), []
        ).append(label)
    for advice, alike in labels.items():
        console.print(f"{','.join(alike):>2}  {advice}")
    if len(plan.points) > 1:
        sweep = command(["-m", *flags, *plan.sweep_overrides, f"points={folder / POINTS_FILE}"])
        console.print(f"All {len(plan.points)} as one sweep:\n    {sweep}")
