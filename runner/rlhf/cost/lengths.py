"""How long the answers of an iteration are."""

from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from runner.estimate.values import Values

STRETCHES = 8
QUANTILES = 256


class Stretch(NamedTuple):
    """Some consecutive decoding steps."""

    start: float
    """Tokens that an answer has at its start."""
    steps: float
    unfinished: float
    """The mean share of the answers that still run."""
    covariance: float = 0.0
    """Of one answer's share of these steps with its length, over the standard deviation of that length."""


class Lengths(NamedTuple):
    longest: int
    stretches: tuple[Stretch, ...]
    variance: float = 0.0
    longest_share: float = 1.0
    """Of the answers, those that are as long as the longest."""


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
    longest = round(min(max(median * np.exp(spread * largest_of(count)), mean), most))
    answers, edges = np.clip(median * shape, 1, longest), np.linspace(1, longest, STRETCHES + 1)
    steps = (longest - 1) / STRETCHES
    shares = np.clip(answers - edges[:-1, None], 0, steps) / steps
    covariances = shares @ (answers - answers.mean()) / QUANTILES / max(answers.std(), 1e-9)
    columns = zip(edges.tolist(), shares.mean(axis=1).tolist(), covariances.tolist(), strict=False)
    stretches = tuple(Stretch(edge - 1, steps, *rest) for edge, *rest in columns)
    return Lengths(longest, stretches, float(answers.var()), float((answers == longest).mean()))


def largest_of(count: Values) -> Values:
    """Blom's estimate of the largest of so many standard normal draws."""
    return np.vectorize(NormalDist().inv_cdf)((count - 0.375) / (count + 0.25))[()]


def running(stretch: Stretch, answers: Values, lead: Values) -> Values:
    """Of a replica's answers, where their total length is `lead` standard deviations above that of the mean replica."""
    return np.clip(answers * stretch.unfinished + lead * answers**0.5 * stretch.covariance, 1.0, answers)
