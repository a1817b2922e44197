"""What a checkpoint's quantization_config says. Workers import this, so it needs the standard library alone."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

QUANTISED = ("fp8", "int8", "int4")
_LISTS_OF_EXEMPT = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "llm_int8_skip_modules")
_METHODS = ("awq", "gptq", "fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
"""Those that can mean just what a precision does: W8A8 or W4A16 in every matrix of the blocks."""
_READ = ("quant_method", "quant_algo", "bits", "w_bit", "config_groups", *_LISTS_OF_EXEMPT)
_LEAVES_COST_ALONE = re.compile(
    "|".join((
        # Which weights share a scale, and how they are packed.
        r"(q_)?group_size|weight_block_size|zero_point|sym|desc_act|static_groups|version|backend|(scale_)?fmt",
        r"(checkpoint_)?format|pack_dtype|is_marlin_format|activation_scheme|activation_scale_ub|quantization_status",
        # How the checkpoint was made, and how transformers would load it.
        r"damp_.*|true_sequential|dataset|tokenizer|batch_size|model_.*|meta|producer|global_compression_ratio",
        r"block_name_to_quantize|module_name_preceding_first_block|cache_block_outputs|pad_token_id|max_input_length",
        r"exllama_config|use_exllama|disable_exllama|use_cuda_fp16|do_fuse|fuse_max_seq_len|modules_to_fuse",
    ))
)  # fmt: skip
_NEVER_QUANTISED = re.compile(r"(lm_head|output|embed\w*|norm|\bgate|router|expert_gate)\W*$|vis|modal|projector|mlp1")
_KV_CACHE = ("kv_cache_scheme", "kv_cache_quant_algo")


def stored_quantisation(config: Mapping[str, Any]) -> Mapping[str, Any]:
    sections = (config, config.get("text_config") or {})
    return next((section["quantization_config"] for section in sections if section.get("quantization_config")), {})


def first_weights(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """The format of the first group of layers, in a quantization_config that lists groups."""
    groups = list((stored.get("config_groups") or {}).values())
    return (groups and groups[0].get("weights")) or {}


def stored_precision(stored: Mapping[str, Any]) -> str | None:
    """Of a checkpoint's weights, where its quantization_config tells. Any four-bit format counts as int4."""
    weights = first_weights(stored)
    bits = weights.get("num_bits") or stored.get("bits") or stored.get("w_bit")
    method = f"{stored.get('quant_method')} {stored.get('quant_algo')}".lower()
    if bits == 4 or "fp4" in method:
        return "int4"
    if "fp8" in method or (bits == 8 and weights.get("type") == "float"):
        return "fp8"
    return "int8" if bits == 8 else None


def exempt_layers(stored: Mapping[str, Any]) -> dict[str, str]:
    """The name or pattern of each layer that is not quantised, with the key that lists it."""
    return {str(name): key for key in _LISTS_OF_EXEMPT for name in stored.get(key) or ()}


def beyond_precision(stored: Mapping[str, Any], *, kv_precision_given: bool) -> Iterator[tuple[str, Any]]:
    """The keys, with their values, that make a checkpoint other than its `stored_precision` describes."""
    precision, method = stored_precision(stored), str(stored.get("quant_method")).lower()
    if precision is None or method not in _METHODS:
        yield "quant_method", method
        return
    if precision == "int8" and method in ("awq", "gptq"):  # their activations keep 16 bits
        yield "bits", 8
    if precision == "int4" and stored.get("quant_algo"):
        yield "quant_algo", stored["quant_algo"]
    for name, group in (stored.get("config_groups") or {}).items():
        activation_bits = (group.get("input_activations") or {}).get("num_bits", 16)
        if stored_precision({"config_groups": {name: group}}) != precision:
            yield f"config_groups.{name}.weights.num_bits", (group.get("weights") or {}).get("num_bits")
        elif activation_bits != (16 if precision == "int4" else 8):
            yield f"config_groups.{name}.input_activations.num_bits", activation_bits
        elif (targets := group.get("targets") or ["Linear"]) != ["Linear"]:
            yield f"config_groups.{name}.targets", targets
    exempt = [(key, name) for name, key in exempt_layers(stored).items() if not _NEVER_QUANTISED.search(name[-100:])]
    yield from exempt[:1]
    for key, value in stored.items():
        known = key in _READ or _LEAVES_COST_ALONE.fullmatch(key) or (kv_precision_given and key in _KV_CACHE)
        if value and not known:
            yield key, value
