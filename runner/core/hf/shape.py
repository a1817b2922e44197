"""Reads the fields of a Model from a complete config, by the tables of families."""

import re
from collections.abc import Iterable
from itertools import cycle, islice
from typing import Any

from runner.core.hf.decoders import DECODERS, INNER_DECODERS
from runner.core.hf.settings import Config, Family, FieldMapping, Get, Undescribable, require
from runner.core.hf.towers import MULTIMODAL, OUTPUT_WIDTH, TOWERS

EXPERT_FIELDS = ("experts", "top_k", "expert_ffn_hidden", "shared_expert_ffn_hidden", "dense_layers")
MTP_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "mtp_num_layers", "num_mtp_modules")
"""Layers of multi-token prediction. transformers does not build them, and nor does a server unless it speculates."""
UNKNOWN_KEYS = "_unknown_keys"
"""Where a complete config lists the paths in it that neither its family nor these tables know."""

_LEAVES_SHAPE_ALONE = re.compile(
    "|".join((
        # Constants, and choices of element-wise function.
        r".*(drop|_eps|epsilon|initializer|init_|_std|scal(e|ing|ar)|multiplier|softcapping|jitter|swiglu_|_coef).*",
        r".*(_act|activation|_act_fn).*|afn|clip_qkv|dim_model_base|alibi_bias_max|.*_in_fp32|reorder_and_upcast_attn",
        r"(no_)?rope_.*|.*rotary_.*|layer_rope_theta|original_max_position_embeddings|n_ctx|tokens_per_second",
        # Which experts are chosen, and not how many.
        r"n_group|topk_(group|method)|norm_topk_prob|expert_selection_fn|moe_(norm_min|loss_weight|normalize_.*)",
        r"shared_expert_combination_strategy|enable_moe_fp32_combine",
        # Tokens, outputs, and heads that a language model does not build.
        r".*_token_(id|index)|use_cache|output_.*|return_dict|architectures|model_type|_name_or_path|problem_type",
        r"summary_.*|projection_dim|num_nextn_predict_layers|mtp_.*|pretraining_tp|slow_but_exact|is_decoder|attn_impl",
        r"image_seq_length|use_mean_pooling|chunk_size_feed_forward|apply_residual_connection_post_layernorm",
        # What transformers derives from keys that are read, or has turned into them.
        r"qk_head_dim|head_dim|num_key_value_heads|attention_types|first_k_dense_replace|tie_word_embeddings",
        r"(use_)?sliding_window|max_window_layers|.*sliding_window_pattern|ffn_config\.hidden_size",
        # Vectors that come to less than 0.1% of a model, and keys that a tower carries and does not use.
        r"lm_head_bias|multimodal_projector_bias",
        r"vision_config\.(attention_bias|use_qk_norm|use_mask_token|image_size|vocab_size)",
    ))
)  # fmt: skip

_UNDECLARED_AND_HARMLESS = re.compile(
    "|".join((
        # Notes that the tools which wrote the checkpoint left in it.
        r"_.*|.*_version|unsloth_.*|is_llama_config|task_specific_params|finetuning_task",
        r"tokenizer_.*|gradient_checkpointing|use_flash_attn|use_bfloat16|torchscript|tf_legacy_loss|prefix|ep_size",
        r"cache_implementation|ignore_index|initial_context_length",
        # Defaults for sampling, which old releases of transformers kept here.
        r"(max|min)_length|do_sample|temperature|top_[kp]|typical_p|num_(beams|beam_groups|return_sequences)|.*_penalty",
        r"early_stopping|.*no_repeat_ngram_size|.*suppress_tokens|bad_words_ids|remove_invalid_values",
        # Which experts are chosen, and the losses on that.
        r"scoring_func|aux_loss_alpha|seq_aux",
        "|".join(("quantization_config", *MTP_LAYERS)),  # read by beyond_shape.py
    ))
)  # fmt: skip

_REPEATED_FIELDS = {
    "n_head": "heads",
    "n_layer": "layers",
    "vocab_size": "vocab",
    "experts_per_token": "top_k",
    "sliding_window_size": "window",
    "vision_config.spatial_patch_size": "vision.patch_size",
}
"""Undeclared keys that are harmless while they agree with the field that was read from another key."""
_USUAL_VALUES = {"moe_layer_freq": 1, "vision_config.in_chans": 3}


def getter(config: Config, prefix: str = "", asked: set[str] | None = None) -> Get:
    def get(path: str) -> Any:
        if asked is not None:
            asked.add(prefix + path)
        value: Any = config
        for name in (prefix + path).split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    return get


def put(config: Config, prefix: str, values: Config) -> None:
    for path, value in values.items():
        *sections, name = (prefix + path).split(".")
        section = config
        for step in sections:
            section = section.setdefault(step, {})
        section[name] = value


def decoder_of(config: Config) -> tuple[str, Family]:
    """The prefix of the decoder's keys, and its family."""
    kind = config["model_type"]
    if kind not in MULTIMODAL:
        require(kind in DECODERS, "it is not one of the families whose blocks are known to be attention and an MLP")
        return "", DECODERS[kind]
    kind, known = config["text_config"]["model_type"], DECODERS | INNER_DECODERS
    require(kind in known, f"its decoder is a {kind}, which is not a known family")
    return "text_config.", known[kind]


def tower_of(config: Config) -> Family | None:
    if config["model_type"] not in MULTIMODAL:
        return None
    kind = config["vision_config"]["model_type"]
    require(kind in TOWERS, f"its vision tower is a {kind}, which is not a known family")
    require(("merge" in TOWERS[kind]) != ("merge" in MULTIMODAL[config["model_type"]]), f"a {kind} does not fit it")
    return {**TOWERS[kind], **MULTIMODAL[config["model_type"]]}


def read_shape(config: Config, asked: set[str] | None = None) -> dict[str, Any]:
    """Adds the paths that it reads to `asked`."""
    top = getter(config, "", asked)
    prefix, decoder = decoder_of(config)
    get = getter(config, prefix, asked)
    require(not get("per_layer_config"), "its layers differ from one another (per_layer_config)")
    require(get("is_causal") is not False, "its attention is not causal (is_causal)")
    shape = _read(decoder, get)
    if (shape.get("dense_layers") or 0) >= shape["layers"]:
        shape = {field: value for field, value in shape.items() if field not in EXPERT_FIELDS}
    if (tower := tower_of(config)) is not None:
        shape |= {"vision": _read(tower, top), "tied_embeddings": bool(top("tie_word_embeddings"))}
        if path := OUTPUT_WIDTH.get(top("vision_config.model_type")):
            require(top(path) == shape["hidden"], f"{path}={top(path)} is not its decoder's width, {shape['hidden']}")
    return shape


def unknown_keys(config: Config, changed: Iterable[str], undeclared: Iterable[str]) -> list[str]:
    """Those `undeclared` by the family that are not understood: transformers ignores them, but others may not.

    `changed` holds the paths whose values are not the family's defaults. Each of them must be understood.
    """
    asked: set[str] = set()
    get, field = getter(config), getter(read_shape(config, asked))
    agreed = {path: field(name) for path, name in _REPEATED_FIELDS.items()} | _USUAL_VALUES

    def unknown(paths: Iterable[str], *harmless: re.Pattern[str]) -> list[str]:
        names = {path: (path, path.rpartition(".")[2]) for path in sorted(set(paths) - asked)}
        return [path for path in names if not any(rule.fullmatch(name) for rule in harmless for name in names[path])]

    for path in unknown(changed, _LEAVES_SHAPE_ALONE):
        raise Undescribable(f"what {path}={get(path)!r:.60} does to its shape is not known")
    paths = unknown(undeclared, _LEAVES_SHAPE_ALONE, _UNDECLARED_AND_HARMLESS)
    return [path for path in paths if get(path) and get(path) != agreed.get(path)]


def set_depth(config: Config, layers: int | None, vision_layers: int | None) -> None:
    """Makes a model deeper or shallower, along with the lists that have an entry for each of its layers."""
    prefix, decoder = decoder_of(config)
    get = getter(config, prefix)
    if layers:
        put(config, prefix, decoder["layers"].write(layers, None, get))
        for path in ("layer_types", "attention_layers", "no_rope_layers", "layer_rope_theta"):
            if pattern := get(path):
                put(config, prefix, {path: list(islice(cycle(pattern), layers))})
        if kinds := get("mlp_layer_types"):
            put(config, prefix, {"mlp_layer_types": (kinds + kinds[-1:] * layers)[:layers]})
        if get("moe_layer_end_index") is not None:
            put(config, prefix, {"moe_layer_end_index": layers - 1})
    if vision_layers and (tower := tower_of(config)):
        get = getter(config)
        put(config, "", tower["layers"].write(vision_layers, None, get))
        if inner := get(path := "vision_config.deepstack_visual_indexes"):
            put(config, "", {path: [layer for layer in inner if layer < vision_layers]})
        if isinstance(layer := get("vision_feature_layer"), int):
            config["vision_feature_layer"] = min(max(layer, -vision_layers), vision_layers)


def _read(family: Family, get: Get) -> dict[str, Any]:
    return {field: source.read(get) if isinstance(source, FieldMapping) else source for field, source in family.items()}
