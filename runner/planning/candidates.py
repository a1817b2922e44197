"""Every layout worth an estimate, as arrays, with those that break a rule counted and left out."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from runner.core.errors import BadInput
from runner.core.knobs import divisors
from runner.core.layout import WHOLE_ROUNDS, Rule
from runner.core.spec import WORKLOAD_KEYS, Recompute, RunSpec
from runner.estimate.layouts import Layouts

Columns = dict[str, NDArray[Any]]
BLOCK = 2**17
"""Candidates that exist at once, which bounds a plan's memory."""
MOST_CANDIDATES = 10**8
MOST_MICRO_BATCH_TOKENS = 2**17
FEWEST_RANK_TOKENS = 128
"""Past eight ranks, a sequence is not cut finer than this."""
REPLICA_BATCHES = (*range(1, 8), *(step << octave for octave in range(1, 8) for step in (4, 5, 6, 7)), 1024)

_BUSY_REPLICAS = Rule(
    "batch",
    "each replica needs a request",
    lambda s: s.batch >= s.dp,
    "batch={s.batch} leaves some of the dp={s.dp} replicas with no request.",
)


def valid_layouts(
    spec: RunSpec, fixed: Mapping[str, Any], sizes: Iterable[int], rules: Sequence[Rule], dropped: Counter[str]
) -> Iterator[Layouts]:
    """In blocks, on each number of GPUs in `sizes`. A layout left out is counted under the first rule it breaks."""
    if spec.workload == "generate":
        rules = (*rules, _BUSY_REPLICAS)
    elif spec.workload == "train" and "vpp" not in fixed:
        rules = (*rules, WHOLE_ROUNDS)
    work = dict(spec) | {key: fixed[key] for key in ("global_batch",) if key in fixed}
    for columns in _blocks(spec, fixed, sizes):
        stand_in, valid = SimpleNamespace(**work | columns), np.ones(len(columns["gpus"]), bool)
        for rule in rules:
            broken = valid & np.logical_not(rule.holds(stand_in))
            if count := int(np.count_nonzero(broken)):
                dropped[rule.summary] += count
                valid &= ~broken
        if valid.any():
            varied = {key: column[valid] for key, column in columns.items() if key != "gpus"}
            yield Layouts.of(spec, global_batch=work["global_batch"] or 1, **varied)


def _blocks(spec: RunSpec, fixed: Mapping[str, Any], sizes: Iterable[int]) -> Iterator[Columns]:
    meshes = [mesh for gpus in sizes for mesh in _meshes(spec, fixed, gpus)]
    axes = _axes(spec, fixed, math.lcm(*{mesh[0] for mesh in meshes}))
    each = math.prod(map(len, axes.values()))
    if len(meshes) * each > MOST_CANDIDATES:
        raise BadInput(
            f"There are {len(meshes) * each:,} layouts to try, and a plan takes at most {MOST_CANDIDATES:,}. "
            "Hold a key fixed, such as cp=1 or micro_batch=1."
        )
    settings = dict(zip(axes, map(np.ravel, np.meshgrid(*axes.values(), indexing="ij")), strict=True))
    step = max(BLOCK // each, 1)
    for start in range(0, len(meshes), step):
        part = np.array(meshes[start : start + step])
        columns = {key: np.repeat(column, each) for key, column in zip(_MESH_KEYS, part.T, strict=True)}
        columns |= {key: np.tile(column, len(part)) for key, column in settings.items()}
        if "batch" in columns and "batch" not in fixed:
            columns["batch"] = columns["batch"] * columns["dp"]
        distinct = _distinct(columns, fixed)
        yield {key: column[distinct] for key, column in columns.items()}


_MESH_KEYS = ("gpus", "tp", "pp", "cp", "sp", "dp", "vpp")


def _meshes(spec: RunSpec, fixed: Mapping[str, Any], gpus: int) -> Iterator[tuple[int, ...]]:
    """The ways to factor the GPUs, each with the virtual stages that cut its stages evenly."""
    model, keys = spec.arch, WORKLOAD_KEYS[spec.workload]
    context_ranks = max((spec.seq_len or 0) // FEWEST_RANK_TOKENS, 8) if "cp" in keys else 1

    def degrees(key: str, left: int, most: int) -> Iterable[int]:
        if key in fixed:
            return [fixed[key]] * (left % fixed[key] == 0)
        return itertools.takewhile(lambda degree: degree <= max(most, 1), divisors(left))

    for tp in degrees("tp", gpus, model.heads):
        for pp in degrees("pp", gpus // tp, model.layers):
            chunks = divisors(-(-model.layers // pp)) if pp > 1 and "vpp" in keys else (1,)
            for cp in degrees("cp", gpus // (tp * pp), context_ranks):
                for sp in degrees("sp", gpus // (tp * pp * cp), min(model.heads, context_ranks // cp)):
                    if (dp := gpus // (tp * pp * cp * sp)) == fixed.get("dp", dp):
                        yield from ((gpus, tp, pp, cp, sp, dp, vpp) for vpp in _given(fixed, "vpp", chunks))


def _axes(spec: RunSpec, fixed: Mapping[str, Any], gpus: int) -> dict[str, Sequence[Any]]:
    """The values of the keys that do not factor the GPUs, plainest first, so that a tie goes to the plainer layout."""
    axes: dict[str, Sequence[Any]] = {"ep": divisors(math.gcd(spec.arch.experts or 1, gpus))}
    if spec.workload == "generate":
        axes["batch"] = REPLICA_BATCHES
    else:
        largest = max(MOST_MICRO_BATCH_TOKENS // (spec.seq_len or 1), 1)
        axes["zero"] = (0, 1, 2, 3) if spec.workload == "train" else (0, 3)
        axes["recompute"] = get_args(Recompute) if spec.workload == "train" else ("none",)
        axes["sequence_parallel"] = (True, False)
        axes["micro_batch"] = [size for size in divisors(fixed["global_batch"]) if size <= largest]
    return {key: _given(fixed, key, values) for key, values in axes.items()}


def _given(fixed: Mapping[str, Any], key: str, otherwise: Sequence[Any]) -> Sequence[Any]:
    return [fixed[key]] if key in fixed else otherwise


def _distinct(columns: Columns, fixed: Mapping[str, Any]) -> NDArray[np.bool_]:
    """False where a switch is on that has nothing to act on, so that the layout is another one over again."""
    distinct = np.ones(len(columns["gpus"]), bool)
    if "zero" in columns and "zero" not in fixed:
        distinct &= (columns["zero"] == 0) | (columns["gpus"] > columns["tp"] * columns["pp"])
    if "sequence_parallel" in columns and "sequence_parallel" not in fixed:
        distinct &= ~columns["sequence_parallel"] | (columns["tp"] > 1)
    return distinct


def joined(parts: Sequence[Layouts]) -> Layouts:
    """Blocks of one search, as one."""
    columns = zip(vars(parts[0]), zip(*(vars(part).values() for part in parts), strict=True), strict=True)
    return Layouts(**{key: np.concatenate(all_) if type(all_[0]) is np.ndarray else all_[0] for key, all_ in columns})
