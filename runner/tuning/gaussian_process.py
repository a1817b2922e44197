"""A Gaussian belief about one figure of many layouts, which each run narrows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr

from runner.estimate.prior import Floats

TRUST_RUNS = 6
"""The stated variances count as so many runs that bore them out."""
MOST_SURPRISE = 9.0
"""In squared standard deviations. One freak run says little of the others."""


def density(standard: Any) -> Floats:
    return np.asarray(np.exp(-(standard**2) / 2) / math.sqrt(2 * math.pi))


@dataclass(frozen=True)
class KernelScales:
    """What the cost model misses, as standard deviations of a figure's logarithm."""

    each_key: float
    """Shared by the layouts that have one value of a key, and by half with those that have twice or half of it."""
    each_layout: float
    """Of one layout alone."""


class GaussianProcess:
    """A Gaussian process over layouts, for the logarithm of a figure.

    `features` has a row for each layout and a column for each unknown that they share, scaled to its sigma.
    """

    def __init__(self, mean: Floats, features: Floats, layouts: Mapping[str, Any], scales: KernelScales) -> None:
        self.mean, self._features, self._scales = mean, features, scales
        self._keys = [column for column in layouts.values() if len(np.unique(column)) > 1]
        self._learnt, self._surprises = np.empty((len(mean), 0)), list[float]()
        self.variance = (features**2).sum(axis=1) + len(self._keys) * scales.each_key**2 + scales.each_layout**2

    def covariance(self, position: int) -> Floats:
        """Of each layout with this one."""
        shared = self._features @ self._features[position] - self._learnt @ self._learnt[position]
        for column in self._keys:
            shared += self._scales.each_key**2 * _likeness(column, column[position])
        shared[position] += self._scales.each_layout**2
        return np.asarray(shared)

    def observe(self, position: int, value: float, noise: float) -> None:
        miss, total = value - self.mean[position], self.variance[position] + noise**2
        self._surprises.append(min(miss**2 / total, MOST_SURPRISE))
        self._update(position, miss / total, 1 / total)

    @property
    def variance_inflation(self) -> float:
        """What variances are multiplied by where runs have missed by more than they should, as in Student's process.

        The first run does not count: it only tells the level.
        """
        surprises = self._surprises[1:]
        return max((TRUST_RUNS + sum(surprises)) / (TRUST_RUNS + len(surprises)), 1.0)

    def bound(self, position: int, limit: float, *, above: bool) -> None:
        """Learns only on which side of a limit the figure lies, and keeps the Gaussian with the same two moments."""
        sign, deviation = 1 if above else -1, math.sqrt(self.variance[position])
        standard = sign * (self.mean[position] - limit) / deviation
        hazard = float(density(standard) / ndtr(standard)) if standard > -30 else -standard
        self._update(position, sign * hazard / deviation, min(hazard * (hazard + standard), 0.99) / deviation**2)

    def chance_below(self, limit: float) -> Floats:
        return np.asarray(ndtr((limit - self.mean) / np.sqrt(self.variance)))

    def _update(self, position: int, shift: float, narrowing: float) -> None:
        covariance = self.covariance(position)
        self.mean = self.mean + shift * covariance
        self.variance = np.maximum(self.variance - narrowing * covariance**2, 1e-10)
        self._learnt = np.column_stack([self._learnt, math.sqrt(narrowing) * covariance])


def _likeness(column: Any, value: Any) -> Any:
    if column.dtype.kind in "iu" and column.min() > 0:
        return np.minimum(column, value) / np.maximum(column, value)
    return column == value
