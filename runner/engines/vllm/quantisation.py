"""How a run's weights are quantised: as its checkpoint's are, or as the checkpoint that dummy weights pose as."""

import re
from collections.abc import Iterator
from typing import Any

from runner.core.errors import BadInput
from runner.core.hf.beyond_shape import checkpoint_keys, checkpoint_scheme
from runner.core.hf.unquantised import Matrix, is_routed, layer_matrices, module_names, unquantised
from runner.core.overrides import format_value
from runner.core.quantisation import FP8_BLOCK, MX_GROUP, MXFP4_BITS, NVFP4_BITS, NVFP4_GROUP, QUANTISED, Scheme
from runner.core.software import WEIGHT_FORMAT, switch
from runner.core.spec import KNOBS, RunSpec

INT4_GROUPS = (128, 64, 32)
"""Those that vLLM's kernels take. The first is the usual one."""
_ROUTERS = ("gate", "router", "shared_expert_gate")
_FORMAT_KEYS = ("quantized", "engine.fp8_recipe", *(f"engine.{name}" for name in WEIGHT_FORMAT))


def source_scheme(spec: RunSpec) -> Scheme:
    """That of `arch.source`, if it has the run's precision."""
    scheme = checkpoint_scheme(spec.arch)
    return scheme if scheme.precision == spec.precision else Scheme()


def wide_matrices(spec: RunSpec) -> frozenset[Matrix]:
    """Those that keep 16 bits beside quantised ones."""
    wide = unquantised(spec.arch, source_scheme(spec)).matrices
    if spec.quantized == "experts":
        return wide | {matrix for matrix in layer_matrices(spec.arch.architecture) if not is_routed(matrix)}
    return wide


def check_format(spec: RunSpec) -> None:
    """Refuses a key that the weights which vLLM loads would not follow."""
    if spec.precision not in QUANTISED:
        return
    stored = checkpoint_keys(spec.arch, spec.precision)
    for key in _FORMAT_KEYS:
        knob = KNOBS[key]
        value, own = knob.of(spec), stored.get(key, knob.off)
        if (value or None) == own or (_poses(spec) and _can_pose(spec, key, value)):
            continue
        if key == "engine.weight_only" and value and spec.precision == "int4":
            continue
        has = f"have {key}={format_value(own)}" if own else "are not so"
        raise BadInput(
            f"{key}={format_value(value)} cannot be chosen here: the weights that vLLM loads {has}. "
            "Leave it out, or predict it with engine=estimator."
        )
    if spec.precision == "int4" and switch(spec, "weight_only") is False:
        raise BadInput("With precision=int4, vLLM's inputs keep 16 bits. Leave out engine.weight_only=false.")


def check_runnable(spec: RunSpec) -> None:
    """A plan may still be for such weights."""
    if switch(spec, "dequantize") and _poses(spec):
        raise BadInput(
            f"arch.source={spec.arch.source} has quantization_config.quant_method=bitsandbytes, which dummy weights "
            "cannot pose as: vLLM has no such method of its own. Give engine.weights=real in an environment that adds "
            "it, or precision=bf16."
        )


def _poses(spec: RunSpec) -> bool:
    return switch(spec, "weights") != "real" and "quantization" not in (switch(spec, "args") or ())


def _can_pose(spec: RunSpec, key: str, value: Any) -> bool:
    if key == "engine.weight_bits":
        return spec.precision == "fp4" and value in (MXFP4_BITS, NVFP4_BITS)
    return key in ("engine.fp8_recipe", "engine.weight_only") or value == "experts"


def posed_config(spec: RunSpec) -> dict[str, Any]:
    """The quantization_config of dummy weights, with which they get the kernels that a checkpoint would.

    It is empty where they pose as none. Groups, blocks and exempt layers are those of `arch.source`.
    """
    if spec.precision not in QUANTISED or not _poses(spec):
        return {}
    stored, wide, weight_only = source_scheme(spec), wide_matrices(spec), switch(spec, "weight_only")
    recipe, mx = switch(spec, "fp8_recipe"), switch(spec, "weight_bits") == MXFP4_BITS
    block = list(stored.block or FP8_BLOCK) if recipe == "blockwise" else []
    if spec.precision == "fp8" and not (wide or weight_only or recipe == "mxfp8"):
        # This method takes whole names only.
        routers = [f"model.layers.{layer}.mlp.{name}" for layer in range(spec.arch.layers) for name in _ROUTERS]
        config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
        blocks = {"weight_block_size": block} if block else {}
        return {**config, **blocks, "ignored_layers": routers if spec.arch.experts else []}
    if spec.precision == "fp4" and mx and weight_only and spec.quantized == "experts" and not any(map(is_routed, wide)):
        return {"quant_method": "mxfp4"}

    bits, floats = int(spec.precision[-1]), spec.precision.startswith("fp")
    numbers = {"num_bits": bits, "type": "float" if floats else "int", "symmetric": True}
    weights: dict[str, Any] = {"strategy": "channel"}
    layout, inputs = f"{numbers['type']}-quantized", {"strategy": "token"}
    if recipe == "mxfp8" or (spec.precision == "fp4" and mx):
        layout = "mxfp8-quantized" if bits == 8 else "mxfp4-pack-quantized"
        weights = inputs = _grouped(MX_GROUP) | {"scale_dtype": "torch.uint8"}
    elif spec.precision == "fp4":
        layout, weights = "nvfp4-pack-quantized", _grouped(NVFP4_GROUP) | {"strategy": "tensor_group"}
        inputs = weights | {"dynamic": "local"}
    elif block:
        weights, inputs = {"strategy": "block", "block_structure": block}, _grouped(block[1])
    elif not floats and (weight_only := weight_only or bits == 4):
        layout = "pack-quantized"
        weights = _grouped(stored.group if stored.group in INT4_GROUPS else INT4_GROUPS[0])
    scheme = {"targets": ["Linear"], "weights": numbers | weights}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {
            "group_0": scheme if weight_only else scheme | {"input_activations": numbers | {"dynamic": True} | inputs}
        },
        "ignore": ["lm_head", f"re:.*\\.({'|'.join(_ROUTERS)})$", *_patterns(spec, wide)],
    }


def _grouped(size: int) -> dict[str, Any]:
    return {"strategy": "group", "group_size": size}


def _patterns(spec: RunSpec, matrices: frozenset[Matrix]) -> Iterator[str]:
    """One for each kind of matrix. A checkpoint's own may not hold, since dummy weights are its decoder alone."""
    for name, names in module_names(spec.arch).items():
        if layers := "|".join(str(layer) for layer, own in sorted(matrices) if own == name):
            paths = "|".join(re.escape(path) for paths in names for path in paths)
            yield f"re:.*\\.({layers})\\.({paths})$"
