"""An RLHF placement on the terminal, and a plan of them."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.comparing.entries import Entry
from runner.core.overrides import format_overrides
from runner.core.result import Result
from runner.core.spec import PLACED_KNOBS
from runner.core.sweep import TABLE_FILE
from runner.planning.plan import PLAN_FILE
from runner.reporting.columns import COSTS, metric_column
from runner.reporting.console import command, console, count, figure, gibibytes, printable, seconds, span
from runner.reporting.heading import heading, host_words, layout_words, need_interval
from runner.reporting.plan_rows import placement_entries
from runner.reporting.table import Column, Table
from runner.rlhf.planning.plan import VERL, RlhfPlan

CallFigures = Mapping[str, Any]
NEED = "device_memory_gib"
TIMELINE_WIDTH = 24
_STYLES = {"generate": "cyan", "score": "yellow", "train": "magenta"}


def show_rlhf_estimate(result: Result) -> None:
    predicted, has_gib = result.predicted, result.spec["hardware"]["memory_gib"]
    _show_placement(predicted)
    need = f"{gibibytes(predicted[NEED])} of {gibibytes(has_gib)} on the fullest GPU{need_interval(predicted)}"
    if not predicted["fits"]:
        verdict = "It does not fit" if predicted["would_prune"] else "It probably does not fit"
        why = host_words(predicted) or f"It needs {need}."
        console.print(f"{verdict}. {why} `plan` finds placements that do.", style="red")
    elif predicted["tight"]:
        console.print(f"It only just fits, and may run out of memory: {need}.", style="yellow")
    else:
        console.print(f"It fits: {need}.", style="green")


def show_rlhf_plan(plan: RlhfPlan, folder: Path, flags: Sequence[str] = ()) -> None:
    console.print(heading(plan.spec, plan.model, {}, predicted=True), style="bold")
    for sentence in plan.assumptions:
        console.print(sentence)
    if plan.placements:
        _show_placement(plan.placements[0].predicted)
        _show_rivals(plan)
        _show_commands(plan, flags)
    else:
        console.print("\nNo placement fits.", style="bold yellow")
    for sentence in plan.ways_out:
        console.print(sentence)
    console.print(f"\nPlan: {folder / PLAN_FILE}\nRanking: {folder / TABLE_FILE}")


def call_layout(call: CallFigures) -> str:
    """Without what every call has: sequence parallelism with its `tp`, and a ZeRO stage below 3."""
    layout = call["layout"]
    parts = layout_words(layout | {"sequence_parallel": None, "zero": 3 if layout.get("zero") == 3 else None})
    parts += [knob.name for knob in PLACED_KNOBS if knob.role == "software" and layout.get(knob.name)]
    parts += format_overrides({"memory_share": f"{layout['memory_share']:g}"}) if "memory_share" in layout else []
    parts += [f"({call['waves']} waves)"] if call.get("waves", 1) > 1 else []
    return " ".join([*(parts or ["tp=1"]), *["offload"] * call["offload"]])


def call_gpus(call: CallFigures) -> str:
    return f"{call['first_gpu']}-{call['first_gpu'] + call['gpus'] - 1}"


def _show_placement(predicted: Mapping[str, Any]) -> None:
    time_s = predicted["step_time_s"]

    def bar(call: CallFigures) -> str:
        start = min(round(TIMELINE_WIDTH * call["start_s"] / time_s), TIMELINE_WIDTH - 1)
        return " " * start + "#" * max(round(TIMELINE_WIDTH * call["end_s"] / time_s) - start, 1)

    def beside_s(call: CallFigures) -> float | None:
        return call["load_s"] + call["move_s"] + call.get("controller_s", 0.0) + call["offload_s"] or None

    columns: list[Column[CallFigures]] = [
        Column("call", lambda call: call["name"], left=True, wraps=False),
        Column("GPUs", call_gpus, left=True, wraps=False),
        Column("layout", call_layout, left=True),
        Column("run", lambda call: call["run_s"], seconds, wraps=False),
        Column("weights,\ndata", beside_s, seconds, wraps=False),
        Column("resident\n+ active GiB", "{0[resident_gib]:.1f} + {0[active_gib]:.1f}".format, wraps=False),
        Column("timeline", bar, left=True, wraps=False, style=lambda call: _STYLES[call["does"]]),
    ]
    console.print()
    Table(columns, predicted["calls"]).show()
    interval = span("step_time_s", (predicted["step_time_s_low"], predicted["step_time_s_high"]))
    console.print(f"\nAn iteration takes {seconds(time_s)} (90% interval {interval}).", style="bold")
    console.print("That leaves out tools, slow reward functions, validation and checkpoints.", style="dim")
    idle = f"{figure(predicted['idle_gpu_s'])} GPU-seconds, or {predicted['idle_share']:.0%}"
    console.print(f"Bottleneck: {predicted['bottleneck']}. GPUs with no call idle for {idle}.")
    if host_gib := predicted["host_memory_gib"]:
        console.print(f"The fullest node needs {gibibytes(host_gib)} of host memory.")


def _show_rivals(plan: RlhfPlan) -> None:
    entries = placement_entries(plan)
    columns: list[Column[Entry]] = [
        Column("placement", lambda entry: entry.name, left=True),
        metric_column(entries[0].time_key, "iteration"),
        Column("over the best", lambda entry: entry.time_s / entries[0].time_s - 1, "{:+.1%}".format),
        Column("idle", lambda entry: entry.figures["idle_share"], "{:.0%}".format),
        metric_column(NEED),
        *COSTS,
    ]
    console.print()
    Table(
        columns, entries, notes=[f"GPU-hours are for {count(plan.total_tokens)} tokens of prompts and answers."]
    ).show()
    if plan.gain_over_one_layout is None:
        console.print("No single layout can run every call.")
    else:
        console.print(
            f"The best is {plan.gain_over_one_layout:.0%} faster than the best with one layout for everything."
        )
    console.print(search_verdict(plan), style="dim")


def search_verdict(plan: RlhfPlan) -> str:
    gap = 1 - (plan.lower_bound_s or 0) / plan.placements[0].predicted["step_time_s"]
    if gap > 1e-6:
        return f"The search was cut short; no placement is more than {gap:.1%} quicker."
    return "The search was complete."


def _show_commands(plan: RlhfPlan, flags: Sequence[str]) -> None:
    console.print("\nTo measure each call", style="bold")
    for check in plan.measuring:
        expected = f" Predicted: {seconds(check.expected_s)}." if check.expected_s else ""
        console.print(f"{check.call}: {printable(check.remark)}{expected}")
        if check.overrides:
            console.print(f"    {command([*flags, *check.overrides])}")
    console.print("\nTo cost the best again, or to change it", style="bold")
    console.print(f"    {command([*flags, *plan.placements[0].overrides])}")
    if plan.verl:
        is_best = VERL in plan.placements[0].names
        console.print(
            f"\nFor verl: the best{'' if is_best else ' that it can take'}. Add data and model paths.", style="bold"
        )
        console.print(f"    python -m {shlex.join(plan.verl)}")
    elif plan.verl_remark:
        console.print(f"\n{plan.verl_remark}")
