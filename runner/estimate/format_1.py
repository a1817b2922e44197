"""Calibrations of release 0.1, in the terms of the present cost model.

Such a file holds no runs. It does show which constants they spoke of: those that differ from that release's own. Each
of those takes the value with which the present model predicts as that release did, and not one that follows the shipped
constants, so a refit of them leaves the runs' predictions where they were. The others take the shipped values.
benchmarks/format_1_refit.py makes the data.
"""

import json
import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

FITTED = Path(__file__).parent / "data" / "format_1.json"


class Heir(NamedTuple):
    """A present constant that does the work of some of that release's."""

    name: str
    value: float
    """Where they have that release's values."""
    powers: dict[str, float]
    """It goes as each of them to this power. The first is the one that must have moved."""


class Release(NamedTuple):
    constants: dict[str, float]
    interval_scale: dict[str, float]
    heirs: list[Heir]
    """Where a constant has two that apply, the later one holds."""


@cache
def release() -> Release:
    stored = json.loads(FITTED.read_text(encoding="utf-8"))
    return Release(**stored | {"heirs": [Heir(**heir) for heir in stored["heirs"]]})


def constants(stored: Mapping[str, float]) -> dict[str, float]:
    """Those that the file speaks of."""
    # A ratio past these is refused once it is migrated, and its powers could overflow.
    ratios = {name: min(max(stored.get(name, was) / was, 1e-9), 1e9) for name, was in release().constants.items()}
    values = {
        heir.name: heir.value * math.prod(ratios[name] ** power for name, power in heir.powers.items())
        for heir in release().heirs
        if ratios[next(iter(heir.powers))] != 1
    }
    return {name: float(f"{value:.5g}") for name, value in values.items()}


def interval_scales(stored: Mapping[str, float], shipped: Mapping[str, float]) -> dict[str, float]:
    """They multiplied other sigmas, so what is kept is how much wider the runs made each."""
    known = release().interval_scale
    return {name: min(shipped[name] * (scale / known[name]), 100) for name, scale in stored.items() if name in known}
