"""A node's place in a run, and the place that mpirun or torchrun has given this process."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

LOOPBACK = "127.0.0.1"
# What marks each starter, and its names for the rank, the count of ranks, and the same two on this node.
_STARTERS = {
    "TORCHELASTIC_RUN_ID": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "OMPI_COMM_WORLD_SIZE": tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "MPI_LOCALNRANKS": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
}


@dataclass(frozen=True)
class RankPlacement:
    """This node's place in a run."""

    node: int = 0
    nodes: int = 1
    peers: Sequence[str] = (LOOPBACK,)
    """Some of the run's other nodes, by name; none where they are not known."""
    attempt: str = ""
    """The same on all nodes, and different each time that the run is started."""
    local_rank: int | None = None
    """Set where someone else has started the ranks. Each then counts as a node of its own."""
    ranks_here: int = 1
    """How many of those share this machine."""


def given_place() -> RankPlacement | None:
    """This process's place, if it is one of several that were started together."""
    for mark, names in _STARTERS.items():
        if mark in os.environ and all(name in os.environ for name in names):
            rank, ranks, local_rank, ranks_here = (int(os.environ[name]) for name in names)
            peers = RankPlacement.peers if ranks_here == ranks else ()
            return RankPlacement(rank, ranks, peers, "joined", local_rank, ranks_here) if ranks > 1 else None
    return None
