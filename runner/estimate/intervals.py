"""The uncertainty of a time. Its causes are independent, and a job is exposed to each by so much."""

import math
import tomllib
from collections.abc import Mapping
from pathlib import Path

from runner.core.workloads import WORKLOADS
from runner.estimate.checked import checked, doublings
from runner.estimate.layouts import Layouts
from runner.estimate.rates import OTHER_ARCHITECTURE, SAME_ARCHITECTURE
from runner.estimate.setting import Setting
from runner.estimate.values import Values, exp, maximum
from runner.estimate.workloads.costs import QUEUE, Costs

Z_90 = 1.645
_CAUSES = tomllib.loads((Path(__file__).parent / "data" / "uncertainty.toml").read_text(encoding="utf-8"))
PRIOR_SIGMAS: dict[str, float] = {name: cause["prior"] for name, cause in _CAUSES.items()}
_CAUSE_OF_PART = {
    **dict.fromkeys(("compute", "prefill", "decode", "bubble"), "kernels"),
    **dict.fromkeys(("tp", "sp"), "link"),
    **dict.fromkeys(("cp", "ep", "pp", "dp"), "network"),
    **dict.fromkeys(("optimizer", "stragglers", "host", "offload"), "host"),
    QUEUE: "queue",
}
PART_SIGMA = {part: PRIOR_SIGMAS[cause] for part, cause in _CAUSE_OF_PART.items()}
CHANGE_SIGMA = 0.27
"""Of the ratio of the times of two layouts that differ in the whole step. Its variance shrinks with the share in which
they differ. benchmarks/explain_gains.py gives the coverage."""


def exposures(
    setting: Setting, layouts: Layouts, breakdown_s: Mapping[str, Values], profiled_share: Values = None
) -> dict[str, Values]:
    """What the variance of each cause is multiplied by.

    Doubt about the device's own speed holds only for the share of the time that no profile has sampled.
    """
    device, decodes = setting.device, WORKLOADS[setting.workload].has("decoding")
    sampled = 0.0 if profiled_share is None else profiled_share
    unsampled, time_s = (1 - sampled) ** 2, sum(breakdown_s.values())
    parts_s2: dict[str, Values] = {}
    for part, seconds in breakdown_s.items():
        cause = _CAUSE_OF_PART[part]
        parts_s2[cause] = parts_s2.get(cause, 0.0) + seconds * seconds
    if profiled_share is not None and "compute" in breakdown_s:
        parts_s2["kernels"] = parts_s2["kernels"] - (sampled * breakdown_s["compute"]) ** 2
    lacking = maximum(1 - device.watts_per_tflops / setting.constants.ample_watts_per_tflops, 0.0)
    time_s2 = time_s * time_s
    return {
        "common": 1.0,
        "throttle": lacking * lacking * unsampled,
        "low_precision": (device.weight_bytes < device.value_bytes) * unsampled,
        "same_architecture": (device.borrowed == SAME_ARCHITECTURE) * unsampled,
        "other_architecture": (device.borrowed == OTHER_ARCHITECTURE) * unsampled,
        "cpu": device.cpu * unsampled,
        "profiled_cpu": device.cpu * sampled * sampled,
        "experts": setting.shape.experts > 0,
        "unknown_server" if decodes else "unknown_trainer": 1 - setting.framework.known,
        "guess": setting.guesses,
        "unchecked": setting.unchecked.count * unsampled,
        "unchecked_block": setting.shape.unchecked,
        "doubling": doublings(setting, layouts) ** 2,
        **{cause: part_s2 / time_s2 for cause, part_s2 in parts_s2.items()},
    }


def sigma(
    setting: Setting, layouts: Layouts, breakdown_s: Mapping[str, Values], profiled_share: Values = None
) -> Values:
    """The standard deviation of the logarithm of a time with these parts, before the calibration's scale."""
    fitted = checked().sigmas
    exposed = exposures(setting, layouts, breakdown_s, profiled_share).items()
    return sum([fitted.get(cause, PRIOR_SIGMAS[cause]) ** 2 * exposure for cause, exposure in exposed]) ** 0.5


def ratio_interval(
    setting: Setting, before_s: Mapping[str, float], after_s: Mapping[str, float]
) -> tuple[float, float]:
    """Of the time of one layout over that of another of the same job, from their parts. 90% should lie inside.

    What is wrong in both cancels. So a part's doubt counts by how far its share of the time moves.
    """
    total_s, after_total_s = sum(before_s.values()), sum(after_s.values())
    ratio = after_total_s / total_s
    moves = {part: after_s[part] / after_total_s - before_s[part] / total_s for part in before_s}
    of_parts = math.hypot(*(PART_SIGMA[part] * move for part, move in moves.items()))
    changed_share = sum(abs(after_s[part] - before_s[part]) for part in before_s) / max(total_s, after_total_s)
    of_change = CHANGE_SIGMA * math.sqrt(changed_share)
    factor = math.exp(Z_90 * math.hypot(setting.interval_scale * of_parts, of_change))
    return ratio / factor, ratio * factor


def part_factor(setting: Setting, low_s: float, time_s: float, part: str) -> float:
    """How many times its prediction one part of a step may take, with 90% of runs below."""
    return math.exp(math.hypot(math.log(time_s / low_s), Z_90 * setting.interval_scale * PART_SIGMA.get(part, 0.0)))


def load_sigma(figure: str) -> float:
    """What a served load's time has besides the doubt about its steps: how requests meet is not known exactly."""
    cause = load_cause(figure)
    return checked().sigmas.get(cause, PRIOR_SIGMAS[cause])


def load_cause(figure: str) -> str:
    return (
        f"load_{'ttft' if figure.startswith('ttft') else 'tpot'}{'_tail' * figure.endswith(('p99_s', 'percentile_s'))}"
    )


def interval(setting: Setting, layouts: Layouts, costs: Costs, profiled_share: Values = None) -> tuple[Values, Values]:
    """90% of runs should lie inside."""
    if costs.interval_s is not None:
        return costs.interval_s[0], costs.interval_s[1]

    def around(breakdown_s: Mapping[str, Values]) -> tuple[Values, Values]:
        time_s, of_parts = sum(breakdown_s.values()), sigma(setting, layouts, breakdown_s, profiled_share)
        factor = exp(Z_90 * setting.interval_scale * of_parts)
        return time_s / factor, time_s * factor

    low_s, high_s = around(costs.breakdown_s)
    return low_s, high_s if costs.slower_s is None else maximum(high_s, around(costs.slower_s)[1])
