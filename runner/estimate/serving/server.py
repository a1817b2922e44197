"""One layout of a server: its scheduler's rules, its cache and its step times, and how it answers a load."""

import math
from bisect import bisect_left
from functools import cached_property
from typing import NamedTuple

import numpy as np

from runner.core.errors import BadInput
from runner.core.workloads import FEWEST_REQUESTS, LOAD_S, TURNS
from runner.estimate.generation_memory import GenerationMemory
from runner.estimate.layouts import Layouts
from runner.estimate.server_limits import limits
from runner.estimate.server_step import ServerStep
from runner.estimate.serving.figures import Waits
from runner.estimate.serving.kv_pool import PoolShape
from runner.estimate.serving.scheduler import Chunk, Policy, Scheduler
from runner.estimate.serving.simulation import Clients, simulate
from runner.estimate.serving.step_table import StepTable
from runner.estimate.setting import Setting

STEADY_REQUESTS, STEADY_TURNS = 600, 6
"""A load with no end is judged on so many requests, and at least so many times those in flight."""
MOST_RUNNING = 8192
"""Of a fluid's requests on one scheduler. Long before so many, more add no throughput."""
MOST_CLIENTS = 65_536
"""Of one replica. The time of a simulation grows with them."""
SETTLING_TURNS = 40
"""Clients that start together take so many to fall out of step, as far as they ever do."""
LONG_LOAD_REQUESTS = 4000
"""A scheduler that keeps up is in a steady state by then, and later requests would add nothing to the figures."""
LONG_LOAD_TURNS = 200
"""The same for each client of a closed loop, whose first requests come as a burst that the 99th percentile shows."""


class Load(NamedTuple):
    """Of all replicas together. A bound that was not given is infinite."""

    rate: float = math.inf
    concurrency: float = math.inf
    requests: float = math.inf

    @classmethod
    def of(cls, layout: Layouts) -> "Load":
        return cls(layout.rate, layout.concurrency, layout.requests)


class Pace(NamedTuple):
    """Factors on the cost model's times: of steps that only decode, of those with a prompt, and of the API server."""

    decoding: float = 1.0
    prefilling: float = 1.0
    reading: float = 1.0


AS_COSTED = Pace()


class Steady(NamedTuple):
    per_s: float
    """Requests, of all replicas."""
    tpot_s: float
    prompt_s: float
    """The steps of one prompt."""
    prefilling_share: float
    """Of the time."""


class Server:
    """Replicas that share nothing are alike, so one is simulated. Each batch in a pipeline has a scheduler."""

    def __init__(self, setting: Setting, layout: Layouts, table: StepTable | None = None) -> None:
        """`layout` is one, as floats. A `table` may be that of the same mesh with higher limits."""
        assert setting.traffic
        self.setting, self.layout, self.traffic, framework = setting, layout, setting.traffic, setting.framework
        self.step, self.memory = ServerStep(setting, layout), GenerationMemory(setting, layout)
        self.limits = limits(setting, layout)
        self.table = table or StepTable(self.step, self.limits, self.traffic)
        self._ranks = round(self.step.sharers * layout.pp)
        """Schedulers that step together."""
        self._lanes = round(layout.dp / self.step.sharers)
        """Replicas, each with an equal share of the requests."""
        self._waits: dict[tuple[Load, Pace], Waits] = {}
        self.schedulers: int = self._lanes * self._ranks
        rules = framework.chunks_prompts, framework.prompts_first, framework.admission
        self.policy = Policy(math.ceil(self.limits.max_seqs / layout.pp), int(self.limits.max_batched_tokens), *rules)

        paging = self.memory.paging
        self.longest_blocks = paging.reserved(self.traffic.longest - 1, min(self.policy[1], self.traffic.longest))
        self.fits = bool(self.memory.blocks >= self.longest_blocks)
        # Where not even one request has room, the times are told as if all had.
        blocks = self.memory.blocks / layout.pp if self.fits else self.longest_blocks * self.policy.max_seqs
        sizes = int(paging.block_tokens), paging.growing, paging.windowed, paging.window_blocks, paging.states
        caches = bool(framework.caches_prefixes and setting.arguments.enable_prefix_caching and not paging.states)
        self.pool = PoolShape(max(blocks, self.longest_blocks), *sizes, self.traffic.prefix_len or 0, caches)

    def run(self, load: Load, pace: Pace = AS_COSTED) -> Waits:
        if (load, pace) not in self._waits:
            self._waits[load, pace] = self._simulated(load, pace)
        return self._waits[load, pace]

    def _simulated(self, load: Load, pace: Pace) -> Waits:
        lanes, constants, framework = self._lanes, self.setting.constants, self.setting.framework
        lanes = int(min(lanes, load.concurrency, load.requests))
        rate, clients = load.rate / lanes, np.ceil(load.concurrency / lanes)
        if rate == math.inf and min(clients, load.requests / lanes) > MOST_CLIENTS:
            raise BadInput(
                f"concurrency={load.concurrency:.0f} gives a replica more than {MOST_CLIENTS:,} clients, which is the "
                "most that is simulated. Give fewer, or more replicas."
            )
        count, judged = self._counts(load, lanes, pace)
        inputs, outputs, due = self.traffic.requests(count, lanes)
        api = framework.api_server * pace.reading * constants.slowdown / self.setting.device.host_speed
        reading_s = api * (constants.api_request_s + constants.api_token_s * inputs)
        due_s = (due / rate).tolist() if rate < math.inf else None
        lengths = inputs.tolist(), outputs.tolist()
        served = simulate(
            [Scheduler(self.policy, self.pool, *lengths) for _ in range(self._ranks)],
            self.table.timer(pace.decoding, pace.prefilling),
            Clients(due_s, clients, reading_s.tolist(), api * constants.api_latency_s),
            plans_ahead=framework.scheduler == "overlapped" and not self.setting.device.cpu,
        )
        # Where the clients do not divide, the fullest replica is simulated, and stands for a fraction more.
        copies = lanes if rate < math.inf else min(load.concurrency, load.requests) / min(clients, count)
        if judged == slice(None):
            per_s = copies * count / served.last_token_s.max()
        elif rate < math.inf:
            per_s = load.rate
        else:  # Little's law
            per_s = load.concurrency / (served.last_token_s - served.arrival_s)[judged].mean()
        return Waits(served, outputs, judged, float(per_s))

    def _counts(self, load: Load, lanes: int, pace: Pace) -> tuple[int, slice]:
        """The requests of one lane to simulate, and those that are judged: of a steady load, neither end."""
        if load.rate == math.inf:
            clients = math.ceil(load.concurrency / lanes)
            if load.requests < math.inf:
                most = max(LONG_LOAD_REQUESTS, LONG_LOAD_TURNS * clients)
                return math.ceil(min(load.requests / lanes, most)), slice(None)
            turns = min(max(LONG_LOAD_REQUESTS // clients, TURNS), SETTLING_TURNS) + FEWEST_REQUESTS // clients
            return turns * clients, slice(turns // 2 * clients, (turns - 1) * clients)
        keeps_up = load.rate < self.saturation_per_s(pace, load.concurrency)
        if load.requests < math.inf and (
            load.requests <= LONG_LOAD_REQUESTS * lanes or not keeps_up or self.traffic.arrivals == "recorded"
        ):
            return math.ceil(load.requests / lanes), slice(None)
        if not keeps_up:
            return min(max(math.ceil(load.rate / lanes * LOAD_S), FEWEST_REQUESTS), 10 * LONG_LOAD_REQUESTS), slice(
                None
            )
        running = math.ceil(self.running_at(load.rate, pace)) * self._ranks
        judged = max(STEADY_TURNS * running, STEADY_REQUESTS if load.requests == math.inf else LONG_LOAD_REQUESTS)
        return judged + 3 * running, slice(2 * running, 2 * running + judged)

    @cached_property
    def most_running(self) -> int:
        """Requests of one scheduler, as `max_seqs` and its cache allow, with their ages evenly spread."""
        traffic, pool, paging = self.traffic, self.pool, self.memory.paging
        share = 1.0 if self.policy.admission == "whole" else 0.5
        shared_blocks = pool.prefix_len // pool.block_tokens * pool.caches * pool.growing
        each_blocks = paging.held(traffic.input_len + share * traffic.output_len) - shared_blocks
        return int(
            min(self.policy.max_seqs, MOST_RUNNING, max((pool.blocks - shared_blocks) // max(each_blocks, 1), 1))
        )

    def steady(self, running: int, pace: Pace = AS_COSTED) -> Steady:
        """With so many requests always running on each scheduler, taken as a fluid.

        Prompts come one at a time. Each takes whole steps of the budget that decoding leaves, and a last for its rest.
        """
        traffic, policy, pool = self.traffic, self.policy, self.pool
        shared = pool.prefix_len // pool.block_tokens * pool.block_tokens * pool.caches
        prompt, later_tokens = max(traffic.input_len - shared, 1), max(traffic.output_len - 1, 1)
        # Those that the budget lets through, where each decoding request needs its share of a prompt in every step.
        decodes = max(min(running - 1, int(policy.max_batched_tokens * later_tokens / (prompt + later_tokens))), 1)
        beside = 0 if policy.prompts_first or running == 1 else decodes
        budget = max(policy.max_batched_tokens - beside, 1)
        arriving = (decodes + (beside > 0)) / later_tokens  # prompts for each step of decoding
        steps = math.ceil(prompt / budget) if policy.chunks_prompts else 1
        before, context = shared + prompt * (steps - 1) // (2 * steps), traffic.input_len + traffic.output_len / 2

        def chunks_of(prompts: float) -> list[Chunk]:
            count = max(min(math.ceil(prompts), policy.max_seqs - beside), 1)
            return [(0, max(int(prompts * prompt / count), 1), before)] * count

        # Where they come faster than that, every step has its share of them.
        most = max(budget / prompt, 1 / steps)
        each = min(max(arriving if beside else math.floor(arriving), 1 / steps), most)
        mixed_s = self.table.seconds(beside, beside * context, chunks := chunks_of(each))
        plain_s = pace.decoding * self.table.seconds(running, running * context)
        # A request's share of the steps with prompts, and of the steps that its other tokens need.
        with_prompts = 1 / each
        plain = max((traffic.output_len - 1) - with_prompts * beside, 0.0) / running
        if self._ranks > 1 and running > 1:
            # A step waits for the scheduler with the most prompts, whose count is about Poisson's.
            waiting_s = self.table.waiting_s(beside, beside * context, chunks)
            waits = 1 - (plain / (plain + with_prompts)) ** (self._ranks - 1)
            plain_s += waits * max(pace.prefilling * waiting_s - plain_s, 0.0)
            fullest = chunks_of(min(each + min(arriving, arriving**0.5) * math.log(self._ranks) ** 0.5, most))
            mixed_s += self.table.waiting_s(beside, beside * context, fullest) - waiting_s
        mixed_s *= pace.prefilling
        each_s = with_prompts * mixed_s + plain * plain_s
        tpot_s = each_s * (running - (running > 1) * 0.5) / later_tokens
        return Steady(self.schedulers / each_s, tpot_s, steps * mixed_s, with_prompts * mixed_s / each_s)

    def saturation_per_s(self, pace: Pace = AS_COSTED, concurrency: float = math.inf) -> float:
        """The most requests a second that all replicas answer, however long those wait."""
        running = int(min(self.most_running, max(concurrency / self.schedulers, 1)))
        answered = self.steady(running, pace).per_s
        constants, traffic = self.setting.constants, self.traffic
        reading_s = pace.reading * (constants.api_request_s + constants.api_token_s * traffic.input_len)
        read = self._lanes * self.setting.device.host_speed / (reading_s * constants.slowdown)
        return float(min(answered, read) if self.setting.framework.api_server else answered)

    def running_at(self, rate: float, pace: Pace = AS_COSTED) -> int:
        """The fewest requests on each scheduler with which the server keeps up, or else the most that it can run."""
        counts = range(1, self.most_running)
        return 1 + bisect_left(counts, rate, key=lambda running: self.steady(running, pace).per_s)
