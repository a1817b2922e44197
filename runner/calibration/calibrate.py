"""A calibration from a user's runs, with how well it predicts runs that it has not seen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from runner.core.metrics import METRICS
from runner.core.workloads import WORKLOADS
from runner.estimate.constants import MEMORY_SCALES, Calibration, definitions
from runner.estimate.fit import Fit, Observation, Posterior
from runner.estimate.prior import Floats, Prior
from runner.estimate.residuals import OOM, OOM_LOAD, PEAK
from runner.estimate.setting import interval_scale
from runner.estimate.values import Values

FOLDS, MANY_RUNS = 10, 300
"""Many runs are cut into fewer folds, which tell the same sooner."""
FEWEST_FOR_INTERVALS = 10
OUTLIER_SIGMAS, LEAST_OUTLIER = 4.0, 1.2
"""An outlier is off by so many times its sigma, and by this factor."""


class Check(NamedTuple):
    runs: int
    before: float
    after: float | None
    """Median errors, the second of each run under a fit without it or its repeats. One layout alone has none."""
    fitted: float


class Outlier(NamedTuple):
    observation: Observation
    name: str
    ratio: float
    """Predicted over measured. For `oom`, the share of its memory that the run is still predicted to need."""


class Moved(NamedTuple):
    name: str
    before: float
    after: float
    sigma: float
    """The posterior's standard deviation of its logarithm."""


@dataclass(frozen=True)
class Calibrated:
    observations: Sequence[Observation]
    fit: Fit
    posterior: Posterior

    @cached_property
    def calibration(self) -> Calibration:
        fitted = stamped(self.posterior.calibration, self.observations)
        return fitted.model_copy(update={"interval_scale": fitted.interval_scale | self._interval_scales()})

    @cached_property
    def checks(self) -> dict[str, Check]:
        """For each kind of measurement."""
        fit, unseen, checks = self.fit, self._unseen_errors, {}
        for name in METRICS:
            if (rows := fit.names == name).any():
                after = _median_error(unseen[rows]) if len(set(fit.layouts[rows])) > 1 else None
                before, fitted = _median_error(fit.errors_before[rows]), _median_error(self.posterior.errors[rows])
                checks[name] = Check(int(rows.sum()), before, after, fitted)
        return checks

    @property
    def ooms_foreseen(self) -> tuple[int, int, int]:
        """Runs that were out of memory, and how many of them were predicted not to fit before and after."""
        rows, limit = self.fit.names == OOM, -math.log(OOM_LOAD)
        before, after = (
            int((errors[rows] > limit).sum()) for errors in (self.fit.errors_before, self.posterior.errors)
        )
        return int(rows.sum()), before, after

    @property
    def outliers(self) -> list[Outlier]:
        """The worst first."""
        errors, names = self.posterior.errors, self.fit.names
        far = abs(errors) > np.maximum(OUTLIER_SIGMAS * self.posterior.residual_sigmas, math.log(LEAST_OUTLIER))
        ratios = np.exp(errors) * np.where(names == OOM, OOM_LOAD, 1)
        order = [index for index in np.argsort(-abs(errors)) if far[index]]
        return [Outlier(self.observations[self.fit.runs[i]], str(names[i]), float(ratios[i])) for i in order]

    @property
    def moved(self) -> list[Moved]:
        """The constants that moved by a third of their prior's spread or more, the furthest first."""
        posterior, names = self.posterior, list(definitions())
        sizes, sigmas = abs(posterior.log_offsets / posterior.prior.spreads), np.sqrt(np.diag(posterior.covariance))
        before, after = posterior.prior.base.constants, self.calibration.constants
        order = [index for index in np.argsort(-sizes) if sizes[index] > 1 / 3]
        return [Moved(names[i], before[names[i]], after[names[i]], float(sigmas[i])) for i in order]

    def _interval_scales(self) -> dict[str, float]:
        """So that 90% of unseen runs lie inside: of each workload's time, and of memory."""
        fit, base = self.fit, self.fit.prior.base
        scales: dict[str, float] = {}
        workloads = np.array([observation.run.spec.workload for observation in self.observations])[fit.runs]
        for workload in dict.fromkeys(kind.calibrated_as for kind in WORKLOADS.values()):
            alike = [name for name, kind in WORKLOADS.items() if kind.calibrated_as == workload]
            rows = np.isin(workloads, alike) & (fit.names == WORKLOADS[workload].time_metric)
            scales |= self._rescaled({workload: interval_scale(base, workload)}, rows)
        return scales | self._rescaled(dict(zip(MEMORY_SCALES, base.memory_scales, strict=True)), fit.names == PEAK)

    def _rescaled(self, scales: dict[str, float], rows: Values) -> dict[str, float]:
        """By the measurements that a mask keeps. Too few of them change nothing."""
        if len(set(self.fit.layouts[rows])) < FEWEST_FOR_INTERVALS:
            return {}
        errors, (below, above) = self._unseen_errors[rows], self.fit.reach[:, rows]
        factor = cautious(float(np.quantile(np.maximum(errors / below, -errors / above), 0.9)))
        return {name: round(min(scale * factor, 100), 3) for name, scale in scales.items()}

    @cached_property
    def _unseen_errors(self) -> Floats:
        count = FOLDS if len(self.observations) <= MANY_RUNS else FOLDS // 3
        folds, errors = self.fit.layouts % count, np.empty(len(self.fit.layouts))
        for fold in np.unique(folds):
            errors[folds == fold] = self.fit.posterior(folds != fold).errors[folds == fold]
        return errors


def calibrate(observations: Sequence[Observation], base: Calibration) -> Calibrated:
    """The runs are all of CPUs or all of GPUs."""
    hardware = observations[0].run.spec.hardware
    prior = Prior.around(base, cpu=hardware is not None and hardware.vendor == "cpu", runs=len(observations))
    fit = Fit(observations, prior.of_one_site())
    return Calibrated(observations, fit, fit.posterior())


def cautious(factor: float) -> float:
    """What runs show an interval to need. It widens in full and narrows part way, as other work will be less alike."""
    return max(factor, math.hypot(1, factor) / math.sqrt(2))


def stamped(calibration: Calibration, observations: Sequence[Observation]) -> Calibration:
    """For the hardware of these runs, and no other."""
    names, profiled = hardware_of(observations), any(observation.run.spec.profile for observation in observations)
    return Calibration(
        **calibration.model_dump() | {"hardware": names, "runs": len(observations), "profiled": profiled}
    )


def hardware_of(observations: Sequence[Observation]) -> list[str]:
    return sorted({observation.run.spec.hardware.name for observation in observations if observation.run.spec.hardware})


def _median_error(errors: Floats) -> float:
    return float(np.median(abs(np.expm1(errors))))
