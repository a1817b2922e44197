"""One scheduler of continuous batching. By default its rules are those of vLLM's v1/core/sched/scheduler.py."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from runner.estimate.serving.kv_pool import KvPool, PoolShape

Chunk = tuple[int, int, int]
"""A request, its new tokens in a step, and those of its own that lie before them."""
FIRST_SHARE, LAST_SHARE, SHARE_STEPS = 0.7, 0.098, 600
"""SGLang's new_token_ratio, which falls evenly over so many steps of decoding (srt/environ.py)."""


class Policy(NamedTuple):
    """The last three are facts of a Framework."""

    max_seqs: int
    max_batched_tokens: int
    chunks_prompts: bool = True
    prompts_first: bool = False
    admission: str = "prompt"


class Scheduler:
    """`plan` decides a step, and `advance` takes it. Requests are numbers, which index the lengths.

    Its clock counts the steps that have decoded, so a decoding request's tokens are a constant plus the clock.
    """

    def __init__(self, policy: Policy, pool: PoolShape, input_lens: Sequence[int], output_lens: Sequence[int]) -> None:
        self._policy, self._pool = policy, KvPool(pool)
        self._known = list(input_lens)
        """Each request's tokens so far: after a preemption, its output too has to be computed again."""
        self._final = [prompt + output - 1 for prompt, output in zip(input_lens, output_lens, strict=True)]
        self._final_blocks = self._pool.final_blocks(self._final)
        self.waiting: deque[int] = deque()
        self._decoding: dict[int, int] = {}
        """In the order of admission, each one's cached tokens less the clock."""
        self._ends: list[tuple[int, int]] = []
        """A heap of when each decoding request ends, by the clock."""
        self._partial, self._partial_tokens = -1, 0
        """The request whose prompt is part done, if any, and its cached tokens."""
        self._clock = self._share_since = 0
        self._promised = 0.0
        """The blocks that all running requests will hold at their ends. While those fit, nothing need be counted."""
        self.context = 0
        """Cached tokens of all decoding requests."""
        self.decodes = 0
        self.chunks: list[Chunk] = []
        """With `decodes`, the planned step."""
        self.preemptions = 0
        self._just_preempted = False

    @property
    def in_flight(self) -> int:
        return len(self.waiting) + len(self._decoding) + (self._partial >= 0)

    def plan(self) -> int:
        """Gives for how many steps the plan holds if no request arrives: 0 where there is nothing to do."""
        policy, partial = self._policy, self._partial
        self.chunks, self._just_preempted = [], False
        if partial >= 0:
            budget = policy.max_batched_tokens - (0 if policy.prompts_first else len(self._decoding))
            before = self._partial_tokens
            self.chunks.append((partial, min(self._known[partial] - before, budget), before))
        if policy.prompts_first:
            self._admit(0)
            if self.chunks:
                self.decodes = 0
                return 1
        crowded = self._promised > self._pool.capacity
        if crowded:
            self._make_room()
        self.decodes = len(self._decoding)
        if self.waiting and not (self._just_preempted or policy.prompts_first):
            self._admit(1)
        if self.chunks or self._just_preempted or not self.decodes:
            return 1 if self.chunks or self.decodes or self._just_preempted else 0
        return self._steps_with_room() if crowded else self._ends[0][0] - self._clock

    def _steps_with_room(self) -> int:
        """Of decoding, until a request ends or the blocks run out."""
        clock, pool, end = self._clock, self._pool, self._ends[0][0]
        if pool.decoding_blocks(end) <= pool.capacity:
            return end - clock
        return max(bisect_right(range(clock + 1, end), pool.capacity, key=pool.decoding_blocks), 1)

    def advance(self, steps: int, begun: list[int], ended: list[int]) -> None:
        """Adds the requests that got a token from their prompt, and those that got their last one."""
        pool, final, ends = self._pool, self._final, self._ends
        if self.decodes:
            self._clock += steps
            self.context += steps * self.decodes
        clock = self._clock
        for request, new, before in self.chunks:
            if (tokens := before + new) < self._known[request]:
                self._partial, self._partial_tokens = request, tokens
                continue
            self._partial, self._decoding[request] = -1, (at_0 := tokens - clock)
            if pool.counts:
                pool.count(at_0, final[request], 1)
            heappush(ends, (final[request] - at_0, request))
            self.context += tokens
            begun.append(request)
        while ends and ends[0][0] <= clock:
            request = heappop(ends)[1]
            if pool.counts and pool.keeps_any:
                pool.release(request, final[request], self._held(), preempted=False)
            self._remove(request)
            ended.append(request)

    def _held(self) -> float:
        """Blocks, between two steps."""
        pool, partial = self._pool, self._partial
        part = pool.blocks(self._partial_tokens, self._final[partial]) if partial >= 0 else 0.0
        return pool.decoding_blocks(self._clock) + part

    def _planned(self, steps: int) -> float:
        """Blocks, with the planned chunks and so many steps of decoding."""
        pool = self._pool
        in_chunks = sum(pool.blocks(before + new, self._final[request]) for request, new, before in self.chunks)
        return pool.decoding_blocks(self._clock + steps) + in_chunks

    def _remove(self, request: int) -> int:
        """From among the decoding requests. Gives its cached tokens."""
        at_0, final = self._decoding.pop(request), self._final[request]
        if self._pool.counts:
            self._pool.count(at_0, final, -1)
        self._promised -= self._final_blocks[request]
        self.context -= at_0 + self._clock
        return at_0 + self._clock

    def _make_room(self) -> None:
        """The newest requests give up their blocks, until the others have room for this step."""
        pool = self._pool
        while self._planned(1) > pool.capacity:
            if (request := self._partial) >= 0:
                # The older requests have taken their new blocks by now, as far as there were any.
                part = pool.blocks(self._partial_tokens, self._final[request])
                held = min(pool.decoding_blocks(self._clock + 1) + part, int(pool.capacity))
                pool.release(request, self._partial_tokens, held, preempted=True)
                self._partial, self.chunks = -1, []
                self._promised -= self._final_blocks[request]
            else:
                request = next(reversed(self._decoding))
                pool.release(request, self._decoding[request] + self._clock, int(pool.capacity), preempted=True)
                self._ends.remove((self._final[request] - self._decoding[request], request))
                heapify(self._ends)
                self._known[request] = self._remove(request) + 1
            self.waiting.appendleft(request)
            self.preemptions, self._just_preempted, self._share_since = self.preemptions + 1, True, self._clock

    def _admit(self, steps: int) -> None:
        """In the order of arrival, beside so many steps of decoding, until a request lacks tokens or blocks."""
        policy, pool, waiting, chunks = self._policy, self._pool, self.waiting, self.chunks
        running = len(self._decoding)
        budget = policy.max_batched_tokens - steps * running - (chunks[0][1] if chunks else 0)
        while waiting and budget > 0 and running + len(chunks) < policy.max_seqs:
            request = waiting[0]
            known, promised = self._known[request], self._promised + self._final_blocks[request]
            if promised > pool.capacity:
                pool.start_counting((at_0, self._final[other]) for other, at_0 in self._decoding.items())
                if (running or chunks) and not self._has_room(request, steps):
                    return
            if not policy.chunks_prompts and chunks and known > budget:
                return
            if pool.counts and pool.keeps_any:
                pool.evict(self._planned(steps))
            before = pool.cached_tokens(waiting.popleft(), known)
            new = min(known - before, budget) if policy.chunks_prompts else known - before
            chunks.append((request, new, before))
            budget, self._promised = budget - new, promised

    def _has_room(self, request: int, steps: int) -> bool:
        """For a request that not all could finish beside."""
        pool, admission, final = self._pool, self._policy.admission, self._final[request]
        if admission == "whole":
            return False
        if admission == "prompt":
            return self._planned(steps) + pool.blocks(self._known[request], final) <= pool.capacity
        fallen = min((self._clock - self._share_since) / SHARE_STEPS, 1.0)
        to_come = sum(end for end, _ in self._ends) - len(self._decoding) * self._clock
        to_come += sum(self._final[other] - before - new for other, new, before in self.chunks)
        reserved = pool.growth(to_come * (FIRST_SHARE + fallen * (LAST_SHARE - FIRST_SHARE)))
        return self._planned(steps) + reserved + self._final_blocks[request] <= pool.capacity
