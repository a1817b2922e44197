"""The heaviest load that one server keeps within the limits: guessed as a fluid, and found by simulation."""

import math
from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from runner.core.rate_search import rounded_down
from runner.estimate.serving.server import AS_COSTED, Load, Pace, Server

MOST_UTILISATION = 0.95
"""Of the rate at which a server saturates. Nearer to it, waits take longer to settle than any test lasts."""
TOLERANCE = 0.02
"""Of a highest load. A search also ends within half of this of a limit, since waits rise steeply there."""
MOST_QUEUED = 4
"""Times the clients that a server can run at once."""
LIGHTEST_SHARE = 0.02
"""Of that rate. Requests then seldom meet, so a lighter load would keep the limits no better."""
_TAIL_OVER_MEAN = 1.2
"""Of TPOT. It only decides where a search starts."""


class Capacity:
    """A load is a rate of arrivals, or with `closed` a count of clients."""

    def __init__(self, server: Server, load: Load, *, closed: bool, pace: Pace = AS_COSTED) -> None:
        """`load` has the bounds that are not searched."""
        self.server, self._load, self.closed, self._pace = server, load, closed, pace
        self._limits = server.setting.latency_limits
        self._may_queue = closed and self._limits.ttft_s < math.inf
        """Whether there may be more clients than run at once, since a limit bounds their wait."""
        self._strains: dict[float, float] = {}

    def of(self, server: Server) -> "Capacity":
        return Capacity(server, self._load, closed=self.closed, pace=self._pace)

    def at(self, pace: Pace) -> "Capacity":
        return Capacity(self.server, self._load, closed=self.closed, pace=pace)

    def load(self, size: float) -> Load:
        return self._load._replace(**{"concurrency" if self.closed else "rate": size})

    @property
    def ceiling(self) -> float:
        """With no limits: nearly the rate that saturates it, or the clients that it has room to run at once."""
        server = self.server
        if self.closed:
            return server.most_running * server.schedulers
        return MOST_UTILISATION * server.saturation_per_s(self._pace, self._load.concurrency)

    def running_within_limits(self) -> int:
        """On each scheduler, by the fluid; 0 if even one breaks them. Prompts queue as in M/D/1."""
        limits, queues = self._limits, self.server.traffic.arrivals != "even"

        def breaks(running: int) -> bool:
            steady = self.server.steady(running, self._pace)
            busy, late_share = min(steady.prefilling_share, 0.99), 1 - limits.percentile / 100
            wait = max(math.log(busy / late_share), 0.0) / (2 * (1 - busy)) if running > 1 and queues else 0.0
            tpot_s = steady.tpot_s * (_TAIL_OVER_MEAN if running > 1 else 1.0)
            return tpot_s > limits.tpot_s or steady.prompt_s * (1 + wait) > limits.ttft_s

        return bisect_left(range(1, self.server.most_running + 1), True, key=breaks)

    def guess(self) -> float:
        running = self.running_within_limits()
        if self.closed or not running:
            return running * self.server.schedulers
        return min(self.server.steady(running, self._pace).per_s, self.ceiling)

    def strain(self, size: float) -> float:
        """The worse of a request's times over its limit, at the percentile. Up to 1, the limits are kept."""
        if size not in self._strains:
            over = self.server.run(self.load(size), self._pace).over_limits(self._limits) if self._limits.any else [0.0]
            self._strains[size] = float(np.percentile(over, self._limits.percentile, method="inverted_cdf"))
        return self._strains[size]

    def keeps(self, size: float) -> bool:
        return (self._may_queue or size <= self.ceiling) and self.strain(size) <= 1

    def highest(self, start: float | None = None, tolerance: float = TOLERANCE) -> float:
        """Always one that was seen to keep the limits; 0 where none does. A rate has three digits."""
        whole: Callable[[float], float] = round if self.closed else rounded_down
        if not self._limits.any:
            return whole(self.ceiling)
        most = self.ceiling * (MOST_QUEUED if self._may_queue else 1)
        least = self.server.schedulers if self.closed else LIGHTEST_SHARE * most
        passed, failed, size = 0.0, math.inf, whole(min(max(start or self.guess(), least), most))
        while passed < size < failed:
            passed, failed = (size, failed) if self.strain(size) <= 1 else (passed, size)
            if failed <= passed * (1 + tolerance) or 1 - tolerance / 2 <= self.strain(size) <= 1:
                break
            size = whole(min(max(self._between(passed, failed), least), most))
        return passed

    def _between(self, passed: float, failed: float) -> float:
        """The strain is taken as a power of the load: through both ends, or else with a usual exponent."""
        if not passed:
            return failed / min(max(self._strains[failed] ** 0.7, 1.1), 4.0) - 0.5 * self.closed
        if failed == math.inf:
            return passed * min(max(max(self._strains[passed], 0.1) ** -0.6, 1 + TOLERANCE), 2.0) + 0.5 * self.closed
        below, above = math.log(max(self._strains[passed], 1e-9)), math.log(self._strains[failed])
        width = math.log(failed / passed)
        # Never so near an end that the bracket would hardly shrink.
        edge = max(0.1, min(0.98 * math.log(1 + TOLERANCE) / width, 0.5))
        return passed * math.exp(width * min(max(-below / (above - below), edge), 1 - edge))
