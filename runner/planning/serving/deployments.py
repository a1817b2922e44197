"""From the best replicas to whole deployments: as many copies of each as a load needs, the fewest GPUs first."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from runner.estimate.serving.server import Pace, Server
from runner.estimate.setting import Setting
from runner.estimate.workloads.serve import step_factor
from runner.planning.serving.capacity import Capacity
from runner.planning.serving.search import Replica, Surveyed
from runner.planning.space import MOST_GPUS, SearchSpace

FALLS_SHORT = "would not keep the limits at this load"
NEARLY = 0.04
"""Twice the tolerance of the search for a highest load."""
_GROWTH = 1.1


class Deployment(NamedTuple):
    """All its replicas together."""

    capacity: Capacity
    highest: float
    size: float
    """The load at which it is shown: the one that was given, or else its highest."""

    @property
    def server(self) -> Server:
        return self.capacity.server

    @property
    def gpus(self) -> int:
        return int(self.server.layout.gpus)

    @property
    def replica_gpus(self) -> int:
        layout = self.server.layout
        return int(layout.tp * layout.pp * self.server.step.sharers)

    @property
    def per_gpu(self) -> float:
        return self.highest / self.gpus

    @property
    def falls_short(self) -> bool:
        return self.size > self.highest

    def highest_interval(self) -> tuple[float, float]:
        """With all steps at either end of their 90% interval."""
        factor = step_factor(self.server, self.server.run(self.capacity.load(self.highest)))
        ends, guess = [self.capacity.at(Pace(*[pace] * 3)) for pace in (factor, 1 / factor)], self.capacity.guess()
        low, high = (end.highest(guess and self.highest * end.guess() / guess, NEARLY) for end in ends)
        return min(low, self.highest), max(high, self.highest)


def served_setting(space: SearchSpace) -> Setting:
    """As the server is deployed: behind its API server, which an engine's measurement goes without."""
    setting = Setting.of(space.spec)
    if not space.engine.measures or "engine.api_server" in space.request.explicit_keys:
        return setting
    return replace(setting, framework=replace(setting.framework, api_server=True))


def deployments(space: SearchSpace, found: Surveyed) -> list[Deployment]:
    """Best first. Of those that serve nearly the same, the smallest replica, which is the easiest to run."""
    left, ordered = _by_merit(space, found), []
    sized = bool(space.spec.rate or space.spec.concurrency)
    while left:
        best = left[0]
        alike = (
            one for one in left if one.per_gpu * (1 + NEARLY) >= best.per_gpu and (one.gpus == best.gpus or not sized)
        )
        ordered.append(min(alike, key=lambda one: (one.replica_gpus, one.server.layout.pp)))
        left = [one for one in left if one is not ordered[-1]]
    return ordered


def _by_merit(space: SearchSpace, found: Surveyed) -> list[Deployment]:
    """On GPUs that were given and are too few, those whose interval allows that they may yet do."""
    if not (size := space.spec.rate or space.spec.concurrency):
        return [Deployment(*one, one.highest) for one in found.replicas]
    if not space.fixed.keys() & {"gpus", "dp"}:
        grown = (one for replica in found.replicas for one in _copies(replica, size))
        return sorted(grown, key=lambda one: (one.gpus, -one.highest))
    each = [Deployment(*replica, size) for replica in found.replicas]
    # A load just past the highest that was tried may lie within the search's tolerance.
    keeping = [one._replace(highest=max(one.highest, size)) for one in each if one.capacity.keeps(size)]
    offered = keeping or [one for one in each[: space.options.top] if one.highest_interval()[1] >= size]
    found.dropped[FALLS_SHORT] += len(each) - len(offered)
    return offered


def _copies(replica: Replica, size: float) -> Iterator[Deployment]:
    """The fewest that are seen to keep the limits. A share of a recording is not as bursty as the whole, or more."""
    server, fewest = replica.capacity.server, math.ceil(size / replica.highest)
    copies = fewest
    while copies * server.layout.gpus <= MOST_GPUS and copies <= 4 * fewest:
        layout = server.layout.replace(dp=server.layout.dp * copies)
        capacity = replica.capacity.of(Server(server.setting, layout, server.table))
        if capacity.keeps(size):
            highest = round(copies * replica.highest, 6) if copies == fewest else capacity.highest(size)
            yield Deployment(capacity, max(highest, size), size)
            return
        copies = math.ceil(copies * _GROWTH)
