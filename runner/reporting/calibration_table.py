"""A calibration on the terminal: its errors, what moved, and the runs that it could not explain or use."""

import math
from collections.abc import Mapping, Sequence

from runner.calibration.calibrate import Calibrated, Outlier
from runner.estimate.constants import definitions
from runner.reporting.console import console, printable, quantity, table

MOST_LINES = 8
STRAY = 1.2
"""A constant that passes its bounds by this factor is pointed out. One whose bounds leave no room gets more."""


def skipped_lines(skipped: Mapping[str, Sequence[str]]) -> list[str]:
    lines = [
        printable(f"  {first}{f' and {len(others)} more' if others else ''}: {reason}.")
        for reason, (first, *others) in sorted(skipped.items(), key=lambda item: -len(item[1]))
    ]
    return lines[:MOST_LINES] + [f"  There are {len(lines) - MOST_LINES} more reasons."] * (len(lines) > MOST_LINES)


def show_calibration(found: Calibrated, skipped: Mapping[str, Sequence[str]]) -> None:
    count, hardware = len(found.evidence), ", ".join(found.calibration.hardware)
    console.print(printable(f"Fitted to {count} run{'s' * (count != 1)} on {hardware}"), style="bold")
    if skipped:
        console.print("\n".join(["Left out:", *skipped_lines(skipped)]))
    _show_errors(found)
    _show_constants(found)
    if outliers := found.outliers:
        console.print("\nOutliers, which the fit all but ignores. Check their rows, or run them again:", style="yellow")
        for one in outliers[:MOST_LINES]:
            console.print(printable(f"  {one.evidence.name}: {_how_far(one)}"))
        if len(outliers) > MOST_LINES:
            console.print(f"  There are {len(outliers) - MOST_LINES} more.")


def _show_errors(found: Calibrated) -> None:
    rows = table("median error", "runs", "before", "after, cross-validated", "after, on the fitted runs")
    for name, check in found.checks.items():
        after = "-" if check.after is None else f"{check.after:.1%}"
        rows.add_row(name, str(check.runs), f"{check.before:.1%}", after, f"{check.fitted:.1%}")
    if found.checks:
        console.print()
        console.print(rows)
    if any(check.after is None for check in found.checks.values()):
        console.print("Cross-validation needs runs of two layouts.", style="dim")
    if worse := [name for name, check in found.checks.items() if (check.after or 0) > check.before + 0.01]:
        console.print(
            f"These runs do not predict one another's {' or '.join(worse)} better than before. "
            "Add runs, or calibrate unlike software apart.",
            style="yellow",
        )
    runs, known, learnt = found.ooms_foreseen
    if runs:
        console.print(f"Out of memory: {runs}. Predicted not to fit: {known} before, {learnt} after.")


def _show_constants(found: Calibrated) -> None:
    rows, strayed = table("constant", "before", "after", "90% interval"), []
    for one in found.moved[:MOST_LINES]:
        factor = math.exp(1.645 * one.doubt)
        interval = f"{one.after / factor:.3g} to {one.after * factor:.3g}"
        rows.add_row(one.name, f"{one.before:.3g}", f"{one.after:.3g}", interval)
        low, high = definitions()[one.name].bounds
        room = STRAY if low < high else STRAY**3
        if not low / room <= one.after <= high * room:
            strayed.append(one.name)
    console.print()
    console.print(rows if rows.row_count else "No constant moved far.")
    if strayed and found.calibration.hardware != ("cpu",):
        console.print(
            f"Outside what sound hardware shows: {', '.join(strayed)}. The preset or the rows may not describe "
            "what ran; check their figures, such as the network's bandwidth.",
            style="yellow",
        )


def _how_far(outlier: Outlier) -> str:
    if outlier.name == "oom":
        return f"out of memory, though it is predicted to need only {outlier.ratio:.0%} of it"
    measured = outlier.evidence.run.measured[outlier.name]
    both = (quantity(outlier.name, value) for value in (measured, measured * outlier.ratio))
    return "{} is {} measured and {} predicted".format(outlier.name, *both)
