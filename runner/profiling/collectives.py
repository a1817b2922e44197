"""The collectives that are worth timing, the most useful first."""

from runner.core.hardware import Hardware
from runner.estimate.measured.network import COLLECTIVES, links_variant
from runner.estimate.measured.store import Timing

BYTES = {"cpu": (20, 12, 24, 16, 18, 22, 14), "cuda": (24, 14, 28, 20, 26, 22, 18, 16, 12)}
"""Powers of two, in an order whose first few already span latency and bandwidth."""


def wanted_collectives(hardware: Hardware, per_node: int, nodes: int) -> list[Timing]:
    """On one node, groups of each size. On more, the group of all ranks, and groups with one rank on each node."""
    halves = [(1 << power, 1) for power in range(per_node.bit_length(), 0, -1) if per_node % (1 << power) == 0]
    groups = dict.fromkeys([(per_node * nodes, 1), *(halves if nodes == 1 else [(nodes, per_node)])])
    domain = hardware.link_domain or per_node
    timings = []
    for power in BYTES["cpu" if hardware.vendor == "cpu" else "cuda"]:
        for size, stride in groups:
            local = min(max(domain // stride, 1), size)
            shape = {"bytes": 2**power, "size": size, "local": local, "stride": stride}
            variant = links_variant(hardware, across=size > local)
            timings += [Timing(kind=kind, variant=variant, shape=shape).asking(["forward"]) for kind in COLLECTIVES]
    return timings
