"""The prediction that a result carries."""

from typing import Any

from runner.core.spec import RunSpec
from runner.estimate.cost import Estimate, estimate
from runner.estimate.layouts import Layouts
from runner.estimate.setting import Setting
from runner.estimate.values import Values


def predict(spec: RunSpec) -> dict[str, Any]:
    """The `predicted` block of a valid spec's result. Raises BadInput where there can be none."""
    if spec.workload == "rlhf":
        from runner.rlhf.cost.predict import predict_iteration  # late: no other run should wait for it

        return predict_iteration(spec)
    layout = Layouts.of(spec)
    return predicted(spec.workload, layout, estimate(Setting.of(spec), layout))


def predicted(workload: str, layout: Layouts, one: Estimate) -> dict[str, Any]:
    """That block, from one layout and its estimate. Parts that are zero are left out."""
    generates = workload == "generate"
    tokens = layout.batch * layout.output_len if generates else layout.global_batch * layout.seq_len
    breakdown_s = {name: seconds for name, seconds in one.breakdown_s.items() if seconds > 1e-9 * one.time_s}
    return figures(workload, one) | {
        **({"largest_batch": int(one.largest_batch)} if generates else {}),
        **({} if one.profiled_share is None else {"profiled_share": round(one.profiled_share, 3)}),
        "tokens_per_s": tokens / one.time_s,
        "bottleneck": max(breakdown_s, key=breakdown_s.__getitem__),
        "breakdown_s": breakdown_s,
        "memory_gib": {name: gib for name, gib in one.memory_gib.items() if gib > 0},
    }


def figures(workload: str, found: Estimate) -> dict[str, Values]:
    """The headline of an estimate of one layout or many, under the names that results use."""
    time = "latency_s" if workload == "generate" else "step_time_s"
    return {
        time: found.time_s,
        f"{time}_low": found.low_s,
        f"{time}_high": found.high_s,
        **({"ttft_s": found.ttft_s, "tpot_s": found.tpot_s} if workload == "generate" else {}),
        "peak_memory_gib": found.allocated_gib,
        "reserved_memory_gib": found.reserved_gib,
        "device_memory_gib": found.device_gib,
        "fits": found.fits,
        "would_prune": found.would_prune,
    }
