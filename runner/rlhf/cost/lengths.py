"""How long the answers of an iteration are."""

from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

STRETCHES = 8
QUANTILES = 256


class Stretch(NamedTuple):
    """Some consecutive decoding steps."""

    start: float
    """Tokens that an answer has at its start."""
    steps: float
    unfinished: float
    """The mean share of the answers that still run."""


class Lengths(NamedTuple):
    longest: int
    stretches: tuple[Stretch, ...]


@lru_cache(maxsize=64)
def lengths(mean: int, most: int, spread: float, count: int) -> Lengths:
    """Of `count` answers that are log-normal and cut off at `most`, with this mean after the cut."""
    if not spread or mean in (1, most) or count == 1:
        return Lengths(mean, (Stretch(0.0, mean - 1.0, 1.0),))
    normal = NormalDist()
    shape = np.exp(spread * np.array([normal.inv_cdf((step + 0.5) / QUANTILES) for step in range(QUANTILES)]))
    low, high = 0.0, most / shape[0]
    for _ in range(60):
        median = (low + high) / 2
        low, high = (median, high) if np.clip(median * shape, 1, most).mean() < mean else (low, median)
    # Blom's estimate of the largest of so many normal draws.
    longest = round(min(max(median * np.exp(spread * normal.inv_cdf((count - 0.375) / (count + 0.25))), mean), most))
    answers, edges = np.clip(median * shape, 1, longest), np.linspace(1, longest, STRETCHES + 1)
    steps = (longest - 1) / STRETCHES
    unfinished = np.clip(answers - edges[:-1, None], 0, steps).mean(axis=1) / steps
    return Lengths(
        longest, tuple(Stretch(edge - 1, steps, share) for edge, share in zip(edges, unfinished, strict=False))
    )
