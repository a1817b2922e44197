"""The cost model's time for any step of one server, as tables that a simulation can read in a microsecond.

A step is a sum: the layers' GEMMs and collectives by its tokens, the head by its requests, the reads of the KV cache by
its decoding requests and their context, and each chunk's attention. Each term is costed on a grid, in one call.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache

import numpy as np

from runner.core.traffic import Times, Traffic
from runner.estimate.server_limits import Limits
from runner.estimate.server_step import Batch, ServerStep
from runner.estimate.serving.scheduler import Chunk, Scheduler
from runner.estimate.serving.simulation import Timer
from runner.estimate.values import smooth_maximum

_POINTS_AN_OCTAVE = 4
_MANY_CHUNKS = 8
_TILE = 128
"""A GEMM pays for part-filled tiles of so many rows, and a grid's larger points are at their middles."""


def _grid(most: float, *edges: float) -> Times:
    """From 1 to past `most`, with a point on each side of every edge at which a cost jumps.

    No point depends on `most`, so a server's times do not depend on the limits for which its table was made.
    """
    points = np.round(2 ** np.arange(0, np.log2(most) + 1, 1 / _POINTS_AN_OCTAVE))
    points = np.where(points > 4 * _TILE, points // _TILE * _TILE + _TILE / 2, points)
    return np.array(sorted({*points, *(edge + side for edge in edges for side in (0, 1) if 0 < edge < points[-1])}))


class _Curve(dict[int, float]):
    """Straight between a grid's points, and flat beyond. Each whole number is worked out when it is first asked for."""

    def __init__(self, grid: Times, values: Times) -> None:
        self._grid, self._values = grid.tolist(), values.tolist()

    def __missing__(self, size: int) -> float:
        grid, values = self._grid, self._values
        value: float = values[0] if size <= grid[0] else values[-1]
        if grid[0] < size < grid[-1]:
            above = bisect_left(grid, size)
            part = (grid[above] - size) / (grid[above] - grid[above - 1])
            value = values[above] + part * (values[above - 1] - values[above])
        self[size] = value
        return value


class StepTable:
    def __init__(self, step: ServerStep, limits: Limits, traffic: Traffic) -> None:
        """It holds for any lower limits too."""
        framework, longest = step.framework, traffic.longest
        self._sharers, self._stages = round(step.sharers), round(step.layouts.pp)
        self._terms = cache(self._terms_of)
        most_tokens = min(limits.max_batched_tokens, limits.max_seqs * longest)
        most_tokens = most_tokens if framework.chunks_prompts else most_tokens + longest
        tokens, seqs = _grid(most_tokens, framework.piecewise_tokens), _grid(limits.max_seqs, framework.graph_requests)
        lengths = _grid(min(most_tokens, longest))
        short, long = traffic.input_len, traffic.input_len + traffic.output_len
        cached = max(traffic.prefix_len or 0, traffic.input_len / 2)
        series = {
            "body": Batch(1.0, tokens),
            "fullest": Batch(1.0, tokens if step.sharers > 1 else tokens[:1], mean_tokens=1.0),
            "one prompt": Batch(1.0, seqs),
            "beside": Batch(1.0, 1.0, decodes=seqs, context=short),
            "short": Batch(decodes=seqs, context=short),
            "long": Batch(decodes=seqs, context=long),
            "chunk": Batch(1.0, lengths),
            "chunks": Batch(_MANY_CHUNKS, _MANY_CHUNKS * lengths),
            "later chunk": Batch(1.0, lengths, cached),
        }
        columns = [np.broadcast_arrays(*batch[:-1], batch.mean_tokens or batch.tokens) for batch in series.values()]
        timed = step.time(Batch(*map(np.concatenate, zip(*columns, strict=True))))
        edges = np.cumsum([len(column[0]) for column in columns])
        # A stage that has more than its share of the layers holds up the whole pipeline.
        scale = step.setting.constants.slowdown * step.layouts.pp * step.stage_share

        def by_series(seconds: Times) -> dict[str, Times]:
            return dict(zip(series, np.split(np.broadcast_to(seconds * scale, edges[-1]), edges[:-1]), strict=True))

        prompts_s, reads_s = by_series(timed.prompt_attention_s), by_series(timed.decode_attention_s)
        rest_s = by_series(sum(timed.device_s.values()) - timed.prompt_attention_s - timed.decode_attention_s)
        self._body_s = _Curve(tokens, rest_s["body"])
        self._experts_s = _Curve(tokens, rest_s["body"] - rest_s["fullest"]) if step.sharers > 1 else None
        """The part of that which ranks share, and which so goes by their mean tokens."""
        self._head_s = _Curve(seqs, rest_s["short"] - rest_s["one prompt"])
        token_s = (reads_s["long"] - reads_s["short"]) / (long - short)
        token_s = np.minimum(token_s, reads_s["short"] / short)  # so that no shorter context takes less than no time
        self._reads_s = _Curve(seqs, reads_s["short"] - token_s * short)
        self._reads_s[0] = 0.0
        self._cached_token_s = _Curve(seqs, token_s / seqs)
        further_s = (prompts_s["chunks"] - prompts_s["chunk"]) / (_MANY_CHUNKS - 1)
        self._chunk_s, self._first_chunk_s = _Curve(lengths, further_s), _Curve(lengths, prompts_s["chunk"] - further_s)
        self._earlier_token_s = _Curve(lengths, (prompts_s["later chunk"] - prompts_s["chunk"]) / cached)
        self._host = [
            (
                _Curve(seqs, host_s["short"]),
                _Curve(tokens, host_s["body"]),
                float(host_s["beside"][0] - host_s["body"][0]),
                float(host_s["short"][1] - host_s["short"][0]),
            )
            for host_s in map(by_series, (timed.host.launch_s + timed.host.overlapped_s, timed.host.serial_s))
        ]
        """Beside the device, and before it: by requests if all decode, by tokens, for a mix, and for a request."""

    def seconds(self, decodes: int, context: float, chunks: Sequence[Chunk] = ()) -> float:
        """Of a step in which all ranks are alike."""
        device_s, _, beside_s, before_s = self._step(decodes, context, chunks)
        seconds: float = smooth_maximum(device_s, beside_s) + before_s
        return seconds

    def waiting_s(self, decodes: int, context: float, chunks: Sequence[Chunk]) -> float:
        """Of a step in which another scheduler, and not this one, has those chunks."""
        device_s, tokens, beside_s, before_s = self._step(decodes, context, chunks)
        if self._experts_s is not None and self._stages == 1:  # the experts' work is counted where its prompt is
            device_s += self._experts_s[decodes] - self._experts_s[tokens]
        return float(smooth_maximum(device_s, beside_s)) + before_s

    def _step(self, decodes: int, context: float, chunks: Sequence[Chunk]) -> tuple[float, int, float, float]:
        """The device's seconds, the step's tokens, and the host's seconds beside the device and before it."""
        tokens, chunks_s = decodes, self._first_chunk_s[chunks[0][1]] if chunks else 0.0
        for _, new, before in chunks:
            tokens, chunks_s = tokens + new, chunks_s + self._chunk_s[new] + self._earlier_token_s[new] * before
        device_s, token_s, beside_s, before_s = self._terms(decodes, tokens, len(chunks))
        return device_s + token_s * context + chunks_s, tokens, beside_s, before_s

    def _terms_of(self, decodes: int, tokens: int, prompts: int) -> tuple[float, float, float, float]:
        """But for the chunks' attention: the device's seconds, those for each cached token, and the host's two."""
        mixed, more = decodes > 0, decodes + prompts - 1 - (decodes > 0)
        beside_s, before_s = (
            by_tokens[tokens] + mixed * mix_s + more * request_s if prompts else by_requests[decodes]
            for by_requests, by_tokens, mix_s, request_s in self._host
        )
        device_s = self._reads_s[decodes] + self._body_s[tokens] + self._head_s[decodes + prompts]
        return device_s, self._cached_token_s[decodes], beside_s, before_s

    def timer(self, decoding: float = 1.0, prefilling: float = 1.0) -> Timer:
        """With a factor on the steps that only decode, and one on those that have a prompt."""
        step, terms, experts_s, sharers = self._step, self._terms, self._experts_s, self._sharers

        def of_one(ranks: Sequence[Scheduler], steps: int) -> float:
            rank = ranks[0]
            decodes, chunks = rank.decodes, rank.chunks
            if chunks:
                device_s, _, beside_s, before_s = step(decodes, decodes and rank.context, chunks)
            else:  # most steps, so it is spelt out
                device_s, token_s, beside_s, before_s = terms(decodes, decodes, 0)
                device_s += token_s * (rank.context + decodes * (steps - 1) / 2)
            seconds: float = (smooth_maximum(device_s, beside_s) + before_s) * (prefilling if chunks else decoding)
            return seconds

        def of_many(ranks: Sequence[Scheduler], steps: int) -> float:
            """They meet at each layer's experts, so all go at the pace of the fullest."""
            assert experts_s is not None
            slowest_s = all_tokens = 0.0
            for rank in ranks:
                decodes = rank.decodes
                own_s, tokens, *host_s = step(
                    decodes, decodes and rank.context + decodes * (steps - 1) / 2, rank.chunks
                )
                own_s, all_tokens = own_s - experts_s[tokens], all_tokens + tokens
                if tokens and own_s > slowest_s:
                    slowest_s, (beside_s, before_s), pace = own_s, host_s, prefilling if rank.chunks else decoding
            below, part = divmod(all_tokens / len(ranks), 1)
            shared_s = experts_s[int(below)] * (1 - part) + (part and experts_s[int(below) + 1] * part)
            return (float(smooth_maximum(slowest_s + shared_s, beside_s)) + before_s) * pace

        def of_pipeline(ranks: Sequence[Scheduler], steps: int) -> float:
            """No batch overtakes another, so all go round at the pace of the slowest (Agrawal et al. 2024, Sarathi)."""
            if sharers == 1:
                return max([of_one((rank,), steps) for rank in ranks if rank.decodes or rank.chunks])
            batches = (ranks[first : first + sharers] for first in range(0, len(ranks), sharers))
            return max([of_many(batch, steps) for batch in batches if any(r.decodes or r.chunks for r in batch)])

        return of_pipeline if self._stages > 1 else of_many if sharers > 1 else of_one
