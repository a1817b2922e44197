"""Which of vLLM's settings make a job other than its spec describes. An argument that is not listed here does."""

from collections.abc import Iterator
from typing import Any

from runner.core.hf.beyond_shape import checkpoint_scheme
from runner.core.software import SERVER_ARGS
from runner.core.spec import RunSpec
from runner.engines.base import set_variables
from runner.engines.vllm import arguments
from runner.engines.vllm.options import VllmOptions

HARMLESS = {
    "it only says where the weights come from, or how they load": (
        *("download_dir", "load_format", "config_format", "ignore_patterns", "hf_token", "trust_remote_code"),
        *("safetensors_load_strategy", "safetensors_prefetch_num_threads", "safetensors_prefetch_block_size"),
        *("model_loader_extra_config", "max_parallel_loading_workers", "pt_load_map_location", "use_tqdm_on_load"),
        *("enable_ep_weight_filter", "allow_deprecated_quantization", "fail_on_environ_validation"),
    ),
    "requests are tokens with their own sampling, and ask for no log-probabilities": (
        *("served_model_name", "tokenizer", "tokenizer_mode", "tokenizer_revision", "renderer_num_workers"),
        *("max_logprobs", "logprobs_mode"),
    ),
    "prompts share no tokens but those of prefix_len": (
        *("prefix_caching_hash_algo", "prefix_cache_retention_interval"),
        *("prefix_match_unit", "disable_cascade_attn"),
    ),
    "prompts are text, and the vision tower is not loaded": (
        *("allowed_local_media_path", "allowed_media_domains", "limit_mm_per_prompt", "interleave_mm_strings"),
        *("media_io_kwargs", "mm_processor_kwargs", "mm_processor_cache_gb", "mm_processor_cache_type"),
        *("mm_hasher_algorithm", "mm_shm_cache_max_object_size_mb", "mm_encoder_tp_mode", "mm_encoder_attn_backend"),
        *("skip_mm_profiling", "video_pruning_rate", "video_pruning_method", "disable_chunked_mm_input"),
    ),
    "it only changes what is logged, or how long a fault is waited for": (
        *("log_level", "logging_config", "log_config_file", "aggregate_engine_logging", "jit_monitor_verbose"),
        *("show_hidden_metrics_for_version", "distributed_timeout_seconds", "cpu_distributed_timeout_seconds"),
        "shutdown_timeout",
    ),
    "it may set only the context's length": ("hf_overrides",),
    "it only picks a format of the width that engine.kv_precision gives": ("kv_cache_dtype",),
    "all requests have one priority": ("scheduling_policy",),
}
"""By why the estimate does not depend on them."""
SEQUENCE_LIMITS = ("max_num_seqs", "max_num_active_seqs")
USUAL_STEP_TOKENS = 8192
"""The estimator is fitted to runs with vLLM's defaults, which on a large GPU are this and twice this."""
_HARMLESS = frozenset(name for names in HARMLESS.values() for name in names)
VARIABLES = (
    *("VLLM_PP_LAYER_PARTITION", "VLLM_DP_SIZE", "VLLM_MLA_DISABLE", "VLLM_BATCH_INVARIANT", "VLLM_REPLICATE_EMBED"),
    *("VLLM_DISABLED_KERNELS", "VLLM_MARLIN_INPUT_DTYPE", "VLLM_USE_TRITON_AWQ", "VLLM_TRACE_FUNCTION"),
)
"""Of vllm/envs.py, those that change the layout, the cache or the kind of kernel."""


def settings(spec: RunSpec) -> Iterator[tuple[str, Any]]:
    options = VllmOptions.of(spec)
    if options.n > 1:
        yield "engine.n", options.n
    if options.beam_search:
        yield "engine.beam_search", True
    if arguments.is_collapsed(spec, options):
        yield "engine.balanced_routing", False
    if spec.workload == "serve" and not options.chunked_prefill:  # a fixed batch has the same work either way
        yield "engine.chunked_prefill", False
    if spec.device == "cpu" and options.memory_share:  # there the worker sizes the cache
        yield "engine.memory_share", options.memory_share
    stored = checkpoint_scheme(spec.arch) if spec.precision == "int4" else None
    if stored and stored.precision == "fp4" and (options.weights == "real" or stored.method == "mxfp4"):
        yield "precision", spec.precision  # a result of release 0.1 has such weights under this name
    for name, value in options.args.items():
        if not _is_described(spec, name, value):
            yield f"engine.args.{name}", value
    compiling = () if arguments.is_eager(spec, options) else ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE")
    yield from set_variables(spec, (*VARIABLES, *compiling))


def _is_described(spec: RunSpec, name: str, value: Any) -> bool:
    if name in SERVER_ARGS:
        return True
    if name in SEQUENCE_LIMITS:  # a fixed batch that is too large for it is refused, and a load would queue
        in_flight = spec.concurrency or spec.requests
        return spec.workload != "serve" or (type(value) is int and in_flight is not None and in_flight <= value)
    if name == "max_num_scheduled_tokens":
        return spec.workload != "serve" and type(value) is int and value >= USUAL_STEP_TOKENS
    if name == "dtype":  # of the activations, beside quantised weights
        return value in ("float16", "bfloat16", "half")
    return name in _HARMLESS
