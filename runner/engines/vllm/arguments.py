"""vLLM's engine arguments for a spec, and which of them a user may pass through."""

import re
from typing import Any

from runner.core.errors import BadInput, Malformed, either
from runner.core.hf.beyond_shape import checkpoint_scheme
from runner.core.layout import has_recurrence
from runner.core.quantisation import QUANTISED
from runner.core.software import SERVER_ARGS, ServerArgs
from runner.core.spec import RunSpec
from runner.engines.vllm.options import VllmOptions
from runner.engines.vllm.quantisation import check_format

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
ROUTING_SIMULATOR = "VLLM_MOE_ROUTING_SIMULATION_STRATEGY"
_KV_DTYPES = {"fp8": "fp8", "fp4": "nvfp4", "int8": "int8_per_token_head", "int4": "int4_per_token_head"}
TRITON_KV_PRECISIONS = ("int8", "int4")
"""Of vLLM's attention backends, only the one in Triton reads such a cache."""
_COUNTS = (
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "max_num_active_seqs", "max_num_scheduled_tokens"),
    *("kv_cache_memory_bytes", "num_gpu_blocks_override", "block_size"),
)
LOAD_LIMITS = {"max_seqs": "max_num_seqs", "max_batched_tokens": "max_num_batched_tokens"}
"""The keys of a served load that are arguments of vLLM's."""
_CONTEXT_OVERRIDES = ("max_position_embeddings", "rope_parameters", "rope_scaling", "rope_theta")
_HAS_A_KEY = {
    "tensor_parallel_size": "tp",
    "pipeline_parallel_size": "pp",
    "enable_expert_parallel": "ep",
    "seed": "seed",
    "enforce_eager": "engine.eager",
    "enable_chunked_prefill": "engine.chunked_prefill",
    "skip_tokenizer_init": "engine.detokenize",
    "profiler_config": "engine.profile",
    **dict.fromkeys(("model", "model_weights", "hf_config_path"), "arch.source"),
}
_KEPT = {
    "the launcher places the ranks": (
        *("nnodes", "node_rank", "master_addr", "master_port", "device_ids", "prefill_context_parallel_size"),
        *("distributed_executor_backend", "data_parallel_size", "data_parallel_rank", "data_parallel_size_local"),
    ),
    "the measurement relies on it": (
        *("disable_log_stats", "stream_interval", "worker_extension_cls", "runner", "convert", "mm_encoder_only"),
    ),
}


def check(spec: RunSpec, options: VllmOptions) -> None:
    """Refuses what would make the result say something other than what ran."""
    args = options.args
    for name, value in args.items():
        if name in _HAS_A_KEY:
            raise Malformed(f"engine.args.{name} has a key of its own. Use {_HAS_A_KEY[name]}= instead.")
        if reason := next((reason for reason, names in _KEPT.items() if name in names), None):
            raise Malformed(f"engine.args.{name} cannot be set: {reason}. Leave it out.")
        if name in _COUNTS and (type(value) is not int or value < 1):
            raise Malformed(f"engine.args.{name}={value} is not valid: it should be a whole number above 0.")
    ServerArgs.parse({name: args[name] for name in SERVER_ARGS if name in args}, "engine.args.")
    overrides = args.get("hf_overrides", {})
    if not isinstance(overrides, dict) or overrides.keys() - set(_CONTEXT_OVERRIDES):
        raise Malformed(
            f"engine.args.hf_overrides may set only {either(_CONTEXT_OVERRIDES)}: anything else could run another "
            "model under this one's name. Use arch.KEY= to change the model."
        )
    if "load_format" in args and (options.weights == "dummy" or args["load_format"] == "dummy"):
        raise BadInput(f"engine.args.load_format={args['load_format']} contradicts engine.weights={options.weights}.")
    if "model_loader_extra_config" in args and options.weights == "dummy":
        raise BadInput("engine.args.model_loader_extra_config means nothing to engine.weights=dummy. Leave it out.")
    for key, name in LOAD_LIMITS.items():
        if (own := getattr(spec, key)) and args.get(name, own) != own:
            raise BadInput(f"engine.args.{name}={args[name]} contradicts {key}={own}. Give one.")
    if spec.prefix_len and not engine_arguments(spec, options)["enable_prefix_caching"]:
        raise BadInput(
            f"prefix_len={spec.prefix_len} needs engine.args.enable_prefix_caching. Leave one of the two out."
        )
    _check_precisions(spec, options)
    check_format(spec)
    _check_routing(spec, options)


def _check_routing(spec: RunSpec, options: VllmOptions) -> None:
    if not spec.arch.experts:
        return
    if options.balanced_routing and options.weights == "real":
        raise BadInput(
            "engine.balanced_routing=true needs engine.weights=dummy: real weights choose their own experts. "
            "Leave one of the two out."
        )
    if spec.env.get(ROUTING_SIMULATOR):
        raise BadInput(
            f"env.{ROUTING_SIMULATOR} cannot be set: some of vLLM's kernels ignore it, so the result could not say "
            "how tokens were routed. Leave it out: with dummy weights, engine.balanced_routing spreads them evenly."
        )


def _check_precisions(spec: RunSpec, options: VllmOptions) -> None:
    args = options.args
    if spec.precision in DTYPES:
        for name in sorted(args.keys() & {"dtype", "quantization", "quantization_config"}):
            raise BadInput(
                f"engine.args.{name} would overrule precision={spec.precision}. Use precision= alone, or give "
                "precision=fp8, fp4, int8 or int4 with it, whichever the weights will have."
            )
    elif "quantization" in args and any(bits in str(args["quantization"]) for bits in _other_widths(spec.precision)):
        raise BadInput(f"engine.args.quantization={args['quantization']} contradicts precision={spec.precision}.")
    if options.kv_precision in DTYPES and DTYPES[options.kv_precision] != activation_dtype(spec, options):
        raise BadInput(
            f"engine.kv_precision={options.kv_precision} is neither quantised nor that of the activations, which are "
            f"{activation_dtype(spec, options)}. Leave it out, or try engine.kv_precision=fp8."
        )
    if options.kv_precision == "fp4" and spec.hardware and "fp4" not in spec.hardware.peak_tflops:
        raise BadInput(
            f"vLLM reads a KV cache in fp4 only on a chip that has fp4, and hardware={spec.hardware.name} has none. "
            "Try engine.kv_precision=fp8."
        )
    if spec.arch.kv_lora_rank and options.kv_precision in (*TRITON_KV_PRECISIONS, "fp4"):
        raise BadInput(
            f"vLLM has no kernel for latent attention with engine.kv_precision={options.kv_precision}. "
            "Try engine.kv_precision=fp8."
        )
    kind = str(args.get("kv_cache_dtype", ""))
    bits = re.findall(r"\d+", kind)[:1]  # its first number, as in fp8_e4m3
    if kind and (options.kv_precision not in _KV_DTYPES or bits != [options.kv_precision[-1]]):
        raise BadInput(
            f"engine.args.kv_cache_dtype={kind} only picks a format for a quantised cache of its width. "
            "Give engine.kv_precision=fp8, fp4, int8 or int4, with it or in its place."
        )


def _other_widths(precision: str) -> set[str]:
    """Names that a method of this precision does not have in its own."""
    return {*QUANTISED, *(() if precision.startswith("int") else ("awq", "gptq"))} - {precision}


def _kv_cache_dtype(spec: RunSpec, options: VllmOptions) -> str:
    """With `auto`, vLLM quantises the cache of a checkpoint that has scales for it."""
    if options.kv_precision in DTYPES and checkpoint_scheme(spec.arch).kv_precision:
        return DTYPES[options.kv_precision]
    return _KV_DTYPES.get(options.kv_precision or "", "auto")


def activation_dtype(spec: RunSpec, options: VllmOptions) -> str:
    """Quantised weights still compute in 16 bits."""
    has_bf16 = spec.hardware is None or spec.device == "cpu" or "bf16" in spec.hardware.peak_tflops
    return str(DTYPES.get(spec.precision) or options.args.get("dtype") or DTYPES["bf16" if has_bf16 else "fp16"])


def is_eager(spec: RunSpec, options: VllmOptions) -> bool:
    return spec.device == "cpu" if options.eager is None else options.eager


def routing(spec: RunSpec, options: VllmOptions) -> str | None:
    """What decides a token's experts; None for a dense model."""
    if not spec.arch.experts:
        return None
    return "balanced" if options.weights == "dummy" and options.balanced_routing is not False else "router"


def is_collapsed(spec: RunSpec, options: VllmOptions) -> bool:
    """Whether the router keeps vLLM's own dummy values, with which it may send all tokens to the same few experts."""
    return options.weights == "dummy" and routing(spec, options) == "router"


def engine_arguments(spec: RunSpec, options: VllmOptions) -> dict[str, Any]:
    """All but the model, and the limits that the worker sizes for its cases."""
    return {
        "tensor_parallel_size": spec.tp,
        "pipeline_parallel_size": spec.pp,
        "enable_expert_parallel": spec.ep > 1,
        "dtype": activation_dtype(spec, options),
        "kv_cache_dtype": _kv_cache_dtype(spec, options),
        "load_format": "dummy" if options.weights == "dummy" else "auto",
        "seed": spec.seed,
        "enforce_eager": is_eager(spec, options),
        "enable_chunked_prefill": options.chunked_prefill,
        # As under `vllm serve`, a preempted request finds its blocks again. A repeated batch must not.
        "enable_prefix_caching": spec.workload == "serve" and not has_recurrence(spec.arch),
        **{name: limit for key, name in LOAD_LIMITS.items() if (limit := getattr(spec, key))},
        "skip_tokenizer_init": not (options.beam_search or options.detokenize),
        "generation_config": "vllm",  # a checkpoint's own can cap the output
        "disable_log_stats": False,  # or requests do not count their preemptions
        "use_tqdm_on_load": False,
        **({"language_model_only": True} if spec.arch.vision else {}),
        **({"gpu_memory_utilization": options.memory_share} if options.memory_share else {}),
        **options.args,
    }
