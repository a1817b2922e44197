"""What is believed of the constants before a user's runs: near the shipped values, and now and then far off."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from runner.estimate.constants import Calibration, Constants, definitions
from runner.estimate.fit import Floats

TAILS = 4.0
"""Student's degrees of freedom. Heavy tails put a wrong figure of a preset on one constant, not a little on each."""
REACH = 2.5
"""The factor by which a constant may pass its physical bounds, since the preset that it multiplies may be wrong."""
MOST_SLOWDOWN = 10.0
"""What several runs that agree can show. Further off, it is their unit that is wrong."""
CPU_SLACK, CPU_REACH, CPU_SLOWDOWN_DOUBT = 2.5, 50.0, 0.7
"""The shipped values were fitted to GPUs, and a CPU's own figures are guesses."""


@dataclass(frozen=True)
class Prior:
    """A move is the logarithm of a constant over its value in `base`. Arrays follow the order of `definitions()`."""

    base: Calibration
    spreads: Floats
    least: Floats
    most: Floats

    @classmethod
    def around(cls, base: Calibration, *, cpu: bool, runs: int = 1, slowdown_doubt: float = 0.0) -> Self:
        """`slowdown_doubt` is for runs whose level is taken as it comes, however far from the prediction."""
        known = definitions()
        spreads = np.array([one.spread for one in known.values()]) * (CPU_SLACK if cpu else 1)
        reach = np.full(len(known), CPU_REACH if cpu else REACH)
        position = list(known).index("slowdown")
        reach[position] = min(REACH * runs, MOST_SLOWDOWN)
        if doubt := max(slowdown_doubt, cpu * CPU_SLOWDOWN_DOUBT):
            spreads[position], reach[position] = doubt, np.inf
        low, high = np.array([one.bounds for one in known.values()]).T
        least, most = np.array([one.extremes for one in known.values()]).T
        start = np.array([base.constants[name] for name in known])
        least, most = np.maximum(low / reach, least * 1.01), np.minimum(high * reach, most / 1.01)
        return cls(base, spreads, np.minimum(np.log(least / start), 0), np.maximum(np.log(most / start), 0))

    def constants(self, moves: Floats) -> Constants:
        """For `cost.evaluate`, which then gives a row for each row of `moves`."""
        factors = np.exp(moves)
        return Constants(**{name: self.base.constants[name] * factors[:, [i]] for i, name in enumerate(definitions())})

    def calibration(self, moves: Floats) -> Calibration:
        values = {
            name: float(f"{self.base.constants[name] * factor:.5g}")
            for name, factor in zip(definitions(), np.exp(moves), strict=True)
        }
        return Calibration(**self.base.model_dump() | {"constants": values})


def nudged(moves: Floats, step: float) -> Floats:
    """The moves as they are, then with each constant in turn a step further: the rows that give slopes."""
    return np.vstack([moves, moves + step * np.eye(len(moves))])
