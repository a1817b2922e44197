"""A sweep's results: the fastest first, then what did not run and why."""

from collections import Counter
from collections.abc import Sequence

from runner.comparing.ranking import RankedRun, is_ranked, of_unknown_sizes, rank
from runner.core.result import INFEASIBLE, SUCCESSES, Result
from runner.reporting.console import (
    console,
    figure,
    gibibytes,
    labels,
    outcome,
    printable,
    seconds,
    table,
)
from runner.reporting.load_table import show_loads

MOST_ROWS = 40
MOST_FINDINGS = 16


def show_sweep(results: Sequence[Result]) -> None:
    names = dict(zip(map(id, results), labels([result.overrides for result in results]), strict=True))
    loads = [result for result in results if is_ranked(result) and result.spec["workload"] == "serve"]
    if loads:
        show_loads(loads, names, MOST_ROWS)
    contests = rank(result for result in results if result.spec.get("workload") != "serve")
    for measured in (True, False):
        if alike := [contest for contest in contests if contest[0].measured == measured]:
            _show_contests(alike, names)
    if apart := of_unknown_sizes([contest[0].results[0] for contest in contests]):
        console.print(apart, style="yellow")
    for result in [result for result in results if "note" in result.method][:MOST_ROWS]:
        console.print(f"{names[id(result)]}: {printable(result.method['note'])}", style="yellow")
    others = [result for result in results if not is_ranked(result)]
    failures = [result for result in others if result.status not in (*SUCCESSES, *INFEASIBLE)]
    findings = [result for result in others if result.status in (*SUCCESSES, *INFEASIBLE)]
    for result in [*findings[:MOST_FINDINGS], *failures[:MOST_ROWS]]:
        console.print(outcome(result.status, _why(result), names[id(result)]))
    totals = ", ".join(f"{count} {status}" for status, count in Counter(result.status for result in results).items())
    console.print(f"{len(results)} points: {totals}")


def _why(result: Result) -> str:
    if result.status == "estimated":
        return f"would not fit, with {gibibytes(result.predicted['peak_memory_gib'])} of tensors predicted"
    lines = printable(result.reason or "no time was measured").splitlines()
    return " ".join(dict.fromkeys([lines[0], *(line for line in lines if line.startswith("Log"))]))


def _show_contests(contests: Sequence[Sequence[RankedRun]], names: dict[int, str]) -> None:
    first = contests[0][0]
    on_cpu, key = first.spec["device"] == "cpu", first.results[0].time_key
    title = (
        "Measured on the CPU, not on GPUs" if on_cpu else "Measured" if first.measured else "Predicted, not measured"
    )
    errors = any(one.results[0].prediction_error for contest in contests for one in contest)
    phases = {"ttft_s": "TTFT", "tpot_s": "TPOT"} if key == "latency_s" else {}
    rows = table(
        *("#", "point", "ranks" if on_cpu else "GPUs", "latency" if key == "latency_s" else "step time"),
        *("95% interval" if first.measured else "90% interval", *phases.values()),
        *(" or ".join(dict.fromkeys(contest[0].unit for contest in contests)), "speed-up", "efficiency", "memory"),
        *["prediction"] * errors,
        left=2,
    )
    each = max(MOST_ROWS // len(contests), 1)
    for contest in contests[:MOST_ROWS]:
        for one in contest[:each]:
            result = one.results[0]
            figures = result.metrics if one.measured else result.predicted
            memory = max((run.metrics or figures).get("peak_memory_gib", 0) for run in one.results)
            error = result.prediction_error.get(result.time_key)
            rows.add_row(
                f"{one.place}{'=' * one.tied}",
                names[id(result)] + (f" (x{len(one.results)})" if len(one.results) > 1 else ""),
                str(one.spec["gpus"]),
                seconds(one.time_s),
                " to ".join(map(seconds, one.interval_s or ())),
                *(seconds(figures[name]) if name in figures else "" for name in phases),
                figure(one.tokens_per_s),
                f"{one.speed_up:.2f}x",
                f"{one.efficiency:.0%}",
                gibibytes(memory) if memory else "",
                *["" if error is None else f"{error:+.1%}"] * errors,
            )
        rows.add_section()
    console.print(title, style="bold")
    console.print(rows)
    if any(one.tied for contest in contests for one in contest[:each]):
        console.print("= tied: the intervals overlap.", style="dim")
    if hidden := sum(map(len, contests)) - rows.row_count:
        console.print(f"{hidden} more are in the table of results.", style="dim")
