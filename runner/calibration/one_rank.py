"""A run of one rank of a layout, with its collectives faked, as something to calibrate on."""

from runner.core.result import Result
from runner.core.spec import RunSpec
from runner.engines.profile.one_rank import ENGINE, RANK_TIME, whole_spec
from runner.estimate.cost import Estimate
from runner.estimate.values import Values
from runner.tables.runs import Run


def run_of_rank(result: Result) -> Run | None:
    """None for any other result.

    It has no time where the rank is not the one that sets the pace (a pipeline's first stage), or would not have had
    its core to itself.
    """
    engine = result.spec.get("engine", {})
    if (engine.get("name"), engine.get("part")) != (ENGINE, "rank") or result.status not in ("ok", "oom"):
        return None
    spec = whole_spec(RunSpec.model_validate(result.spec))
    crowded = spec.hardware and spec.hardware.vendor == "cpu" and spec.gpus > spec.hardware.compute_units
    names = ("peak_memory_gib",) if spec.pp > 1 or crowded else ("peak_memory_gib", RANK_TIME)
    measured = {name: result.metrics[name] for name in names if name in result.metrics}
    return Run(spec, measured=measured, memory_kind=result.memory_kind, status=result.status)


def rank_compute_s(found: Estimate) -> Values:
    """The counterpart of that time in an estimate of the whole layout."""
    return sum(found.breakdown_s[name] for name in ("compute", "host", "optimizer"))
