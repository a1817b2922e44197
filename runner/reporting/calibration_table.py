"""A calibration on the terminal: its errors, what moved, and the runs that it could not explain or use."""

import math
from collections.abc import Mapping, Sequence

from runner.calibration.calibrate import Calibrated, Moved, Outlier
from runner.estimate.constants import definitions
from runner.reporting.console import console, printable, quantity
from runner.reporting.table import Column, Table

MOST_LINES = 8
STRAY = 1.2
"""A constant that passes its bounds by this factor is pointed out. One whose bounds leave no room gets more."""


def skipped_lines(skipped: Mapping[str, Sequence[str]]) -> list[str]:
    lines = [
        printable(f"  {first}{f' and {len(others)} more' if others else ''}: {reason}.")
        for reason, (first, *others) in sorted(skipped.items(), key=lambda item: -len(item[1]))
    ]
    return lines[:MOST_LINES] + [f"  There are {len(lines) - MOST_LINES} more reasons."] * (len(lines) > MOST_LINES)


def show_calibration(fitted: Calibrated, skipped: Mapping[str, Sequence[str]]) -> None:
    count, hardware = len(fitted.observations), ", ".join(fitted.calibration.hardware)
    console.print(printable(f"Fitted to {count} run{'s' * (count != 1)} on {hardware}"), style="bold")
    if skipped:
        console.print("\n".join(["Left out:", *skipped_lines(skipped)]))
    _show_errors(fitted)
    _show_constants(fitted)
    if outliers := fitted.outliers:
        console.print("\nOutliers, which the fit all but ignores. Check their rows, or run them again:", style="yellow")
        for outlier in outliers[:MOST_LINES]:
            console.print(printable(f"  {outlier.observation.name}: {_how_far(outlier)}"))
        if len(outliers) > MOST_LINES:
            console.print(f"  There are {len(outliers) - MOST_LINES} more.")


def _show_errors(fitted: Calibrated) -> None:
    checks = fitted.checks
    columns: list[Column[str]] = [
        Column("median error", str, left=True),
        Column("runs", lambda name: checks[name].runs),
        Column("before", lambda name: f"{checks[name].before:.1%}"),
        Column("after, cross-validated", lambda name: "-" if (after := checks[name].after) is None else f"{after:.1%}"),
        Column("after, on the fitted runs", lambda name: f"{checks[name].fitted:.1%}"),
    ]
    if checks:
        console.print()
        Table(columns, list(checks)).show()
    if any(check.after is None for check in fitted.checks.values()):
        console.print("Cross-validation needs runs of two layouts.", style="dim")
    if worse := [name for name, check in fitted.checks.items() if (check.after or 0) > check.before + 0.01]:
        console.print(
            f"These runs do not predict one another's {' or '.join(worse)} better than before. "
            "Add runs, or use one calibration file for each framework.",
            style="yellow",
        )
    runs, known, learnt = fitted.ooms_foreseen
    if runs:
        console.print(f"Out of memory: {runs}. Predicted not to fit: {known} before, {learnt} after.")


def _show_constants(fitted: Calibrated) -> None:
    columns: list[Column[Moved]] = [
        Column("constant", lambda constant: constant.name, left=True),
        Column("before", lambda constant: constant.before, "{:.3g}".format),
        Column("after", lambda constant: constant.after, "{:.3g}".format),
        Column("90% interval", _interval),
    ]
    moved = fitted.moved[:MOST_LINES]
    console.print()
    console.print(Table(columns, moved).for_terminal() if moved else "No constant moved far.")
    strayed = [constant.name for constant in moved if _has_strayed(constant)]
    if strayed and fitted.calibration.hardware != ("cpu",):
        console.print(
            f"Outside what sound hardware shows: {', '.join(strayed)}. The preset or the rows may not describe "
            "what ran; check their figures, such as the network's bandwidth.",
            style="yellow",
        )


def _interval(constant: Moved) -> str:
    _, _, after, sigma = constant
    factor = math.exp(1.645 * sigma)
    return f"{after / factor:.3g} to {after * factor:.3g}"


def _has_strayed(constant: Moved) -> bool:
    low, high = definitions()[constant.name].bounds
    room = STRAY if low < high else STRAY**3
    return not low / room <= constant.after <= high * room


def _how_far(outlier: Outlier) -> str:
    if outlier.name == "oom":
        return f"out of memory, though it is predicted to need only {outlier.ratio:.0%} of it"
    measured = outlier.observation.run.measured[outlier.name]
    both = (quantity(outlier.name, value) for value in (measured, measured * outlier.ratio))
    return "{} is {} measured and {} predicted".format(outlier.name, *both)
