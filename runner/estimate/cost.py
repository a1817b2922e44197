"""The cost model's one entry: a setting and layouts in, time and memory out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.core.metrics import METRICS
from runner.core.workloads import WORKLOADS
from runner.estimate.host_memory import host_gib, host_limit_gib, least_host_gib, node_ranks
from runner.estimate.intervals import interval
from runner.estimate.layouts import Layouts, take
from runner.estimate.memory_interval import high_end, low_end, totals
from runner.estimate.setting import Setting, capacity_gib
from runner.estimate.values import GIB, Values, maximum, minimum
from runner.estimate.workloads.costs import QUEUE, Costs

CHUNK = 8192
"""Layouts worked on at once, so that the intermediate arrays stay in the processor's cache."""


@dataclass(frozen=True)
class Estimate:
    """Plain numbers for a layout of plain numbers; otherwise every value is an array with one for each layout."""

    time_s: Values
    """The workload's `time_metric`: of a step, or from a prompt to its last token."""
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
    """What the run needs on the device."""
    peak_low_gib: Values
    peak_high_gib: Values
    """With `peak_low_gib`, a 90% interval of `allocated_gib`. The next two pairs are those of the other totals."""
    reserved_low_gib: Values
    reserved_high_gib: Values
    device_low_gib: Values
    device_high_gib: Values
    host_gib: Values
    """Of the fullest node."""
    offloaded_gib: Values
    """What one rank keeps on the host, on the stage that has most."""
    fits: Values
    """More likely to than not, on the device and on the host. For generation: with the whole batch at once."""
    would_prune: Values
    """The low end of what it needs exceeds the device or the host. For generation: even with one request at a time."""
    metrics: dict[str, Values]
    """The workload's own figures, under the names of core/metrics.py. Each is an attribute too, such as `ttft_s`."""
    profiled_share: Values = None
    """Of the time, what rests on a profile's timings, inside their sampled range. None with no profile."""
    host_fits: Values = None
    """Whether `host_gib` is within the launcher's limit. None where it sets none."""

    @property
    def may_fit(self) -> Values:
        """Not likely to fit, and not pruned."""
        return (self.fits | self.would_prune) ^ True

    def __getattr__(self, name: str) -> Values:
        """None for a metric that this workload does not have."""
        metrics = vars(self).get("metrics", {})
        if name not in metrics and name not in METRICS:
            raise AttributeError(f"An estimate has no {name}.")
        return metrics.get(name)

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
    setting = with_timings(setting).switched(layouts)
    return estimate_of(setting, layouts, WORKLOADS[setting.workload].load("cost").cost(setting, layouts))


def estimate_of(setting: Setting, layouts: Layouts, costs: Costs) -> Estimate:
    """From what a workload's module gives, with the setting's timings built."""
    time_s = sum(costs.breakdown_s.values())
    profiled_share = _profiled_share(setting, costs) if setting.profiled else None
    low_s, high_s = interval(setting, layouts, costs, profiled_share)
    memory_gib = {name: part_bytes / GIB for name, part_bytes in costs.memory_bytes.items()}
    memory, gpus = totals(memory_gib), layouts.gpus
    least = low = low_end(setting, memory_gib, memory)
    high = high_end(setting, memory_gib, memory)
    if costs.least_bytes is not None:
        least_gib = {name: part_bytes / GIB for name, part_bytes in costs.least_bytes.items()}
        least = low_end(setting, least_gib, totals(least_gib))
    fits, would_prune = costs.fits, least.device_gib > capacity_gib(setting, gpus)
    node_gib, host_fits = host_gib(setting, gpus, costs.host, memory.allocated_gib), None
    if (limit_gib := host_limit_gib(setting, gpus)) is not None:
        host_fits = node_gib <= limit_gib
        offloaded_gib = node_ranks(setting, gpus) * costs.host.mean_offloaded_bytes / GIB  # some node has the mean
        fits, would_prune = fits & host_fits, would_prune | (least_host_gib(setting, gpus, offloaded_gib) > limit_gib)
    return Estimate(
        time_s=time_s,
        low_s=low_s,
        high_s=high_s,
        breakdown_s=costs.breakdown_s,
        memory_gib=memory_gib,
        allocated_gib=memory.allocated_gib,
        reserved_gib=memory.reserved_gib,
        device_gib=memory.device_gib,
        peak_low_gib=low.allocated_gib,
        peak_high_gib=high.allocated_gib,
        reserved_low_gib=low.reserved_gib,
        reserved_high_gib=high.reserved_gib,
        device_low_gib=low.device_gib,
        device_high_gib=high.device_gib,
        host_gib=node_gib,
        offloaded_gib=costs.host.offloaded_bytes / GIB,
        fits=fits,
        would_prune=would_prune,
        metrics=costs.metrics,
        profiled_share=profiled_share,
        host_fits=host_fits,
    )


def with_timings(setting: Setting) -> Setting:
    """With its profile's times in its kernels and network, if it has a profile."""
    if not setting.profiled:
        return setting
    from runner.estimate.measured.applied import with_profile  # late: most estimates have no profile

    return with_profile(setting)


def _profiled_share(setting: Setting, costs: Costs) -> Values:
    """How much the time would grow if all that was timed did. So what is hidden behind other work counts for little."""
    from runner.estimate.measured.applied import NUDGE, nudged

    time_s = sum(seconds for name, seconds in costs.breakdown_s.items() if name != QUEUE) / setting.constants.slowdown
    return minimum(maximum((costs.device_s(nudged(setting)) / time_s - 1) / NUDGE, 0.0), 1.0)


def _combine(estimates: Sequence[Estimate], combine: Callable[[Sequence[Values]], Values]) -> Estimate:
    def field(values: Sequence[Any]) -> Any:
        if isinstance(values[0], dict):
            return {name: combine([parts[name] for parts in values]) for name in values[0]}
        return None if values[0] is None else combine(values)

    return Estimate(**{name: field([vars(part)[name] for part in estimates]) for name in vars(estimates[0])})
