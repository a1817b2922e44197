"""Moving a model's weights from one layout to another: who lacks which bytes, and which links bring them."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.estimate.pipeline import partition
from runner.estimate.setting import Setting

MOST_ZERO_PIECES = 32
"""ZeRO 3's shards are told apart only so far; what a rank holds of a finer one is too little to matter."""


class Mesh(NamedTuple):
    first_gpu: int
    gpus: int

    @property
    def end(self) -> int:
        return self.first_gpu + self.gpus

    def overlaps(self, other: "Mesh") -> bool:
        return self.first_gpu < other.end and other.first_gpu < self.end


class Shards(NamedTuple):
    """How a layout cuts the weights. Ranks are numbered tp first and pp last, and stages count as equal."""

    tp: int = 1
    pp: int = 1
    expert_ranks: int = 1
    zero3: bool = False


class Transfer(NamedTuple):
    """In parameters."""

    received: float = 0.0
    """By the rank that lacks the most."""
    fetched: float = 0.0
    """Over the network, for each receiving rank of the worst domain. A domain fetches a weight once, and shares it."""
    sent: float = 0.0
    """Over the network, for each rank of the source. A weight leaves it once, and is relayed."""


def move_s(setting: Setting, source: tuple[Mesh, Shards], target: tuple[Mesh, Shards]) -> float:
    """`setting` is the target's. The three transfers run side by side."""
    moved, device = traffic(setting, source, target), setting.device
    if not moved.received:
        return 0.0
    network = setting.network(device, setting.constants)
    inside_s = network.send(network.group(2.0), moved.received * device.weight_bytes)
    remote_bytes = max(moved.fetched, moved.sent) * device.weight_bytes
    return float(max(inside_s, network.send(network.group(2.0, device.domain), remote_bytes) if remote_bytes else 0.0))


def traffic(setting: Setting, source: tuple[Mesh, Shards], target: tuple[Mesh, Shards]) -> Transfer:
    if source == target:
        return Transfer()
    (whole,) = partition(setting.shape, tp=1.0, pp=1.0, expert_ranks=1.0).held
    kinds = [(whole.blocks + whole.ends, False)] + [(whole.experts, True)] * bool(whole.experts)
    each = [
        [parameters * shares for shares in _lacking(source, target, int(setting.device.domain), experts=experts)]
        for parameters, experts in kinds
    ]
    return Transfer(*(float(np.max(sum(figures))) for figures in zip(*each, strict=True)))


def _lacking(
    source: tuple[Mesh, Shards], target: tuple[Mesh, Shards], domain: int, *, experts: bool
) -> tuple[Any, ...]:
    """As in Transfer, in shares of the weights: for each receiving rank, for each of their domains, and in all."""
    (giver, _), (taker, _) = source, target
    cuts = [_cuts(*side, experts=experts) for side in (source, target)]
    # Cells so fine that a rank of either layout holds each wholly or not at all.
    (depths, heights), (offsets, widths) = (_cells(cuts[0][axis][0], cuts[1][axis][0]) for axis in (0, 1))
    sizes = np.outer(heights, widths).ravel()
    needs = _holds(cuts[1], depths, offsets)
    starts = _domain_starts(taker, domain)
    first, end = max(giver.first_gpu, taker.first_gpu), min(giver.end, taker.end)
    if near := range(first // domain, (end - 1) // domain + 1):
        has = _holds(cuts[0], depths, offsets)
        if first < end:
            needs[_rows(first, end, taker.first_gpu)] &= ~has[_rows(first, end, giver.first_gpu)]
        remote, offered = (
            np.logical_or.reduceat(needs, starts),
            np.logical_or.reduceat(has, _domain_starts(giver, domain)),
        )
        here, there = (_rows(near.start, near.stop, mesh.first_gpu // domain) for mesh in (taker, giver))
        remote[here] &= ~offered[there]
    else:
        remote = np.logical_or.reduceat(needs, starts)
    members = np.diff(starts, append=taker.gpus)
    return needs @ sizes, remote @ sizes / members, remote.any(axis=0) @ sizes / giver.gpus


def _domain_starts(mesh: Mesh, domain: int) -> NDArray[np.int_]:
    """The first of its ranks in each domain."""
    return np.maximum(np.arange(-(mesh.first_gpu % domain), mesh.gpus, domain), 0)


def _rows(first: int, end: int, origin: int) -> slice:
    return slice(first - origin, end - origin)


_Axis = tuple[int, NDArray[np.int_]]


def _cuts(mesh: Mesh, shards: Shards, *, experts: bool) -> tuple[_Axis, _Axis]:
    """Along the layers and across a layer: the number of pieces, and each rank's piece."""
    stage_gpus = mesh.gpus // shards.pp
    stage, rank = np.divmod(np.arange(mesh.gpus), stage_gpus)
    pieces = shards.expert_ranks if experts else shards.tp
    finer = min(max(stage_gpus // pieces, 1), MOST_ZERO_PIECES) if shards.zero3 else 1
    return (shards.pp, stage), (pieces * finer, rank % pieces * finer + rank // pieces % finer)


@lru_cache(maxsize=4096)
def _cells(pieces: int, others: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The middles and sizes of what two even cuts of the unit interval leave."""
    edges = np.union1d(np.arange(pieces + 1) * others, np.arange(others + 1) * pieces) / (pieces * others)
    return (edges[1:] + edges[:-1]) / 2, np.diff(edges)


def _holds(cut: tuple[_Axis, _Axis], depths: NDArray[Any], offsets: NDArray[Any]) -> NDArray[np.bool_]:
    """For each rank, which cells."""
    (stages, stage), (pieces, piece) = cut
    along, across = (depths * stages).astype(int) == stage[:, None], (offsets * pieces).astype(int) == piece[:, None]
    held: NDArray[np.bool_] = along[:, :, None] & across[:, None, :]
    return held.reshape(len(stage), -1)
