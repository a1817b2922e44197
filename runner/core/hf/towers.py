"""The vision towers of transformers that a Vision describes truthfully, and the models that hold them.

All paths start at the top of the config. benchmarks/hf_families.py checks every entry.
"""

from math import isqrt
from typing import Any

from runner.core.hf.settings import Config, Family, FieldMapping, Get, key, multiple, require, spread

_TOWER = "vision_config."


def _names(**paths: str) -> Family:
    return {field: key(_TOWER + path) for field, path in paths.items()}


def _side(get: Get, name: str) -> int:
    """Of a square, which a config gives as one number or as two."""
    size = get(_TOWER + name)
    sides = set(size) if isinstance(size, list) else {size}
    require(len(sides) == 1, f"its {name} is {size}, which is not square")
    return int(sides.pop())


def _square(name: str) -> FieldMapping:
    return FieldMapping(lambda get: _side(get, name), lambda value, vision, get: {_TOWER + name: [value, value]})


def _write_full_layers(windowed: int, vision: Any, get: Get) -> Config:
    if get(_TOWER + "fullatt_block_indexes") is not None and _windowed_layers(get) == windowed:
        return {}
    return {_TOWER + "fullatt_block_indexes": spread(vision.layers - windowed, vision.layers)}


def _windowed_layers(get: Get) -> int:
    return len(set(range(get(_TOWER + "depth"))) - set(get(_TOWER + "fullatt_block_indexes")))


def _window_patches(get: Get) -> int:
    merge = get(_TOWER + "spatial_merge_size")
    return int(get(_TOWER + "window_size") // merge // get(_TOWER + "patch_size") * merge)


def _write_inner_layers(projectors: int, vision: Any, get: Get) -> Config:
    path = _TOWER + "deepstack_visual_indexes"
    kept = get(path) is not None and len(get(path)) == projectors - 1
    return {} if kept else {path: sorted(set(spread(projectors - 1, vision.layers)))}


def _write_pixtral_heads(heads: int, vision: Any, get: Get) -> Config:
    return {_TOWER + "num_attention_heads": heads, _TOWER + "head_dim": vision.head_dim}


def _siglip_class_token(get: Get) -> bool:
    require(get(_TOWER + "vision_use_head") is False, "its tower has a pooling head (vision_use_head is not false)")
    return False


_QWEN = {
    **_names(layers="depth", hidden="hidden_size", ffn_hidden="intermediate_size", heads="num_heads"),
    **_names(patch_size="patch_size", frames="temporal_patch_size", merge="spatial_merge_size"),
}
_QWEN3 = {
    **_QWEN,
    **_names(position_embeddings="num_position_embeddings"),
    "projectors": FieldMapping(lambda get: 1 + len(get(_TOWER + "deepstack_visual_indexes")), _write_inner_layers),
}
_VIT = {
    **_names(layers="num_hidden_layers", hidden="hidden_size", ffn_hidden="intermediate_size"),
    **_names(heads="num_attention_heads", patch_size="patch_size"),
}
_TILED = {**_VIT, **_names(image_size="image_size")}
_INTERN_VIT = {
    **_VIT,
    "patch_size": _square("patch_size"),
    "image_size": _square("image_size"),
    "class_token": True,
    "norm": FieldMapping(
        lambda get: "rms" if get(_TOWER + "norm_type") == "rms_norm" else "layer",
        lambda value, vision, get: {_TOWER + "norm_type": f"{value}_norm"},
    ),
}

TOWERS: dict[str, Family] = {
    "clip_vision_model": {**_TILED, "class_token": True},
    "idefics3_vision": _TILED,
    "internvl_vision": _INTERN_VIT,
    "pixtral": {
        **_VIT,
        "heads": FieldMapping(_VIT["heads"].read, _write_pixtral_heads),
        "gated_mlp": True,
        "norm": "rms",
        "bias": False,
    },
    "qianfan_ocr_vision": _INTERN_VIT,
    "qwen2_vl_vision": {
        **_QWEN,
        **_names(hidden="embed_dim"),
        "ffn_hidden": multiple(_TOWER + "mlp_ratio", _TOWER + "embed_dim"),
    },
    "qwen2_5_vl_vision": {
        **_QWEN,
        "gated_mlp": True,
        "norm": "rms",
        "window": FieldMapping(
            _window_patches, lambda value, vision, get: {_TOWER + "window_size": (value or 1) * vision.patch_size}
        ),
        "window_layers": FieldMapping(_windowed_layers, _write_full_layers),
    },
    "qwen3_vl_moe_vision": _QWEN3,
    "qwen3_vl_vision": _QWEN3,
    "siglip_vision_model": {**_TILED, "class_token": FieldMapping(_siglip_class_token)},
    "smolvlm_vision": _TILED,
}


def _one_layer_feeds(projector: str, *, drops_first: bool = False) -> FieldMapping:
    """The projector of a model that can also join several layers' outputs, or keep the class token."""

    def read(get: Get) -> str:
        require(not isinstance(get("vision_feature_layer"), list), "its projector reads several layers of the tower")
        if drops_first:
            has_class_token = TOWERS[get(_TOWER + "model_type")].get("class_token") is True
            strategy = get("vision_feature_select_strategy") or "default"
            require(
                has_class_token == (strategy == "default"),
                f"with vision_feature_select_strategy={strategy} its visual tokens are not one for each patch",
            )
        return projector

    return FieldMapping(read)


def _gemma_merge(get: Get) -> int:
    patches, tokens = get(_TOWER + "image_size") // get(_TOWER + "patch_size"), get("mm_tokens_per_image")
    merge = patches // isqrt(tokens)
    require(merge and (patches // merge) ** 2 == tokens, f"its tiles do not pool into mm_tokens_per_image={tokens}")
    return int(merge)


_INTERNVL = {
    "projector": _one_layer_feeds("mlp", drops_first=True),
    "merge": FieldMapping(
        lambda get: int(1 / get("downsample_ratio")),
        lambda value, vision, get: {"downsample_ratio": 1 / value, "image_seq_length": vision.tile_tokens},
    ),
}
_IDEFICS = {"projector": "linear", "merge": key("scale_factor")}
_MISTRAL = {"projector": _one_layer_feeds("reducer"), "merge": key("spatial_merge_size")}

MULTIMODAL: dict[str, Family] = {
    "cosmos3_omni": {},
    "deepseek_vl": {"projector": "mlp", "merge": 1},
    "gemma3": {
        "projector": "pool",
        "merge": FieldMapping(_gemma_merge, lambda value, vision, get: {"mm_tokens_per_image": vision.tile_tokens}),
    },
    "idefics3": _IDEFICS,
    "internvl": _INTERNVL,
    "lighton_ocr": _MISTRAL,
    "llava": {
        "projector": _one_layer_feeds("mlp", drops_first=True),
        "merge": FieldMapping(lambda get: 1, lambda value, vision, get: {"image_seq_length": vision.tile_tokens or 1}),
    },
    "mistral3": _MISTRAL,
    "qianfan_ocr": _INTERNVL,
    "qwen2_vl": {},
    "qwen2_5_vl": {},
    "qwen3_vl": {},
    "qwen3_vl_moe": {},
    "smolvlm": _IDEFICS,
}
"""What each adds to the fields of its tower."""

OUTPUT_WIDTH = {
    "qwen2_vl_vision": _TOWER + "hidden_size",
    **dict.fromkeys(("qwen2_5_vl_vision", "qwen3_vl_vision", "qwen3_vl_moe_vision"), _TOWER + "out_hidden_size"),
}
"""Towers that hold their own projector, and the key in which they repeat the decoder's width."""
