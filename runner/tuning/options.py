"""The top-level keys that only `tune` takes."""

from typing import Annotated

from pydantic import Field

from runner.core.record import Count, Positive, Record

CLUSTER_RUNS_A_ROUND = 3


class TuneOptions(Record):
    margin: Annotated[float, Field(strict=True, ge=0, le=0.5)] = 0.02
    """A gain that is worth another run, as a share of the best one's time or of a served rate."""
    chance: Annotated[Positive, Field(lt=1)] = 0.2
    """The search stops when the chance that any untried layout beats the best by the margin is below this."""
    max_runs: Annotated[Count, Field(le=200)] = 12
    """Runs in all, whatever their end."""
    max_gpu_hours: Positive | None = None
    """No run starts that is expected to pass this."""
    runs_a_round: Annotated[Count, Field(le=50)] | None = None
    """Runs that start together. Unless given, one, or three where they go to a cluster's queue."""
