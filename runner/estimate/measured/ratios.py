"""Measured over analytic time, at any shape: as timed where it was timed, and a blend of the neighbours elsewhere."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.estimate.values import Values, any_, exp

NEAR = math.log(2.0) + 1e-9
"""A shape is inside the sampled range if no dimension is more than twice or less than half that of one timed shape."""
_MIX = np.sqrt([2, 3, 5, 7, 11, 13])
"""Folds a shape's logarithms into one number, by which equal shapes are found."""


class Sample(NamedTuple):
    features: Sequence[float]
    ratio: float
    ranks: int = 1
    """Processes that shared the device."""


class Ratios:
    def __init__(self, samples: Sequence[Sample]) -> None:
        self._ranks = sorted({sample.ranks for sample in samples})
        groups = [[sample for sample in samples if sample.ranks == ranks] for ranks in self._ranks]
        self._points = [np.log([sample.features for sample in group]) for group in groups]
        self._logs = [np.log([sample.ratio for sample in group]) for group in groups]
        self._at_one = lru_cache(maxsize=4096)(self._look_up)

    def at(self, features: Sequence[Values], ranks: Values = 1.0) -> tuple[Values, Values]:
        """The ratio, and how far it lies inside the sampled range: 1 or 0, or a blend of both between two `ranks`."""
        many = any(type(value) is np.ndarray for value in (*features, ranks))
        return (self._look_up if many else self._at_one)(tuple(features), ranks)

    def _look_up(self, features: tuple[Values, ...], ranks: Values) -> tuple[Values, Values]:
        shape = np.broadcast(*features).shape
        columns = np.stack(np.broadcast_arrays(*features), -1) if shape else np.array(features, float)
        wanted = np.log(np.maximum(columns.reshape(-1, len(features)), 1e-3))
        back: Values = slice(None)
        if len(wanted) > 1:  # thousands of layouts have a few dozen shapes
            _, first, back = np.unique(wanted @ _MIX[: len(features)], return_index=True, return_inverse=True)
            wanted = wanted[first]
        log_ratio = near = 0.0
        for weight, points, logs in zip(rank_weights(self._ranks, ranks), self._points, self._logs, strict=True):
            if any_(weight):
                blended_log, blended_near = (_shaped(column[back], shape) for column in _blend(wanted, points, logs))
                log_ratio, near = log_ratio + weight * blended_log, near + weight * blended_near
        return exp(log_ratio), near


def rank_weights(counts: Sequence[int], ranks: Values) -> list[Values]:
    """Linear in the logarithm between the counts that were timed, and level beyond them."""
    if len(counts) == 1:
        return [1.0]
    weights = (np.interp(np.log(ranks), np.log(counts), unit) for unit in np.eye(len(counts)))
    return [_shaped(weight, np.shape(ranks)) for weight in weights]


def _blend(
    wanted: NDArray[np.float64], points: NDArray[np.float64], logs: NDArray[np.float64]
) -> tuple[Values, Values]:
    """Shepard's interpolation, so steep that the many far shapes do not outweigh the few near ones."""
    apart = np.abs(wanted[:, None] - points)
    weights = (np.square(apart).sum(-1) + 1e-12) ** -3
    return weights @ logs / weights.sum(-1), 1.0 * (apart.max(-1).min(-1) <= NEAR)


def _shaped(values: Values, shape: tuple[int, ...]) -> Values:
    return values.reshape(shape) if shape else values.item()
