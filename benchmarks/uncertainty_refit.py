"""What the published runs have checked, and how large each cause of error was where a run's source was left out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from published import Published, quantile
from scipy.optimize import minimize

from runner.core.workloads import WORKLOADS
from runner.estimate.checked import MODEL_KINDS, Checked, checked, choices, sizes
from runner.estimate.intervals import PRIOR_SIGMAS, Z_90, load_cause
from runner.estimate.layouts import Layouts
from runner.estimate.prior import Floats
from runner.estimate.setting import options_of, software

PRIOR_SPREAD = 0.5
"""The standard deviation of each sigma's logarithm about its prior."""
TAILS = 8.0
INSIDE = 0.9


class Miss(NamedTuple):
    """How far a run was from its prediction, with its source left out."""

    family: str
    """Its workload's `calibrated_as`."""
    weight: float
    log_error: float
    exposures: Mapping[str, float]


def extent(runs: Sequence[Published]) -> Checked:
    """Their choices and their largest sizes, with no sigmas yet."""
    chosen, largest = defaultdict(set), defaultdict(lambda: {kind: {} for kind in MODEL_KINDS})
    for one in runs:
        spec = one.run.spec
        family, framework = WORKLOADS[spec.workload].calibrated_as, software(options_of(spec), spec.workload)
        chosen[family].update(choice for alike in choices(spec, framework["framework"]) for choice in alike)
        own = largest[family][MODEL_KINDS[bool(spec.arch.experts)]]
        own |= {key: max(size, own.get(key, 1)) for key, size in sizes(spec.workload, Layouts.of(spec)).items()}
    return Checked({}, {family: sorted(names) for family, names in chosen.items()}, dict(largest))


@contextmanager
def as_if_checked(other: Checked) -> Iterator[None]:
    """Meanwhile the estimator takes that for what has been checked."""
    kept = [dict(part) for part in checked()]

    def put(parts: Sequence[Mapping[str, object]]) -> None:
        for shipped, part in zip(checked(), parts, strict=True):
            shipped.clear()
            shipped.update(part)

    put(other)
    try:
        yield
    finally:
        put(kept)


def fitted_sigmas(misses: Sequence[Miss]) -> dict[str, float]:
    """The most probable, if errors follow Student's t. A cause that no run was exposed to keeps its prior."""
    prior, exposures = np.array(list(PRIOR_SIGMAS.values())), _exposures(misses)
    weights, squares = np.array([miss.weight for miss in misses]), np.array([miss.log_error for miss in misses]) ** 2

    def surprise(log_offsets: Floats) -> tuple[float, Floats]:
        each = exposures * (prior * np.exp(log_offsets)) ** 2
        variances = each.sum(axis=1)
        scaled = squares / (TAILS * variances)
        of_runs = weights @ (np.log(variances) + (TAILS + 1) * np.log1p(scaled))
        of_priors = log_offsets @ log_offsets / PRIOR_SPREAD**2
        slopes = weights * (1 - (TAILS + 1) * scaled / (1 + scaled)) / variances
        return (of_runs + of_priors) / 2, slopes @ each + log_offsets / PRIOR_SPREAD**2

    log_offsets = minimize(surprise, np.zeros(len(prior)), jac=True).x
    return {name: float(f"{sigma:.3g}") for name, sigma in zip(PRIOR_SIGMAS, prior * np.exp(log_offsets), strict=True)}


def interval_scales(misses: Sequence[Miss], sigmas: Mapping[str, float]) -> dict[str, float]:
    """For each family of workloads, that at which INSIDE of the runs lie inside their intervals."""
    scales = {}
    for family in sorted({miss.family for miss in misses}):
        own = [miss for miss in misses if miss.family == family]
        reaches = Z_90 * (_exposures(own) @ np.array([sigmas[name] for name in PRIOR_SIGMAS]) ** 2) ** 0.5
        needed = np.abs([miss.log_error for miss in own]) / reaches
        scales[family] = round(_enough(needed, own), 3)
    return scales


def load_sigmas(
    misses: Sequence[tuple[str, Miss]], sigmas: Mapping[str, float], scales: Mapping[str, float]
) -> dict[str, float]:
    """For each kind of figure of a served load, the doubt of its own with which INSIDE of them lie inside."""
    fitted = {}
    for cause in sorted({load_cause(name) for name, _ in misses}):
        own = [miss for name, miss in misses if load_cause(name) == cause]
        of_steps = _exposures(own) @ np.array([sigmas[name] for name in PRIOR_SIGMAS]) ** 2
        needed = np.array([miss.log_error / (Z_90 * scales[miss.family]) for miss in own]) ** 2 - of_steps
        variance = _enough(needed, own)
        fitted[cause] = round(max(variance, (PRIOR_SIGMAS[cause] / 2) ** 2) ** 0.5, 3)
    return fitted


def _enough(needed: Floats, misses: Sequence[Miss]) -> float:
    """For INSIDE of new runs. That takes a higher quantile of few known ones, as in split conformal prediction."""
    weights = [miss.weight for miss in misses]
    return quantile(needed, weights, INSIDE * (1 + 1 / sum(weights)))


def _exposures(misses: Sequence[Miss]) -> Floats:
    return np.array([[miss.exposures.get(name, 0.0) for name in PRIOR_SIGMAS] for miss in misses], float)
