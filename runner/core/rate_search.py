"""Which rate to measure next, in a search for the highest that keeps the limits. Workers import this."""

import math
from collections.abc import Sequence

LOWEST_RATE, HIGHEST_RATE = 0.001, 1e6
"""What `rate=` takes, in requests a second."""
FIRST_STEP = 1.2
"""From the predicted rate. Each further step the same way is the square of the last, up to LONGEST_STEP."""
LONGEST_STEP = 4.0
FEWEST_FAILURES = 5
"""So many loads that all fail have come down by a factor of 50, and the limits are then out of reach."""

Verdicts = Sequence[Sequence[float]]
"""Each measured rate, with whether it kept the limits."""


def bracket(verdicts: Verdicts) -> tuple[float, float]:
    """The highest rate that passed below every failure, or 0; and the lowest that failed, or infinity."""
    failed = min((rate for rate, kept in verdicts if not kept), default=math.inf)
    return max((rate for rate, kept in verdicts if kept and rate < failed), default=0.0), failed


def next_rate(verdicts: Verdicts, margin: float) -> float | None:
    """None once the bracket is within the margin, or no rate is likely to pass."""
    passed, failed = bracket(verdicts)
    step = min(FIRST_STEP ** (2 ** min(len(verdicts) - 1, 4)), LONGEST_STEP)
    if not passed:
        return rounded(failed / step) if len(verdicts) < FEWEST_FAILURES else None
    if failed == math.inf:
        return rounded(passed * step)
    middle = rounded(math.sqrt(passed * failed))
    return middle if failed > passed * (1 + margin) and passed < middle < failed else None


def rounded(rate: float) -> float:
    """To three digits, within what `rate=` takes."""
    return min(max(float(f"{rate:.3g}"), LOWEST_RATE), HIGHEST_RATE)


def rounded_down(rate: float) -> float:
    """The same, and never above a rate that is known to be kept."""
    unit = 10.0 ** (math.floor(math.log10(rate)) - 2)
    return rounded(math.floor(rate / unit + 1e-9) * unit)
