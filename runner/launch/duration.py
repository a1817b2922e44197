"""How long a run is expected to take, and the time limit that follows."""

import math
from collections.abc import Mapping
from typing import Any

from runner.core.parameters import describe
from runner.core.spec import RunSpec
from runner.core.workloads import WORKLOADS
from runner.engines.worker_timing import FEWEST_WHEN_SLOW

SHORTEST_TIME_LIMIT_S = 900
TIME_LIMIT_MARGIN = 4
START_UP_S = 60
LOADING_S_PER_PARAMETER = 2e-9
UNKNOWN_STEP_S = 30


def expected_s(spec: RunSpec, step_s: float) -> float:
    """How long a whole run takes, start-up included, if it stops no sooner than its budget."""
    timed_s = spec.iters * step_s if spec.iters else max(spec.budget_s, FEWEST_WHEN_SLOW * step_s)
    if spec.requests:
        timed_s = max(spec.requests / (spec.rate or math.inf), spec.requests / (spec.concurrency or math.inf) * step_s)
    loading_s = describe(spec.arch)["parameters"] * LOADING_S_PER_PARAMETER
    return float(START_UP_S + loading_s + (spec.warmup + 1) * step_s + timed_s)


def time_limit_s(spec: RunSpec, predicted: Mapping[str, Any]) -> float:
    """Generous, and on a ladder of doublings so that like points share a Slurm array."""
    name = WORKLOADS[spec.workload].time_metric
    step_s = predicted.get(f"{name}_high", UNKNOWN_STEP_S)
    # A server that cannot keep up works off its backlog once. The last request waits twice as long as the median one.
    queue_s = predicted.get("breakdown_s", {}).get("queue", 0.0)
    run_s = expected_s(spec, step_s * (1 - queue_s / predicted.get(name, step_s))) + 2 * queue_s
    doublings = math.ceil(math.log2(TIME_LIMIT_MARGIN * run_s / SHORTEST_TIME_LIMIT_S))
    return float(SHORTEST_TIME_LIMIT_S * 2 ** max(doublings, 0))
