"""Explains a job, or as much of a step as was measured."""

import math
from collections.abc import Mapping
from typing import Any

from runner.core.errors import BadInput
from runner.core.result import Result
from runner.engines.base import model_facts
from runner.engines.kineto.breakdown import part_of
from runner.engines.kineto.timeline import Timeline
from runner.estimate.checked import beyond_checks
from runner.estimate.layouts import Layouts
from runner.estimate.predict import predicted
from runner.estimate.setting import Setting
from runner.explaining.causes import causes, data_wait_s
from runner.explaining.changes import Changes
from runner.explaining.explanation import Explanation
from runner.explaining.job import ExplainedJob


def explain(job: ExplainedJob, source: str) -> Explanation:
    spec, result = job.spec, job.result
    step_s = result.metrics.get("step_time_s") if result else None
    changes = Changes(job, data_wait_s(result) / step_s if result and step_s else 0.0)
    single, layouts = changes.single(), Layouts.of(spec)
    return Explanation(
        source=source,
        spec=spec.model_dump(mode="json"),
        model=model_facts(spec),
        predicted=predicted(spec.workload, layouts, changes.cost),
        measured=_measured(result) if result else {},
        causes=causes(result, spec, changes.cost, single) if result and step_s else [],
        changes=single,
        best_layout=changes.best_layout(),
        remarks=[*job.remarks, *filter(None, [beyond_checks(Setting.of(spec), layouts)])],
    )


def _measured(result: Result) -> dict[str, Any]:
    figures: dict[str, Any] = {name: result.metrics.get(name) for name in ("step_time_s", "peak_memory_gib")}
    busiest = next((rank for rank in result.ranks if rank["rank"] == result.method.get("busiest_rank")), {})
    figures |= {"breakdown_s": result.step_breakdown_s(), "gpu_use": busiest.get("gpu_use")}
    figures |= {"memory_kind": result.memory_kind}
    figures |= {"timers": result.method.get("timers"), "out_of_memory": result.status == "oom"}
    return {name: value for name, value in figures.items() if value}


def explain_trace(trace: Mapping[str, Any], source: str) -> Explanation:
    """One rank's, from torch.profiler. It names no job, so there is no prediction."""
    try:
        timeline = Timeline(trace)
        steps, parts_s = timeline.whole_steps(), timeline.parts_s()
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise BadInput(f"{source} is not a trace of torch.profiler's ({error!r:.80}).") from None
    if not 0 < sum(parts_s.values()) < math.inf:
        raise BadInput(f"{source} has no operator and no kernel with a time. Give a trace of torch.profiler's.")
    breakdown_s = dict.fromkeys(map(part_of, parts_s), 0.0)
    for part, seconds in parts_s.items():
        breakdown_s[part_of(part)] += seconds / steps
    measured: dict[str, Any] = {"step_time_s": sum(breakdown_s.values()), "breakdown_s": breakdown_s}
    if timeline.on_gpu:
        use = timeline.gpu_use().items()
        measured["gpu_use"] = {name: value / (steps if name.endswith("_s") else 1) for name, value in use}
    remark = f"These are the means of {steps} steps of one rank." if steps > 1 else "This is one step of one rank."
    return Explanation(source=source, measured=measured, remarks=[remark])
