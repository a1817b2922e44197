"""A loaded vLLM engine: what it is, whether a case fits it, and when each token comes out of it."""

import contextlib
import importlib.metadata
import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vllm import LLM, SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import BeamSearchParams, RequestOutputKind

from runner.engines.vllm.capacity import GIB, Cache, Demand, over_limits
from runner.engines.vllm.worker_requests import TimedRequest
from runner.engines.worker_protocol import TRACE_FOLDER, RunFailed, Worker


class LoadedEngine:
    def __init__(self, llm: LLM, arguments: Mapping[str, Any]) -> None:
        self._llm, self._engine, self._arguments = llm, llm.llm_engine, arguments
        self._config = self._engine.vllm_config
        self._engine.logger_manager = None  # each step would update Prometheus counters, on the clock
        self._outputs = getattr(self._engine.engine_core, "outputs_queue", None)
        """Where the scheduler has a process of its own, as it has on a GPU, its steps arrive here."""
        self._names = map(str, itertools.count())
        self.in_flight: dict[str, TimedRequest] = {}
        facts = llm.collective_rpc("meshrunner_facts")
        llm.collective_rpc("meshrunner_unlink_queues")
        self.ranks = [of_rank["rank"] for of_rank in facts]
        self._device = facts[0]["device"]
        # The stages of a pipeline may hold different kinds of layer.
        self._kernels = facts[0]["kernels"] | {
            kind: sorted({name for of_rank in facts for name in of_rank["kernels"][kind]})
            for kind in ("attention", "experts")
        }
        if self._device["device"] == "cpu" and arguments["pipeline_parallel_size"] > 1:
            llm.collective_rpc("meshrunner_prepare_stage")

    def admit(self, case: Worker) -> None:
        """Records what the case runs on, and ends it if it does not fit."""
        demand, settings, cache = Demand.of(case.spec), self.settings(), self._cache(case.job["arguments"])
        blocks_each = max(self._llm.collective_rpc("meshrunner_blocks", args=(demand.cached_tokens,)))
        versions = {name: importlib.metadata.version(name) for name in ("vllm", "torch", "transformers")}
        method = {"vllm": settings, "vllm_arguments": self._arguments, "kv_blocks_a_sequence": blocks_each}
        method["kernels"] = self._kernels
        case.report(environment={"versions": versions, **self._device}, method=method)
        if fault := cache.shortage(demand.sequences, blocks_each):
            raise RunFailed("oom", fault)
        if fault := over_limits(demand, settings):
            raise RunFailed("invalid", fault)
        self.forget_prefixes()

    def forget_prefixes(self) -> None:
        """An earlier load had the same seed."""
        if self._config.cache_config.enable_prefix_caching:
            self._llm.reset_prefix_cache()

    def settings(self) -> dict[str, Any]:
        """As vLLM has resolved them, which is not always as they were given."""
        config = self._config
        sections = (
            (config.model_config, "dtype", "quantization", "enforce_eager", "max_model_len"),
            (config.scheduler_config, "max_num_seqs", "max_num_batched_tokens", "enable_chunked_prefill"),
            (config.scheduler_config, "async_scheduling"),
            (config.cache_config, "cache_dtype", "block_size", "num_gpu_blocks", "enable_prefix_caching"),
            (config.compilation_config, "cudagraph_mode", "max_cudagraph_capture_size"),
        )
        resolved = {name: getattr(section, name) for section, *names in sections for name in names}
        plain = {
            name: value if type(value) in (bool, int, type(None)) else str(value) for name, value in resolved.items()
        }
        return plain | {"scheduler_process": self._outputs is not None}

    def _cache(self, given: Mapping[str, Any]) -> Cache:
        cache, device_gib = self._config.cache_config, self._device.get("device_memory_gib")
        return Cache(
            blocks=cache.num_gpu_blocks,
            block_tokens=cache.block_size,
            block_bytes=math.ceil(max(rank["kv_cache_gib"] for rank in self.ranks) * GIB / cache.num_gpu_blocks),
            device_bytes=device_gib and int(device_gib * GIB),
            memory_share=None if cache.kv_cache_memory_bytes else cache.gpu_memory_utilization or 1.0,
            counted_in_blocks=cache.num_gpu_blocks_override is not None,
            fitted=not device_gib and not given.keys() & {"kv_cache_memory_bytes", "num_gpu_blocks_override"},
        )

    def submit(self, request: TimedRequest) -> None:
        name = next(self._names)
        params = SamplingParams(
            n=len(request.token_times),
            max_tokens=request.output_len,
            ignore_eos=True,
            detokenize=request.detokenize,
            output_kind=RequestOutputKind.DELTA,
        )
        self._engine.add_request(name, tokens_input(request.prompt), params)
        self.in_flight[name] = request

    def step(self, patience_s: float | None = None) -> None:
        """Takes the tokens of vLLM's next step; or none, if that is still running elsewhere after `patience_s`."""
        if self._outputs is not None and patience_s is not None:
            with self._outputs.not_empty:
                if not self._outputs.not_empty.wait_for(lambda: self._outputs.queue, patience_s):
                    return
        outputs = self._engine.step()
        now_s = time.perf_counter()
        for output in outputs:
            request = self.in_flight[output.request_id]
            for sequence in output.outputs:
                request.token_times[sequence.index].extend([now_s] * len(sequence.token_ids))
                if sequence.finish_reason:
                    request.preemptions += output.metrics.num_preemptions
            if output.finished:
                request.cached_tokens = output.num_cached_tokens or 0
                del self.in_flight[output.request_id]

    def run_batch(self, requests: Sequence[TimedRequest]) -> None:
        """All arrive at the same moment, and the scheduler sees all before its first step."""
        hold = self._outputs is not None and len(requests) * len(requests[0].token_times) > 1
        if hold:  # or it would start on the first request alone
            self._llm.sleep(level=0)
        started_s = time.perf_counter()
        for request in requests:
            request.arrival_s = started_s
            self.submit(request)
        if hold:
            self._llm.wake_up(tags=["scheduling"])
        while self.in_flight:
            self.step()

    def search_beams(self, requests: Sequence[TimedRequest]) -> None:
        """vLLM gives the beams only when they are complete, so every token has the time of the last."""
        width, output_len = len(requests[0].token_times), requests[0].output_len
        prompts = [{"prompt_token_ids": request.prompt} for request in requests]
        started_s = time.perf_counter()
        outputs = self._llm.beam_search(prompts, BeamSearchParams(width, output_len, ignore_eos=True))
        now_s = time.perf_counter()
        for request, output in zip(requests, outputs, strict=True):
            request.arrival_s = started_s
            for times, beam in zip(request.token_times, output.sequences, strict=False):
                times.extend([now_s] * (len(beam.tokens) - len(request.prompt)))

    @contextlib.contextmanager
    def traced(self, case: Worker) -> Iterator[None]:
        """Leaves a trace of each rank in the case's folder."""
        case.phase("tracing")
        self._llm.start_profile()
        yield
        self._llm.stop_profile()
        (case.folder / TRACE_FOLDER).mkdir(exist_ok=True)
        written = Path(self._arguments["profiler_config"]["torch_profiler_dir"]).glob("*.trace.json*")
        names = {path: f"{TRACE_FOLDER}/{path.name.partition('.')[0]}.json.gz" for path in sorted(written)}
        if not names:
            raise RunFailed("crashed", "vLLM's profiler left no trace. Try again with engine.profile=false.")
        for path, name in names.items():
            path.replace(case.folder / name)
        case.report(method={"traces": list(names.values())})
