"""The vLLM engine, as the launcher sees it."""

import json
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from runner.core.architecture import REORDERED
from runner.core.errors import BadInput, either
from runner.core.quantisation import QUANTISED
from runner.core.result import Measurement, Result
from runner.core.rule import Rule
from runner.core.software import Precision
from runner.core.spec import DATASET_KEYS, WORKLOAD_KEYS, RunSpec
from runner.core.workloads import FEWEST_REQUESTS, TURNS
from runner.engines.base import FIRST_BLOCKS, Command, Engine, Resources, as_typed, interpreter
from runner.engines.vllm import arguments, checkpoint, export, installed, measurement, quantisation, unmodelled
from runner.engines.vllm.capacity import Demand, over_limits
from runner.engines.vllm.options import VllmOptions
from runner.engines.vllm.rules import RULES, limit_rules, width_rules

CPU_HEAD_WIDTHS = (32, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512)
USUAL_SPREAD = 0.5
MOST_TOKENS = 10**9
SHARED_STEP_TOKENS = 16384
"""vLLM's largest default for max_num_batched_tokens."""
_OF_THE_CASE = {*WORKLOAD_KEYS["generate"], *WORKLOAD_KEYS["serve"], "iters", "warmup", "budget_s", "time_limit_s"}
_OF_THE_CASE |= {"recorded", *DATASET_KEYS}
_CACHED_BYTES = {"fp8": 1, "int8": 1, "fp4": 0.5, "int4": 0.5}


class Vllm(Engine):
    Options = VllmOptions
    workloads = ("generate", "serve")
    precisions = get_args(Precision)
    knobs = frozenset(
        (
            *("tp", "pp", "ep", "dp", "precision", "batch", "input_len", "output_len", "max_ttft_s", "max_tpot_s"),
            *("rate", "arrivals", "concurrency", "requests", "length_spread", "prefix_len", "dataset", "percentile"),
            *("max_seqs", "max_batched_tokens", "quantized"),
        )
    )
    blocks = FIRST_BLOCKS | {
        *("mamba", "mamba2", "delta_net", "sparse_attention", "chunked", "global_attention", "attention_gate"),
        *("shared_kv", "layer_embedding", "latent_moe", REORDERED),
    }
    rules = RULES
    framework = "vllm"
    packages = ("vllm", "torch")
    install = "make engines"

    def defaults(self, given: Mapping[str, Any], typed: Collection[str]) -> Mapping[str, Any]:
        defaults: dict[str, Any] = {**super().defaults(given, typed), "tp": given.get("ep", 1)}
        if given["engine"].weights == "real":
            defaults["arch"] = checkpoint.located(given["arch"])
        if given.get("device") == "cpu" and given["arch"].delta_net:
            defaults["precision"] = "bf16"
        if given.get("workload") == "serve" and "dataset" not in given:
            defaults["length_spread"] = USUAL_SPREAD
        return defaults

    def pinned(self, spec: RunSpec) -> RunSpec:
        """A measured load has an end."""
        if spec.workload != "serve" or spec.requests:
            return spec
        requests = math.ceil(spec.rate * spec.budget_s) if spec.rate else TURNS * (spec.concurrency or 1)
        return spec.model_copy(update={"requests": min(max(requests, FEWEST_REQUESTS), 10**6)})

    def all_rules(self, spec: RunSpec) -> tuple[Rule, ...]:
        return (*super().all_rules(spec), *width_rules(spec), *limit_rules(spec))

    def diagnose(self, versions: Mapping[str, str], vendor: str | None) -> list[str]:
        return installed.diagnose(versions, vendor)

    def check_installed(self, spec: RunSpec) -> None:
        quantisation.check_runnable(spec)
        installed.check_build(interpreter(spec), spec.device, spec.hardware.vendor if spec.hardware else None)

    def check(self, spec: RunSpec) -> None:
        options, demand = VllmOptions.of(spec), _demand(spec)
        installed.check_arguments(interpreter(spec), list(options.args))
        arguments.check(spec, options)
        if fault := over_limits(demand, arguments.engine_arguments(spec, options)):
            raise BadInput(fault)
        if (tokens := demand.length * (spec.requests or spec.batch or 1) * options.n) > MOST_TOKENS:
            raise BadInput(f"The requests hold {tokens:,} tokens, and a run takes at most {MOST_TOKENS:,}. Try fewer.")
        if spec.workload == "serve" and options.beam_search:
            raise BadInput(
                "engine.beam_search cannot be served: vLLM runs it a batch at a time. Use workload=generate."
            )
        if spec.workload == "serve" and spec.iters:
            raise BadInput(f"iters={spec.iters} means nothing to workload=serve. Give requests={spec.iters} instead.")
        if spec.device == "cpu":
            _check_on_cpu(spec, options)
        if options.weights == "real":
            checkpoint.check_real(spec, options, demand.length)
        else:
            checkpoint.dummy_config(spec, options, demand.length)

    def unmodelled(self, spec: RunSpec) -> Sequence[str]:
        return as_typed(unmodelled.settings(spec))

    def export(self, spec: RunSpec, result: Result | None) -> Mapping[str, str]:
        return export.files(spec)

    def server_command(self, spec: RunSpec) -> str:
        return export.serve_command(spec)

    def describe(self, spec: RunSpec) -> dict[str, Any]:
        return super().describe(spec.model_copy(update={"arch": spec.arch.model_copy(update={"vision": None})}))

    def resources(self, spec: RunSpec) -> Resources:
        return Resources(spec.gpus, torchrun=False, own_threads=spec.device != "cpu")

    def sharing_key(self, spec: RunSpec) -> Hashable:
        options = VllmOptions.of(spec)
        # vLLM sets memory aside for its largest step. A huge one would take it from the other cases' KV cache.
        step_size = math.ceil(math.log2(max(_demand(spec).step_tokens / SHARED_STEP_TOKENS, 1)))
        loaded = [options.python, _loading_arguments(spec, options), step_size]
        return json.dumps([loaded, spec.model_dump(mode="json", exclude={*_OF_THE_CASE, "engine"})], sort_keys=True)

    def command(self, spec: RunSpec, folder: Path) -> Command:
        options = VllmOptions.of(spec)
        job = {"arguments": _loading_arguments(spec, options), **_cache_bytes(spec, options)}
        env = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_COLOR": "0", arguments.ROUTING_SIMULATOR: ""}
        # vLLM's warm-up would compile this sampler with nvcc. It serves top-k and top-p, which no request here has.
        env["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
        if options.weights == "dummy":
            job["config"] = checkpoint.dummy_config(spec, options, _demand(spec).length)
        if spec.device == "cpu":
            # Binding fails with fewer cores than it wants, and a process for the scheduler would compete for them.
            env |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
            env |= {"TORCHDYNAMO_DISABLE": "1"} if arguments.is_eager(spec, options) else {}
        return Command([interpreter(spec), "-m", "runner.engines.vllm.worker"], env=env, job=job)

    def collect(self, spec: RunSpec, folder: Path) -> Measurement:
        return measurement.collect(spec, folder)

    def measured_loads(self, spec: RunSpec, folder: Path) -> Sequence[tuple[float, Measurement]]:
        return measurement.measured_loads(spec, folder)


def _loading_arguments(spec: RunSpec, options: VllmOptions) -> dict[str, Any]:
    given = arguments.engine_arguments(spec, options)
    if arguments.is_collapsed(spec, options):
        given["model_loader_extra_config"] = {"only_quantised": True}
    return given


def _demand(spec: RunSpec) -> Demand:
    return Demand.of(spec.model_dump(include={*_OF_THE_CASE, "workload", "engine", "seed"}))


def _check_on_cpu(spec: RunSpec, options: VllmOptions) -> None:
    for key, precision in (("precision", spec.precision), ("engine.kv_precision", options.kv_precision)):
        if precision in QUANTISED:
            raise BadInput(f"{key}={precision} needs a GPU: the CPU build has no quantised kernels. Leave it out.")
    if spec.ep > 1:
        raise BadInput(
            f"ep={spec.ep} needs GPUs: vLLM's CPU kernel takes every rank to hold all experts. Try tp={spec.tp} alone."
        )
    if spec.arch.indexer:
        raise BadInput(f"arch={spec.arch.name} needs a GPU: vLLM's CPU build has no sparse attention (arch.indexer).")
    if spec.arch.experts and not spec.arch.gated_mlp:
        raise BadInput(f"arch={spec.arch.name} needs a GPU: vLLM's CPU build has only gated experts (arch.gated_mlp).")
    if spec.arch.family == "minimax_m2":
        raise BadInput(f"arch={spec.arch.name} needs a GPU: vLLM's CPU build lacks MiniMax's sigmoid router.")
    if "mamba" in spec.arch.architecture.kinds:
        raise BadInput(f"arch={spec.arch.name} needs a GPU: vLLM's CPU build has Mamba 2's scan, and not Mamba 1's.")
    if "delta_net" in spec.arch.architecture.kinds and spec.precision != "bf16":
        raise BadInput(f"On a CPU vLLM runs a gated delta net only in bf16. Give precision=bf16, not {spec.precision}.")
    mixers = (block for block, _ in spec.arch.blocks if block.slot == "mixer" and not spec.arch.kv_lora_rank)
    for width in {vars(block)["head_dim"] for block in mixers}.difference(CPU_HEAD_WIDTHS):
        raise BadInput(
            f"On a CPU vLLM has no attention for heads that are {width} wide. "
            f"Try arch.head_dim={either(CPU_HEAD_WIDTHS)}."
        )


def _cache_bytes(spec: RunSpec, options: VllmOptions) -> dict[str, Any]:
    """On the fullest rank: the most that a token and a sequence's states take, and the least that the case does."""
    arch, demand, layers = spec.arch, _demand(spec), math.ceil(spec.arch.layers / spec.pp)
    value_bytes = 4 if arguments.activation_dtype(spec, options) == "float32" else 2
    # What does not grow with the tokens is a recurrence's state, which a CPU keeps in fp32.
    states = [block.cache_bytes(0, spec.tp, 4) for block, _ in arch.blocks]
    tokens = [block.cache_bytes(1, spec.tp, value_bytes) for block, _ in arch.blocks if block.slot == "mixer"]
    cached_bytes = _CACHED_BYTES.get(options.kv_precision or "", value_bytes)
    sequence_bytes = arch.architecture.cache_bytes(demand.cached_tokens, spec.tp, cached_bytes)
    return {
        "token_bytes": layers * math.ceil(max(tokens, default=0)),
        "state_bytes": layers * math.ceil(max(states)),
        "least_cache_bytes": demand.sequences * sequence_bytes / spec.pp,
    }
