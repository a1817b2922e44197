"""The prediction of an RLHF iteration, as a result and a plan carry it."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from runner.core.spec import DEGREES, RunSpec
from runner.core.workloads import WORKLOADS
from runner.estimate.constants import Calibration
from runner.estimate.intervals import Z_90
from runner.rlhf.cost.iteration import Iteration, Placed, ends_s, resident_gib
from runner.rlhf.cost.memory import memory_figures
from runner.rlhf.cost.placement import given_placement
from runner.rlhf.cost.trainer import TRAINER


def predict(spec: RunSpec) -> dict[str, Any]:
    """What `Workload.cost` has for a graph of calls, which has no single estimate."""
    return predict_iteration(spec)


def predict_iteration(spec: RunSpec, calibration: Calibration | None = None) -> dict[str, Any]:
    iteration = Iteration(spec, calibration)
    return predicted(iteration, given_placement(iteration))


def predicted(iteration: Iteration, placed: Sequence[Placed]) -> dict[str, Any]:
    """`breakdown_s` is GPU time, divided by the GPUs."""
    spec, calls = iteration.spec, _timeline(iteration, placed)
    time_s, waits = max(call["end_s"] for call in calls), iteration.waits([place.mesh for place in placed])
    breakdown_s: Any = Counter()
    for call in calls:
        parts_s = {"move": call["move_s"], "offload": call["load_s"] + call["offload_s"]}
        for name, seconds in ((call["name"], call["run_s"]), *parts_s.items(), ("controller", call["controller_s"])):
            breakdown_s[name] += seconds * call["gpus"] / spec.gpus
    idle_s = idle_s if (idle_s := time_s - breakdown_s.total()) > 1e-9 * time_s else 0.0

    def end_s(runs_s: Sequence[float], side: int) -> float:
        """The calls share one cost model, so they err together. The trainer's own work errs apart from them."""
        own_s = [call["end_s"] - call["start_s"] - call["run_s"] for call in calls]
        factor = math.exp(side * Z_90 * TRAINER.own_work_sigma)
        by_runs = [run_s + seconds for run_s, seconds in zip(runs_s, own_s, strict=True)]
        by_own = [call["run_s"] + factor * seconds for call, seconds in zip(calls, own_s, strict=True)]
        reaches = (math.log(max(ends_s(waits, times_s)) / time_s) for times_s in (by_runs, by_own))
        return float(time_s * math.exp(side * math.hypot(*reaches)))

    return {
        "step_time_s": time_s,
        "step_time_s_low": end_s([place.cost.low_s for place in placed], -1),
        "step_time_s_high": end_s([place.cost.high_s for place in placed], 1),
        "tokens_per_s": WORKLOADS[spec.workload].tokens(spec) / time_s,
        "idle_gpu_s": idle_s * spec.gpus,
        "idle_share": idle_s / time_s,
        **memory_figures(iteration, placed, calls),
        "bottleneck": max(calls, key=lambda call: call["run_s"])["name"],
        "breakdown_s": {name: s for name, s in (dict(breakdown_s) | {"idle": idle_s}).items() if s},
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
