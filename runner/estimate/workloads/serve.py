"""A served load. Its figures mean what a measured load's do: at a rate, a request's clock starts when it is due."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from runner.core.metrics import METRICS
from runner.estimate.intervals import Z_90, load_sigma, sigma
from runner.estimate.layouts import Layouts
from runner.estimate.serving.figures import Waits
from runner.estimate.serving.server import AS_COSTED, Load, Pace, Server
from runner.estimate.setting import Setting
from runner.estimate.values import Values
from runner.estimate.workloads.costs import QUEUE, Costs


def cost(setting: Setting, layouts: Layouts) -> Costs:
    """It fits if the longest request has room by itself, since the others can wait."""
    if not any(type(value) is np.ndarray for value in vars(layouts).values()):
        return cost_of(Server(setting, layouts), Load.of(layouts))
    each = [cost(setting, layouts.take(place)) for place in range(len(layouts))]
    stacked = {name: _stacked([getattr(one, name) for one in each]) for name in _STACKED}
    return Costs(**stacked, device_s=lambda other: np.array([one.device_s(other) for one in each]))


_STACKED = ("breakdown_s", "memory_bytes", "least_bytes", "fits", "metrics", "interval_s")


def _stacked(values: Sequence[Any]) -> Any:
    if isinstance(values[0], dict):
        names = dict.fromkeys(name for one in values for name in one)  # only a load at a rate has a utilisation
        return {name: np.array([one.get(name, math.nan) for one in values]) for name in names}
    return np.array(values).T


def cost_of(server: Server, load: Load) -> Costs:
    """A figure's interval is how far it moves with all steps at either end of theirs, and a doubt of its own."""
    setting, layout, memory = server.setting, server.layout, server.memory
    outcome = server.run(load)
    figures, steps_s = _figures(server, load, outcome, AS_COSTED), step_parts_s(server, outcome)
    queue_s = min(float(np.median(outcome.queue_s)), figures["latency_s"])
    served_share = (figures["latency_s"] - queue_s) / sum(steps_s.values())
    breakdown_s = {name: seconds * served_share for name, seconds in steps_s.items()} | {QUEUE: queue_s}

    paces = [Pace(*[step_factor(server, outcome) ** side] * 3) for side in (-1, 1)]
    ends = [_figures(server, load, server.run(load, pace), pace) for pace in paces]
    metrics: dict[str, Values] = {}
    for name, middle in figures.items():
        low, high = interval_of(name, middle, [end[name] for end in ends], setting.interval_scale)
        metrics |= {name: middle, f"{name}_low": low, f"{name}_high": high}
    interval_s = [metrics.pop(f"latency_s{end}") for end in ("", "_low", "_high")][1:]
    running = min(outcome.most_running * layout.pp, max(memory.largest_batch(), 1))
    return Costs(
        breakdown_s=breakdown_s,
        memory_bytes=memory.parts(running),
        least_bytes=memory.least_bytes() | {"kv_cache": server.longest_blocks * memory.paging.block_bytes},
        fits=server.fits,
        metrics=metrics
        | {"cached_tokens": memory.cached_tokens}
        | {"largest_batch": memory.largest_batch() * layout.dp, "keeps_up": figures.get("utilisation", 0) < 1},
        device_s=lambda other: (
            served_share
            * sum(step_parts_s(Server(other, layout, server.table), outcome).values())
            / setting.constants.slowdown
        ),
        interval_s=interval_s,
    )


def step_parts_s(server: Server, outcome: Waits) -> dict[str, float]:
    """The parts of the mean step that a request meets, before any slowdown."""
    batches, shares = outcome.usual_steps
    parts_s = {name: shares * seconds for name, seconds in server.step.time(batches).parts_s.items()}
    decode_s, prefill_s = parts_s.pop("compute").tolist()
    return {"prefill": prefill_s, "decode": decode_s} | {name: float(sum(pair)) for name, pair in parts_s.items()}


def step_factor(server: Server, outcome: Waits) -> float:
    """By which the steps may be slower or quicker, in 90% of runs."""
    setting = server.setting
    return math.exp(Z_90 * setting.interval_scale * sigma(setting, server.layout, step_parts_s(server, outcome)))


def _figures(server: Server, load: Load, outcome: Waits, pace: Pace) -> dict[str, float]:
    figures = outcome.figures(server.setting.latency_limits)
    if load.rate < math.inf:
        figures["utilisation"] = load.rate / server.saturation_per_s(pace, load.concurrency)
    return figures


def interval_of(name: str, middle: float, ends: Sequence[float], scale: float) -> tuple[float, float]:
    low, high = min(middle, *ends), max(middle, *ends)
    if METRICS[name].unit != "s":
        return low, high
    own = Z_90 * scale * load_sigma(name)
    return middle / math.exp(math.hypot(math.log(middle / low), own)), middle * math.exp(
        math.hypot(math.log(high / middle), own)
    )
