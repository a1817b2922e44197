"""The order of a pipeline's passes: one forward, one backward, interleaved where there are virtual stages.

As in Narayanan et al. 2021, section 2.2, with equal stages and free sends.
"""

from functools import cache
from typing import NamedTuple


class Pass(NamedTuple):
    rank: int
    backward: bool
    chunk: int
    """Which of the rank's virtual stages."""
    micro_batch: int
    start: int
    """In forward passes of one chunk."""
    length: int


@cache
def schedule(pp: int, vpp: int, micro_batches: int, backward_length: int) -> tuple[Pass, ...]:
    """With virtual stages, `micro_batches` must be a multiple of `pp`. A `backward_length` of 0 leaves those out."""
    waiting = [_order(rank, pp, vpp, micro_batches, bool(backward_length))[::-1] for rank in range(pp)]
    free, last_stage, passes = [0] * pp, pp * vpp - 1, []
    ends: dict[tuple[bool, int, int], int] = {}
    awake = list(range(pp))
    while awake:
        rank = awake.pop()
        while waiting[rank]:
            backward, chunk, micro_batch = waiting[rank][-1]
            stage = chunk * pp + rank
            source = (stage < last_stage, min(stage + 1, last_stage)) if backward else (False, stage - 1)
            ready = ends.get((*source, micro_batch)) if backward or stage else 0
            if ready is None:
                break
            waiting[rank].pop()
            start, length = max(free[rank], ready), backward_length if backward else 1
            passes.append(Pass(rank, backward, chunk, micro_batch, start, length))
            free[rank] = ends[backward, stage, micro_batch] = start + length
            awake.append((rank - 1 if backward else rank + 1) % pp)
    return tuple(passes)


def _order(rank: int, pp: int, vpp: int, micro_batches: int, trains: bool) -> list[tuple[bool, int, int]]:
    count = micro_batches * vpp
    # Micro-batches go through each chunk in groups of pp.
    forwards = [(False, turn // pp % vpp, turn // (pp * vpp) * pp + turn % pp) for turn in range(count)]
    if not trains:
        return forwards
    backwards = [(True, vpp - 1 - chunk, micro_batch) for _, chunk, micro_batch in forwards]
    warm_up = min(pp - rank - 1 if vpp == 1 else 2 * (pp - rank - 1) + (vpp - 1) * pp, count)
    steady = [one for pair in zip(forwards[warm_up:], backwards, strict=False) for one in pair]
    return [*forwards[:warm_up], *steady, *backwards[count - warm_up :]]
