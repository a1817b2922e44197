"""A job with some of its keys changed, and with all else that must then change too."""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from runner.core.knobs import Knob, top_level, with_keys
from runner.core.layout import given
from runner.core.overrides import format_overrides
from runner.core.record import PluginConfig
from runner.core.software import FUSIONS, KERNELS_OFF
from runner.core.spec import DEGREES, KNOBS, LAYOUT_KNOBS, RunSpec

KERNEL_KEYS = (
    *("engine.transformer_engine", "engine.flash_attention", "engine.overlap"),
    *(f"engine.fusions.{name}" for name in FUSIONS),
)
"""The switches that are best on wherever they can be. None changes what is trained."""
CHANGEABLE_KEYS = {*KERNEL_KEYS, "engine.ends_as_layers", *(knob.key for knob in LAYOUT_KNOBS)} - {"dp"}
_OF_A_PIPELINE = {"vpp": 1, "engine.ends_as_layers": False}


def switched_off(spec: RunSpec) -> list[str]:
    return [key for key in KERNEL_KEYS if KNOBS[key].of(spec) is False]


def changed(spec: RunSpec, keys: Mapping[str, Any]) -> RunSpec | None:
    """On the same GPUs. None where they do not divide."""
    switches = with_keys({"engine": dict(spec.engine)}, keys)["engine"]
    if switches.get(KERNELS_OFF):
        on = {key.rpartition(".")[2] for key in KERNEL_KEYS if keys.get(key)}
        switches[KERNELS_OFF] = [name for name in switches[KERNELS_OFF] if name not in on]
    replica = math.prod(keys.get(key, getattr(spec, key)) for key in DEGREES if key != "dp")
    update = top_level(keys) | {"dp": spec.gpus // replica, "engine": PluginConfig.model_construct(**switches)}
    return None if spec.gpus % replica else spec.model_copy(update=update)


def with_implied(spec: RunSpec, keys: Mapping[str, Any]) -> dict[str, Any]:
    """With each knob off that they leave nothing to act on, as tp=1 does sequence parallelism."""
    keys = dict(keys)
    if keys.get("pp", spec.pp) != spec.pp:  # the stages are balanced anew
        keys = (
            {"first_stage_layers": None, "last_stage_layers": None} | (_OF_A_PIPELINE if keys["pp"] == 1 else {}) | keys
        )
    for knob in (
        knob for knob in LAYOUT_KNOBS if knob.applies and knob.key not in (*keys, "zero", "last_stage_layers")
    ):
        if is_on(knob, spec) and (after := changed(spec, keys)) and not applies(knob, after):
            keys[knob.key] = off(knob)
    return differences(spec, keys)


def differences(spec: RunSpec, keys: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that the spec has already."""

    def is_new(key: str, value: Any) -> bool:
        now = KNOBS[key].of(spec)
        return value != now and not (now is None and value == off(KNOBS[key]))

    return {key: value for key, value in keys.items() if is_new(key, value)}


def is_on(knob: Knob, spec: RunSpec) -> bool:
    return knob.of(spec) not in (None, off(knob))


def off(knob: Knob) -> Any:
    if knob.role != "software":
        return knob.off
    return "alltoall" if knob.key == "engine.dispatcher" else False


def applies(knob: Knob, spec: RunSpec) -> bool:
    blanks = {key: given(spec, key) for key in top_level(KNOBS) if KNOBS[key].blank is not None}
    return not knob.applies or bool(knob.applies(SimpleNamespace(**dict(spec) | blanks)))


def as_typed(keys: Mapping[str, Any]) -> list[str]:
    return format_overrides({key: "null" if value is None else value for key, value in keys.items()})
