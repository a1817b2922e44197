"""What is believed of the constants before a user's runs: near the shipped values, and now and then far off."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from runner.estimate.constants import Calibration, Constants, definitions

Floats = NDArray[np.float64]
TAILS = 4.0
"""Student's degrees of freedom. Heavy tails put a wrong figure of a preset on one constant, not a little on each."""
GAUSSIAN_TAILS = 1e6
"""For constants that are to hold on any cluster, where no one cluster's fault may carry a constant far."""
REACH = 2.5
"""The factor by which a constant may pass its physical bounds, since the preset that it multiplies may be wrong."""
MOST_SLOWDOWN = 10.0
"""What several runs that agree can show. Further off, it is their unit that is wrong."""
CPU_SLACK, CPU_REACH, CPU_SLOWDOWN_SIGMA = 2.5, 50.0, 0.7
"""The shipped values were fitted to GPUs, and a CPU's own figures are guesses."""
OF_ALL_GPUS = ("ample_watts_per_tflops", "power_exponent")
"""They keep to their bounds. One is the other's exponent, so past those the two would explain any slow run."""
SITE_SPREADS = {
    **dict.fromkeys(("link_speed", "network_efficiency"), 0.3),
    "slowdown": 0.08,
    "attention_speed": 0.15,
    "attention_backward_efficiency": 0.2,
    "narrow_efficiency": 0.1,
}
"""A site's pace, its fabric, and its attention and fp8 kernels vary more than the mean of all sites is in doubt."""


@dataclass(frozen=True)
class Prior:
    """A log offset is the logarithm of a constant over its value in `base`. Arrays follow `definitions()`."""

    base: Calibration
    spreads: Floats
    least: Floats
    most: Floats
    tails: float = TAILS

    @classmethod
    def around(cls, base: Calibration, *, cpu: bool, runs: int = 1, slowdown_sigma: float = 0.0) -> Self:
        """`slowdown_sigma` is for runs whose level is taken as it comes, however far from the prediction."""
        known = definitions()
        spreads = np.array([constant.spread for constant in known.values()]) * (CPU_SLACK if cpu else 1)
        reach = np.full(len(known), CPU_REACH if cpu else REACH)
        reach[[list(known).index(name) for name in OF_ALL_GPUS]] = 1.0
        position = list(known).index("slowdown")
        reach[position] = min(REACH * runs, MOST_SLOWDOWN)
        if sigma := max(slowdown_sigma, cpu * CPU_SLOWDOWN_SIGMA):
            spreads[position], reach[position] = sigma, np.inf
        return cls._within(base, spreads, reach)

    @classmethod
    def bounded(cls, base: Calibration, free: Collection[str] | None = None) -> Self:
        """Inside the physical bounds, and Gaussian. Only those in `free` move."""
        prior = cls._within(base, np.array([constant.spread for constant in definitions().values()]), 1.0)
        movable = np.array([free is None or name in free for name in definitions()])
        return cls(base, prior.spreads, prior.least * movable, prior.most * movable, GAUSSIAN_TAILS)

    @classmethod
    def _within(cls, base: Calibration, spreads: Floats, reach: Floats | float) -> Self:
        known = definitions()
        low, high = np.array([constant.bounds for constant in known.values()]).T
        least, most = np.array([constant.extremes for constant in known.values()]).T
        start = np.array([base.constants[name] for name in known])
        least, most = np.maximum(low / reach, least * 1.01), np.minimum(high * reach, most / 1.01)
        return cls(base, spreads, np.minimum(np.log(least / start), 0), np.maximum(np.log(most / start), 0))

    def of_one_site(self) -> Self:
        least_spreads = [SITE_SPREADS.get(name, 0.0) for name in definitions()]
        return replace(self, spreads=np.maximum(self.spreads, least_spreads))

    def constants(self, log_offsets: Floats) -> Constants:
        """For `cost.evaluate`, which then gives a row for each row of `log_offsets`."""
        factors = np.exp(log_offsets)
        return Constants(**{name: self.base.constants[name] * factors[:, [i]] for i, name in enumerate(definitions())})

    def calibration(self, log_offsets: Floats) -> Calibration:
        values = {
            name: float(f"{self.base.constants[name] * factor:.5g}")
            for name, factor in zip(definitions(), np.exp(log_offsets), strict=True)
        }
        return Calibration(**self.base.model_dump() | {"constants": values})


def nudged(log_offsets: Floats, step: float) -> Floats:
    """The log offsets as they are, then with each constant in turn a step further: the rows that give slopes."""
    return np.vstack([log_offsets, log_offsets + step * np.eye(len(log_offsets))])
