"""An RLHF placement on the terminal, and a plan of them."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.text import Text

from runner.core.result import Result
from runner.core.sweep import TABLE_FILE
from runner.planning.plan import PLAN_FILE
from runner.reporting.console import command, console, count, figure, gibibytes, printable, seconds, table
from runner.reporting.heading import layout_words
from runner.rlhf.planning.plan import VERL, RlhfPlan

TIMELINE_WIDTH = 24
_WORK_KEYS = ("global_batch", "samples", "input_len", "output_len", "max_output_len", "mini_batches", "epochs")
_STYLES = {"generate": "cyan", "score": "yellow", "train": "magenta"}


def show_rlhf_estimate(result: Result) -> None:
    predicted, has_gib = result.predicted, result.spec["hardware"]["memory_gib"]
    console.print(rlhf_heading(result.spec, result.model), style="bold")
    _show_placement(predicted)
    need = f"{gibibytes(predicted['peak_memory_gib'])} of {gibibytes(has_gib)} on the fullest GPU"
    if not predicted["fits"]:
        console.print(f"It does not fit: it needs {need}. `plan` finds placements that do.", style="red")
    elif predicted["tight"]:
        console.print(f"It only just fits, and may run out of memory: {need}.", style="yellow")
    else:
        console.print(f"It fits: {need}.", style="green")


def show_rlhf_plan(plan: RlhfPlan, folder: Path, flags: Sequence[str] = ()) -> None:
    console.print(rlhf_heading(plan.spec, plan.model), style="bold")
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


def rlhf_heading(spec: Mapping[str, Any], model: Mapping[str, Any]) -> str:
    algorithm = f"{'asynchronous ' * spec['asynchronous']}{spec['algorithm']['name']}"
    what = f"{spec['arch']['name']} ({count(model['parameters'])}) {algorithm}, {spec['precision']}"
    words = [f"{key}={spec[key]}" for key in _WORK_KEYS]
    words += [f"roles.{role}={own['name']}" for role, own in spec["roles"].items()]
    where = f"predicted for {spec['gpus']} x {spec['hardware']['name']}: not a measurement"
    return printable(f"{what}, {where}\n{' '.join(words)}")


def call_layout(call: Mapping[str, Any]) -> str:
    layout = call["layout"]
    words = layout_words({key: value for key, value in layout.items() if key != "sequence_parallel"} | {"zero": None})
    words += ["zero=3"] * (layout.get("zero") == 3) + ["optimizer_offload"] * bool(layout.get("optimizer_offload"))
    words += [f"memory_share={layout['memory_share']:g}"] if "memory_share" in layout else []
    words += [f"({call['waves']} waves)"] if call.get("waves", 1) > 1 else []
    return " ".join([*(words or ["tp=1"]), *["offload"] * call["offload"]])


def _show_placement(predicted: Mapping[str, Any]) -> None:
    time_s = predicted["step_time_s"]
    rows = table("call", "GPUs", "layout", "run", "weights\nin, out", "resident\n+ active GiB", "timeline", left=3)
    rows.columns[-1].justify = "left"
    for column in (*rows.columns[:2], *rows.columns[3:]):
        column.no_wrap = True
    for call in predicted["calls"]:
        start = min(round(TIMELINE_WIDTH * call["start_s"] / time_s), TIMELINE_WIDTH - 1)
        width = max(round(TIMELINE_WIDTH * call["end_s"] / time_s) - start, 1)
        moving_s = call["load_s"] + call["move_s"] + call["offload_s"]
        rows.add_row(
            call["name"],
            f"{call['first_gpu']}-{call['first_gpu'] + call['gpus'] - 1}",
            call_layout(call),
            seconds(call["run_s"]),
            seconds(moving_s) if moving_s else "",
            f"{call['resident_gib']:.1f} + {call['active_gib']:.1f}",
            Text(" " * start + "#" * width, _STYLES[call["does"]]),
        )
    console.print()
    console.print(rows)
    interval = f"{seconds(predicted['step_time_s_low'])} to {seconds(predicted['step_time_s_high'])}"
    console.print(f"\nAn iteration takes {seconds(time_s)} (90% interval {interval}).", style="bold")
    console.print(
        "That leaves out the trainer's own work: rewards from rules, data handling, waking servers.", style="dim"
    )
    idle = f"{figure(predicted['idle_gpu_s'])} GPU-seconds, or {predicted['idle_share']:.0%}"
    console.print(f"Bottleneck: {predicted['bottleneck']}. GPUs with no call idle for {idle}.")
    if predicted["host_memory_gib"]:
        console.print(f"What is offloaded needs {gibibytes(predicted['host_memory_gib'])} of host memory on a node.")


def _show_rivals(plan: RlhfPlan) -> None:
    best_s, priced = plan.placements[0].predicted["step_time_s"], bool(plan.price_per_gpu_hour)
    rows = table("placement", "iteration", "over the best", "idle", "memory", "GPU-hours", *["cost"] * priced)
    for one in plan.placements:
        predicted = one.predicted
        rows.add_row(
            ", ".join(one.names),
            seconds(predicted["step_time_s"]),
            f"{predicted['step_time_s'] / best_s - 1:+.1%}",
            f"{predicted['idle_share']:.0%}",
            gibibytes(predicted["peak_memory_gib"]),
            figure(one.gpu_hours),
            *([figure(one.cost)] if one.cost else []),
        )
    console.print()
    console.print(rows)
    console.print(f"GPU-hours are for {count(plan.total_tokens)} tokens of prompts and answers.", style="dim")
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
    for one in plan.measuring:
        expected = f" Predicted: {seconds(one.expected_s)}." if one.expected_s else ""
        console.print(f"{one.call}: {printable(one.remark)}{expected}")
        if one.overrides:
            console.print(f"    {command([*flags, *one.overrides])}")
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
