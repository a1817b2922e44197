"""How long a group of ranks takes to communicate, over the links that it really crosses."""

from typing import NamedTuple

from runner.estimate.constants import Constants
from runner.estimate.device import Device
from runner.estimate.links import Curve, Curves, curves_of
from runner.estimate.values import Values, any_, floor, log, maximum, minimum, where

PORT_OVER_SLOT = 25 / 31
"""A network card is as fast as its PCIe slot allows: 200 Gb/s in one of 31 GB/s, and 400 in one of 63."""
WIDEST_ASSUMED_PORT_BYTES_S = 50e9
TWO_CHANNELS_UP_TO = 32
"""Ranks of a group in which NCCL gives a pair two of its 16 channels, and not one (ncclTopoGetNchannels)."""
CPU_START_S = 2.3e-4
"""Sockets and threads stand in for a fast link on a CPU."""


class Group(NamedTuple):
    size: Values
    local: Values
    """Members that share a fast link with any one of them, itself included."""
    link_bytes_s: Values
    stride: Values = 1.0


def reached(places: Values, draws: Values) -> Values:
    """How many of so many ranks or nodes hold any of a token's experts."""
    return places * (1 - (1 - 1 / places) ** draws)


class Network:
    """Analytic times of collectives. Bytes are those of the whole tensor, as one rank has it before or after."""

    def __init__(self, device: Device, constants: Constants, curves: Curves | None = None) -> None:
        self.device, self.constants, self._curves = device, constants, curves or curves_of(device)
        self._link_bytes_s = device.link_bytes_s * where(device.pcie, constants.pcie_speed, constants.link_speed)
        self._network_bytes_s = device.network_bytes_s * constants.network_efficiency
        self.host_bytes_s = device.host_link_bytes_s * constants.host_link_efficiency
        """Of a copy between the device and pinned memory."""

    def group(self, size: Values, stride: Values = 1.0) -> Group:
        """Ranks that lie `stride` apart."""
        device = self.device
        local = minimum(maximum(floor(device.domain / stride), 1.0), size)
        link_bytes_s = self._link_bytes_s
        if any_(device.mesh):
            wires = maximum(local - 1, 1.0) / maximum(device.domain - 1, 1.0)
            link_bytes_s = link_bytes_s * where(device.mesh, wires, 1.0)
        return Group(size, local, link_bytes_s, stride)

    def all_gather(self, group: Group, whole_bytes: Values, calls: Values = 1.0) -> Values:
        """Or a reduce-scatter: a ring, with the bytes spread over so many calls."""
        curve, size = self._curves.all_gather, group.size
        latency_s = self._latency_s(curve, size, size - 1)
        if any_(across := size > group.local):
            slower_s = (size - 1) * (self.constants.ring_step_s - curve.hop_s)
            latency_s = latency_s + across * slower_s + (size / group.local - 1) * self.constants.network_hop_s
        return calls * latency_s + self._ring_s(curve, group, whole_bytes, calls)

    def all_reduce(self, group: Group, whole_bytes: Values, one_kernel: Values = 0.0, calls: Values = 1.0) -> Values:
        """A ring's bytes both ways. Past a node's members, the latency is a tree's."""
        curve, size, nodes = self._curves.all_reduce, group.size, group.size / group.local
        if any_(one_kernel) and any_(own := one_kernel * (nodes == 1)):
            curve = _chosen(own, self._curves.one_kernel, curve)
        chain = minimum(group.local, maximum(self.device.node_gpus, 8.0))
        latency_s = self._latency_s(curve, size, chain - 1)
        if any_(size > chain):
            levels_s = log(group.local / chain) * curve.hop_s + 2 * log(nodes) * self.constants.network_hop_s
            latency_s = latency_s + levels_s / log(2.0)
        return calls * latency_s + self._ring_s(curve, group, 2 * whole_bytes, calls)

    def all_to_all(self, group: Group, sent_bytes: Values) -> Values:
        curve, size, local = self._curves.all_to_all, group.size, group.local
        inside_s = curve.transfer_s(local, sent_bytes * (local - 1) / (local * group.link_bytes_s))
        between_s = sent_bytes * (size - local) / (size * self._network_bytes_s)
        return self._exchange_latency_s(curve, group) + maximum(inside_s, between_s)

    def dispatch(self, group: Group, token_bytes: Values, top_k: Values, low_latency: Values = 0.0) -> Values:
        """Tokens to their experts, or back, by DeepEP or its like. `token_bytes` counts each of a rank's tokens once.

        A token crosses the network once for each node that has any of its experts, and is passed on once for each
        rank. The kernels for low latency send a copy straight to each expert.
        """
        curves, size, local, nodes = self._curves, group.size, group.local, group.size / group.local
        curve = _chosen(self.device.domain > self.device.node_gpus, curves.rack_dispatch, curves.dispatch)
        curve = _chosen(low_latency, curves.low_latency_dispatch, curve)
        inside = where(low_latency, top_k / nodes, reached(size, top_k)) * (local - 1) / local
        between = where(low_latency, top_k, reached(nodes, top_k)) * (nodes - 1) / nodes
        inside_s = curve.transfer_s(local, token_bytes * inside / group.link_bytes_s)
        between_s = token_bytes * between / self._network_bytes_s
        # The same few multiprocessors serve both links, so the two overlap only in part.
        return self._exchange_latency_s(curve, group) + (inside_s * inside_s + between_s * between_s) ** 0.5

    def send(self, group: Group, sent_bytes: Values) -> Values:
        """Each member to its neighbour, at the pace of the slowest pair. NCCL's all-to-all is made of such sends."""
        curve, size = self._curves.all_to_all, group.size
        pair_bytes_s = group.link_bytes_s / where(self.device.mesh, maximum(group.local - 1, 1.0), 1.0)
        seconds = curve.transfer_s(2.0, sent_bytes / pair_bytes_s)
        if any_(across := size > group.local):
            remote_s = self.constants.network_hop_s + sent_bytes / self._sender_bytes_s(group)
            seconds = where(across, maximum(remote_s, seconds * (group.local > 1)), seconds)
        return self._latency_s(curve, size, 1.0) + (size > 1) * seconds

    def exposed(self, communication_s: Values, cover_s: Values, *, sends: bool = False) -> Values:
        """What is left to wait for, when `cover_s` of compute runs beside it. `sends` are between pairs of ranks."""
        hidden = self.constants.send_overlap_efficiency if sends else self.constants.overlap_efficiency
        return communication_s - hidden * minimum(communication_s, cover_s)

    def _latency_s(self, curve: Curve, size: Values, hops: Values) -> Values:
        return (size > 1) * (curve.latency_s(hops) + self.device.cpu * CPU_START_S)

    def _exchange_latency_s(self, curve: Curve, group: Group) -> Values:
        crossing_s = (group.size > group.local) * self.constants.network_hop_s
        return self._latency_s(curve, group.size, group.size - 1) + crossing_s

    def _ring_s(self, curve: Curve, group: Group, whole_bytes: Values, calls: Values) -> Values:
        sent_bytes = whole_bytes * (group.size - 1) / group.size
        seconds = curve.transfer_s(group.size, sent_bytes / group.link_bytes_s, calls)
        if not any_(across := group.size > group.local):
            return seconds
        # Rings are laid so that every member in a node sends through its own port.
        remote_s = sent_bytes / (group.local * self._network_bytes_s)
        return where(across, maximum(remote_s, seconds * (group.local > 1)), seconds)

    def _sender_bytes_s(self, group: Group) -> Values:
        """Only a ring's last member in a node sends to the next node, through the one port that is nearest to it.

        The rings that lie side by side have adjacent last members, which share ports where a node has fewer than GPUs.
        """
        device = self.device
        widest_bytes_s = minimum(PORT_OVER_SLOT * device.host_link_bytes_s, WIDEST_ASSUMED_PORT_BYTES_S)
        port_bytes_s = minimum(widest_bytes_s, device.network_bytes_s * device.node_gpus)
        port_bytes_s = maximum(port_bytes_s / group.stride, device.network_bytes_s) * self.constants.network_efficiency
        channels = where(group.size > TWO_CHANNELS_UP_TO, 1.0, 2.0)
        return where(device.cpu, port_bytes_s, minimum(port_bytes_s, channels * self.constants.send_channel_bytes_s))


def _chosen(condition: Values, chosen: Curve, otherwise: Curve) -> Curve:
    if not any_(condition):
        return otherwise
    return Curve(*(where(condition, *pair) for pair in zip(chosen, otherwise, strict=True)))
