"""An RLHF placement on the terminal, and a plan of them."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.core.overrides import format_overrides
from runner.core.result import Result
from runner.core.spec import PLACED_KNOBS
from runner.core.sweep import TABLE_FILE
from runner.planning.export import WINNER_FOLDER
from runner.reporting.console import (
    command,
    console,
    count,
    figure,
    gibibytes,
    printable,
    say,
    say_command,
    seconds,
    span,
)
from runner.reporting.heading import heading, host_words, layout_words, misfit_words, need_interval, price_words
from runner.reporting.table import Column, Table
from runner.rlhf.planning.plan import VERL, VERL_FILE, RlhfPlan

CallFigures = Mapping[str, Any]
NEED = "device_memory_gib"
TIMELINE_WIDTH = 14
_STYLES = {"generate": "cyan", "score": "yellow", "train": "magenta"}


def show_rlhf_estimate(result: Result) -> None:
    predicted, has_gib = result.predicted, result.spec["hardware"]["memory_gib"]
    console.print()
    _show_calls(predicted)
    console.print()
    _show_iteration(predicted)
    need = f"{gibibytes(predicted[NEED])} of {gibibytes(has_gib)} on the fullest GPU{need_interval(predicted)}"
    if not predicted["fits"]:
        why = host_words(predicted) or f"It needs {need}."
        console.print(f"{misfit_words(predicted)}. {why} `plan` finds placements that do.", style="red")
    elif predicted["tight"]:
        console.print(f"It only just fits, and may run out of memory: {need}.", style="yellow")
    else:
        console.print(f"It fits: {need}.", style="green")


def show_rlhf_plan(plan: RlhfPlan, folder: Path, flags: Sequence[str] = ()) -> None:
    """The report has the other placements, and the commands that measure each call."""
    if best := next(iter(plan.placements), None):
        say(f"Predicted best: {placement_words(best.predicted)}", "bold green")
        _show_iteration(best.predicted)
        cost = f", at a cost of {figure(best.cost)}{price_words(plan.price_per_gpu_hour)}" if best.cost else ""
        say(f"For {count(plan.total_tokens)} tokens of prompts and answers: {figure(best.gpu_hours)} GPU-hours{cost}.")
        if (script := folder / WINNER_FOLDER / VERL_FILE).exists():
            which = "it" if VERL in best.names else f"its own best placement, which is {verl_lag(plan):.0%} slower"
            paths = "actor_rollout_ref.model.path=MODEL data.train_files=FILE data.val_files=FILE"
            say_command(f"To have verl run {which}", f"sh {shlex.quote(str(script))} {paths}")
        else:
            say_command("To cost it again, or to change it", command([*flags, *best.overrides]))
    else:
        say("No placement fits.", "bold yellow")
    say("\n" * bool(best) + heading(plan.spec, plan.model, {}, predicted=True), "bold")
    if best:
        _show_calls(best.predicted)
    for sentence in filter(None, [*plan.ways_out, plan.verl_remark]):
        say(sentence)
    for sentence in plan.assumptions:
        say(sentence, "dim")
    console.print(f"\nRanking: {folder / TABLE_FILE}")


def placement_words(predicted: Mapping[str, Any]) -> str:
    calls = predicted["calls"]
    meshes = len({(call["first_gpu"], call["gpus"]) for call in calls})
    shape = "All calls on the same GPUs" if meshes == 1 else f"{len(calls)} calls on {meshes} meshes"
    slowest = max(calls, key=lambda call: call["run_s"])
    return printable(f"{shape}; {slowest['name']} at {call_layout(slowest)}")


def verl_lag(plan: RlhfPlan) -> float:
    times_s = [placement.predicted["step_time_s"] for placement in plan.placements if VERL in placement.names]
    return float(times_s[0] / plan.placements[0].predicted["step_time_s"] - 1)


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


def _show_calls(predicted: Mapping[str, Any]) -> None:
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
    Table(columns, predicted["calls"]).show_narrow()


def _show_iteration(predicted: Mapping[str, Any]) -> None:
    time_s = predicted["step_time_s"]
    interval = span("step_time_s", (predicted["step_time_s_low"], predicted["step_time_s_high"]))
    say(f"An iteration takes {seconds(time_s)} (90% interval {interval}).", "bold")
    say("That leaves out tools, slow reward functions, validation and checkpoints.", "dim")
    idle = f"{figure(predicted['idle_gpu_s'])} GPU-seconds, or {predicted['idle_share']:.0%}"
    say(f"Bottleneck: {predicted['bottleneck']}. GPUs stand idle between calls for {idle}.")
    if host_gib := predicted["host_memory_gib"]:
        console.print(f"The fullest node needs {gibibytes(host_gib)} of host memory.")


def search_verdict(plan: RlhfPlan) -> str:
    gap = 1 - (plan.lower_bound_s or 0) / plan.placements[0].predicted["step_time_s"]
    if gap > 1e-6:
        return f"The search was cut short; no placement is more than {gap:.1%} quicker."
    return "The search was complete."
