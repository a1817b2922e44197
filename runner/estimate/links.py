"""How long each collective takes over a GPU's own links, from NVIDIA's timings of them.

benchmarks/collective_refit.py fits the curves. A link that was not timed has those of the timed one of its kind that is
nearest in bandwidth, scaled to its own.
"""

import json
import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.estimate.device import Device
from runner.estimate.values import Values, maximum, where

FITTED = Path(__file__).parent / "data" / "links.json"
LARGEST_RING = 4
"""NCCL leaves the sums of larger groups to the switch, where that has NVLink SHARP."""


class Curve(NamedTuple):
    start_s: Values
    hop_s: Values
    """For each further member."""
    share: Values
    """Of the link's bandwidth, that a large message of a large group gets."""
    ramp_s: Values = 0.0
    """Middling messages use slower protocols and fewer channels: t seconds of transfer take sqrt(t * ramp_s) more."""
    pair_excess: Values = 0.0
    """What a pair takes more for each byte, as a share. It falls as 1 / (members - 1)."""
    switch_saves: Values = 0.0
    """The share of the transfer that is spared where the switch does the sums."""

    def latency_s(self, hops: Values) -> Values:
        return self.start_s + hops * self.hop_s

    def transfer_s(self, members: Values, wire_s: Values, calls: Values = 1.0) -> Values:
        """Of bytes that would take `wire_s` at the link's rating, spread over so many calls."""
        seconds = wire_s * (1 + self.pair_excess / maximum(members - 1, 1.0)) / self.share
        if type(self.switch_saves) is np.ndarray or self.switch_saves:
            seconds = seconds * where(members > LARGEST_RING, 1 - self.switch_saves, 1.0)
        return seconds + (seconds * (calls * self.ramp_s)) ** 0.5


class Curves(NamedTuple):
    all_gather: Curve
    """And reduce-scatter."""
    all_reduce: Curve
    all_to_all: Curve
    one_kernel: Curve
    """The all-reduces of vLLM, SGLang and TensorRT-LLM, under a CUDA graph."""
    dispatch: Curve
    """DeepEP's kernels for throughput, on 20 multiprocessors."""
    low_latency_dispatch: Curve
    rack_dispatch: Curve
    """TensorRT-LLM's, over an NVLink that joins many nodes."""


class _Link(NamedTuple):
    pcie: bool
    bytes_s: float
    curves: Curves


def curves_of(device: Device) -> Curves:
    if np.ndim(device.link_bytes_s) == np.ndim(device.pcie) == 0:
        return _nearest(device.pcie, device.link_bytes_s)
    kinds, index = np.unique(np.broadcast_arrays(device.pcie, device.link_bytes_s), axis=1, return_inverse=True)
    table = np.array([_nearest(*kind) for kind in kinds.T.tolist()])[index.reshape(-1)]
    return Curves(*(Curve(*columns) for columns in table.transpose(1, 2, 0)))


@cache
def _nearest(pcie: float, bytes_s: float) -> Curves:
    return min(_timed(), key=lambda link: (link.pcie != bool(pcie), abs(math.log(link.bytes_s / bytes_s)))).curves


@cache
def _timed() -> list[_Link]:
    links = json.loads(FITTED.read_text(encoding="utf-8"))["links"].values()
    return [
        _Link(link["pcie"], link["gb_s"] * 1e9, Curves(*(Curve(**link[name]) for name in Curves._fields)))
        for link in links
    ]
