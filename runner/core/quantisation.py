"""What a checkpoint's quantization_config says. Workers import this, so it needs the standard library alone."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

QUANTISED = ("fp8", "fp4", "int8", "int4")
MX_GROUP, NVFP4_GROUP = 32, 16
"""Weights that share an 8-bit scale: in MXFP4 and MXFP8 (OCP Microscaling Formats 1.0), and in NVFP4."""
MXFP4_BITS, NVFP4_BITS = 4 + 8 / MX_GROUP, 4 + 8 / NVFP4_GROUP
FP8_BLOCK = (128, 128)
_BITSANDBYTES_GROUP, _NESTED_GROUP = 64, 256
"""Weights that share a scale of 32 bits, and 8-bit scales that share one (Dettmers et al. 2023, section 3)."""
_LISTS_OF_EXEMPT = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "llm_int8_skip_modules")
_KV_CACHE = ("kv_cache_scheme", "kv_cache_quant_algo")
_READ = (
    *("quant_method", "quant_algo", "bits", "w_bit", "config_groups", "group_size", "q_group_size", "sym"),
    *("zero_point", "weight_block_size", "dynamic", "modules_in_block_to_quantize", *_LISTS_OF_EXEMPT, *_KV_CACHE),
)
_LEAVES_COST_ALONE = re.compile(
    "|".join((
        # How the weights are packed, and where the inputs' scales come from.
        r"desc_act|static_groups|version|backend|(scale_)?fmt|has_zero_point|pre_quant_scale",
        r"(checkpoint_)?format|pack_dtype|is_marlin_format|activation_scheme|activation_scale_ub|quantization_status",
        # How the checkpoint was made, and how transformers would load it.
        r"damp_.*|true_sequential|dataset|tokenizer|batch_size|model_.*|meta|producer|global_compression_ratio",
        r"block_name_to_quantize|module_name_preceding_first_block|cache_block_outputs|pad_token_id|max_input_length",
        r"exllama_config|use_exllama|disable_exllama|use_cuda_fp16|do_fuse|fuse_max_seq_len|modules_to_fuse",
        # bitsandbytes writes the keys of both its widths.
        r"_?load_in_[48]bit|bnb_4bit_\w+|llm_int8_(threshold|has_fp16_weight|enable_fp32_cpu_offload)",
    ))
)  # fmt: skip
Setting = tuple[str, Any]
"""A key under quantization_config, with its value."""


class Modules(NamedTuple):
    """A name or a pattern for some of a model's modules."""

    key: str
    """The one that lists it."""
    pattern: str
    """A dotted name, a glob, or `re:` and a regular expression."""


@dataclass(frozen=True)
class Scheme:
    """How the matrices of a checkpoint's layers are stored and multiplied."""

    method: str = ""
    precision: str | None = None
    """None where no precision describes the weights."""
    weight_only: bool = False
    """Whether the inputs keep 16 bits."""
    group: int = 0
    """Inputs of one row that share a scale; 0 where a whole row, or more, does."""
    group_bits: float = 0.0
    """Of a group's scale and zero point."""
    block: tuple[int, ...] = ()
    """Outputs and inputs of a block that shares a scale."""
    kv_precision: str | None = None
    exempt: tuple[Modules, ...] = ()
    targets: tuple[Modules, ...] = ()
    """If there are any, no others are quantised."""
    undescribed: tuple[Setting, ...] = field(default=(), compare=False)
    """What makes the checkpoint other than these fields say."""

    @property
    def weight_bits(self) -> float | None:
        """With a weight's share of the scales and zero points, which is nothing for a block's or a row's."""
        if self.precision is None:
            return None
        return int(self.precision[-1]) + (self.group_bits / self.group if self.group else 0.0)

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Scheme":
        """Raises AttributeError, TypeError or ValueError for a value of the wrong kind."""
        if not stored:
            return cls()
        method = str(stored.get("quant_method") or "bitsandbytes" * _loads_in_bits(stored) or None).lower()
        read = _READERS.get("modelopt" if method.startswith("modelopt") else method.replace("_", "-"), _unknown)
        scheme = read(stored)
        if scheme.block and (len(scheme.block) != 2 or min(scheme.block) < 1):
            raise ValueError(f"{list(scheme.block)} is not the two sides of a block")
        undescribed = scheme.undescribed
        if read is not _unknown:
            undescribed += tuple(item for item in stored.items() if _is_unknown(*item))
        kv_precision = None
        for key in (key for key in _KV_CACHE if stored.get(key)):
            kv_precision = _kv_precision(stored[key])
            undescribed += ((key, stored[key]),) * (kv_precision is None)
        exempt = (*scheme.exempt, *(each for key in _LISTS_OF_EXEMPT for each in _modules(key, stored.get(key))))
        return replace(scheme, method=method, kv_precision=kv_precision, exempt=exempt, undescribed=undescribed)


def stored_quantisation(config: Mapping[str, Any]) -> Mapping[str, Any]:
    sections = (config, config.get("text_config") or {})
    stored: Mapping[str, Any] = next(filter(None, (part.get("quantization_config") for part in sections)), {})
    # As ModelOpt writes it to hf_quant_config.json.
    return {"quant_method": "modelopt", **stored["quantization"]} if "quantization" in stored else stored


def _is_unknown(key: str, value: Any) -> bool:
    return bool(value) and key not in _READ and not _LEAVES_COST_ALONE.fullmatch(key)


def _modules(key: str, patterns: Any) -> tuple[Modules, ...]:
    if isinstance(patterns, str):
        raise TypeError(f"{key} is not a list")
    return tuple(Modules(key, str(pattern)) for pattern in patterns or ())


def _precision(bits: Any, floats: bool) -> str | None:
    return f"{'fp' if floats else 'int'}{bits}" if type(bits) is int and bits in (4, 8) else None


def _kv_precision(cache: Any) -> str | None:
    if isinstance(cache, str):
        return {"fp8": "fp8", "fp8_e4m3": "fp8", "nvfp4": "fp4"}.get(cache.lower())
    return _precision(cache.get("num_bits"), True) if cache.get("type") == "float" else None


def _group(size: Any) -> int:
    """-1 stands for a whole row."""
    return max(int(size or 0), 0)


def _loads_in_bits(stored: Mapping[str, Any]) -> bool:
    """The first checkpoints of bitsandbytes name no method."""
    return any("load_in_" in key and value for key, value in stored.items())


def _unknown(stored: Mapping[str, Any]) -> Scheme:
    """A method that we do not know may still tell its width."""
    precision = _precision(stored.get("bits") or stored.get("w_bit"), False)
    return Scheme(precision=precision, undescribed=(("quant_method", str(stored.get("quant_method")).lower()),))


def _integer_groups(stored: Mapping[str, Any], zero_points: bool) -> Scheme:
    bits: Any = stored.get("bits") or stored.get("w_bit")
    if (precision := _precision(bits, False)) is None:
        return Scheme(undescribed=(("bits", bits),))
    group = _group(stored.get("group_size") or stored.get("q_group_size") or 128)
    return Scheme(precision=precision, weight_only=True, group=group, group_bits=16 + bits * zero_points)


def _awq(stored: Mapping[str, Any]) -> Scheme:
    return _integer_groups(stored, bool(stored.get("zero_point", True)))


def _gptq(stored: Mapping[str, Any]) -> Scheme:
    """Under `dynamic`, GPTQModel exempts the modules that follow `-:`, and gives the others formats of their own."""
    scheme, dynamic = _integer_groups(stored, not stored.get("sym", True)), stored.get("dynamic") or {}
    others = [(f"dynamic.{name}", own) for name, own in dynamic.items() if own and not name.startswith("-:")]
    key = "modules_in_block_to_quantize"
    listed = [name for names in stored.get(key) or () for name in ([names] if isinstance(names, str) else names)]
    return replace(
        scheme,
        exempt=_modules("dynamic", [f"re:{name[2:]}" for name in dynamic if name.startswith("-:")]),
        targets=_modules(key, listed),
        undescribed=(*scheme.undescribed, *others[:1]),
    )


def _fp8(stored: Mapping[str, Any]) -> Scheme:
    return Scheme(precision="fp8", block=tuple(map(int, stored.get("weight_block_size") or ())))


def _mxfp4(stored: Mapping[str, Any]) -> Scheme:
    """It has no kernel for other layers than routed experts (Mxfp4Config.get_quant_method, in vLLM)."""
    experts = _modules("quant_method", ["experts"])
    return Scheme(precision="fp4", weight_only=True, group=MX_GROUP, group_bits=8, targets=experts)


def _modelopt(stored: Mapping[str, Any]) -> Scheme:
    """LINEAR_ALGOS, in vLLM's quantization/modelopt.py."""
    nvfp4 = Scheme(precision="fp4", group=_group(stored.get("group_size")) or NVFP4_GROUP, group_bits=8)
    algorithms = {
        **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), Scheme(precision="fp8")),
        "FP8_PB_WO": Scheme(precision="fp8", block=FP8_BLOCK),
        "MXFP8": Scheme(precision="fp8", group=MX_GROUP, group_bits=8),
        "NVFP4": nvfp4,
        "W4A16_NVFP4": replace(nvfp4, weight_only=True),
    }
    algorithm = stored.get("quant_algo")
    return algorithms.get(str(algorithm).upper()) or Scheme(undescribed=(("quant_algo", algorithm),))


def _bitsandbytes(stored: Mapping[str, Any]) -> Scheme:
    """LLM.int8() looks for outliers in each input and multiplies those apart, at a cost that the data decides."""
    if not (stored.get("load_in_4bit") or stored.get("_load_in_4bit")):
        return Scheme(precision="int8", undescribed=(("load_in_8bit", True),))
    scale_bits = 8 + 32 / _NESTED_GROUP if stored.get("bnb_4bit_use_double_quant") else 32
    return Scheme(precision="int4", weight_only=True, group=_BITSANDBYTES_GROUP, group_bits=scale_bits)


def _compressed_tensors(stored: Mapping[str, Any]) -> Scheme:
    groups = {f"config_groups.{name}": group for name, group in (stored.get("config_groups") or {}).items()}
    if not groups:
        return Scheme(undescribed=(("config_groups", None),))
    first, *others = schemes = [_one_group(key, group) for key, group in groups.items()]
    mixed = [
        (f"{key}.weights", groups[key].get("weights")) for key, own in zip(groups, schemes, strict=True) if own != first
    ]
    targets = [each for key, group in groups.items() for each in _modules(f"{key}.targets", group.get("targets"))]
    every_matrix = any(target.pattern == "Linear" for target in targets)
    undescribed = (*first.undescribed, *mixed[:1], *(item for other in others for item in other.undescribed))
    return replace(first, targets=() if every_matrix else tuple(targets), undescribed=undescribed)


def _one_group(key: str, group: Mapping[str, Any]) -> Scheme:
    weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
    bits, floats = weights.get("num_bits"), weights.get("type") == "float"
    size = _group(weights.get("group_size"))

    def undescribed() -> Iterator[Setting]:
        if _precision(bits, floats) is None:
            yield f"{key}.weights.num_bits", bits
        elif inputs.get("num_bits", 16) not in ((16,) if (bits, floats) == (4, False) else (16, bits)):
            yield f"{key}.input_activations.num_bits", inputs["num_bits"]

    return Scheme(
        precision=_precision(bits, floats),
        weight_only=inputs.get("num_bits", 16) == 16,
        group=size,
        group_bits=8 if floats and size <= MX_GROUP else 16 + (bits or 0) * (not weights.get("symmetric", True)),
        block=tuple(map(int, weights.get("block_structure") or ())),
        undescribed=tuple(undescribed()),
    )


_READERS = {
    **dict.fromkeys(("awq", "awq-marlin"), _awq),
    **dict.fromkeys(("gptq", "gptq-marlin"), _gptq),
    **dict.fromkeys(("fp8", "fbgemm-fp8"), _fp8),
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
}
