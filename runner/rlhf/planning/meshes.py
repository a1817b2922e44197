"""Which GPUs each call gets: the meshes on offer, and the assignments of them that could be the quickest."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.rlhf.cost.moves import Mesh
from runner.rlhf.cost.placement import is_aligned

MOST_PARTS = 8
BEAM = 3000
"""Partial assignments that are kept from one call to the next."""


class Assignments(NamedTuple):
    meshes: list[tuple[Mesh, ...]]
    """A mesh for each call, the lowest bound first."""
    bounds_s: list[float]
    """The iteration's time if each call had its quickest layout, and took the least beside its run."""
    left_out_s: float
    """The lowest bound among those that the beam had no room for."""


def offered_meshes(gpus: int, node_gpus: int, given_edges: Iterable[int] = ()) -> list[Mesh]:
    """The cluster is cut into at most eight parts, and a mesh is a run of them."""
    nodes = -(-gpus // node_gpus)
    if nodes <= MOST_PARTS // 2:
        inside = min(gpus, node_gpus)
        part = next(size for size in range(1, inside + 1) if inside % size == 0 and gpus <= MOST_PARTS * size)
        edges = set(range(0, gpus, part))
    else:
        parts = next((count for count in range(MOST_PARTS, 3, -1) if nodes % count == 0), MOST_PARTS)
        edges = {round(step * nodes / parts) * node_gpus for step in range(parts)}
    pairs = itertools.combinations(sorted({*edges, *given_edges, gpus}), 2)
    meshes = (Mesh(first, end - first) for first, end in pairs)
    return sorted((mesh for mesh in meshes if is_aligned(mesh, node_gpus, gpus)), key=lambda mesh: -mesh.gpus)


def assignments(
    inputs: Sequence[Sequence[int]], quickest_s: Sequence[Mapping[Mesh, float]], below_s: float
) -> Assignments:
    """Call by call, over all partial assignments at once. `quickest_s` has each call's meshes."""
    edges = np.array(
        sorted({edge for times_s in quickest_s for mesh in times_s for edge in (mesh.first_gpu, mesh.end)})
    )
    # A row for each partial assignment: when each part of the cluster is free, when each call ends, and its mesh.
    free_s, ends_s, chosen = np.zeros((1, len(edges) - 1)), np.zeros((1, 0)), np.zeros((1, 0), int)
    left_out_s, bounds_s = np.inf, np.zeros(1)
    for position, times_s in enumerate(quickest_s):
        covers = np.array([(edges[:-1] >= mesh.first_gpu) & (edges[:-1] < mesh.end) for mesh in times_s])
        rows, meshes = np.divmod(np.arange(len(free_s) * len(covers)), len(covers))
        ready_s = ends_s[:, list(inputs[position])].max(axis=1, initial=0.0)[rows]
        free_s = free_s[rows]
        end_s = np.maximum((free_s * covers[meshes]).max(axis=1), ready_s) + np.array([*times_s.values()])[meshes]
        free_s = np.where(covers[meshes], end_s[:, None], free_s)
        ends_s, chosen = np.column_stack((ends_s[rows], end_s)), np.column_stack((chosen[rows], meshes))
        bounds_s = _bounds_s(free_s, np.diff(edges), ends_s, inputs, quickest_s)
        order = np.flatnonzero(bounds_s < below_s)
        order = order[np.argsort(bounds_s[order], kind="stable")]
        left_out_s = min(left_out_s, bounds_s[order[BEAM:]].min(initial=np.inf))
        free_s, ends_s, chosen, bounds_s = (column[order[:BEAM]] for column in (free_s, ends_s, chosen, bounds_s))
    offered = [list(times_s) for times_s in quickest_s]
    found = [tuple(own[index] for own, index in zip(offered, row, strict=True)) for row in chosen.tolist()]
    return Assignments(found, bounds_s.tolist(), float(left_out_s))


def _bounds_s(
    free_s: NDArray[Any],
    gpus: NDArray[Any],
    ends_s: NDArray[Any],
    inputs: Sequence[Sequence[int]],
    quickest_s: Sequence[Mapping[Mesh, float]],
) -> NDArray[Any]:
    """No way to place the other calls ends sooner: by their chains of inputs, and by the GPU time that they need."""
    ends, starts = list(ends_s.T), []
    soonest_s, bound_s = free_s.min(axis=1), free_s.max(axis=1)
    later = range(len(ends), len(inputs))
    for position in later:
        starts.append(np.maximum.reduce([soonest_s, *(ends[other] for other in inputs[position])]))
        ends.append(starts[-1] + min(quickest_s[position].values()))
    least_gpu_s = [min(mesh.gpus * time_s for mesh, time_s in quickest_s[position].items()) for position in later]
    for start_s, end_s in zip(starts, ends[later.start :], strict=True):
        needed_gpu_s = sum(gpu_s * (other_s >= start_s) for gpu_s, other_s in zip(least_gpu_s, starts, strict=True))
        packed_s = (np.maximum(free_s, start_s[:, None]) @ gpus + needed_gpu_s) / gpus.sum()
        bound_s = np.maximum.reduce([bound_s, end_s, packed_s])
    return np.asarray(bound_s)
