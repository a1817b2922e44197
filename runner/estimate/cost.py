"""The cost model's one entry: a setting and layouts in, time and memory out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.estimate.generation import Generation
from runner.estimate.intervals import interval
from runner.estimate.layouts import Layouts, take
from runner.estimate.setting import Setting, capacity_gib
from runner.estimate.step import shard_step
from runner.estimate.step_memory import step_memory
from runner.estimate.step_time import StepTime
from runner.estimate.values import GIB, Values, any_, maximum, minimum, where

CHUNK = 8192
"""Layouts worked on at once, so that the intermediate arrays stay in the processor's cache."""
UNKNOWN_FRAMEWORK_MARGIN = 1.2
"""A framework that we have never seen may need less memory than ours by this factor."""


@dataclass(frozen=True)
class Estimate:
    """Plain numbers for a layout of plain numbers; otherwise every value is an array with one for each layout."""

    time_s: Values
    """Of a step, or of a batch of requests from prompt to last token."""
    low_s: Values
    high_s: Values
    """With `low_s`, a 90% interval."""
    breakdown_s: dict[str, Values]
    """Adds up to `time_s`. Communication is counted where it is exposed, under the name of its degree."""
    memory_gib: dict[str, Values]
    """Of the fullest rank; adds up to `device_gib`."""
    allocated_gib: Values
    """Tensors alone: all but `reserve` and `context`."""
    reserved_gib: Values
    device_gib: Values
    fits: Values
    """More likely to than not. For generation: with the whole batch at once."""
    would_prune: Values
    """Sure not to fit. For generation: not even with one request at a time."""
    ttft_s: Values = None
    """Until the last request of the batch has its first token."""
    tpot_s: Values = None
    largest_batch: Values = None
    profiled_share: Values = None
    """Of the time, what rests on a profile's timings, inside their sampled range. None with no profile."""

    def take(self, index: Any) -> "Estimate":
        """As Layouts.take."""
        return _combine([self], lambda values: take(values[0], index))


def estimate(setting: Setting, layouts: Layouts) -> Estimate:
    """Of layouts that share a setting."""
    if not any(type(value) is np.ndarray for value in vars(layouts).values()):
        return evaluate(setting, layouts)
    count = max(len(value) for value in vars(layouts).values() if type(value) is np.ndarray)
    edges = [*range(0, max(count, 1), CHUNK), count]
    spans = [slice(start, stop) for start, stop in zip(edges, edges[1:], strict=False)]  # noqa: RUF007

    def join(values: Sequence[Values]) -> Values:
        joined = np.empty(count, np.result_type(*values))
        for span, value in zip(spans, values, strict=True):
            joined[span] = value
        return joined

    return _combine([evaluate(setting, layouts.take(span)) for span in spans], join)


def evaluate(setting: Setting, layouts: Layouts) -> Estimate:
    """In one piece, so the setting may hold arrays too. A value that all layouts share may stay a plain number."""
    layouts = layouts.as_floats()
    setting = setting.switched(layouts)
    has_gib = capacity_gib(setting, layouts.gpus)
    if setting.workload == "generate":
        generated = Generation(setting, layouts).estimate()
        breakdown_s, memory_bytes = generated.breakdown_s, generated.memory_bytes
    else:
        step = shard_step(setting, layouts)
        breakdown_s, memory_bytes = StepTime(step).breakdown(), step_memory(step)
    share = _profiled_share(setting, layouts, sum(breakdown_s.values())) if setting.profiled else None
    slowdown = setting.constants.slowdown
    if any_(slowdown != 1):
        breakdown_s = {name: seconds * slowdown for name, seconds in breakdown_s.items()}
    time_s = sum(breakdown_s.values())
    memory_gib = {name: part_bytes / GIB for name, part_bytes in memory_bytes.items()}
    device_gib = sum(memory_gib.values())
    reserved_gib = device_gib - memory_gib["context"]
    allocated_gib = reserved_gib - memory_gib["reserve"]
    common = (time_s, *interval(setting, breakdown_s, time_s, share), breakdown_s, memory_gib)
    sizes = (allocated_gib, reserved_gib, device_gib)
    limit_gib = has_gib * where(setting.framework.known, 1.0, UNKNOWN_FRAMEWORK_MARGIN)
    if setting.workload != "generate":
        # Tensors alone must not fit, which leaves the reserve and the context as a margin for our error.
        # Where users choose which modules selective recompute covers, they may drop half of the activations more.
        open_gib = (
            step.selective_recompute * (setting.framework.selective == "pointwise") * memory_gib["activations"] / 2
        )
        verdicts = device_gib <= has_gib, allocated_gib - open_gib > limit_gib
        return Estimate(*common, *sizes, *verdicts, profiled_share=share)
    fits, hopeless = generated.largest_batch >= layouts.batch, generated.least_bytes / GIB > limit_gib
    token_times_s = (generated.ttft_s * slowdown, generated.tpot_s * slowdown)
    return Estimate(*common, *sizes, fits, hopeless, *token_times_s, generated.largest_batch, share)


def _profiled_share(setting: Setting, layouts: Layouts, time_s: Values) -> Values:
    """How much the time would grow if all that was timed did. So what is hidden behind other work counts for little."""
    from runner.estimate.measured.applied import NUDGE, nudged

    if setting.workload == "generate":
        grown_s = Generation(nudged(setting), layouts).estimate().breakdown_s
    else:
        grown_s = StepTime(shard_step(nudged(setting), layouts)).breakdown()
    return minimum(maximum((sum(grown_s.values()) / time_s - 1) / NUDGE, 0.0), 1.0)


def _combine(estimates: Sequence[Estimate], combine: Callable[[Sequence[Values]], Values]) -> Estimate:
    def field(values: Sequence[Any]) -> Any:
        if isinstance(values[0], dict):
            return {name: combine([parts[name] for parts in values]) for name in values[0]}
        return None if values[0] is None else combine(values)

    return Estimate(*(field(values) for values in zip(*(vars(one).values() for one in estimates), strict=True)))
