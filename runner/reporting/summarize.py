"""The end of a run or sweep: its tables, and the exit code that its results deserve."""

import os
from pathlib import Path

from runner.core.errors import BadInput
from runner.core.result import INFEASIBLE, SUCCESSES
from runner.core.store import RESULT_FILE
from runner.core.sweep import SWEEP_FILE, TABLE_FILE, Sweep, load_results
from runner.reporting.console import command, console, printable
from runner.reporting.estimate_table import show_estimate
from runner.reporting.node_table import show_nodes
from runner.reporting.report.write import as_an_extra, report_results
from runner.reporting.results_table import write_results_table
from runner.reporting.run_table import show_run
from runner.reporting.sweep_table import show_sweep


def summarize(folder: Path) -> int:
    found, faults = load_results(folder)
    expected = len(Sweep.open(folder).points) if (folder / SWEEP_FILE).exists() else len(found)
    if not (expected or faults):
        raise BadInput(f"{folder} holds no run or sweep. Give the folder that was `out=`.")
    results = list(found.values())
    if folder in found:
        (show_estimate if results[0].status == "estimated" else show_run)(results[0])
        console.print(f"Result: {folder / RESULT_FILE}")
        return int(results[0].status not in SUCCESSES)
    profiled = all(result.spec.get("engine", {}).get("name") == "profile" for result in results)
    if results and profiled:
        from runner.reporting.profile_table import show_profiling  # late: it needs numpy

        show_profiling(results)
    elif results:
        show_sweep(results)
        show_nodes(results)
    if results and os.access(folder, os.W_OK):
        write_results_table(folder, found)
        console.print(f"Results: {folder / TABLE_FILE}")
        if not profiled:  # it times no layout
            with as_an_extra():
                report_results(folder, found, faults, expected)
    for fault in faults:
        console.print(printable(fault), style="red")
    failed = sum(result.status not in (*SUCCESSES, *INFEASIBLE) for result in results)
    if unfinished := expected - len(results):
        console.print(f"{unfinished} of {expected} points have no result.", style="yellow")
    if (unfinished or failed) and (folder / SWEEP_FILE).exists():
        console.print(f"To run what is missing or had an accident: {command(['resume', str(folder)])}")
    return int(bool(failed or unfinished or faults))
