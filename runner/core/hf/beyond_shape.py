"""What a checkpoint's config.json says besides the shape that a Model holds."""

from collections.abc import Iterator
from typing import Any

from runner.core.errors import BadInput, either
from runner.core.hf.shape import MTP_LAYERS, UNKNOWN_KEYS, getter
from runner.core.hf.towers import LEFT_OUT
from runner.core.hf.unquantised import is_routed, layer_matrices, unquantised
from runner.core.model import Model
from runner.core.quantisation import QUANTISED, Scheme, stored_quantisation
from runner.core.spec import KNOBS, RunSpec
from runner.core.workloads import WORKLOADS

_SHARE_DIGITS = 4


def takes_stored_weights(workload: str) -> bool:
    """A server computes with a checkpoint's weights as they are stored. A trainer's have the run's precision."""
    return WORKLOADS[workload].has("decoding") and not WORKLOADS[workload].has("backward")


def checkpoint_scheme(arch: Model) -> Scheme:
    try:
        return Scheme.of(stored_quantisation(arch.hf_config or {}))
    except (AttributeError, TypeError, ValueError) as error:
        raise BadInput(
            f"The quantization_config of arch.source={arch.source} cannot be read ({error}). "
            "Give the config.json that the checkpoint came with."
        ) from None


def checkpoint_keys(arch: Model, precision: str | None) -> dict[str, Any]:
    """The dotted keys that describe a quantised checkpoint's weights; none where another precision is asked for.

    Raises BadInput where none is asked for, and none describes them.
    """
    scheme = checkpoint_scheme(arch)
    if scheme.method and not (scheme.precision or precision):
        key, value = scheme.undescribed[0]
        raise BadInput(
            f"arch.source={arch.source} has quantization_config.{key}={value!s:.80}, whose "
            f"weights no precision describes. Give {either(f'precision={name}' for name in QUANTISED)} to run it "
            "with no prediction, or precision=bf16 for the same model unquantised."
        )
    if not scheme.precision or precision not in (None, scheme.precision):
        return {}
    keys = {"precision": scheme.precision, "engine.kv_precision": scheme.kv_precision}
    if not any(_undescribed(arch, scheme)):
        keys |= _format_keys(scheme) | _coverage_keys(arch, scheme)
    return {key: value for key, value in keys.items() if value}


def _format_keys(scheme: Scheme) -> dict[str, Any]:
    fp8, four_bits = scheme.precision == "fp8", scheme.precision in ("int4", "fp4")
    return {
        "engine.weight_only": scheme.weight_only and scheme.precision != "int4",  # which is never anything else
        "engine.weight_bits": (four_bits or scheme.group) and scheme.weight_bits,
        "engine.fp8_recipe": fp8
        and ("blockwise" if scheme.block else scheme.group_bits == 8 and scheme.group and "mxfp8"),
        "engine.dequantize": scheme.method == "bitsandbytes",
    }


def _coverage_keys(arch: Model, scheme: Scheme) -> dict[str, Any]:
    if not (exempt := unquantised(arch, scheme).matrices):
        return {}
    sizes = layer_matrices(arch.architecture)

    def share(*, routed: bool) -> float:
        own = {matrix: size for matrix, size in sizes.items() if is_routed(matrix) == routed}
        return sum(own[matrix] for matrix in own if matrix in exempt) / max(sum(own.values()), 1.0)

    keys: dict[str, Any] = {"engine.unquantized_experts_share": round(share(routed=True), _SHARE_DIGITS)}
    if arch.experts and share(routed=False) == 1:
        return keys | {"quantized": "experts"}
    return keys | {"engine.unquantized_share": round(share(routed=False), _SHARE_DIGITS)}


def _undescribed(arch: Model, scheme: Scheme) -> Iterator[tuple[str, Any]]:
    yield from scheme.undescribed
    if not scheme.undescribed and (unread := unquantised(arch, scheme).unread):
        yield unread


def unmodelled_keys(spec: RunSpec) -> Iterator[tuple[str, Any]]:
    """Those of the source's config that may make this job other than the spec describes, with their values."""
    if not (config := spec.arch.hf_config):
        return
    yield from ((path, getter(config)(path)) for path in config.get(UNKNOWN_KEYS, ()))
    if not _runs_as_stored(spec):
        return
    scheme = checkpoint_scheme(spec.arch)
    settings = list(_undescribed(spec.arch, scheme))
    if not settings and _lacks_keys(spec):
        settings = [("quant_method", scheme.method)]
    yield from ((f"quantization_config.{key}", value) for key, value in settings)


def _lacks_keys(spec: RunSpec) -> bool:
    """As one does whose engine has no such switch, or that Meshrunner 0.1 stored. Scales alone matter little."""
    keys = checkpoint_keys(spec.arch, spec.precision).keys() - {"engine.weight_bits", "engine.fp8_recipe"}
    return any(KNOBS[key].of(spec) is None for key in keys)


def left_out(spec: RunSpec) -> Iterator[tuple[str, Any]]:
    """The keys of the source's config that describe something which this run does not build, with their values."""
    if not (config := spec.arch.hf_config):
        return
    for section in (config, config.get("text_config") or {}):
        yield from ((key, section[key]) for key in MTP_LAYERS if section.get(key) and not spec.arch.mtp_layers)
    for key in LEFT_OUT.get(config.get("model_type", ""), ()):
        if config.get(key):
            yield f"{key}.model_type", config[key].get("model_type")
    if (stored := stored_quantisation(config)) and not _runs_as_stored(spec):
        yield "quantization_config.quant_method", stored.get("quant_method")


def _runs_as_stored(spec: RunSpec) -> bool:
    """Another precision than a quantised checkpoint's own asks for the same shape with other weights."""
    if not (spec.precision in QUANTISED and takes_stored_weights(spec.workload)):
        return False
    scheme = checkpoint_scheme(spec.arch)
    return bool(scheme.method) and scheme.precision in (spec.precision, None)
