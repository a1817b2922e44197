"""The columns of a table of runs, and a result as one of its rows."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

from runner.core.errors import BadInput
from runner.core.hardware import Hardware, load_preset
from runner.core.model import Model, Vision
from runner.core.paths import CONF, config_folders
from runner.core.result import Result
from runner.core.software import FUSIONS
from runner.core.spec import LAYOUT_KEYS, LOAD_KEYS, RLHF_KEYS
from runner.estimate.setting import SOFTWARE_KEYS, software
from runner.tables.routing import router_had_collapsed

LABELS = ("source", "sweep", "model", "status", "notes", "ran_on", "routing")
MEASUREMENTS = ("step_time_s", "latency_s", "ttft_s", "tpot_s", "peak_memory_gib")
WORK = ("seq_len", "global_batch", "visual_tokens", "images", "batch", "input_len", "output_len")
RUN = ("workload", "gpus", *LAYOUT_KEYS, *WORK, "precision", "calibration", "profile")
DECODER = tuple(
    key for key in Model.model_fields if key not in ("name", "small", "typical", "vision", "source", "hf_config")
)
VISION = {f"vision_{key}": key for key in Vision.model_fields}
FUSION = {f"fusions_{key}": key for key in FUSIONS}
SOFTWARE = (*(key for key in SOFTWARE_KEYS if key != "fusions"), *FUSION)
_NETWORK = ("gpus_per_node", "internode_gbps_per_node")
HARDWARE = {
    key if key in _NETWORK else f"gpu_{key}": key
    for key in Hardware.model_fields
    if key not in ("name", "peak_tflops", "driver_names")
}
PEAKS = {f"gpu_{precision}_tflops": precision for precision in ("fp32", "fp16", "bf16", "fp8", "int8")}
REASON = "prediction_reason"

TRAINING = (
    *("source", "sweep", "framework", "year", "gpu", "gpus", *_NETWORK, "model"),
    *("layers", "hidden", "ffn_hidden", "heads", "kv_heads", "head_dim", "vocab", "gated_mlp", "tied_embeddings"),
    *("experts", "top_k", "expert_ffn_hidden", "shared_expert_ffn_hidden", "seq_len", "global_batch", "micro_batch"),
    *("tp", "pp", "vpp", "cp", "ep", "dp", "zero", "sequence_parallel", "recompute", "flash_attention", "precision"),
    *("status", "step_time_s", "peak_memory_gib", "memory_kind", "notes"),
)
INFERENCE = (
    *TRAINING[:6],
    *TRAINING[8:21],
    *("tp", "pp", "precision", "kv_precision", "eager", "batch", "input_len", "output_len"),
    *("latency_s", "ttft_s", "tpot_s", "notes", "status"),
)

KNOWN = frozenset((*LABELS, *MEASUREMENTS, *RUN, *DECODER, *VISION, *HARDWARE, *PEAKS, *SOFTWARE, "gpu", "memory_kind"))
WORDS = frozenset(
    (
        *(*LABELS, "gpu", "memory_kind", "workload", "recompute", "precision", "kv_precision", "calibration"),
        *("profile", "framework", "norm", "positions", "vision_norm", "vision_projector", "gpu_vendor", "gpu_link"),
        "family",
    )
)
FLAGS = frozenset(
    (
        *(key for key in DECODER if Model.model_fields[key].annotation is bool),
        *(column for column, key in VISION.items() if Vision.model_fields[key].annotation is bool),
        *("sequence_parallel", "flash_attention", "tp_overlap", "optimizer_offload", "eager"),
        *("transformer_engine", "overlap", "balanced_routing", *FUSION),
    )
)
NUMBERS = KNOWN - WORDS - FLAGS

MEMORY_KEYS = {"reserved": "reserved_memory_gib", "device": "device_memory_gib"}


def result_row(result: Result) -> dict[str, Any]:
    """A row of results.csv: all that the estimate depends on, what was measured, and what was predicted."""
    row = spec_row(result.spec) | {"status": result.status, "notes": result.reason, "memory_kind": result.memory_kind}
    if device := other_device(result):
        row["ran_on"] = device
    if routing := result.method.get("routing"):
        row["routing"] = routing
    if router_had_collapsed(result):
        row["balanced_routing"] = False
    workload = result.spec.get("workload")
    return row | result.metrics | prediction_cells(result.predicted, workload == "generate", result.memory_kind)


def other_device(result: Result) -> str | None:
    """What a run was on, where that is not its `hardware`, of which its measurements then say nothing."""
    hardware, seen = _mapping(result.spec.get("hardware")), result.environment
    if not hardware or result.status not in ("ok", "oom"):
        return None
    if result.spec.get("device") == "cpu":
        return None if hardware.get("vendor") == "cpu" else "a CPU"
    if not (hardware.get("driver_names") and (name := seen.get("device_name"))):
        return None
    return None if Hardware.parse(hardware, "hardware.").describes(name, seen.get("device_memory_gib")) else str(name)


def spec_row(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Of a dumped RunSpec, or of as much of one as an invalid point has."""
    arch, engine, hardware = (_mapping(spec.get(group)) for group in ("arch", "engine", "hardware"))
    workload, vision = spec.get("workload"), _mapping(arch.get("vision"))
    cells = {key: spec.get(key) for key in (*RUN, *LOAD_KEYS)} | {key: arch.get(key) for key in DECODER}
    cells |= {column: vision.get(key) for column, key in VISION.items()} if vision else {}
    cells |= (_software_cells(engine, str(workload)) if "name" in engine else {}) | _hardware_cells(hardware)
    cells["rlhf"] = json.dumps({key: spec.get(key) for key in RLHF_KEYS}) if workload == "rlhf" else None
    given = {key: value for key, value in cells.items() if value is not None}
    return (
        dict.fromkeys(INFERENCE if workload in ("generate", "serve") else TRAINING)
        | {"model": arch.get("name")}
        | given
    )


def prediction_cells(predicted: Mapping[str, Any], generates: bool, memory_kind: str | None) -> dict[str, Any]:
    """The prediction columns of a `predicted` block; empty cells for an empty one."""
    time = "latency_s" if generates else "step_time_s"
    times = (time, f"{time}_low", f"{time}_high", *(("ttft_s", "tpot_s") if generates else ()))
    return {f"predicted_{key}": predicted.get(key) for key in times} | {
        "predicted_peak_memory_gib": predicted.get(MEMORY_KEYS.get(memory_kind or "", "peak_memory_gib")),
        "predicted_fits": predicted.get("fits"),
        "would_prune": predicted.get("would_prune"),
    }


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _software_cells(engine: Mapping[str, Any], workload: str) -> dict[str, Any]:
    cells = software(engine, workload)
    fusions = cells.pop("fusions", {})
    return cells | {column: fusions.get(key) for column, key in FUSION.items()}


def _hardware_cells(hardware: Mapping[str, Any]) -> dict[str, Any]:
    """Its name and network, and whatever else is not as in the shipped preset of that name."""
    preset, cells = _preset_cells(str(hardware.get("name"))), _all_hardware_cells(hardware)
    own = {column: value for column, value in cells.items() if column in _NETWORK or value != preset.get(column)}
    return {"gpu": hardware.get("name")} | own


def _all_hardware_cells(hardware: Mapping[str, Any]) -> dict[str, Any]:
    peaks = _mapping(hardware.get("peak_tflops"))
    cells = {column: hardware.get(key) for column, key in HARDWARE.items()}
    return cells | {column: peaks.get(precision) for column, precision in PEAKS.items()}


@cache
def _preset_cells(name: str) -> dict[str, Any]:
    if any((folder / "hardware" / f"{name}.yaml").exists() for folder in config_folders() if folder != CONF):
        return {}  # the table must hold where the user's own file is absent, or has since changed
    try:
        return _all_hardware_cells(load_preset(name).model_dump())
    except BadInput:
        return {}
