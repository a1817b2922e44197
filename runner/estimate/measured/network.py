"""Times of collectives from a profile, and the latency and bandwidth that they amount to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from runner.core.hardware import Hardware
from runner.estimate.collectives import Group, Network
from runner.estimate.constants import Constants, shipped
from runner.estimate.device import Device
from runner.estimate.measured.ratios import Ratios, Sample
from runner.estimate.measured.store import Profile, Timing
from runner.estimate.values import Values, any_, maximum, where

Formula = Callable[[Network, Group, Values], Values]
COLLECTIVES: dict[str, Formula] = {
    "all_reduce": Network.all_reduce,
    "all_gather": Network.all_gather,
    "reduce_scatter": Network.all_gather,
    "all_to_all": Network.all_to_all,
    "send": Network.send,
}


class Link(NamedTuple):
    latency_s: float
    bytes_s: float
    """Of the whole tensor: what nccl-tests call the algorithm's bandwidth."""


@dataclass(frozen=True, eq=False)
class MeasuredLinks:
    """Call it to get its Network."""

    tables: Mapping[tuple[str, bool], Ratios]
    """By collective, and whether the group leaves the fast link."""
    call_s: float = 0.0
    """What a collective takes inside an engine's step, beyond its time in a loop: waking, packing and waiting."""
    nudge: float = 0.0

    def __call__(self, device: Device, constants: Constants) -> Network:
        return ProfiledNetwork(self, device, constants)


def links_variant(hardware: Hardware, *, across: bool) -> str:
    """Timings hold for the same links only. One device may sit in many kinds of node."""
    inside = f"{hardware.link} {hardware.link_gb_s:g} GB/s"
    return f"{inside}, {hardware.internode_gbps_per_node:g} Gb/s a node" if across else inside


def link_tables(profile: Profile, hardware: Hardware, device: Device) -> MeasuredLinks:
    network, tables = Network(device, shipped().values), {}
    for kind, formula in COLLECTIVES.items():
        for across in (False, True):
            samples = []
            for timing in profile.of_kind(kind, links_variant(hardware, across=across)):
                size, local, whole_bytes = (timing.shape[key] for key in ("size", "local", "bytes"))
                group = network.group(local)._replace(size=size, local=local)
                ratio = timing.seconds["forward"] / formula(network, group, whole_bytes)
                samples.append(Sample((whole_bytes, size, local), ratio))
            if samples:
                tables[kind, across] = Ratios(samples)
    return MeasuredLinks(tables)


def fit_link(timings: Sequence[Timing]) -> Link | None:
    """seconds = latency + bytes / bandwidth, with each size's relative error weighed alike. None if no line fits."""
    sizes, seconds = np.array([(timing.shape["bytes"], timing.seconds["forward"]) for timing in timings]).T
    if len(set(sizes)) < 2:
        return None
    latency_s, byte_s = np.linalg.lstsq(np.stack([1 / seconds, sizes / seconds], 1), np.ones(len(sizes)), rcond=None)[0]
    return Link(max(float(latency_s), 0.0), float(1 / byte_s)) if byte_s > 0 else None


class ProfiledNetwork(Network):
    def __init__(self, measured: MeasuredLinks, device: Device, constants: Constants) -> None:
        super().__init__(device, constants)
        self._measured, self._shape = measured, Network(device, shipped().values)

    def all_gather(self, group: Group, whole_bytes: Values, calls: Values = 1.0) -> Values:
        """The model's gathers and scatters come in pairs, so each is costed as their mean."""
        analytic_s, each_bytes = super().all_gather(group, whole_bytes, calls), whole_bytes / maximum(calls, 1.0)
        kinds = "all_gather", "reduce_scatter"
        return sum(self._timed(kind, group, each_bytes, analytic_s, calls) for kind in kinds) / 2

    def all_reduce(self, group: Group, whole_bytes: Values, one_kernel: Values = 0.0, calls: Values = 1.0) -> Values:
        """A server's own kernel for one node is not the library's, which was timed."""
        analytic_s = super().all_reduce(group, whole_bytes, one_kernel, calls)
        custom = one_kernel * (group.size == group.local) * (1 - self.device.cpu)
        timed_s = self._timed("all_reduce", group, whole_bytes / maximum(calls, 1.0), analytic_s, calls)
        return where(custom, analytic_s, timed_s)

    def all_to_all(self, group: Group, sent_bytes: Values) -> Values:
        return self._timed("all_to_all", group, sent_bytes, super().all_to_all(group, sent_bytes))

    def dispatch(self, group: Group, token_bytes: Values, top_k: Values, low_latency: Values = 0.0) -> Values:
        """Its kernels are not the library's, but between nodes it is slowed as much as the timed all-to-all."""
        sent_bytes = token_bytes * top_k
        slowed = self.all_to_all(group, sent_bytes) / maximum(super().all_to_all(group, sent_bytes), 1e-12)
        return super().dispatch(group, token_bytes, top_k, low_latency) * where(group.size > group.local, slowed, 1.0)

    def send(self, group: Group, sent_bytes: Values) -> Values:
        return self._timed("send", group, sent_bytes, super().send(group, sent_bytes))

    def exposed(self, communication_s: Values, cover_s: Values, *, sends: bool = False) -> Values:
        """On a CPU the cores that compute also copy, so nothing hides."""
        return where(self.device.cpu, communication_s, super().exposed(communication_s, cover_s, sends=sends))

    def _timed(self, kind: str, group: Group, each_bytes: Values, analytic_s: Values, calls: Values = 1.0) -> Values:
        seconds = analytic_s
        for across in (False, True):
            applies = (group.size > 1) * ((group.size > group.local) == across)
            if (table := self._measured.tables.get((kind, across))) and any_(applies):
                ratio, near = table.at((each_bytes, group.size, group.local))
                unfitted = self._shape.group(group.local)._replace(size=group.size, local=group.local)
                each_s = COLLECTIVES[kind](self._shape, unfitted, each_bytes) * ratio + self._measured.call_s
                seconds = where(applies, calls * each_s * (1 + self._measured.nudge * near), seconds)
        return seconds
