"""A tuning run on the terminal: each round as it starts, and how it all ended."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from runner.comparing.entries import Entry
from runner.core.overrides import format_overrides, switched_on
from runner.core.result import Result
from runner.core.spec import LIMIT_KEYS
from runner.core.sweep import Sweep
from runner.core.workloads import WORKLOADS
from runner.reporting.columns import label_of
from runner.reporting.console import command, console, figure, gibibytes, printable, quantity, seconds
from runner.tuning.record import Outcome, Rates, Tuning
from runner.tuning.rounds import CALIBRATION_FILE, Round

_OF_A_RATE = {
    "confident": "Stopped: the highest rate is known to within the margin.",
    "infeasible": "Stopped: even a light load breaks the limits. Raise them, or try more GPUs for a replica.",
}


def show_start(tuning: Tuning) -> None:
    values, options = tuning.values, tuning.options
    keys = ("gpus", "global_batch", *LIMIT_KEYS.values())
    held = " ".join(format_overrides({key: values[key] for key in keys if values.get(key)}))
    what = f"{values['arch']['name']} with {values['engine']['name']} on {values['hardware']['name']}"
    budget = f" or {options.max_gpu_hours:g} GPU-hours" if options.max_gpu_hours else ""
    console.print(printable(f"Tuning {what}{f', at {held}' * bool(held)}"), style="bold")
    aim = f"a gain of {_share(options.margin)}, in at most {options.max_runs} runs"
    if tuning.searches_a_rate:
        aim = f"one replica's highest rate, to within {_share(options.margin)}, in at most {options.max_runs} loads"
    console.print(f"It looks for {aim}{budget}.")


def show_round(round_: Round, done: int) -> None:
    console.print()
    for number, (point, layout) in enumerate(zip(round_.points, round_.layouts, strict=True), done):
        time_s = point.predicted.get(WORKLOADS[point.spec["workload"]].time_metric)
        if point.spec.get("rate"):
            console.print(f"From #{number}, on one loaded model: {_brief(layout)}")
            continue
        console.print(f"Next, #{number}: {_brief(layout)}{f', predicted {seconds(time_s)}' if time_s else ''}")
        if not point.predicted.get("fits", True) and point.predicted.get("host_fits", True):
            need_gib, has_gib = point.predicted["device_memory_gib"], point.spec["hardware"]["memory_gib"]
            console.print(f"  It may not fit: it is predicted to need {gibibytes(need_gib)} of {gibibytes(has_gib)}.")


def show_outcome(sweep: Sweep, tuning: Tuning) -> None:
    if (outcome := tuning.outcome) is None:
        resume = command(["resume", str(sweep.folder)])
        console.print(f"The tuning is unfinished. Unless a command is at it now: {resume}")
        return
    console.print(f"\n{_why_stopped(outcome, tuning)}")
    if outcome.rates:
        console.print(_rates_words(outcome.rates))
    elif outcome.over_limits:
        console.print(f"Over the limits, however fast: {', '.join(f'#{number}' for number in outcome.over_limits)}.")
    if outcome.winner is not None and (winner := sweep.result(outcome.winner)):
        _show_winner(sweep, winner, outcome, tuning.flags)
    else:
        console.print("There is no winner.", style="yellow")
    unit = "rank-hours on the CPU" if tuning.values["device"] == "cpu" else "GPU-hours"
    runs = ("load" if outcome.rates else "run") + "s" * (outcome.runs != 1)
    spent = f"{outcome.runs} {runs} took {figure(outcome.gpu_hours)} {unit}."
    if outcome.winner is not None and outcome.grid > outcome.runs and outcome.grid_gpu_hours > outcome.gpu_hours:
        spent += (
            f" A grid of {outcome.grid:,} layouts that fit is predicted to take {figure(outcome.grid_gpu_hours)}, "
            f"so about {figure(outcome.grid_gpu_hours - outcome.gpu_hours)} were saved."
        )
    console.print(spent)
    if (path := sweep.folder / CALIBRATION_FILE).exists():
        console.print(printable(f"To plan with what it learnt: {shlex.quote(f'calibration={path}')}"))


class TunedRate(NamedTuple):
    rate: float
    best: float | None
    """Of this run and those before it that kept the limits."""


def tuned_rates(results: Mapping[int, Result], *, by_load: bool) -> dict[int, TunedRate]:
    """What a tuning makes large, for each run that measured it: the offered load, or tokens a second on each GPU."""
    rates: dict[int, TunedRate] = {}
    best = None
    for number, result in sorted(results.items()):
        if result.status == "ok" and (speed := result.metrics.get("tokens_per_s")):
            rate = result.spec["rate"] if by_load else speed / result.spec["gpus"]
            best = max(best or 0.0, rate) if Entry([result]).keeps_limits else best
            rates[number] = TunedRate(rate, best)
    return rates


def outcome_words(tuning: Tuning) -> list[str]:
    if (outcome := tuning.outcome) is None:
        return ["The tuning is unfinished."]
    if outcome.rates:
        return [_rates_words(outcome.rates), _why_stopped(outcome, tuning)]
    winner = [f"The tuning's winner is #{outcome.winner}: {_brief(outcome.layout)}."] if outcome.layout else []
    return [" ".join([*winner, *_lead_words(outcome)]) or "The tuning has no winner.", _why_stopped(outcome, tuning)]


def _lead_words(outcome: Outcome) -> list[str]:
    overlap = "; their intervals overlap, so either may be the faster" * outcome.tied
    return (
        [f"Its measured lead is {outcome.lead:.1%} over #{outcome.runner_up}{overlap}."]
        if outcome.lead is not None
        else []
    )


def _show_winner(sweep: Sweep, winner: Result, outcome: Outcome, flags: list[str]) -> None:
    assert outcome.layout
    metrics = winner.metrics
    where = " on the CPU, not on GPUs" * (winner.spec["device"] == "cpu")
    times = [
        f"{label_of(name)} {quantity(name, metrics[name])}"
        for name in (("ttft_percentile_s", "tpot_percentile_s") if outcome.rates else (winner.time_key, *LIMIT_KEYS))
        if name in metrics
    ]
    rates = [
        f"{figure(metrics[name])} {label_of(name)}" for name in ("tokens_per_s", "requests_per_s") if name in metrics
    ]
    console.print(f"Winner, #{outcome.winner}: {_brief(outcome.layout)}", style="bold green")
    console.print(f"  Measured{where}: {', '.join([*times, *rates])}")
    for sentence in _lead_words(outcome):
        console.print(f"  {sentence}")
    console.print(f"  To run it again: {command([*flags, *winner.overrides])}")
    for path in (sweep.folder / name for name in outcome.exports):
        _show_export(path)


def _rates_words(rates: Rates) -> str:
    kept = f"rate={rates.kept:g} kept the limits" if rates.kept else "no rate kept the limits"
    broken = f"rate={rates.broken:g} did not" if rates.broken else "no higher one has been tried"
    predicted = f"rate={rates.predicted:g}" if rates.predicted else "that none would"
    return f"Measured on one replica, {kept}, and {broken}. The prediction was {predicted}."


def _show_export(path: Path) -> None:
    console.print(printable(f"  Its settings: {path}"))
    if path.suffix == ".txt" and path.exists():
        console.print(printable(f"    {path.read_text(encoding='utf-8').strip()}"))


def _why_stopped(outcome: Outcome, tuning: Tuning) -> str:
    options = tuning.options
    aim = "to run within the limits" if outcome.winner is None else f"to beat the best by {_share(options.margin)}"
    rival = ""
    if outcome.rival and outcome.chance is None:
        rival = f" The likeliest {aim} is {_brief(outcome.rival)}, with a chance of {_odds(outcome.rival_chance)}."
    elif outcome.rival and outcome.chance is not None:
        rival = (
            f" The chance for any untried layout {aim} is {_odds(outcome.chance)}. The likeliest is "
            f"{_brief(outcome.rival)}, at {_odds(outcome.rival_chance)}."
        )
    more = "`resume` takes a larger one"
    if outcome.rates and outcome.stop in _OF_A_RATE:
        return _OF_A_RATE[outcome.stop]
    return {
        "confident": f"Stopped: no layout that is left is likely to be better.{rival}",
        "exhausted": "Stopped: every layout that is likely to fit has been tried.",
        "infeasible": f"Stopped: no layout that is left is likely to fit and keep the limits.{rival}",
        "runs": f"Stopped early: max_runs={options.max_runs} is spent, and {more}.{rival}",
        "gpu_hours": f"Stopped early: another run would pass max_gpu_hours={options.max_gpu_hours}, and {more}.{rival}",
        "failures": "Stopped early: run after run failed. Mend the cause, and `resume` goes on.",
    }[outcome.stop]


def _brief(layout: Mapping[str, Any]) -> str:
    """Without the keys that are off."""
    chosen = {key: value for key, value in switched_on(layout).items() if key not in ("gpus", "global_batch")}
    return " ".join(format_overrides(chosen))


def _odds(chance: float) -> str:
    return "under 1%" if chance < 0.01 else "over 99%" if chance > 0.99 else f"{chance:.0%}"


def _share(value: float) -> str:
    return f"{100 * value:g}%"
