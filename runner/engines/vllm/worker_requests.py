"""A case's seeded requests, and what the times of their tokens say."""

import random
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from runner.core.statistics import summary
from runner.engines.worker_protocol import RunFailed

MOST_GAPS = 200_000
"""Percentiles of more gaps than this come from a seeded sample of them."""


@dataclass
class TimedRequest:
    prompt: list[int]
    output_len: int
    token_times: Sequence["array[float]"]
    """For each of its `n` sequences, when each token came out."""
    detokenize: bool = False
    arrival_s: float = 0.0
    preemptions: int = 0
    cached_tokens: int = 0

    @property
    def first_token_s(self) -> float:
        """When all of its sequences had begun."""
        return max(times[0] for times in self.token_times)

    @property
    def last_token_s(self) -> float:
        return max(times[-1] for times in self.token_times)

    def check(self) -> None:
        for count in {len(times) for times in self.token_times} - {self.output_len}:
            raise RunFailed("crashed", f"vLLM generated {count} tokens where {self.output_len} were asked for.")


class Requests:
    """Draws new requests for as long as it is asked. The streams of one seed are independent of each other."""

    def __init__(self, spec: Mapping[str, Any], stream: int = 0) -> None:
        self._spec, self._options = spec, spec["engine"]
        _, self._tokens = np.random.default_rng([spec["seed"], stream]).spawn(2)
        self._prefix = self._drawn(spec.get("prefix_len") or 0)

    def _drawn(self, count: int) -> list[int]:
        tokens: list[int] = self._tokens.integers(self._spec["arch"]["vocab"], size=count).tolist()
        return tokens

    def draw(self, input_len: int | None = None, output_len: int | None = None) -> TimedRequest:
        """Of the spec's own lengths, unless others are given."""
        prompt = self._prefix + self._drawn((input_len or self._spec["input_len"]) - len(self._prefix))
        times = [array("d") for _ in range(self._options["n"])]
        return TimedRequest(prompt, output_len or self._spec["output_len"], times, self._options["detokenize"])


def gaps_s(requests: Iterable[TimedRequest]) -> "array[float]":
    """Between each token and the next of the same sequence."""
    sequences = (times for request in requests for times in request.token_times)
    return array("d", (later - earlier for times in sequences for earlier, later in pairwise(times)))


def gap_statistics(gaps: Sequence[float]) -> dict[str, dict[str, float]]:
    if len(gaps) > MOST_GAPS:
        gaps = random.Random(0).sample(gaps, MOST_GAPS)
    return {"inter_token_s": summary(gaps)} if gaps else {}


def batch_times(requests: Sequence[TimedRequest]) -> dict[str, float]:
    """`ttft_s` ends when every sequence has begun; `tpot_s` covers the time from then until the first one ends."""
    sequences = [np.asarray(times) for request in requests for times in request.token_times]
    all_begun_s, first_end_s = max(times[0] for times in sequences), min(times[-1] for times in sequences)
    if preemptions := sum(request.preemptions for request in requests):
        raise RunFailed(
            "oom",
            f"vLLM preempted sequences {preemptions} times for want of KV blocks, so the batch did not run at once. "
            "Try a smaller batch, or raise engine.args.kv_cache_memory_bytes or engine.memory_share.",
        )
    together = [times[(times >= all_begun_s) & (times <= first_end_s)] for times in sequences]
    if requests[0].output_len > 1 and all_begun_s >= first_end_s:
        raise RunFailed(
            "invalid",
            f"vLLM queued {sum(times[0] >= first_end_s for times in sequences)} of the {len(sequences)} sequences "
            "until others had ended, so the batch did not run at once. Try a smaller batch, more room for the KV "
            f"cache, or engine.args.max_num_batched_tokens={len(sequences) * len(requests[0].prompt)}.",
        )
    started_s = requests[0].arrival_s
    times_s = {"latency_s": max(times[-1] for times in sequences) - started_s, "ttft_s": all_begun_s - started_s}
    if gaps := sum(len(times) - 1 for times in together if len(times)):
        times_s["tpot_s"] = sum(times[-1] - times[0] for times in together if len(times)) / gaps
    return {name: float(seconds) for name, seconds in times_s.items()}


def request_times(request: TimedRequest) -> dict[str, float]:
    """From when it was due to arrive, so that time in any queue counts."""
    times_s = {
        "latency_s": request.last_token_s - request.arrival_s,
        "ttft_s": request.first_token_s - request.arrival_s,
    }
    if request.output_len > 1:
        times_s["tpot_s"] = max(times[-1] - times[0] for times in request.token_times) / (request.output_len - 1)
    return times_s
