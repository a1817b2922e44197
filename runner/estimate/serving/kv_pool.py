"""The blocks of one scheduler's KV cache: how many are held, and what a preempted request finds again."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np


class PoolShape(NamedTuple):
    """All but `prefix_len` and `caches` are as in Paging."""

    blocks: float
    block_tokens: int = 16
    growing: float = 1.0
    windowed: float = 0.0
    window_blocks: float = 0.0
    states: float = 0.0
    prefix_len: int = 0
    caches: bool = True
    """Whether blocks that were computed before are used again."""


class KvPool:
    """Decoding requests all grow by a token a step, so it counts them by their place in a block, and not one by one.

    A request's windows and states are counted at their full size from its start. The shared prefix is held once.
    """

    def __init__(self, shape: PoolShape) -> None:
        self._shape, self._size, self._growing = shape, shape.block_tokens, shape.growing
        self._shared = shape.prefix_len // self._size * shape.caches
        self.capacity = shape.blocks - self._shared * shape.growing + 1e-6
        self._has_fixed = bool(shape.windowed or shape.states)
        self.counts = False
        """Whether it is told of decoding requests. It need not be while all could finish side by side."""
        self._places: dict[int, int] = {}
        """How many decoding requests have each remainder of tokens, at step 0."""
        self._runs = 0
        """The blocks that they would have held then, less the shared ones."""
        self._fixed = 0.0
        self._prefix_cached = 0
        self._free: deque[list[int]] = deque()
        """While a preempted request has blocks left: the count in each run of free ones, oldest first."""
        self._kept: dict[int, list[int]] = {}
        self._taken = 0

    def blocks(self, tokens: int, final_tokens: int) -> float:
        """Of one request that has cached `tokens`, and will end with `final_tokens`."""
        grown = self._growing * max(-(-tokens // self._size) - self._shared, 0)
        return grown + self._fixed_blocks(final_tokens) if self._has_fixed else grown

    def final_blocks(self, final_tokens: Sequence[int]) -> list[float]:
        """Of each request at its end."""
        lengths, places = np.unique(final_tokens, return_inverse=True)
        blocks: list[float] = np.array([self.blocks(tokens, tokens) for tokens in lengths.tolist()])[places].tolist()
        return blocks

    def growth(self, tokens: float) -> float:
        """About the blocks that so many more tokens take."""
        return self._growing * tokens / self._size

    def _fixed_blocks(self, final_tokens: int) -> float:
        shape = self._shape
        return shape.windowed * min(-(-final_tokens // self._size), shape.window_blocks) + shape.states

    def decoding_blocks(self, step: int) -> float:
        """Of all decoding requests, once so many steps of decoding have run."""
        size, runs = self._size, self._runs
        for place, count in self._places.items():
            runs += count * -(-(place + step) // size)
        return self._growing * runs + self._fixed

    def start_counting(self, decoding: Iterable[tuple[int, int]]) -> None:
        """Unless it has. Each request is given by its tokens at step 0 and at its end."""
        if not self.counts:
            self.counts = True
            for tokens in decoding:
                self.count(*tokens, 1)

    def count(self, tokens_at_0: int, final_tokens: int, change: int) -> None:
        """Adds a decoding request, or with a `change` of -1 takes it away."""
        runs, place = divmod(tokens_at_0, self._size)
        self._runs += change * (runs - self._shared)
        if left := self._places.get(place, 0) + change:
            self._places[place] = left
        else:
            del self._places[place]
        if self._has_fixed:
            self._fixed += change * self._fixed_blocks(final_tokens)

    def cached_tokens(self, request: int, tokens: int) -> int:
        """Those of a request's that it need not compute, as it is let in. The last one is always computed."""
        blocks, self._prefix_cached = self._prefix_cached, self._shared
        if run := self._kept.pop(request, None):
            found = min(run[0], (tokens - 1) // self._size - blocks)
            blocks, run[0], self._taken = blocks + found, run[0] - found, self._taken + found
        return blocks * self._size

    @property
    def keeps_any(self) -> bool:
        return bool(self._kept)

    def release(self, request: int, tokens: int, held: float, *, preempted: bool) -> None:
        """Of a request with so many cached tokens, where all together hold `held` blocks. It has not been taken away.

        vLLM's BlockPool reuses a part-filled block first, and then those that were freed first, from a request's end.
        """
        if not self._shape.caches or self._has_fixed:
            return
        if not self._kept:
            self._free, self._taken = deque([[int(self.capacity - held)]]), round(held)
        self.evict(held)
        whole, rest = divmod(tokens, self._size)
        run = [max(whole - self._shared, 0)]
        self._free.appendleft([rest > 0])
        self._free.append(run)
        self._taken -= run[0] + (rest > 0)
        if preempted:
            self._kept[request] = run

    def evict(self, held: float) -> None:
        """Takes the blocks by which the requests have grown from among the free ones."""
        wanted, self._taken = round(held) - self._taken, round(held)
        while wanted > 0 and self._free:
            run = self._free[0]
            wanted, run[0] = wanted - run[0], max(run[0] - wanted, 0)
            if not run[0]:
                self._free.popleft()
