"""Time in which a run stands still, as under `scontrol suspend`, counts neither to its limit nor to its figures."""

import signal
import time
from collections.abc import Sequence

from runner.core.result import Result
from runner.core.workloads import WORKLOADS

LONGEST_GAP_S = 2.0
"""It is read several times a second, so a longer gap is time in which the run could do nothing."""


class RunningClock:
    def __init__(self) -> None:
        self.suspensions_s: list[float] = []
        """The gaps that ended in a SIGCONT. Others are stalls of this process alone, such as on a slow disk."""
        self._read_at, self._elapsed_s, self._continued = time.monotonic(), 0.0, False
        signal.signal(signal.SIGCONT, lambda *_: setattr(self, "_continued", True))

    def elapsed_s(self) -> float:
        last, self._read_at = self._read_at, time.monotonic()
        gap_s, continued, self._continued = self._read_at - last, self._continued, False
        if gap_s > LONGEST_GAP_S and continued:
            self.suspensions_s.append(gap_s)
        self._elapsed_s += min(gap_s, LONGEST_GAP_S)
        return self._elapsed_s


def after_suspensions(result: Result, suspensions_s: Sequence[float]) -> Result:
    """A median passes over a few long samples. Where it does not, or a rate is taken over the whole run, it is void."""
    if result.status != "ok" or not suspensions_s:
        return result
    note = f"The run was suspended for {sum(suspensions_s):.0f} s."
    samples = result.samples.get(result.time_key, [])
    held_up = min(sum(sample > min(suspensions_s) / 2 for sample in samples), len(suspensions_s))
    if WORKLOADS[result.spec["workload"]].has("load") or 2 * held_up >= len(samples):
        figures = ("metrics", "intervals", "statistics", "samples", "prediction_error")
        reason = f"{note} That would be in its figures, so they are dropped. `resume` runs it again."
        return result.model_copy(update={"status": "cancelled", "reason": reason, **{name: {} for name in figures}})
    result.metrics.pop("energy_j_per_step", None)  # it is a mean
    result.method["note"] = f"{note} {result.method.get('note', '')}".strip()
    return result
