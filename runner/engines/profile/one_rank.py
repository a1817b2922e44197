"""One rank of a layout, run alone with its collectives faked."""

from runner.core.software import stands_for
from runner.core.spec import RunSpec

ENGINE = "profile"


def whole_spec(spec: RunSpec) -> RunSpec:
    """The layout, of which a spec of the profiling engine runs one rank."""
    return RunSpec.model_validate(stands_for(spec.model_dump()))
