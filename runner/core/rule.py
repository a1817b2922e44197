"""A rule of a valid layout, written once for one RunSpec and for arrays of candidates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Rule:
    """`holds` gets a RunSpec, or a stand-in whose layout keys are arrays, so uses `&` and `|`, not `and` and `or`."""

    key: str
    """The key to change when it fails."""
    summary: str
    """The rule in a few words, for a count of dropped layouts."""
    holds: Callable[[Any], Any]
    fault: str
    """What is wrong, as a format string over the spec `s`."""
