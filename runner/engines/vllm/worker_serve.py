"""`workload=serve`: requests that arrive at a rate, or from clients that each wait for an answer."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from runner.core.limits import LatencyLimits, kept_up
from runner.core.rate_search import next_rate
from runner.core.traffic import Traffic
from runner.engines.vllm.worker_engine import LoadedEngine
from runner.engines.vllm.worker_requests import (
    Requests,
    TimedRequest,
    gap_statistics,
    gaps_s,
    request_times,
)
from runner.engines.worker_protocol import Worker

WARMUP_BATCH = 8
WARMUP_OUTPUT_LEN = 8
PROGRESS_S = 2.0


def measure_load(case: Worker, engine: LoadedEngine) -> None:
    """Under `tune` it goes on to further rates, on the same loaded model."""
    spec = case.spec
    untimed = Requests(spec | {"output_len": min(spec["output_len"], WARMUP_OUTPUT_LEN)}, stream=1)

    def run_untimed() -> None:
        engine.run_batch([untimed.draw() for _ in range(min(spec["concurrency"] or WARMUP_BATCH, WARMUP_BATCH))])

    case.phase("warming up")
    for _ in range(spec["warmup"]):
        run_untimed()
    verdicts: list[tuple[float, bool]] = []
    search = spec["engine"].get("rate_search") or {}
    rate, source, started_s = spec["rate"], Requests(spec), time.perf_counter()
    while True:
        timed = _measure_at(rate, case, engine, source)
        if not search:
            break
        limits = LatencyLimits.of(spec)
        verdicts.append((rate, limits.kept(limits.share_within(timed), keeps_up=kept_up(timed))))
        rate = next_rate([*search["verdicts"], *verdicts], search["margin"])
        if rate is None or len(verdicts) >= search["loads"]:
            break
        if time.perf_counter() - started_s + spec["requests"] / rate > search["seconds"]:
            break
        engine.forget_prefixes()
    if spec["engine"]["profile"]:
        with engine.traced(case):
            run_untimed()


def _measure_at(rate: float | None, case: Worker, engine: LoadedEngine, source: Requests) -> list[dict[str, float]]:
    """Every rate gets the same lengths and the same pattern of arrivals, so a higher one is never luckier."""
    input_lens, output_lens, due = Traffic.of(case.spec).requests(case.spec["requests"])
    requests = [source.draw(*lengths) for lengths in zip(input_lens.tolist(), output_lens.tolist(), strict=True)]
    most_in_flight = serve(case, engine, requests, (due / rate).tolist() if rate else [0.0] * len(requests), case.spec)
    for request in requests:
        request.check()
    started_s = requests[0].arrival_s
    timed = [
        request_times(served)
        | {"arrival_s": served.arrival_s - started_s, "input_len": len(served.prompt), "output_len": served.output_len}
        for served in requests
    ]
    method = {
        "duration_s": max(request.last_token_s for request in requests) - started_s,
        "most_in_flight": most_in_flight,
        "preemptions": sum(request.preemptions for request in requests),
        "cached_prompt_tokens": sum(request.cached_tokens for request in requests),
        **({"kept_up": kept_up(timed)} if rate else {}),
    }
    statistics = gap_statistics(gaps_s(requests))
    case.emit("measured", rate=rate, timed=timed, method=method, statistics=statistics, ranks=engine.ranks)
    return timed


def serve(
    case: Worker,
    engine: LoadedEngine,
    requests: Sequence[TimedRequest],
    offsets_s: Sequence[float],
    spec: Mapping[str, Any],
) -> int:
    """Runs them all, and gives the most that were in flight at once."""
    count, room = len(requests), spec["concurrency"] or math.inf
    sent = most_in_flight = 0
    started_s = told_s = time.perf_counter()
    while sent < count or engine.in_flight:
        now_s = time.perf_counter()
        while sent < count and len(engine.in_flight) < room and started_s + offsets_s[sent] <= now_s:
            # At a rate, a request's clock runs from when it was due, however late the engine lets it in.
            requests[sent].arrival_s = started_s + offsets_s[sent] if spec["rate"] else now_s
            engine.submit(requests[sent])
            sent += 1
        most_in_flight = max(most_in_flight, len(engine.in_flight))
        awaited = sent < count and len(engine.in_flight) < room
        until_due_s = max(started_s + offsets_s[sent] - time.perf_counter(), 0) if awaited else None
        if engine.in_flight:
            engine.step(until_due_s)
        else:
            time.sleep(until_due_s or 0)
        if now_s > told_s + PROGRESS_S:
            told_s = now_s
            case.phase(f"serving: {10 * (sent - len(engine.in_flight)) // count * 10}% answered")
    return most_in_flight
