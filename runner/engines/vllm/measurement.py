"""Turns what the vLLM worker left into a measurement."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.core.limits import LatencyLimits
from runner.core.result import Measurement
from runner.core.spec import RunSpec
from runner.core.statistics import PERCENTILES, percentile
from runner.core.store import write_atomically
from runner.engines.collect import Events, reported, with_times
from runner.engines.vllm import arguments
from runner.engines.vllm.options import VllmOptions
from runner.engines.worker_protocol import RunFailed, read_events

BENCH_FILE = "vllm_latency.json"
HOPPER = 9
"""The major compute capability from which vLLM prefers kernels that nvcc compiles as it starts."""
_TIMES = ("latency_s", "ttft_s", "tpot_s")
Timed = Sequence[Mapping[str, float]]
"""The times of each iteration of a batch, or of each request of a load."""


def collect(spec: RunSpec, folder: Path) -> Measurement:
    events = read_events(folder)
    if not (outcomes := _outcomes(events)):
        raise RunFailed("crashed", "The run ended before its measurement did.")
    measured = _measurement(spec, events, outcomes[0])
    if spec.workload != "serve":
        _write_as_vllm_bench(folder / BENCH_FILE, spec, measured)
    return measured


def measured_loads(spec: RunSpec, folder: Path) -> list[tuple[float, Measurement]]:
    events = read_events(folder)
    return [(outcome["rate"], _measurement(spec, events, outcome)) for outcome in _outcomes(events)]


def _outcomes(events: Events) -> list[Mapping[str, Any]]:
    return [event for event in events.get(0, ()) if event["event"] == "measured"]


def _measurement(spec: RunSpec, events: Events, outcome: Mapping[str, Any]) -> Measurement:
    timed: Timed = outcome["timed"]
    series = {name: samples for name in _TIMES if (samples := [times[name] for times in timed if name in times])}
    measured = with_times(reported(events), series)
    measured.statistics.update(outcome["statistics"])
    measured.method.update(outcome.get("method", {}))
    measured.metrics.update(
        {name: max(rank[name] for rank in outcome["ranks"]) for name in _on_every(outcome["ranks"])}
    )
    if spec.workload == "serve":
        _add_load_rates(measured, spec, timed)
    else:
        _add_batch_rates(measured, spec)
    if spec.max_ttft_s or spec.max_tpot_s:
        _add_share_within_limits(measured, spec, timed)
    _add_conditions(measured, spec)
    return measured.model_copy(update={"ranks": outcome["ranks"]})


def _add_conditions(measured: Measurement, spec: RunSpec) -> None:
    """How tokens were routed, and what makes this run unlike the job that its keys suggest."""
    method, options = measured.method, VllmOptions.of(spec)
    if routing := arguments.routing(spec, options):
        method["routing"] = routing
    if notes := [*filter(None, [method.get("note")]), *caveats(spec, method.get("kernels", {}))]:
        method["note"] = " ".join(notes)


def caveats(spec: RunSpec, kernels: Mapping[str, Any]) -> Iterator[str]:
    options, capability = VllmOptions.of(spec), kernels.get("capability", 0)
    if arguments.is_collapsed(spec, options):
        yield (
            "With engine.balanced_routing=false, dummy weights may send all tokens to the same few experts, "
            "which a trained model does not."
        )
    if options.kv_precision in arguments.TRITON_KV_PRECISIONS:
        yield (
            f"engine.kv_precision={options.kv_precision} also decides the attention kernel: "
            f"{', '.join(kernels.get('attention', ()))} ran. To compare caches alone, give the other run the same one "
            "with engine.args.attention_backend=."
        )
    uses_nvcc = capability > HOPPER or (
        capability == HOPPER and (spec.tp > 1 or spec.arch.experts or spec.precision == "fp8")
    )
    if uses_nvcc and not kernels["flashinfer"]:
        yield (
            "vLLM found no nvcc, and so left out FlashInfer's kernels for all-reduce, experts and fp8. A server that "
            "has them may be faster. Put the CUDA toolkit's bin folder on PATH to measure with them."
        )


def _on_every(ranks: Sequence[Mapping[str, Any]]) -> list[str]:
    return [name for name in ("weights_gib", "kv_cache_gib") if all(name in rank for rank in ranks)]


def _add_batch_rates(measured: Measurement, spec: RunSpec) -> None:
    sequences = (spec.batch or 1) * VllmOptions.of(spec).n
    rates = {
        "tokens_per_s": (sequences * (spec.output_len or 1), "latency_s"),
        "prefill_tokens_per_s": (sequences * (spec.input_len or 1), "ttft_s"),
        "decode_tokens_per_s": (sequences, "tpot_s"),
    }
    for name, (tokens, time) in rates.items():
        if time in measured.metrics:
            measured.metrics[name] = tokens / measured.metrics[time]
        if time in measured.intervals:
            fast_s, slow_s = measured.intervals[time]
            measured.intervals[name] = (tokens / slow_s, tokens / fast_s)


def _add_load_rates(measured: Measurement, spec: RunSpec, requests: Timed) -> None:
    duration_s = measured.method["duration_s"]
    output_tokens = sum(request["output_len"] for request in requests) * VllmOptions.of(spec).n
    measured.metrics.update(requests_per_s=len(requests) / duration_s, tokens_per_s=output_tokens / duration_s)
    for time in ("ttft", "tpot"):
        if figures := measured.statistics.get(f"{time}_s"):
            measured.metrics.update({f"{time}_{name}_s": figures[name] for name in ("mean", "p99")})
            at_percentile = percentile(sorted(measured.samples[f"{time}_s"]), LatencyLimits.of(vars(spec)).percentile)
            measured.metrics[f"{time}_percentile_s"] = at_percentile
    for name in ("arrival_s", "input_len", "output_len"):
        measured.samples[name] = [request[name] for request in requests]


def _add_share_within_limits(measured: Measurement, spec: RunSpec, timed: Timed) -> None:
    if "ttft_s" not in measured.metrics:
        return
    share = LatencyLimits.of(vars(spec)).share_within(timed)
    measured.metrics["within_limits_share"] = share
    if "requests_per_s" in measured.metrics:
        measured.metrics["goodput_per_s"] = share * measured.metrics["requests_per_s"]


def _write_as_vllm_bench(path: Path, spec: RunSpec, measured: Measurement) -> None:
    figures = measured.statistics["latency_s"]
    results = {
        "model_id": spec.arch.source or spec.arch.name,
        "avg_latency": figures["mean"],
        "latencies": measured.samples["latency_s"],
        "percentiles": {percent: figures[f"p{percent}"] for percent in PERCENTILES},
    }
    write_atomically(path, json.dumps(results, indent=4))
