"""What a simulated load's times say, under the names and with the meanings of a measured one's."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from runner.core.limits import NO_LIMITS, LatencyLimits
from runner.core.traffic import Counts, Times
from runner.estimate.server_step import Batch
from runner.estimate.serving.simulation import Served


class UsualSteps(NamedTuple):
    """Each number is a pair: of the steps that only decode, and of those with prompts, as requests meet them."""

    batches: Batch
    shares: Times


class Waits:
    def __init__(self, served: Served, output_lens: Counts, judged: slice, requests_per_s: float) -> None:
        """Only the `judged` requests count. The rate is that of all replicas together."""
        self._served, self._per_s = served, requests_per_s
        arrival_s, admitted_s, first_s, last_s = (times_s[judged] for times_s in served[:4])
        self._outputs = output_lens[judged]
        self.latency_s, self.ttft_s, self.queue_s = last_s - arrival_s, first_s - arrival_s, admitted_s - arrival_s
        self.tpot_s = (last_s - first_s) / np.maximum(self._outputs - 1, 1)
        """0 for a request with one token."""

    def over_limits(self, limits: LatencyLimits) -> Times:
        """Each request's worse time, over its limit."""
        return np.maximum(self.ttft_s / limits.ttft_s, self.tpot_s / limits.tpot_s)

    def figures(self, limits: LatencyLimits = NO_LIMITS) -> dict[str, float]:
        per_s = self._per_s
        figures = {"latency_s": np.median(self.latency_s), "requests_per_s": per_s}
        figures["tokens_per_s"] = per_s * self._outputs.mean()
        for name, times_s in (("ttft", self.ttft_s), ("tpot", self.tpot_s[self._outputs > 1])):
            if len(times_s):
                names = f"{name}_s", f"{name}_p99_s", f"{name}_percentile_s"
                figures |= dict(zip(names, np.percentile(times_s, (50, 99, limits.percentile)), strict=True))
                figures[f"{name}_mean_s"] = times_s.mean()
        if limits.any:
            share = (self.over_limits(limits) <= 1).mean()
            figures |= {"within_limits_share": share, "goodput_per_s": share * per_s}
        return {name: float(value) for name, value in figures.items()}

    @cached_property
    def usual_steps(self) -> UsualSteps:
        steps = self._served.steps
        mixed = steps.prompts > 0
        weights = np.array([~mixed, mixed]) * (steps.repeats * (steps.decodes + steps.prompts))
        met = weights.sum(axis=1)
        means = weights / np.maximum(met[:, None], 1)
        context = steps.context / np.maximum(steps.decodes, 1) + (steps.repeats - 1) / 2
        cached = steps.cached / np.maximum(steps.prompts, 1)
        columns = steps.prompts, steps.prompt_tokens, cached, steps.decodes, context
        return UsualSteps(Batch(*(means @ column for column in columns)), met / met.sum())

    @property
    def most_running(self) -> float:
        steps = self._served.steps
        return float((steps.decodes + steps.prompts).max())

    @property
    def preemptions(self) -> int:
        return self._served.preemptions
