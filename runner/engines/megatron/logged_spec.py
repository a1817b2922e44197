"""What a Megatron log says about its run, in the keys of a RunSpec. What it does not say is absent."""

import re
from collections.abc import Mapping
from typing import Any

from runner.engines.logs.megatron import MegatronLog

_RUN_ARGUMENTS = {
    "gpus": ("world_size",),
    "tp": ("tensor_model_parallel_size", "model_parallel_size"),
    "pp": ("pipeline_model_parallel_size", "pipe_parallel_size"),
    "vpp": ("virtual_pipeline_model_parallel_size",),
    "cp": ("context_parallel_size",),
    "sp": ("ds_sequence_parallel_size",),
    "ep": ("expert_model_parallel_size", "moe_expert_parallel_size"),
    "micro_batch": ("micro_batch_size", "batch_size"),
    "global_batch": ("global_batch_size",),
    "seq_len": ("seq_length",),
}
_SHAPE_ARGUMENTS = {
    "layers": ("num_layers",),
    "hidden": ("hidden_size",),
    "ffn_hidden": ("ffn_hidden_size",),
    "heads": ("num_attention_heads",),
    "head_dim": ("kv_channels",),
    "kv_heads": ("num_key_value_heads",),
    "vocab": ("vocab_size", "padded_vocab_size"),
    "context": ("max_position_embeddings",),
}
_EXPERT_ARGUMENTS = {
    "top_k": ("moe_router_topk", "topk"),
    "expert_ffn_hidden": ("moe_ffn_hidden_size",),
    "shared_expert_ffn_hidden": ("moe_shared_expert_intermediate_size",),
}
_LATENT_ARGUMENTS = {
    "kv_lora_rank": ("kv_lora_rank",),
    "q_lora_rank": ("q_lora_rank",),
    "rope_head_dim": ("qk_pos_emb_head_dim",),
    "v_head_dim": ("v_head_dim",),
    "head_dim": ("qk_head_dim",),
}
_OTHER_MODELS = (
    "hybrid_override_pattern",
    "hybrid_layer_pattern",
    "mtp_num_layers",
    "window_size",
    "decoder_seq_length",
)
_ZERO_OF_STRATEGY = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}


def logged_run(log: MegatronLog) -> dict[str, Any]:
    args = log.arguments
    found: dict[str, Any] = _counts(args, _RUN_ARGUMENTS)
    for key in ("global_batch", "seq_len"):  # a ramp-up makes the lines differ from the arguments
        if values := [value for iteration in log.iterations if (value := getattr(iteration, key))]:
            found[key] = values[-1]
    if "fp16" in args:
        narrow = _is_set(args, "fp8", "fp8_hybrid", "fp8_e4m3")
        found["precision"] = (
            "fp8" if narrow else next((kind for kind in ("fp16", "bf16") if _is_set(args, kind)), "fp32")
        )
    if "sequence_parallel" in args:
        found["sequence_parallel"] = _is_set(args, "sequence_parallel")
    if "recompute_granularity" in args or "checkpoint_activations" in args:
        full = _is_set(args, "checkpoint_activations")
        found["recompute"] = "full" if full else args.get("recompute_granularity", "none")
    if device := {"nccl": "cuda", "gloo": "cpu"}.get(args.get("distributed_backend", "")):
        found["device"] = device
    return found | ({} if (zero := _zero(args)) is None else {"zero": zero})


def logged_engine(log: MegatronLog) -> dict[str, Any]:
    if log.deepspeed or _is_set(log.arguments, "deepspeed"):
        return {"framework": "megatron-deepspeed"}
    forced = {"balanced_routing": True} if logged_routing(log) == "balanced" else {}
    return forced | ({"framework": "nemo"} if log.nemo else {})


def logged_routing(log: MegatronLog) -> str | None:
    """None where the log lists no experts."""
    if _counts(log.arguments, {"experts": ("num_experts",)}).get("experts", 1) == 1:
        return None
    return "balanced" if _is_set(log.arguments, "moe_router_force_load_balancing") else "router"


def logged_model(log: MegatronLog) -> dict[str, Any]:
    """Empty for a model that is no plain decoder. An argument that an old Megatron lacks is as in GPT-2."""
    args = log.arguments
    shape: dict[str, Any] = _counts(args, _SHAPE_ARGUMENTS)
    if not shape.keys() >= {"layers", "hidden", "heads"} or _is_set(args, *_OTHER_MODELS):
        return {}
    kind = args.get("position_embedding_type", "absolute")
    rotary = _is_set(args, "use_rotary_position_embeddings") or re.search("rope|rotary|yarn", kind)
    bias = args.get("add_bias_linear") != "false"
    shape |= {
        "gated_mlp": _is_set(args, "swiglu", "glu_activation", "quick_geglu"),
        "tied_embeddings": not _is_set(args, "untie_embeddings_and_output_weights"),
        "norm": "rms" if args.get("normalization") == "rmsnorm" else "layer",
        "positions": "rotary" if rotary else "learned" if "absolute" in kind and "context" in shape else "fixed",
        "qk_norm": _is_set(args, "qk_layernorm") and not _is_set(args, "multi_latent_attention"),
        "qkv_bias": bias or _is_set(args, "add_qkv_bias"),
        "out_bias": bias,
        "mlp_bias": bias,
    }
    if _is_set(args, "group_query_attention"):
        shape |= _counts(args, {"kv_heads": ("num_query_groups",)})
    if _is_set(args, "multi_latent_attention"):
        shape |= _counts(args, _LATENT_ARGUMENTS)
        shape["head_dim"] = shape.get("head_dim", 0) + shape.get("rope_head_dim", 0)
    if (experts := _counts(args, {"experts": ("num_experts",)}).get("experts", 1)) > 1:
        shape |= {"experts": experts, "dense_layers": _dense_layers(args, shape["layers"])}
        shape |= _counts(args, _EXPERT_ARGUMENTS)
    return shape


def _counts(args: Mapping[str, str], names: Mapping[str, tuple[str, ...]]) -> dict[str, int]:
    """For each key, the first of its arguments that is a positive number. DeepSpeed's experts are a list of one."""
    found: dict[str, int] = {}
    for key, arguments in names.items():
        for argument in arguments:
            if number := re.fullmatch(r"\[?([1-9]\d{0,17})\]?", args.get(argument, "")):
                found.setdefault(key, int(number[1]))
    return found


def _is_set(args: Mapping[str, str], *names: str) -> bool:
    return any(args.get(name, "none") not in ("none", "false", "0") for name in names)


def _zero(args: Mapping[str, str]) -> int | None:
    if _is_set(args, "deepspeed"):  # its config decides, and not --zero-stage
        stage = args.get("zero_optimization_stage", "")
        return int(stage) if stage in ("0", "1", "2", "3") else None
    if _is_set(args, "use_torch_fsdp2"):
        return 3
    if _is_set(args, "use_megatron_fsdp", "use_custom_fsdp"):
        return _ZERO_OF_STRATEGY.get(args.get("data_parallel_sharding_strategy", ""))
    return int(_is_set(args, "use_distributed_optimizer")) if "world_size" in args else None


def _dense_layers(args: Mapping[str, str], layers: int) -> int:
    """How many layers have no experts, wherever they lie."""
    every = _counts(args, {"every": ("moe_layer_freq", "expert_interval")}).get("every")
    return layers - layers // every if every else args.get("moe_layer_freq", "").count("0")
