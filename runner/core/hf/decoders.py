"""The decoders of transformers that a Model describes truthfully, each as its differences from Llama.

A config does not say whether the MLP is gated or the queries are normalised: that is in each family's code.
benchmarks/hf_families.py checks every entry here against the model that transformers builds.
"""

from typing import Any

from runner.core.hf.settings import Config, Family, FieldMapping, Get, flag, key, leading, multiple, require, windows


def _biases(source: object, *fields: str) -> Family:
    return dict.fromkeys(fields or ("qkv_bias", "out_bias", "mlp_bias"), source)


def _names(**paths: str) -> Family:
    return {field: key(path) for field, path in paths.items()}


_BARE = {
    **_names(
        layers="num_hidden_layers",
        hidden="hidden_size",
        ffn_hidden="intermediate_size",
        heads="num_attention_heads",
        kv_heads="num_key_value_heads",
        head_dim="head_dim",
        vocab="vocab_size",
        context="max_position_embeddings",
    ),
    "tied_embeddings": flag("tie_word_embeddings"),
}
_BASE = {**_BARE, **_biases(flag("attention_bias"), "qkv_bias", "out_bias")}
_LLAMA = {**_BASE, "mlp_bias": flag("mlp_bias")}
_QKV_BIAS = {"qkv_bias": flag("attention_bias"), "out_bias": False}
_QK_NORM = {"qk_norm": True}
_NO_HEAD_DIM = {"head_dim": None}
_LAYER_NORM = {"norm": "layer"}
_PLAIN_MLP = {"gated_mlp": False}
_PARALLEL = {"parallel_block": True, "norms": 1}

_ALL_WINDOWED = {"window": key("sliding_window")}
_LISTED = ("layer_types", "sliding_window", "full_attention", "sliding_attention")
_WINDOWS = windows(*_LISTED, write=lambda kinds: {})
_QWEN_WINDOWS = windows(*_LISTED, write=lambda kinds: {"use_sliding_window": "sliding_attention" in kinds})

_CLASSIC = {**_BARE, **_NO_HEAD_DIM, **_LAYER_NORM, **_PLAIN_MLP, **_biases(True), "kv_heads": None}
_N_NAMES = _names(layers="n_layer", hidden="n_embd", heads="n_head", context="n_positions", ffn_hidden="n_inner")
_GPT2 = {**_CLASSIC, **_N_NAMES, "positions": "learned"}
_GPTJ = {**_CLASSIC, **_N_NAMES, **_PARALLEL, **_biases(False, "qkv_bias", "out_bias")}
_QWEN2 = {**_BARE, **_QWEN_WINDOWS, "qkv_bias": True}
_GEMMA2 = {**_BASE, **_WINDOWS, "norms": 4}
_COHERE = {**_BASE, **_LAYER_NORM, **_PARALLEL}


def _write_latent_head(width: int, model: Any, get: Get) -> Config:
    values: Config = {"qk_nope_head_dim": width - model.rope_head_dim, "qk_head_dim": width}
    # The rotary table is sized by head_dim, which is the rotary part alone unless a factor cuts it down to that.
    if get(factor := "rope_parameters.partial_rotary_factor") not in (None, 1):
        return values | {"head_dim": width, factor: model.rope_head_dim / width}
    return values | {"head_dim": model.rope_head_dim}


_MLA = {
    **_names(kv_lora_rank="kv_lora_rank", rope_head_dim="qk_rope_head_dim", v_head_dim="v_head_dim"),
    "q_lora_rank": FieldMapping(
        lambda get: get("q_lora_rank"), lambda value, model, get: {"q_lora_rank": value or None}
    ),
    "head_dim": FieldMapping(lambda get: get("qk_nope_head_dim") + get("qk_rope_head_dim"), _write_latent_head),
    # Every head gets its own keys and values from the latent.
    "kv_heads": FieldMapping(lambda get: None, key("num_key_value_heads").write),
}


def _experts(count: str, top_k: str = "num_experts_per_tok", width: str = "moe_intermediate_size") -> Family:
    return _names(experts=count, top_k=top_k, expert_ffn_hidden=width)


def _wide_experts(count: str, top_k: str = "num_experts_per_tok") -> Family:
    """Each expert is as wide as the config's one MLP width."""
    return _experts(count, top_k, "intermediate_size")


def _shared(count: str, of: str = "moe_intermediate_size") -> Family:
    return {"shared_expert_ffn_hidden": multiple(count, of)}


def _qwen_dense_layers(get: Get) -> int:
    listed, step = get("mlp_only_layers") or [], get("decoder_sparse_step") or 1
    return leading([layer in listed or (layer + 1) % step > 0 for layer in range(get("num_hidden_layers"))])


def _ernie_dense_layers(get: Get) -> int:
    first, last, step = (get(f"moe_layer_{name}") for name in ("start_index", "end_index", "interval"))
    layers = range(get("num_hidden_layers"))
    return leading([not first <= layer <= last or (layer + 1) % step > 0 for layer in layers])


def _falcon_kv_heads(get: Get) -> int | None:
    grouped, single, count = get("new_decoder_architecture"), get("multi_query"), get("num_kv_heads")
    return count if grouped else 1 if single else None


def _falcon_norms(get: Get) -> int:
    usual = 2 if get("new_decoder_architecture") else 1
    return int(get("num_ln_in_parallel_attn") or usual) if get("parallel_attn") else 2


def _helium_head_dim(get: Get) -> None:
    require(get("head_dim") * get("num_attention_heads") == get("hidden_size"), "its heads do not fill its width")


def _opt_hidden(get: Get) -> int:
    require(get("word_embed_proj_dim") == get("hidden_size"), "its embedding is not as wide as its blocks")
    return int(get("hidden_size"))


_FIRST_DENSE = {"dense_layers": key("first_k_dense_replace")}
_LISTED_DENSE = {
    "dense_layers": FieldMapping(
        lambda get: leading([kind == "dense" for kind in get("mlp_layer_types")]),
        lambda value, model, get: {"mlp_layer_types": ["dense"] * value + ["sparse"] * (model.layers - value)},
    )
}
_QWEN_DENSE = {
    "dense_layers": FieldMapping(_qwen_dense_layers, lambda value, model, get: {"mlp_only_layers": list(range(value))})
}
_SHARED_WIDTH = _names(shared_expert_ffn_hidden="shared_expert_intermediate_size")
_ROUTED = {**_experts("n_routed_experts"), **_shared("n_shared_experts")}
_DEEPSEEK = {**_BASE, **_MLA, **_ROUTED, **_FIRST_DENSE}
_GLM4_MOE = {**_BASE, **_QKV_BIAS, **_ROUTED, **_FIRST_DENSE, "qk_norm": flag("use_qk_norm")}
_GRANITE_MOE = {**_BASE, **_wide_experts("num_local_experts")}
_GRANITE_SHARED = {**_GRANITE_MOE, **_names(shared_expert_ffn_hidden="shared_intermediate_size")}
_MIXTRAL = {**_BARE, **_ALL_WINDOWED, **_wide_experts("num_local_experts")}
_OLMOE = {**_BASE, **_QK_NORM, **_wide_experts("num_experts")}
_QWEN3_MOE = {**_BASE, **_QK_NORM, **_experts("num_local_experts"), **_QWEN_DENSE}

DECODERS: dict[str, Family] = {
    "apertus": {**_BASE, **_PLAIN_MLP, **_QK_NORM},
    "apertus1p5_text": {**_BASE, **_PLAIN_MLP, **_QK_NORM},
    "arcee": {**_LLAMA, **_PLAIN_MLP},
    "aria_text": {
        **_BASE,
        **_wide_experts("moe_num_experts", "moe_topk"),
        **_shared("moe_num_shared_experts", "intermediate_size"),
    },
    "axk1": {**_DEEPSEEK, **_LISTED_DENSE},
    "biogpt": {**_CLASSIC, "positions": "learned"},
    "bitnet": _BASE,
    "bloom": {
        **_CLASSIC,
        **_names(layers="n_layer", heads="n_head"),
        "ffn_hidden": None,
        "context": None,
        "positions": "fixed",
    },
    "codegen": _GPTJ,
    "cohere": {**_COHERE, "qk_norm": flag("use_qk_norm")},
    "cohere2": {**_COHERE, **_WINDOWS},
    "cohere2_moe": {
        **_COHERE,
        **_WINDOWS,
        **_wide_experts("num_experts"),
        **_shared("num_shared_experts", "intermediate_size"),
        **_LISTED_DENSE,
    },
    "ctrl": {**_GPT2, **_names(ffn_hidden="dff"), "positions": "fixed"},
    "cwm": {**_BARE, **_WINDOWS, "mlp_bias": flag("mlp_bias")},
    "dbrx": {
        **_BARE,
        **_NO_HEAD_DIM,
        **_LAYER_NORM,
        **_names(layers="n_layers", hidden="d_model", heads="n_heads", context="max_seq_len"),
        **_names(kv_heads="attn_config.kv_n_heads", ffn_hidden="ffn_config.ffn_hidden_size"),
        **_experts("ffn_config.moe_num_experts", "ffn_config.moe_top_k", "ffn_config.ffn_hidden_size"),
    },
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "dots1": {**_BASE, **_QK_NORM, **_WINDOWS, **_ROUTED, **_FIRST_DENSE},
    "ernie4_5": {**_BARE, **_biases(flag("use_bias"))},
    "ernie4_5_moe": {
        **_BARE,
        **_experts("moe_num_experts", "moe_k"),
        **_shared("moe_num_shared_experts"),
        "dense_layers": FieldMapping(
            _ernie_dense_layers,
            lambda value, model, get: {"moe_layer_start_index": value, "moe_layer_end_index": model.layers - 1},
        ),
    },
    "exaone": _LLAMA,
    "exaone4": {**_BARE, **_QK_NORM, **_WINDOWS},
    "exaone_moe": {
        **_BARE,
        **_QK_NORM,
        **_WINDOWS,
        **_experts("num_experts"),
        **_shared("num_shared_experts"),
        **_LISTED_DENSE,
    },
    "falcon": {
        **_CLASSIC,
        **_names(ffn_hidden="ffn_hidden_size"),
        **_biases(flag("bias")),
        "kv_heads": FieldMapping(_falcon_kv_heads, key("num_kv_heads").write),
        "norms": FieldMapping(_falcon_norms),
        "parallel_block": FieldMapping(lambda get: bool(get("parallel_attn") or get("new_decoder_architecture"))),
        "positions": FieldMapping(lambda get: "fixed" if get("alibi") else "rotary"),
    },
    "flex_olmo": _OLMOE,
    "flint": {**_QWEN3_MOE, **_WINDOWS, **_experts("num_experts"), **_SHARED_WIDTH},
    "gemma": _BASE,
    "gemma2": _GEMMA2,
    "gemma3_text": {**_GEMMA2, **_QK_NORM},
    "glm": {**_BASE, **_QKV_BIAS},
    "glm4": {**_BASE, **_QKV_BIAS, "norms": 4},
    "glm4_moe": _GLM4_MOE,
    "glm4_moe_lite": {**_DEEPSEEK, **_LISTED_DENSE},
    "gpt-sw3": _GPT2,
    "gpt2": _GPT2,
    "gpt_bigcode": {**_GPT2, "kv_heads": FieldMapping(lambda get: 1 if get("multi_query") else None)},
    "gpt_neo": {
        **_CLASSIC,
        **_names(layers="num_layers", heads="num_heads"),
        **windows(
            "attention_layers", "window_size", "global", "local", lambda kinds: {"attention_types": [[kinds, 1]]}
        ),
        "qkv_bias": False,
        "positions": "learned",
    },
    "gpt_neox": {
        **_CLASSIC,
        **_biases(flag("attention_bias"), "qkv_bias", "out_bias"),
        "parallel_block": flag("use_parallel_residual"),
    },
    "gpt_neox_japanese": {
        **_CLASSIC,
        **_biases(False),
        "ffn_hidden": multiple("intermediate_multiple_size", "hidden_size"),
    },
    "gpt_oss": {**_BASE, **_WINDOWS, **_wide_experts("num_local_experts"), "mlp_bias": True},
    "gptj": _GPTJ,
    "granite": _LLAMA,
    "granite_swa": {**_LLAMA, **_WINDOWS},
    "granitemoe": _GRANITE_MOE,
    "granitemoe_swa": {**_GRANITE_SHARED, **_WINDOWS},
    "granitemoeshared": _GRANITE_SHARED,
    "helium": {**_LLAMA, **_QKV_BIAS, "head_dim": FieldMapping(_helium_head_dim, key("head_dim").write)},
    "hunyuan_v1_dense": {**_BASE, **_QK_NORM},
    "hunyuan_v1_moe": {
        **_BASE,
        **_QK_NORM,
        **_wide_experts("num_experts", "moe_topk"),
        "shared_expert_ffn_hidden": FieldMapping(lambda get: get("intermediate_size")),
    },
    "hy_v3": {**_BASE, **_QK_NORM, **_experts("num_experts"), **_shared("num_shared_experts"), **_LISTED_DENSE},
    "hyperclovax": {**_LLAMA, "norms": FieldMapping(lambda get: 4 if get("use_post_norm") else 2)},
    "internlm3": _LLAMA,
    "iquestcoder": _LLAMA,
    "jais2": {**_LLAMA, **_PLAIN_MLP, **_LAYER_NORM},
    "kolibri1": {**_BARE, **_QK_NORM, **_WINDOWS, **_experts("num_local_experts"), **_SHARED_WIDTH, "norms": 4},
    "llama": _LLAMA,
    "mellum": {**_QWEN3_MOE, **_WINDOWS, **_LISTED_DENSE},
    "minicpm3": {**_LLAMA, **_MLA},
    "minimax_m2": {**_BARE, **_QK_NORM, **_wide_experts("num_local_experts")},
    "ministral": {**_BARE, **_WINDOWS},
    "ministral3": {**_BARE, **_ALL_WINDOWED},
    "mistral": {**_BARE, **_ALL_WINDOWED},
    "mistral4": _DEEPSEEK,
    "mixtral": _MIXTRAL,
    "mpt": {
        **_CLASSIC,
        **_names(layers="n_layers", hidden="d_model", heads="n_heads", context="max_seq_len"),
        **_biases(False),
        "ffn_hidden": None,
        "positions": "fixed",
    },
    "nanochat": {**_BASE, **_PLAIN_MLP, **_QK_NORM},
    "nemotron": {**_LLAMA, **_PLAIN_MLP, **_LAYER_NORM},
    "olmo": {**_BASE, **_LAYER_NORM},
    "olmo2": {**_BASE, **_QK_NORM},
    "olmo3": {**_BASE, **_QK_NORM, **_WINDOWS},
    "olmoe": _OLMOE,
    "openai-gpt": {**_GPT2, "ffn_hidden": None},
    "opt": {
        **_CLASSIC,
        **_names(ffn_hidden="ffn_dim"),
        **_biases(flag("enable_bias")),
        "hidden": FieldMapping(
            _opt_hidden, lambda value, model, get: {"hidden_size": value, "word_embed_proj_dim": value}
        ),
        "positions": "learned",
    },
    "param2moe": _GLM4_MOE,
    "persimmon": {**_CLASSIC, "qk_norm": flag("qk_layernorm")},
    "phi": {**_BARE, **_LAYER_NORM, **_PLAIN_MLP, **_PARALLEL, **_biases(True), "qk_norm": flag("qk_layernorm")},
    "phi3": {**_BARE, **_ALL_WINDOWED},
    "phimoe": {**_BASE, **_MIXTRAL, **_LAYER_NORM},
    "qwen2": _QWEN2,
    "qwen2_moe": {**_QWEN2, **_experts("num_experts"), **_SHARED_WIDTH, **_QWEN_DENSE, "qkv_bias": flag("qkv_bias")},
    "qwen3": {**_BASE, **_QK_NORM, **_QWEN_WINDOWS},
    "qwen3_moe": {
        **_QWEN3_MOE,
        "window": FieldMapping(
            lambda get: get("sliding_window"),
            lambda value, model, get: {"sliding_window": value, "use_sliding_window": value is not None},
        ),
    },
    "sarvam_mla": _DEEPSEEK,
    "sarvam_moe": _GLM4_MOE,
    "seed_oss": {**_LLAMA, "out_bias": flag("attention_out_bias")},
    "smollm3": {**_LLAMA, **_QWEN_WINDOWS},
    "solar_open": {**_BASE, **_QKV_BIAS, **_ROUTED},
    "stablelm": {
        **_BARE,
        **_NO_HEAD_DIM,
        **_LAYER_NORM,
        "qkv_bias": flag("use_qkv_bias"),
        "qk_norm": flag("qk_layernorm"),
        "parallel_block": flag("use_parallel_residual"),
        "norms": FieldMapping(lambda get: 1 if get("use_parallel_residual") else 2),
    },
    "starcoder2": {**_BARE, **_LAYER_NORM, **_PLAIN_MLP, **_ALL_WINDOWED, **_biases(flag("use_bias"))},
    "vaultgemma": {**_BASE, **_WINDOWS},
    "xglm": {
        **_CLASSIC,
        **_names(layers="num_layers", hidden="d_model", heads="attention_heads", ffn_hidden="ffn_dim"),
        "positions": "fixed",
    },
    "youtu": {**_BASE, **_MLA},
}

INNER_DECODERS: dict[str, Family] = {
    "qwen2_vl_text": {**_QWEN2, **_NO_HEAD_DIM},
    "qwen2_5_vl_text": {**_QWEN2, **_NO_HEAD_DIM},
    "qwen3_vl_text": {**_BASE, **_QK_NORM},
    "qwen3_vl_moe_text": _QWEN3_MOE,
}
"""Those that exist only inside a model with a vision tower."""
