"""Why a measured step takes as long as it does, the costliest reason first."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from runner.core.result import Result
from runner.core.spec import RunSpec
from runner.core.stages import Stack, given_ends, rank_layers
from runner.engines.kineto.timeline import DATA
from runner.engines.logs import megatron_timers as timers
from runner.estimate.cost import Estimate
from runner.estimate.intervals import part_factor
from runner.estimate.setting import Setting
from runner.explaining.explanation import Cause, Change

NOTABLE_SHARE = 0.05
"""Of a step. A cause that costs less is not named."""


def data_wait_s(result: Result) -> float:
    """Of the rank that waits longest, since all others then wait for it."""
    logged = result.method.get("timers", {}).get(timers.DATA, {}).get("most_s", 0.0)
    return float(min(result.metrics.get("data_wait_s", logged), result.metrics.get("step_time_s", 0.0)))


def causes(result: Result, spec: RunSpec, cost: Estimate, changes: Sequence[Change]) -> list[Cause]:
    step_s = result.metrics["step_time_s"]
    found = [Cause(kind="data", seconds=data_wait_s(result))]
    if result.breakdown_s:
        found += _of_parts(result, Setting.of(spec), cost)
    else:
        found += _of_timers(result.method.get("timers", {}), spec)
    found += [Cause(kind="change", seconds=change.gain * step_s) for change in changes[:1]]
    return sorted((cause for cause in found if cause.seconds >= NOTABLE_SHARE * step_s), key=lambda one: -one.seconds)


def _of_parts(result: Result, setting: Setting, cost: Estimate) -> Iterator[Cause]:
    """Those that lie above their prediction's interval."""
    for part, seconds in result.step_breakdown_s().items():
        predicted_s = cost.breakdown_s.get(part, 0.0)
        if part == DATA or seconds <= predicted_s * part_factor(setting, cost.low_s, cost.time_s, part):
            continue
        if part == "stragglers":
            yield Cause(kind="slow_rank", seconds=seconds - predicted_s, rank=result.method["busiest_rank"])
        else:
            yield Cause(kind="part", seconds=seconds - predicted_s, part=part)


def _of_timers(read: Mapping[str, Mapping[str, Any]], spec: RunSpec) -> Iterator[Cause]:
    """A slow rank computes for longer than the fastest, by more than the stages of a pipeline differ."""
    if timers.FORWARD not in read:
        return
    signs = {timers.FORWARD: 1, timers.BACKWARD: 1, timers.DATA: -1}
    least_s, most_s = (sum(signs[name] * read[name][end] for name in read) for end in ("least_s", "most_s"))
    stack = Stack.of(spec)
    *inner, last = rank_layers(stack, spec.pp, spec.vpp, *given_ends(spec))
    loads = [*inner, last + stack.last_cost]
    seconds = most_s - least_s * max(loads) / max(min(loads), 1e-9)
    slowest = read.get(timers.BACKWARD, read[timers.FORWARD])["slowest_rank"]
    yield Cause(kind="slow_rank", seconds=max(seconds, 0.0), rank=slowest)
