"""The names under which `tuning` takes the fitter."""

from runner.estimate.fit import Fit, Observation, Posterior
from runner.estimate.fit import part_sigmas as part_doubts

__all__ = ["Fit", "Observation", "Posterior", "part_doubts"]
