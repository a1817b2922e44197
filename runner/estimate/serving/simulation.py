"""Runs requests through schedulers. It jumps over steps that only decode, so its cost grows with the requests alone."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from runner.core.traffic import Times
from runner.estimate.serving.scheduler import Scheduler

Timer = Callable[[Sequence[Scheduler], int], float]
"""The mean seconds of so many steps, as schedulers that step together have planned them."""


class Clients(NamedTuple):
    due_s: Sequence[float] | None
    """When each request is to be sent. With none, it is sent when another is answered."""
    most: float
    """In flight."""
    reading_s: Sequence[float]
    """What an API server spends on each, one after another."""
    delay_s: float = 0.0
    """Of the way to the scheduler besides."""


class Steps(NamedTuple):
    """Each array has a number for each run of like steps, of the fullest scheduler."""

    repeats: Times
    each_s: Times
    decodes: Times
    context: Times
    """Of all decoding requests, at the start."""
    prompts: Times
    prompt_tokens: Times
    cached: Times


class Served(NamedTuple):
    """Each array has a time for each request."""

    arrival_s: Times
    admitted_s: Times
    first_token_s: Times
    last_token_s: Times
    log: list[float]
    """The fields of Steps, for one run of steps after another."""
    preemptions: int

    @property
    def steps(self) -> Steps:
        return Steps(*np.array(self.log, float).reshape(-1, len(Steps._fields)).T)


def simulate(ranks: Sequence[Scheduler], timer: Timer, clients: Clients, *, plans_ahead: bool = False) -> Served:
    """With `plans_ahead` a step is planned while the one before it runs, so an arrival waits for the one after."""
    due_s, reading_s, count = clients.due_s, clients.reading_s, len(clients.reading_s)
    arrival_s, admitted_s, first_s, last_s = list(due_s or [0.0] * count), *([-1.0] * count for _ in range(3))
    coming: deque[tuple[float, int]] = deque()
    now_s = read_until_s = lag_s = 0.0
    sent = answered = 0
    log: list[float] = []
    begun: list[int] = []
    ended: list[int] = []
    only, most, delay_s = ranks[0] if len(ranks) == 1 else None, clients.most, clients.delay_s
    while answered < count:
        while sent < count and sent - answered < most:
            if due_s is None:
                arrival_s[sent] = now_s
            read_until_s = max(read_until_s, now_s, arrival_s[sent]) + reading_s[sent]
            coming.append((read_until_s + delay_s, sent))
            sent += 1
        while coming and coming[0][0] <= now_s - lag_s:
            (only or min(ranks, key=_in_flight)).waiting.append(coming.popleft()[1])

        if not (steps := only.plan() if only else min([held for rank in ranks if (held := rank.plan())], default=0)):
            now_s, lag_s = max(now_s, coming[0][0]), 0.0
            continue
        each_s = timer(ranks, steps)
        if steps > 1 and coming and not (only and only.waiting):
            until_seen = math.ceil((coming[0][0] - now_s) / each_s + plans_ahead - 1e-9)
            if until_seen < steps:
                steps = until_seen if until_seen > 1 else 1
                each_s = timer(ranks, steps)
        fullest, prompt_tokens, cached = only or max(ranks, key=_tokens), 0, 0
        for _, new, before in fullest.chunks:
            prompt_tokens, cached = prompt_tokens + new, cached + before
        log += steps, each_s, fullest.decodes, fullest.context, len(fullest.chunks), prompt_tokens, cached

        for rank in ranks:
            for request, _, _ in rank.chunks:
                if admitted_s[request] < 0:
                    admitted_s[request] = now_s
            rank.advance(steps, begun, ended)
        now_s, lag_s = now_s + steps * each_s, each_s * plans_ahead
        while begun:
            if first_s[request := begun.pop()] < 0:
                first_s[request] = now_s
        while ended:
            last_s[ended.pop()], answered = now_s, answered + 1
    preemptions = sum(rank.preemptions for rank in ranks)
    return Served(np.array(arrival_s), np.array(admitted_s), np.array(first_s), np.array(last_s), log, preemptions)


def _in_flight(rank: Scheduler) -> int:
    return rank.in_flight


def _tokens(rank: Scheduler) -> int:
    return rank.decodes + sum(new for _, new, _ in rank.chunks)
