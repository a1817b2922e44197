"""Finds the replicas that serve the most: every mesh is guessed at, and the best few are simulated."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from runner.core.progress import doing
from runner.core.rate_search import rounded_down
from runner.estimate.cost import with_timings
from runner.estimate.layouts import Layouts
from runner.estimate.server_limits import limits
from runner.estimate.server_step import ServerStep
from runner.estimate.serving.server import Load, Server
from runner.estimate.serving.step_table import StepTable
from runner.estimate.setting import Setting
from runner.planning.candidates import Candidates
from runner.planning.search import TOO_LARGE, replica_sizes
from runner.planning.serving.capacity import TOLERANCE, Capacity
from runner.planning.space import SearchSpace

BUDGETS = (256, 512, 1024, 2048, 4096, 8192, 16384)
"""The values of max_batched_tokens that are tried."""
RIVAL_BUDGETS = 2
"""Of a mesh, so many are simulated: those that are guessed to serve most. A tie goes to the server's own."""
CLOSE = 0.95
"""The limits of a mesh are varied only if it serves this share of what the best does."""
LEAST_PROMISE = 0.75
"""A mesh is simulated if its guess is this share of the best that was found, or to fill a `top` that was given."""
SEQS_STEP = 8
TOO_SLOW, OUTDONE = "would break the limits at any load", "would serve less than the ranked layouts"


class Replica(NamedTuple):
    """With so many copies of it as the GPUs allow, where those are given."""

    capacity: Capacity
    highest: float

    @property
    def layout(self) -> Layouts:
        return self.capacity.server.layout

    @property
    def per_gpu(self) -> float:
        return float(self.highest / self.layout.gpus)


@dataclass
class Surveyed:
    replicas: list[Replica] = field(default_factory=list)
    """Those that keep the limits at some load, the most for each GPU first."""
    slow: list[Server] = field(default_factory=list)
    too_large: list[Server] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)


def search(space: SearchSpace, setting: Setting, *, sizes_seqs: bool = True) -> Surveyed:
    spec, found, guessed = space.spec, Surveyed(), []
    setting, load = with_timings(setting), Load(math.inf, spec.concurrency or math.inf, spec.requests or math.inf)
    closed = bool(spec.concurrency and not spec.rate)
    for mesh in _meshes(space, found.dropped):
        choices = list(_choices(space, setting, mesh, load, closed=closed))
        if not (fitting := [choice for choice in choices if choice.server.fits]):
            found.too_large.append(choices[-1].server)
            continue
        usual_budget = limits(setting, mesh).max_batched_tokens
        if spec.max_tpot_s and not spec.max_ttft_s:  # a small budget would keep that limit by letting prompts queue
            fitting = [one for one in fitting if one.server.limits.max_batched_tokens >= usual_budget] or fitting[:1]
        guesses = {choice: choice.guess() for choice in fitting}
        ranked = _by_promise(guesses, usual_budget)
        guessed.append((max(guesses.values()) / mesh.gpus, ranked[:RIVAL_BUDGETS]))
    guessed.sort(key=lambda pair: -pair[0])

    found_over_guess, fewest = 1.0, space.options.top * ("top" in space.options.model_fields_set)
    for number, (guess, (first, *rivals)) in enumerate(guessed, 1):
        doing(f"Simulating replica {number} of {len(guessed)} on {space.hardware.name}")
        best_yet = max((replica.per_gpu for replica in found.replicas), default=0.0)
        needed = _is_needed(space, first, found)
        if len(found.replicas) >= fewest and guess * found_over_guess < LEAST_PROMISE * best_yet and not needed:
            found.dropped[OUTDONE] += 1
            continue
        replica = Replica(first, first.highest(first.guess() * found_over_guess))
        if replica.highest and guess and not found.replicas:
            found_over_guess = replica.per_gpu / guess
        if close := needed or not replica.highest or replica.per_gpu >= CLOSE * best_yet:
            replica = functools.reduce(_challenged, rivals, replica)
        if replica.highest:
            found.replicas.append(_with_best_seqs(space, replica, trades=close) if sizes_seqs else replica)
        else:
            found.slow.append(first.server)
    found.dropped += {TOO_LARGE: len(found.too_large), TOO_SLOW: len(found.slow)}
    found.replicas.sort(key=lambda replica: -replica.per_gpu)
    return found


def gpus_for(size: float, replica_gpus: float, highest: float) -> float:
    return math.ceil(size / highest) * replica_gpus if highest else math.inf


def _is_needed(space: SearchSpace, choice: Capacity, found: Surveyed) -> bool:
    """Whether it might serve a given load on fewer GPUs, as a small replica may a light one."""
    if "gpus" in space.fixed or not (size := space.spec.rate or space.spec.concurrency) or not found.replicas:
        return False
    fewest = min(gpus_for(size, replica.layout.gpus, replica.highest) for replica in found.replicas)
    return gpus_for(size, choice.server.layout.gpus, choice.guess() / LEAST_PROMISE) < fewest


def _meshes(space: SearchSpace, dropped: Counter[str]) -> Iterator[Layouts]:
    """Of one replica, whose `dp` ranks share the experts; or of all the GPUs or replicas, where those are given."""
    sized = space.fixed.keys() & {"gpus", "dp"}
    sizes = [space.fixed["gpus"]] if "gpus" in space.fixed else replica_sizes(space)
    if "dp" in space.fixed and "gpus" not in space.fixed:
        sizes = [size * space.fixed["dp"] for size in replica_sizes(space.holding(dp=None))]
    candidates = Candidates(space.spec, space.held, space.rules)
    for layouts in candidates.meshes(sizes):
        for mesh in map(layouts.take, range(len(layouts))):
            sharers, offered = max(mesh.ep // mesh.tp, 1), mesh.ep == 1 or mesh.ep % mesh.tp == 0
            most_ranks = max(replica_sizes(space.holding(dp=None)))
            if (sized or mesh.dp == sharers) and offered and mesh.tp * mesh.pp * sharers <= most_ranks:
                yield mesh.as_floats()
    dropped.update(candidates.dropped)


def _choices(space: SearchSpace, setting: Setting, mesh: Layouts, load: Load, *, closed: bool) -> Iterator[Capacity]:
    """The mesh with each budget of tokens, from the largest, and as many sequences as that allows."""
    assert setting.traffic
    usual, given = limits(setting, mesh), setting.arguments
    budgets = [budget for budget in BUDGETS[::-1] if budget >= (mesh.max_seqs or given.max_num_seqs)]
    if mesh.max_batched_tokens or given.max_num_batched_tokens or not budgets or not _chooses(space):
        budgets = [usual.max_batched_tokens]
    table = None
    for budget in budgets:
        layout = mesh.replace(max_batched_tokens=float(budget), max_seqs=float(min(usual.max_seqs, budget)))
        table = table or StepTable(ServerStep(setting, layout), limits(setting, layout), setting.traffic)
        yield Capacity(Server(setting, layout, table), load, closed=closed)


def _chooses(space: SearchSpace) -> bool:
    return "max_batched_tokens" in space.engine.knobs


def _by_promise(guesses: Mapping[Capacity, float], usual_budget: float) -> list[Capacity]:
    """Of those that are guessed to serve about the most, the one nearest to the usual budget comes first."""
    most = max(guesses.values()) / (1 + TOLERANCE)

    def order(choice: Capacity) -> tuple[float, float]:
        return -min(guesses[choice], most), abs(math.log(choice.server.limits.max_batched_tokens / usual_budget))

    return sorted(guesses, key=order)


def _challenged(leader: Replica, rival: Capacity) -> Replica:
    """The rival must first keep the limits just above the leader's load, which costs one simulation."""
    above = leader.highest + 1 if rival.closed else rounded_down(leader.highest * (1 + 2 * TOLERANCE) or 1.0)
    if leader.highest and not rival.keeps(above):
        return leader
    return max(leader, Replica(rival, rival.highest(above if leader.highest else None)), key=lambda one: one.highest)


def _with_best_seqs(space: SearchSpace, leader: Replica, *, trades: bool) -> Replica:
    server = leader.capacity.server
    if space.spec.max_seqs or server.setting.arguments.max_num_seqs or not _chooses(space):
        return leader

    def with_seqs(running: float) -> Capacity:
        seqs = min(math.ceil(running * server.layout.pp / SEQS_STEP) * SEQS_STEP, server.limits.max_seqs)
        return leader.capacity.of(Server(server.setting, server.layout.replace(max_seqs=float(seqs)), server.table))

    # A limit at what the load was seen to need changes nothing, and shields TPOT from a burst. A lower one trades TTFT.
    most_running = server.run(leader.capacity.load(leader.highest)).most_running
    roomy = (with_seqs(share * most_running) for share in (1.0, 1.25, 1.5, 2.0))
    if (ample := next((one for one in roomy if one.ceiling >= leader.highest), None)) and ample.keeps(leader.highest):
        leader = leader._replace(capacity=ample)
    if trades and space.spec.max_tpot_s and space.spec.max_ttft_s:
        return _challenged(leader, with_seqs(0.8 * most_running))
    return leader
