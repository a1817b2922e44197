"""Turns the steps that a script printed into a measurement."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from runner.core.result import Measurement
from runner.engines.collect import with_times
from runner.engines.logs.megatron import LoggedIteration
from runner.engines.worker_protocol import RunFailed

_SUMMED_UP = ("_gib", "_s", "_ms", "_per_gpu", "mfu")
"""The endings of memory, times and rates. Of any other value, the last counts."""
WATCHED = ("loss", "train_loss", "lm_loss", "grad_norm")
"""A run has diverged when one of these is not finite."""


class Step(NamedTuple):
    seconds: float
    values: Mapping[str, float]
    """Its loss and the like."""
    skipped: bool = False


AnyStep = Step | LoggedIteration


def through_timed(steps: Sequence[AnyStep], warmup: int, iters: int | None) -> Sequence[AnyStep]:
    """The steps up to the last of `iters` timed ones."""
    taken = [number for number, step in enumerate(steps) if not step.skipped] if iters else []
    return steps if iters is None or warmup + iters >= len(taken) else steps[: taken[warmup + iters - 1] + 1]


def refuse_diverged(values: Mapping[str, float]) -> None:
    for name in WATCHED:
        if not math.isfinite(value := values.get(name, 0)):
            raise RunFailed("diverged", f"{name} is {value}. Try a lower learning rate or a wider precision.")


def last_values(steps: Sequence[AnyStep]) -> dict[str, float]:
    """Of the steps that were not skipped. A script need not print every value at every step."""
    return {name: value for step in steps if not step.skipped for name, value in step.values.items()}


def measure_steps(steps: Sequence[AnyStep], warmup: int) -> Measurement:
    """A time or a rate is the median of the timed steps, memory their highest, and any other value their last."""
    taken = [step for step in steps if not step.skipped]
    samples, last = defaultdict[str, list[float]](list), dict[str, float]()
    printed_at, longest_pause = defaultdict[str, int](lambda: -1), defaultdict[str, int](int)
    for number, step in enumerate(taken):
        last |= (values := step.values)
        for name, value in values.items():
            if (pause := number - printed_at[name]) > longest_pause[name]:
                longest_pause[name] = pause
            printed_at[name] = number
            if number >= warmup and math.isfinite(value):
                samples[name].append(value)
    refuse_diverged(last)
    if not (timed := taken[warmup:]):
        advice = f" Try warmup={len(taken) - 1}, or more steps." if taken else ""
        raise RunFailed(
            "crashed",
            f"No step was timed: of {len(steps)} printed, {len(steps) - len(taken)} were skipped, "
            f"and warmup={warmup}.{advice}",
        )
    counts = {"warmup_steps": warmup, "timed_steps": len(timed), "skipped_steps": len(steps) - len(taken)}
    metrics = {name: _summarised(name, values) for name, values in samples.items()}
    for name in samples:
        # A loss has stopped if it has gone unprinted for longer than it ever did before.
        stopped = name in WATCHED and printed_at[name] + longest_pause[name] < len(taken)
        if not name.endswith(_SUMMED_UP) and (stopped or not math.isfinite(last[name])):
            del metrics[name]  # it would pass for the last step's
    measured = Measurement(metrics=metrics, samples=samples, method=counts)
    return with_times(measured, {"step_time_s": [step.seconds for step in timed]})


def _summarised(name: str, values: list[float]) -> float:
    if name.endswith("_gib"):
        return max(values)
    return statistics.median(values) if name.endswith(_SUMMED_UP) else values[-1]
