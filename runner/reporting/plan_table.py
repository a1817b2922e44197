"""A plan on the terminal: the best few, the commands that measure them, and what was dropped."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.core.sweep import TABLE_FILE
from runner.planning.plan import PLAN_FILE, POINTS_FILE, Candidate, Plan
from runner.reporting.console import command, console, count, figure, gibibytes, printable, seconds, table
from runner.reporting.heading import layout_words, profile_words

MOST_FRONT_ROWS = 12
_WORK_KEYS = ("seq_len", "visual_tokens", "global_batch", "input_len", "output_len", "max_ttft_s", "max_tpot_s")


def show_plan(plan: Plan, folder: Path, flags: Sequence[str] = ()) -> None:
    console.print(plan_heading(plan), style="bold")
    for sentence in plan.assumptions:
        console.print(sentence)
    labelled = {str(place): pick for place, pick in enumerate(plan.best, 1)}
    if plan.best:
        console.print()
        _show_picks(plan, labelled.items())
        _show_verdict(plan)
    else:
        limited = any(reason.startswith(("would break", "would not keep up")) for reason in plan.dropped)
        console.print(f"\nNo layout {'keeps the limits' if limited else 'fits'}.", style="bold yellow")
    for sentence in plan.ways_out:
        console.print(sentence)
    if plan.measurable:
        console.print("\nThe best that an engine here can run, as predicted for that engine", style="bold")
        others = dict(zip("abc", plan.measurable, strict=False))
        _show_picks(plan, others.items())
        labelled |= others
    if len(plan.front) > 1:
        console.print("\nThe front, from the lowest latency to the highest throughput", style="bold")
        step = max((len(plan.front) - 1) / (MOST_FRONT_ROWS - 1), 1)
        places = sorted({min(round(row * step), len(plan.front) - 1) for row in range(MOST_FRONT_ROWS)})
        _show_picks(plan, (("", plan.front[place]) for place in places))
    _show_dropped(plan)
    _show_commands(plan, labelled, folder, flags)
    console.print(f"\nPlan: {folder / PLAN_FILE}\nRanking: {folder / TABLE_FILE}")


def plan_heading(plan: Plan) -> str:
    spec = plan.spec
    gpus = "" if spec["workload"] == "generate" and "gpus" not in plan.fixed else f"{spec['gpus']} x "
    workload = spec["workload"] if plan.load is None else "serve"
    engine = "" if spec["engine"]["name"] == "estimator" else f" with {spec['engine']['name']}"
    what = f"{spec['arch']['name']} ({count(plan.model['parameters'])}) {workload}{engine}, {spec['precision']}"
    work = " ".join(f"{key}={spec[key]}" for key in _WORK_KEYS if spec.get(key))
    return printable(f"{what}, predicted for {gpus}{spec['hardware']['name']}: not measurements\n{work}")


def layout_name(layout: Mapping[str, Any]) -> str:
    batch = [f"batch={layout['batch']}"] if layout.get("batch") else []
    return " ".join([*(layout_words(layout) or ["tp=1"]), *batch])


def _show_picks(plan: Plan, picks: Iterable[tuple[str, Candidate]]) -> None:
    generates = plan.spec["workload"] == "generate"
    key = "latency_s" if generates else "step_time_s"
    rows = table(
        *("#", "layout"),
        *(("GPUs", "TTFT", "TPOT", "latency") if generates else ("step time",)),
        *("90% interval", "tokens/s\na GPU", "tensors", "free", "GPU-\nhours"),
        *["cost"] * bool(plan.price_per_gpu_hour),
        left=2,
    )
    for label, pick in picks:
        predicted, gpus = pick.predicted, pick.layout["gpus"]
        rows.add_row(
            *(label, layout_name(pick.layout)),
            *((str(gpus), seconds(predicted["ttft_s"]), seconds(predicted["tpot_s"])) if generates else ()),
            seconds(predicted[key]),
            f"{figure(predicted[f'{key}_low'])}-{figure(predicted[f'{key}_high'])} s",
            figure(predicted["tokens_per_s"] / gpus),
            gibibytes(predicted["peak_memory_gib"]),
            f"{pick.headroom_share:.0%}{' tight' * pick.tight}",
            figure(pick.gpu_hours),
            *([figure(pick.cost)] if pick.cost else []),
        )
    for column in rows.columns[2:]:
        column.no_wrap = True
    console.print(rows)


def _show_verdict(plan: Plan) -> None:
    best, generated = plan.best[0], " generated" * (plan.spec["workload"] == "generate")
    price = f" at {plan.price_per_gpu_hour:g} a GPU-hour" if plan.price_per_gpu_hour else ""
    hours = best.gpu_hours / best.layout["gpus"]
    lasting = f"{figure(hours / 24)} days" if hours > 48 else f"{figure(hours)} hours"
    console.print(
        f"GPU-hours{' and cost' * bool(price)} are for {count(plan.total_tokens)}{generated} tokens{price}, "
        f"which the first layout gets through in {lasting}.",
        style="dim",
    )
    console.print(profile_words(best.predicted, "its", plan.spec.get("profile")), style="dim")
    if best.tight:
        console.print("Every layout that fits is tight, and may run out of memory.", style="yellow")
    if plan.risky:
        gain = best.gpu_hours / plan.risky.gpu_hours - 1
        free = plan.risky.headroom_share
        console.print(f"{gain:.0%} faster, but with only {free:.0%} of memory free: {layout_name(plan.risky.layout)}")


def _show_dropped(plan: Plan) -> None:
    dropped = sum(plan.dropped.values())
    console.print(f"\n{plan.considered:,} layouts: {plan.considered - dropped:,} ranked, {dropped:,} dropped")
    for reason, number in plan.dropped.items():
        console.print(f"{number:>12,}  {reason}", style="dim")


def _show_commands(plan: Plan, picks: dict[str, Candidate], folder: Path, flags: Sequence[str]) -> None:
    if picks:
        console.print("\nTo measure", style="bold")
    labels: dict[str, list[str]] = {}
    for label, pick in picks.items():
        lines = [command([*flags, *pick.overrides])] if pick.overrides else []
        labels.setdefault("\n    ".join([*lines, *([printable(pick.remark)] if pick.remark else [])]), []).append(label)
    for told, alike in labels.items():
        console.print(f"{','.join(alike):>2}  {told}")
    if len(plan.points) > 1:
        sweep = command(["-m", *flags, *plan.sweep_overrides, f"points={folder / POINTS_FILE}"])
        console.print(f"All {len(plan.points)} as one sweep:\n    {sweep}")
