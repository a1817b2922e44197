"""A run of one rank of a layout, with its collectives faked, as something to calibrate on."""

from runner.core.result import Result
from runner.core.software import stands_for
from runner.core.spec import RunSpec
from runner.estimate.residuals import RANK_TIME
from runner.estimate.runs import Run


def run_of_rank(result: Result) -> Run | None:
    """None for any other result.

    It has no time where the rank is not the one that sets the pace (a pipeline's first stage), or would not have had
    its core to itself.
    """
    whole = stands_for(result.spec) if "engine" in result.spec else None
    if not whole or result.spec["engine"].get("part") != "rank" or result.status not in ("ok", "oom"):
        return None
    spec = RunSpec.model_validate(whole)
    crowded = spec.hardware and spec.hardware.vendor == "cpu" and spec.gpus > spec.hardware.compute_units
    names = ("peak_memory_gib",) if spec.pp > 1 or crowded else ("peak_memory_gib", RANK_TIME)
    measured = {name: result.metrics[name] for name in names if name in result.metrics}
    return Run(spec, measured=measured, memory_kind=result.memory_kind, status=result.status)
