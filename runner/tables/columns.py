"""The columns that describe a run, derived from the declarations, and a result as a row of them."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, get_args

from pydantic import BaseModel

from runner.core.errors import BadInput
from runner.core.hardware import Hardware, load_preset
from runner.core.kinds import Kind, kind_of_records
from runner.core.knobs import Knob
from runner.core.metrics import METRICS
from runner.core.model import Model
from runner.core.paths import CONF, config_folders
from runner.core.recompute import USUAL_MODULES
from runner.core.result import Result
from runner.core.software import Software
from runner.core.spec import DATASET_KEYS, KNOBS, RLHF_KEYS, RunSpec
from runner.core.workloads import WORKLOADS
from runner.estimate.runs import HARDWARE_LABELS, MEMORY_KEYS, MODEL_LABELS
from runner.estimate.setting import software
from runner.tables.first_release import is_first_spec, restated
from runner.tables.routing import COLLAPSED, router_had_collapsed
from runner.tables.unpredicted import UNPREDICTED, why_undescribed

REASON, ASSUMED = "prediction_reason", "prediction_assumed"
GRAPH = "rlhf"
"""The column that holds, as JSON, the keys of a workload with a graph of calls."""
TRACED_PEAK = "traced_peak_memory_gib"
IGNORE = "ignore"
"""The column in which a row lists, with commas, those of its other columns that do not matter."""
COMPARED = tuple(
    name
    for name, metric in METRICS.items()
    if metric.fitted or (metric.predicted and (metric.shown != "file" or metric.needs == "load"))
)
"""The measurements that a table's predictions are held against."""


@dataclass(frozen=True)
class CsvColumn:
    name: str
    path: tuple[str, ...]
    """The keys that lead to its value in a dumped spec."""
    kind: Kind
    knob: Knob | None = None


def _fields(record: type[BaseModel], path: tuple[str, ...], prefix: str, labels: set[str]) -> Iterator[CsvColumn]:
    """A column for each field. Those of an inner record carry its name, as `vision_layers` does."""
    for key in (key for key in record.model_fields if key not in labels):
        kind, inner = kind_of_records(record).under(key), (*path, key)
        if kind.records:
            yield from _fields(kind.records[0], inner, f"{prefix}{key}_", set())
        else:
            yield CsvColumn(prefix + key, inner, kind, KNOBS.get(".".join(inner)))


def _hardware_columns() -> Iterator[CsvColumn]:
    kind = kind_of_records(Hardware)
    yield CsvColumn("gpu", ("hardware", "name"), kind.under("name"))
    for key in (key for key in Hardware.model_fields if key not in (*HARDWARE_LABELS, "peak_tflops")):
        yield CsvColumn(key if key in _NETWORK else f"gpu_{key}", ("hardware", key), kind.under(key))
    for precision in get_args(get_args(Hardware.model_fields["peak_tflops"].annotation)[0]):
        path = ("peak_tflops", precision)
        yield CsvColumn(f"gpu_{precision}_tflops", ("hardware", *path), kind.at(path))


_NETWORK = ("gpus_per_node", "internode_gbps_per_node")
_RUN_KEYS = {"workload", "gpus", "calibration", "profile", *DATASET_KEYS, *KNOBS.keys() - set(RLHF_KEYS)}
COLUMNS = {
    column.name: column
    for column in (
        *_fields(RunSpec, (), "", RunSpec.model_fields.keys() - _RUN_KEYS),
        *_fields(Model, ("arch",), "", MODEL_LABELS),
        *_fields(Software, ("engine",), "", set()),
        *_hardware_columns(),
    )
}
"""All that an estimate depends on."""

# A results.csv begins with these, in this order, which programs may rely on. Any other column follows them.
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


def result_row(result: Result) -> dict[str, Any]:
    """A row of results.csv: all that the estimate depends on, what was measured, and what was predicted."""
    row = spec_row(result.spec) | {"status": result.status, "notes": result.reason, "memory_kind": result.memory_kind}
    if device := other_device(result):
        row["ran_on"] = device
    if routing := result.method.get("routing"):
        row["routing"] = routing
    if collapsed := router_had_collapsed(result):
        row["balanced_routing"] = False
    # A script or a plugin names its own metrics, and one of those may be named like a setting.
    metrics = {f"measured_{name}" if name in COLUMNS else name: value for name, value in result.metrics.items()}
    if undeclared := [name for name in metrics if name not in METRICS]:
        row[IGNORE] = ",".join(undeclared)
    row[UNPREDICTED] = COLLAPSED if collapsed else why_undescribed(result)
    predicted = {} if row[UNPREDICTED] else result.predicted
    row |= metrics | prediction_cells(predicted, _has(result.spec, "latency"), result.memory_kind)
    if result.rehearsal:
        row |= {f"{block}_{name}".replace("/", "_"): value for block, name, value in result.rehearsal_figures()}
    return row


def other_device(result: Result) -> str | None:
    """What a run was on, where that is not its `hardware`, of which its measurements then say nothing."""
    hardware, seen = _mapping(result.spec.get("hardware")), result.environment
    if not hardware or result.rehearsal or result.status not in ("ok", "oom"):
        return None
    if result.spec.get("device") == "cpu":
        return None if hardware.get("vendor") == "cpu" else "a CPU"
    if not (hardware.get("driver_names") and (name := seen.get("device_name"))):
        return None
    return None if Hardware.parse(hardware, "hardware.").describes(name, seen.get("device_memory_gib")) else str(name)


def spec_row(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Of a dumped RunSpec, or of as much of one as an invalid point has."""
    engine, workload = _mapping(spec.get("engine")), str(spec.get("workload"))
    switches = (
        software(engine, workload if workload in WORKLOADS else next(iter(WORKLOADS))) if "name" in engine else {}
    )
    cells = _cells({**spec, "engine": switches})
    # Of the hardware, only the name, the network and what is not as in the shipped preset of that name.
    for name, value in _preset_cells(str(cells.get("gpu"))).items():
        if cells.get(name) == value:
            del cells[name]
    if is_first_spec(spec):
        cells = restated(cells)
    if spec.get("recompute") == "selective":  # an empty cell would leave it to be guessed
        cells.setdefault("recompute_modules", USUAL_MODULES)
    if spec.get("seed") and (_has(spec, "load") or spec.get("dataset")):  # it draws the requests, or the rows
        cells["seed"] = spec["seed"]
    if _has(spec, "graph"):
        cells[GRAPH] = json.dumps({key: spec.get(key) for key in RLHF_KEYS})
    first = dict.fromkeys(INFERENCE if _has(spec, "latency") else TRAINING)
    return first | {"model": _mapping(spec.get("arch")).get("name")} | cells


def prediction_cells(predicted: Mapping[str, Any], generates: bool, memory_kind: str | None) -> dict[str, Any]:
    """The prediction columns of a `predicted` block; empty cells for an empty one."""
    cells = {column: predicted.get(key) for column, key in _first_predictions(generates)}
    memory = MEMORY_KEYS[memory_kind or "allocated"]
    cells["predicted_peak_memory_gib"] = predicted.get(memory)
    cells |= {"predicted_fits": predicted.get("fits"), "would_prune": predicted.get("would_prune")}
    cells |= {column: predicted[key] for column, key in PREDICTIONS if key in predicted and column not in cells}
    cells |= {f"predicted_peak_memory_gib{end}": predicted.get(memory + end) for end in ("_low", "_high")}
    return cells | {f"predicted_{name}": predicted.get(name) for name in ("device_memory_gib", "host_memory_gib")}


PREDICTIONS = [(f"predicted_{name}{end}", name + end) for name in COMPARED for end in ("", "_low", "_high")]


@cache
def _first_predictions(generates: bool) -> list[tuple[str, str]]:
    workload = next(workload for workload in WORKLOADS.values() if workload.has("latency") == generates)
    time = workload.time_metric
    others = [name for name in (INFERENCE if generates else ()) if name in METRICS and name != time]
    return [(f"predicted_{key}", key) for key in (time, f"{time}_low", f"{time}_high", *others)]


def _has(spec: Mapping[str, Any], trait: Any) -> bool:
    workload = WORKLOADS.get(str(spec.get("workload")))
    return workload is not None and workload.has(trait)


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


@cache
def _by_group() -> dict[tuple[str, ...], list[tuple[str, str]]]:
    groups: dict[tuple[str, ...], list[tuple[str, str]]] = {}
    for column in COLUMNS.values():
        groups.setdefault(column.path[:-1], []).append((column.name, column.path[-1]))
    return groups


def _cells(spec: Mapping[str, Any]) -> dict[str, Any]:
    cells = {}
    for path, columns in _by_group().items():
        group = spec
        for key in path:
            group = _mapping(group.get(key))
        for name, key in columns if group else ():
            if (value := group.get(key)) is not None:
                cells[name] = ",".join(map(str, value)) if type(value) in (list, tuple) else value
    return cells


@cache
def _preset_cells(name: str) -> dict[str, Any]:
    if any((folder / "hardware" / f"{name}.yaml").exists() for folder in config_folders() if folder != CONF):
        return {}  # the table must hold where the user's own file is absent, or has since changed
    try:
        cells = _cells({"hardware": load_preset(name).model_dump()})
    except BadInput:
        return {}
    return {column: value for column, value in cells.items() if column not in ("gpu", *_NETWORK)}
