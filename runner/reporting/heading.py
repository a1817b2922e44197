"""One line that says what a run is, and on what."""

from collections.abc import Mapping
from typing import Any

from runner.core.software import lacks_transformer_engine, own_engine
from runner.core.spec import LAYOUT_KEYS, LOAD_KEYS, PLAIN_LAYOUT
from runner.reporting.console import count, printable

_WORK_KEYS = ("seq_len", "visual_tokens", "global_batch", "batch", "input_len", "output_len", *LOAD_KEYS)
_PLAIN = PLAIN_LAYOUT | {"micro_batch": 1}


def layout_words(spec: Mapping[str, Any]) -> list[str]:
    """The layout keys that are not at their plain value."""
    return [f"{key}={str(spec[key]).lower()}" for key in LAYOUT_KEYS if spec.get(key) not in (None, _PLAIN[key])]


def device_words(spec: Mapping[str, Any], environment: Mapping[str, Any]) -> str:
    if "imported_from" in environment:
        return f"imported from {environment['imported_from']}"
    gpus, hardware = spec["gpus"], (spec.get("hardware") or {}).get("name", "GPU")
    engine = own_engine(spec)
    on_cpu_without = spec["device"] == "cpu" and engine["name"] != "estimator" and "transformer_engine" in engine
    lack = " with no Transformer Engine" * (on_cpu_without or lacks_transformer_engine(engine))
    if spec["engine"]["name"] == "estimator":
        return f"predicted for {gpus} x {hardware}{lack}: not a measurement"
    if spec["device"] == "cpu":
        return f"on the CPU, {gpus} rank{'s' * (gpus > 1)}{lack}: not a GPU measurement"
    return f"on {gpus} x {environment.get('device_name', hardware)}{lack}"


def heading(spec: Mapping[str, Any], model: Mapping[str, Any], environment: Mapping[str, Any]) -> str:
    size = f" ({count(model['parameters'])})" if "parameters" in model else ""
    what = f"{spec['arch']['name']}{size} {spec['workload']} with {own_engine(spec)['name']}, {spec['precision']}"
    words = [*layout_words(spec), *(f"{key}={spec[key]}" for key in _WORK_KEYS if spec.get(key))]
    return printable(f"{what}, {device_words(spec, environment)}\n{' '.join(words)}")


def profile_words(predicted: Mapping[str, Any], whose: str, pin: str | None = None) -> str:
    """How much of a predicted time rests on measured operators; with a pin, where those are kept too."""
    if "profiled_share" not in predicted:
        return f"None of {whose} time rests on measured operators: `profile` times them on the hardware itself."
    where = f", from {printable(pin.rpartition('@')[0])}" if pin else "."
    return f"{predicted['profiled_share']:.0%} of {whose} time rests on measured operators and collectives{where}"
