"""The prediction of an RLHF iteration, as a result and a plan carry it."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from runner.core.spec import DEGREES, RunSpec
from runner.core.workloads import WORKLOADS
from runner.estimate.constants import Calibration
from runner.estimate.layouts import Layouts
from runner.rlhf.cost.iteration import Iteration, Placed, ends_s, resident_gib
from runner.rlhf.cost.placement import call_spec, given_placement


def predict(spec: RunSpec) -> dict[str, Any]:
    """What `Workload.cost` has for a graph of calls, which has no single estimate."""
    return predict_iteration(spec)


def predict_iteration(spec: RunSpec, calibration: Calibration | None = None) -> dict[str, Any]:
    iteration = Iteration(spec, calibration)
    return predicted(iteration, given_placement(iteration))


def predicted(iteration: Iteration, placed: Sequence[Placed]) -> dict[str, Any]:
    """Memory is that of the fullest GPU, context included. `breakdown_s` is GPU time, divided by the GPUs."""
    spec, calls = iteration.spec, _timeline(iteration, placed)
    time_s, waits = max(call["end_s"] for call in calls), iteration.waits([place.mesh for place in placed])
    breakdown_s: Any = Counter()
    for call in calls:
        parts_s = {call["name"]: call["run_s"], "move": call["move_s"], "offload": call["load_s"] + call["offload_s"]}
        breakdown_s.update({name: seconds * call["gpus"] / spec.gpus for name, seconds in parts_s.items()})
    idle_s = idle_s if (idle_s := time_s - breakdown_s.total()) > 1e-9 * time_s else 0.0
    fullest = max(calls, key=lambda call: call["resident_gib"] + call["active_gib"])
    peak_gib = fullest["resident_gib"] + fullest["active_gib"]

    def scaled(bound: str) -> float:
        """The calls share one cost model, so they err together."""
        pairs = zip(calls, placed, strict=True)
        times_s = [
            (call["end_s"] - call["start_s"]) * getattr(place.cost, bound) / place.cost.run_s for call, place in pairs
        ]
        return max(ends_s(waits, times_s))

    return {
        "step_time_s": time_s,
        "step_time_s_low": scaled("low_s"),
        "step_time_s_high": scaled("high_s"),
        "tokens_per_s": WORKLOADS[spec.workload].tokens(spec) / time_s,
        "idle_gpu_s": idle_s * spec.gpus,
        "idle_share": idle_s / time_s,
        "peak_memory_gib": peak_gib,
        "device_memory_gib": peak_gib,
        "fits": peak_gib <= iteration.capacity_gib,
        "tight": iteration.usable_gib < peak_gib <= iteration.capacity_gib,
        "would_prune": False,
        "host_memory_gib": _host_gib(iteration, placed),
        "bottleneck": max(calls, key=lambda call: call["run_s"])["name"],
        "breakdown_s": {name: s for name, s in (dict(breakdown_s) | {"idle": idle_s}).items() if s},
        "memory_gib": {"resident": fullest["resident_gib"], "active": fullest["active_gib"]},
        "calls": calls,
    }


def _timeline(iteration: Iteration, placed: Sequence[Placed]) -> list[dict[str, Any]]:
    charges = [
        iteration.charge(position, placed[position], placed[home]) for position, home in enumerate(iteration.homes)
    ]
    waits = iteration.waits([place.mesh for place in placed])
    ends = ends_s(waits, [charge.time_s for charge in charges])
    homes = [placed[home] for home in set(iteration.homes)]
    calls = []
    for position, (work, place, charge) in enumerate(zip(iteration.works, placed, charges, strict=True)):
        replica = math.prod(place.layout.get(key, 1) for key in DEGREES if key != "dp")
        calls.append(
            {
                "name": work.call.name,
                "role": work.call.role,
                "does": work.call.does,
                "arch": work.spec.arch.name,
                "after": [iteration.works[other].call.name for other in iteration.inputs[position]],
                **place.mesh._asdict(),
                "layout": {**place.layout, "dp": place.mesh.gpus // replica},
                "offload": placed[iteration.homes[position]].offload,
                "start_s": max((ends[other] for other in waits[position]), default=0.0),
                "end_s": ends[position],
                **charge._asdict(),
                "resident_gib": resident_gib(place.mesh, homes),
                **({"waves": int(place.cost.waves)} if work.call.does == "generate" else {}),
            }
        )
    return calls


def _host_gib(iteration: Iteration, placed: Sequence[Placed]) -> float:
    """On the fullest node: the models that wait there, and the optimizers that step there."""
    assert iteration.spec.hardware
    gib = np.zeros(iteration.spec.gpus)
    for work, place in zip(iteration.works, placed, strict=True):
        optimizer_gib = place.cost.optimizer_gib
        if on_host := place.layout.get("optimizer_offload", False):
            optimizer_gib = work.cost(Layouts.of(call_spec(work, place.mesh.gpus, dict(place.layout)))).optimizer_gib
        waiting_gib = place.offload * place.cost.weights_gib + (place.offload or on_host) * optimizer_gib
        gib[place.mesh.first_gpu : place.mesh.end] += waiting_gib
    return float(np.add.reduceat(gib, range(0, len(gib), iteration.spec.hardware.gpus_per_node)).max())
