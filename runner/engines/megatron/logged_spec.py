"""What a Megatron log says about its run, in the keys of a RunSpec. What it does not say is absent."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.engines.logs.megatron import MegatronLog
from runner.engines.megatron.arguments import Arguments, arguments_of_switches, declared, parse_flags, switches_on
from runner.engines.megatron.logged_layers import logged_layers
from runner.engines.megatron.recipes import SHARDING_STRATEGIES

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
    "mtp_layers": ("mtp_num_layers",),
}
_EXPERT_ARGUMENTS = {
    "top_k": ("moe_router_topk", "topk"),
    "expert_ffn_hidden": ("moe_ffn_hidden_size",),
    "shared_expert_ffn_hidden": ("moe_shared_expert_intermediate_size",),
    "expert_latent": ("moe_latent_size",),
}
_LATENT_ARGUMENTS = {
    "kv_lora_rank": ("kv_lora_rank",),
    "q_lora_rank": ("q_lora_rank",),
    "rope_head_dim": ("qk_pos_emb_head_dim",),
    "v_head_dim": ("v_head_dim",),
    "head_dim": ("qk_head_dim",),
}
KEYS_OF_COUNTS = {
    name: prefix + key
    for prefix, group in (("", _RUN_ARGUMENTS), ("arch.", _SHAPE_ARGUMENTS | _EXPERT_ARGUMENTS))
    for key, names in group.items()
    for name in names
} | {"num_experts": "arch.experts", "num_query_groups": "arch.kv_heads"}
"""The key that each of these arguments is read into as it stands."""
_ZERO_OF_STRATEGY = {strategy: zero for zero, strategy in enumerate(SHARDING_STRATEGIES)}
_DEEPSPEED_OFFLOAD = ("deepspeed.offload_optimizer", "deepspeed.cpu_offload")
_USUAL_PADDING = 128
"""Megatron pads the vocabulary to a multiple of this, times tp."""


def logged_arguments(log: MegatronLog, extra_args: Sequence[str] = ()) -> Arguments:
    """With the parts of DeepSpeed's config that we know to matter, and flags that the user says the job had."""
    listing = log.listing
    flags = {name: flag.value for name, flag in parse_flags(extra_args).items()}
    listed = {name: value for name, value in listing.arguments.items() if name not in listing.strays or declared(name)}
    config = {f"deepspeed.{name}": value for name, value in listing.deepspeed_config.items()}
    return Arguments(flags | listed | {name: value for name, value in config.items() if declared(name)})


def logged_run(log: MegatronLog, args: Arguments) -> dict[str, Any]:
    run: dict[str, Any] = _counts(args, _RUN_ARGUMENTS)
    for key in ("global_batch", "seq_len"):  # a ramp-up makes the lines differ from the arguments
        if values := [value for iteration in log.iterations if (value := getattr(iteration, key))]:
            run[key] = values[-1]
    return run | _stated(
        precision=logged_precision(args),
        sequence_parallel=_switch(args, "sequence_parallel"),
        recompute=logged_recompute(args),
        device={"nccl": "cuda", "gloo": "cpu"}.get(args.get("distributed_backend", "")),
        zero=logged_zero(args),
    )


def logged_precision(args: Arguments) -> str | None:
    if args.is_set("fp4"):
        return "fp4"
    if args.is_set("fp8", "fp8_hybrid", "fp8_e4m3"):
        return "fp8"
    return next((kind for kind in ("fp16", "bf16") if args.is_set(kind)), "fp32" if "fp16" in args else None)


def logged_recompute(args: Arguments) -> str | None:
    if args.is_set("checkpoint_activations"):
        return "full"
    if args.is_set("recompute_activations"):
        return "selective"
    return args.get("recompute_granularity", "none" if "checkpoint_activations" in args else None)


def logged_framework(log: MegatronLog, args: Arguments) -> str | None:
    return "megatron-deepspeed" if log.deepspeed or args.is_set("deepspeed") else "nemo" if log.nemo else None


def logged_switches(args: Arguments) -> dict[str, bool]:
    """By their dotted keys under `engine.`."""
    switches = {key.removeprefix("engine."): _switch(args, *names) for key, names in arguments_of_switches().items()}
    switches |= {
        "flash_attention": _flash_attention(args),
        "fusions.bias_activation": _switch(args, "bias_swiglu_fusion" if args.is_set("swiglu") else "bias_gelu_fusion"),
        "optimizer_offload": logged_offload(args),
        "ends_as_layers": logged_ends_as_layers(args) or None,
        "balanced_routing": logged_routing(args) == "balanced" or None,
    }
    if args.is_set("deepspeed"):  # its pipeline reduces gradients after the last micro-batch, whatever the config
        overlaps = args.count("pipeline_model_parallel_size") <= 1 and _switch(args, "deepspeed.overlap_comm")
        switches |= {"transformer_engine": None, "overlap": overlaps}
    elif under_fsdp(args) and (logged_zero(args) or 0) > 1:  # it overlaps, whatever the flags
        switches["overlap"] = True
    return _stated(**switches)


def logged_offload(args: Arguments) -> bool | None:
    """DeepSpeed's config decides where the state is. Its flag only chooses an Adam for the host."""
    by_config = _switch(args, *_DEEPSPEED_OFFLOAD)
    return _switch(args, "optimizer_cpu_offload", "cpu_optimizer") if by_config is None else by_config


def logged_ends_as_layers(args: Arguments) -> bool:
    both = all(args.is_set(f"account_for_{end}_in_pipeline_split") for end in ("embedding", "loss"))
    return both or args.get("pp_partition_method") == "type:transformer|embedding"


def has_experts(args: Arguments) -> bool:
    return args.count("num_experts") > 1


def logged_routing(args: Arguments) -> str | None:
    """None where the log lists no experts."""
    if not has_experts(args):
        return None
    return "balanced" if args.is_set("moe_router_force_load_balancing") else "router"


def logged_model(args: Arguments) -> dict[str, Any]:
    """Empty where the log does not list one. An argument that an old Megatron lacks is as in GPT-2.

    Raises Unsayable for one that `unmodelled_arguments` says is no `arch`.
    """
    shape: dict[str, Any] = _counts(args, _SHAPE_ARGUMENTS)
    if not shape.keys() >= {"layers", "hidden", "heads"}:
        return {}
    padding = _USUAL_PADDING * (args.count("tensor_model_parallel_size") or 1)
    if args.count("padded_vocab_size") > shape.get("vocab", 0) + padding:
        shape["vocab"] = args.count("padded_vocab_size")
    kind = args.get("position_embedding_type", "absolute" if args.get("add_position_embedding") != "false" else "none")
    rotary = args.is_set("use_rotary_position_embeddings") or kind in ("rope", "rotary", "yarn")
    bias = args.get("add_bias_linear") != "false"
    shape |= {
        "gated_mlp": args.is_set("swiglu", "glu_activation", "quick_geglu"),
        "tied_embeddings": not args.is_set("untie_embeddings_and_output_weights"),
        "norm": "rms" if args.get("normalization") == "rmsnorm" else "layer",
        "positions": "rotary" if rotary else "learned" if "absolute" in kind and "context" in shape else "fixed",
        "qk_norm": args.is_set("qk_layernorm") and not args.is_set("multi_latent_attention"),
        "qkv_bias": bias or args.is_set("add_qkv_bias"),
        "out_bias": bias,
        "mlp_bias": bias,
    }
    if args.is_set("group_query_attention"):
        shape |= _counts(args, {"kv_heads": ("num_query_groups",)})
    if args.is_set("multi_latent_attention"):
        shape |= _counts(args, _LATENT_ARGUMENTS)
        shape["head_dim"] = shape.get("head_dim", 0) + shape.get("rope_head_dim", 0)
    if window := logged_window(args):
        shape |= {"window": window, "window_layers": _window_layers(args, shape["layers"])}
    if has_experts(args):
        shape |= {"experts": args.count("num_experts")} | _counts(args, _EXPERT_ARGUMENTS)
    if args.is_set("attention_output_gate"):
        shape["attention_gate"] = "channel"
    return shape | logged_layers(args)


def logged_window(args: Arguments) -> int | None:
    """Megatron gives the tokens to the left and to the right. None unless it looks to the left alone."""
    left, _, right = args.get("window_size", "").partition(" ")
    return int(left) + 1 if left.isdecimal() and len(left) < 18 and right == "0" else None


def _stated(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _counts(args: Arguments, names: Mapping[str, tuple[str, ...]]) -> dict[str, int]:
    return {key: count for key, arguments in names.items() if (count := args.count(*arguments))}


def _switch(args: Arguments, *names: str) -> bool | None:
    """Whether any of them is on. None where none is listed."""
    listed = [switches_on(args[name]) for name in names if name in args]
    return any(listed) if listed else None


def _flash_attention(args: Arguments) -> bool | None:
    if args.get("transformer_impl") == "transformer_engine":  # its fused kernels take 16 bits
        return logged_precision(args) != "fp32" and _switch(args, "attention_backend")
    since_core = "attention_backend" in args or "deprecated_use_mcore_models" in args
    if "transformer_impl" in args and (args.is_set("use_mcore_models") or since_core):
        # Megatron Core's own attention is unfused, whatever the flags say.
        return args.is_set("use_legacy_models") and args.is_set("use_flash_attn")
    return _switch(args, *arguments_of_switches()["engine.flash_attention"])


def under_fsdp(args: Arguments) -> bool:
    """Megatron's own."""
    return args.is_set("use_megatron_fsdp", "use_custom_fsdp")


def logged_zero(args: Arguments) -> int | None:
    if args.is_set("deepspeed"):  # its config decides, and not --zero-stage
        stage = args.get("zero_optimization_stage", "")
        # In a pipeline, BF16_Optimizer shards the state as stage 1 does: _do_optimizer_sanity_check in its engine.py.
        if stage == "0" and args.is_set("bf16") and args.count("pipeline_model_parallel_size") > 1:
            return 1
        return int(stage) if stage in ("0", "1", "2", "3") else None
    if args.is_set("use_torch_fsdp2"):
        return 3
    if under_fsdp(args):
        return _ZERO_OF_STRATEGY.get(args.get("data_parallel_sharding_strategy", ""))
    by_layer = args.is_set("use_layer_wise_distributed_optimizer") or args.get("optimizer") == "dist_muon"  # Muon's way
    return int(by_layer or args.is_set("use_distributed_optimizer")) if "world_size" in args else None


def _window_layers(args: Arguments, layers: int) -> int:
    """Megatron gives a 0 or 1 for each layer, or says that one in so many sees everything."""
    every = args.count("window_attn_skip_freq")
    return layers - (layers // every if every else args.get("window_attn_skip_freq", "").split().count("0"))
