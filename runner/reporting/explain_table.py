"""What `explain` prints: the job, where its time and memory go, why, and what to change."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.estimate.runs import MEMORY_KEYS
from runner.explaining.explanation import Cause, Change, Edit, Explanation
from runner.reporting.console import console, gibibytes, say, seconds, span
from runner.reporting.estimate_table import PARTS, differences, fit_words, gap_words, parts_table
from runner.reporting.heading import layout_words, model_words, work_words
from runner.reporting.table import Column, Table

MOST_CHANGES = 8


def show_explanation(found: Explanation, path: Path) -> None:
    if spec := found.spec:
        where = "the CPU" if spec["device"] == "cpu" else f"{spec['gpus']:,} x {spec['hardware']['name']}"
        say(f"{found.source}: {model_words(spec, found.model)}, {spec['precision']}, on {where}", "bold")
        layout = [word for word in layout_words(spec) if not word.endswith(("=false", "=alltoall"))]
        say(" ".join([*layout, *work_words(spec)]), "bold")
    for sentence in _summary(found):
        say(sentence)
    if found.predicted and not found.measured:
        verdict = fit_words(spec, found.predicted)
        say(verdict.plain, str(verdict.style))
    console.print()
    _time_table(found).show_narrow()
    if found.predicted:
        console.print()
        parts_table("memory of the fullest GPU", found.predicted["memory_gib"], gibibytes).show()
    for title, lines in _sections(found):
        say(f"\n{title}", "bold")
        for line in lines:
            say(line)
    console.print()
    for remark in found.remarks:
        say(remark, "dim")
    say(f"Explanation: {path}")


def _summary(found: Explanation) -> Iterator[str]:
    predicted, measured = found.predicted, found.measured
    if step_s := measured.get("step_time_s"):
        kind = f" {measured['memory_kind']}" if "memory_kind" in measured else ""
        peak = f", and {gibibytes(gib)}{kind} at its peak" if (gib := measured.get("peak_memory_gib")) else ""
        yield f"Measured: {seconds(step_s)} a step{peak}."
    if measured.get("out_of_memory"):
        yield "The run was out of memory."
    if predicted:
        ends = [predicted[f"step_time_s_{end}"] for end in ("low", "high")]
        gib = "peak_memory_gib" in measured and predicted.get(MEMORY_KEYS.get(measured.get("memory_kind", ""), ""))
        peak = f", and {gibibytes(gib)} {measured['memory_kind']}" if gib else ""
        yield f"Predicted: {seconds(predicted['step_time_s'])} a step ({span('step_time_s', ends)}){peak}."
    if use := measured.get("gpu_use"):
        hidden = f" Compute hid {use['overlap_share']:.0%} of its communication." if "overlap_share" in use else ""
        yield f"The GPU computed for {seconds(use['compute_s'])}, and did nothing for {seconds(use['idle_s'])}.{hidden}"


def _time_table(found: Explanation) -> Table[str]:
    predicted, measured = (block.get("breakdown_s", {}) for block in (found.predicted, found.measured))
    if not (measured and predicted):
        return parts_table("time", measured or predicted, seconds, "measured" if measured else "predicted")
    gaps = differences(measured, predicted)
    columns: list[Column[str]] = [
        Column("time", lambda part: PARTS.get(part, part), left=True),
        Column("measured", measured.get, seconds),
        Column("predicted", predicted.get, seconds),
        Column("difference", gaps.get, lambda gap: f"{'+' if gap > 0 else '-'}{seconds(abs(gap))}"),
    ]
    total_s = sum(measured.values())
    shown = [part for part in gaps if max(measured.get(part, 0), predicted.get(part, 0)) > 1e-3 * total_s]
    return Table(
        columns, sorted(shown, key=lambda part: -measured.get(part, 0)), notes=[gap_words(measured, predicted)]
    )


def _sections(found: Explanation) -> Iterator[tuple[str, list[str]]]:
    measured, predicted = found.measured, found.predicted
    if predicted and "step_time_s" in measured:
        causes = [f"{n}. {_cause_words(cause, found)}" for n, cause in enumerate(found.causes, 1)]
        yield "Causes, the largest first", causes + _unexplained(found) or ["None takes 5% of the step."]
    if not predicted:
        return
    too_large = measured.get("out_of_memory") or not (predicted["fits"] or measured)
    changes = [f"{n}. {change_words(change)}" for n, change in enumerate(found.changes[:MOST_CHANGES], 1)]
    none = "No single change makes it fit." if too_large else "No single change that fits saves 1% of the time."
    yield f"Changes{' that make it fit' * bool(too_large)}, best first. Each is predicted alone.", changes or [none]
    best = found.best_layout
    no_better = (
        "None is predicted to fit. `plan` finds how many GPUs it needs." if too_large else "The job has it already."
    )
    yield "The best layout for the same GPUs and batch", [change_words(best) if best else no_better]


def _cause_words(cause: Cause, found: Explanation) -> str:
    step_s = found.measured["step_time_s"]
    cost, gap_s = (
        f"{seconds(cause.seconds)} a step ({cause.seconds / step_s:.0%})",
        step_s - found.predicted["step_time_s"],
    )
    if cause.kind == "change":
        return f"The job's own settings cost a predicted {cost}: {edit_words(found.changes[0].edit)}."
    if cause.kind == "part":
        return f"{PARTS.get(str(cause.part), str(cause.part)).capitalize()} takes {cost} more than predicted."
    who = "A slow rank" if cause.rank is None else f"A slow rank, rank {cause.rank},"
    words = f"The data loader takes {cost}." if cause.kind == "data" else f"{who} holds the others up for {cost}."
    if gap_s <= 0:
        return words
    share = f"{cause.seconds / gap_s:.0%} of " * (cause.seconds < gap_s)
    return f"{words} That explains {share}the gap to the prediction."


def _unexplained(found: Explanation) -> list[str]:
    """Where a step is slower than its interval, and nothing that was measured says why."""
    measured = found.measured
    left_s = measured["step_time_s"] - sum(cause.seconds for cause in found.causes if cause.kind != "change")
    if "breakdown_s" in measured or left_s <= found.predicted["step_time_s_high"]:
        return []
    if "timers" in measured:
        return ["The timers do not explain all of the gap. A trace of torch.profiler's would: `explain` reads one."]
    ours = found.spec["engine"]["name"] != "estimator"
    way = "Run it with engine.profile=true" if ours else "Log some steps with --timing-log-level 2"
    return [f"The step is slower than the prediction's interval. {way}, and explain that."]


def change_words(change: Change) -> str:
    return f"{edit_words(change.edit)}: {_effect(change)}"


def _effect(change: Change) -> str:
    sign, way = (1, "less") if change.gain >= 0 else (-1, "more")
    low, high = sorted(sign * end for end in (change.gain_low, change.gain_high))
    memory = f"{gibibytes(abs(change.memory_gib))} {'more' if change.memory_gib > 0 else 'less'}"
    same = abs(change.memory_gib) < 0.002 * change.device_memory_gib
    return f"{abs(change.gain):.0%} {way} time ({low:.0%} to {high:.0%}), {'the same memory' if same else memory}"


def edit_words(edit: Edit) -> str:
    old, new = ({flag.split()[0].partition("=")[0]: flag for flag in flags} for flags in (edit.remove, edit.add))
    steps: dict[str, Any] = {
        "remove": [flag for option, flag in old.items() if option not in new],
        "add": [flag for option, flag in new.items() if option not in old],
        "set": [flag for option, flag in new.items() if option in old] + edit.overrides,
    }
    words = [f"{verb} `{' '.join(flags)}`" for verb, flags in steps.items() if flags]
    settings = ", ".join(f"`{name}` to {json.dumps(value)}" for name, value in edit.config.items())
    return "; ".join([*words, *[f"in the config, set {settings}"] * bool(settings)])
