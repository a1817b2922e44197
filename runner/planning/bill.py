"""What a layout's speed comes to over the whole work: GPU-hours, days and cost."""

import math
from typing import NamedTuple

from runner.core.examples import Epoch
from runner.core.workloads import WORKLOADS
from runner.estimate.values import Values
from runner.planning.space import SearchSpace

HOUR_S = 3600


class Bill(NamedTuple):
    gpu_hours: Values
    days: Values = None
    """Only of work that has an end."""
    cost: Values = None


class Checkpoints(NamedTuple):
    failure_s: float
    """The mean time between the job's failures."""
    interval_s: float
    """Of work between two checkpoints."""
    stretch: float
    """The expected wall time over that of the steps alone."""


def tokens_of(space: SearchSpace) -> float:
    epoch = Epoch.of(space.spec)
    return space.options.total_tokens or (epoch.tokens if epoch else 1e6 if space.in_flight_key else 1e9)


def bill(space: SearchSpace, gpus: Values, gpu_s_per_token: Values) -> Bill:
    """Of one layout or many. Those that train all have the space's GPUs."""
    saving, price = checkpoints(space), space.options.price_per_gpu_hour
    gpu_hours = gpu_s_per_token * tokens_of(space) / HOUR_S * (saving.stretch if saving else 1.0)
    return Bill(gpu_hours, gpu_hours / gpus / 24 if _has_an_end(space) else None, price and price * gpu_hours)


def checkpoints(space: SearchSpace) -> Checkpoints | None:
    """None unless it trains to an end. They are as far apart as is best.

    From Daly, "A higher order estimate of the optimum checkpoint interval for restart dumps" (2006).
    The interval's first term is Young's (1974).
    """
    if not (_has_an_end(space) and WORKLOADS[space.spec.workload].has("backward")):
        return None
    options = space.options
    failure_s, save_s = options.gpu_mtbf_hours * HOUR_S / space.fixed["gpus"], options.checkpoint_s
    interval_s, share = failure_s, save_s / (2 * failure_s)
    if share < 1:
        interval_s = math.sqrt(2 * save_s * failure_s) * (1 + math.sqrt(share) / 3 + share / 9) - save_s
    each = failure_s * math.expm1(min((interval_s + save_s) / failure_s, 100)) / interval_s if save_s else 1.0
    return Checkpoints(failure_s, interval_s, math.exp(min(options.restart_s / failure_s, 100)) * each)


def failure_words(space: SearchSpace) -> list[str]:
    if not (saving := checkpoints(space)):
        return []
    options = space.options
    return [
        f"Days and GPU-hours include {saving.stretch - 1:.1%} for a failure every "
        f"{saving.failure_s / HOUR_S:,.1f} hours and a checkpoint every {saving.interval_s / 60:,.0f} minutes "
        f"(gpu_mtbf_hours={options.gpu_mtbf_hours:g} checkpoint_s={options.checkpoint_s:g} "
        f"restart_s={options.restart_s:g})."
    ]


def _has_an_end(space: SearchSpace) -> bool:
    return bool(space.options.total_tokens or space.options.deadline_days)
