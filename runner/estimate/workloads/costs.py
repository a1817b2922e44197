"""What a workload's module tells the cost model."""

from collections.abc import Callable
from typing import NamedTuple

from runner.estimate.host_memory import HostBytes
from runner.estimate.setting import Setting
from runner.estimate.values import Values, any_

QUEUE = "queue"
"""The part of a breakdown in which a request waits to be admitted, and so takes no time of a device."""


class Costs(NamedTuple):
    breakdown_s: dict[str, Values]
    """Adds up to the workload's `time_metric`."""
    memory_bytes: dict[str, Values]
    """Of the fullest rank. It has the parts `reserve` and `context`."""
    fits: Values
    metrics: dict[str, Values]
    """Its other figures, under the names of core/metrics.py."""
    device_s: Callable[[Setting], Values]
    """The time of the same work under another setting, before any slowdown."""
    interval_s: Values = None
    """Its low and high end, where they do not follow from the breakdown."""
    least_bytes: dict[str, Values] | None = None
    """The parts with which it could still run, where its work can wait for room."""
    host: HostBytes = HostBytes()
    slower_s: dict[str, Values] | None = None
    """The breakdown on a much slower path that the software may take. The interval reaches as far as that one's."""


def slowed(setting: Setting, times_s: dict[str, Values]) -> dict[str, Values]:
    """With the calibration's factor on all times."""
    slowdown = setting.constants.slowdown
    return {name: seconds * slowdown for name, seconds in times_s.items()} if any_(slowdown != 1) else times_s
