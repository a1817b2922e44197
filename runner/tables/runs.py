"""A row of a table, or a result, as a run: what it asked for, and what was measured."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from runner.core.errors import BadInput, either, suggest
from runner.core.hardware import Hardware, load_preset, match_preset, preset_names
from runner.core.knobs import with_keys
from runner.core.model import Model
from runner.core.record import PluginConfig
from runner.core.result import Result
from runner.core.spec import RLHF_KEYS, SCHEDULER_KEYS, RunSpec, foreign_keys
from runner.core.workloads import WORKLOADS
from runner.estimate.framework_entries import is_of_an_engine
from runner.estimate.frameworks import is_listed
from runner.estimate.runs import MEMORY_KEYS, Run
from runner.tables import headers
from runner.tables.assumptions import complete_run, with_shared_experts
from runner.tables.columns import COLUMNS, GRAPH, TRACED_PEAK, spec_row
from runner.tables.csv_files import CsvTable, Row, read_table
from runner.tables.first_release import RESTATED, is_first_spec, restated
from runner.tables.measurements import measurements
from runner.tables.settings import read_settings
from runner.tables.unpredicted import is_first_format, refuse_undescribed

Cells = tuple[tuple[str, Any], ...]
_NEEDED = ("gpu", "layers", "hidden", "heads", "vocab", "seq_len", "batch", "input_len", "output_len")
"""Of a row, where they mean something to its workload."""
_GPT_LIKE = {"norm": "layer", "positions": "fixed", "qkv_bias": True, "out_bias": True, "mlp_bias": True}
_DERIVED = ("ffn_hidden", "kv_heads", "gated_mlp", "tied_embeddings")
"""What is worth saying of a model whose row leaves it out."""
_GROUPS = {name: column.path[0] if len(column.path) > 1 else "" for name, column in headers.INPUTS.items()}
_OPTIONAL_OF_A_GRAPH = ("group_correlation",)
_GRAPH_SIZES = ("global_batch", "input_len", "output_len")


def read_runs(path: Path) -> CsvTable:
    return read_table(path, headers.KNOWN, headers.NUMBERS, headers.FRACTIONS)


def run_of(row: Row) -> Run:
    """Raises BadInput for a row that does not describe a valid run, or that has a setting which would be dropped."""
    refuse_undescribed(row)
    given = restated(read_settings(row)) if is_first_format(row) else read_settings(row)
    graph = WORKLOADS[given["workload"]].has("graph")
    seed = row.get("seed", "").strip().removesuffix(".0")  # pandas writes that in a column with empty cells
    if seed.isdecimal() and (WORKLOADS[given["workload"]].has("load") or "dataset" in given):
        given = {**given, "seed": int(seed)}
    run = _graph_run(given, row.get(GRAPH, "")) if graph else _single_run(given, status_of(row))
    kind = row.get("memory_kind", "").strip().lower()
    if kind and kind not in MEMORY_KEYS:
        raise BadInput(f"memory_kind={kind[:40]} is not {either(MEMORY_KEYS)}.")
    measured = {} if row.get("ran_on") else measurements(row).values
    if measured and status_of(row) == "ok":
        run = with_shared_experts(run)
    return Run(run.spec, run.guesses, measured, kind or None, status_of(row), run.assumed)


def status_of(row: Row) -> str:
    """A rehearsal's `oom` is a verdict, and no run's ending."""
    return "traced" if row.get(TRACED_PEAK) else row.get("status", "").strip().lower() or "ok"


def run_of_result(result: Result) -> Run:
    """Of one that names its model, hardware and work. An imported log may leave the rest unstated."""
    values = {key: value for key, value in result.spec.items() if value is not None and key != "calibration"}
    if is_first_spec(result.spec):
        cells = spec_row(result.spec)
        changed = [name for name in RESTATED if cells.get(name) != values["engine"].get(name)]
        values = with_keys(values, {".".join(COLUMNS[name].path): cells.get(name) for name in changed})
    run = complete_run(values, ours=True)
    return replace(run, measured=result.metrics, memory_kind=result.memory_kind, status=result.status)


def _single_run(given: Mapping[str, Any], status: str = "estimated") -> Run:
    foreign = foreign_keys(given["workload"])
    missing = [name for name in _NEEDED if name not in given and name not in foreign]
    missing = [name for name in missing if not name.endswith("_len") or "dataset" not in given]
    missing += ["rate or concurrency"] * (
        "rate" not in foreign and not given.keys() & {"rate", "concurrency", "dataset"}
    )
    if missing:
        raise BadInput(f"The row needs {', '.join(missing)}.")
    groups: dict[str, list[tuple[str, Any]]] = {"": [], "arch": [], "hardware": [], "engine": []}
    for name, value in given.items():
        groups[_GROUPS.get(name, "")].append((name, value))
    values = dict(groups[""])
    nodes, accumulation = (_count(values, name) for name in ("nodes", "gradient_accumulation_steps"))
    if (checkpointing := values.pop("gradient_checkpointing", None)) is not None:
        recompute = values.setdefault("recompute", "full" if checkpointing else "none")
        if checkpointing == (recompute == "none"):
            raise BadInput(f"gradient_checkpointing={str(checkpointing).lower()} and recompute={recompute} disagree.")
    model, hardware = _model(tuple(groups["arch"])), _hardware(tuple(groups["hardware"]))
    values |= {"arch": model, "hardware": hardware, "engine": _engine(tuple(groups["engine"]))}
    ours = status == "estimated" or is_of_an_engine(given.get("framework"))
    run = complete_run(
        values, network_stated="internode_gbps_per_node" in given, nodes=nodes, accumulation=accumulation, ours=ours
    )
    assumed = {name: getattr(model, name) for name in _DERIVED if name not in given}
    assumed |= {} if is_listed(given.get("framework")) else {"framework": "unknown"}
    return replace(run, assumed={**run.assumed, **assumed}) if assumed else run


def _graph_run(given: Mapping[str, Any], graph_json: str) -> Run:
    try:
        stored = dict.fromkeys(_OPTIONAL_OF_A_GRAPH) | json.loads(graph_json)
        graph = {key: stored[key] for key in RLHF_KEYS} | {key: given[key] for key in _GRAPH_SIZES}
    except (KeyError, TypeError, ValueError, RecursionError):
        raise BadInput(f"The row needs {', '.join(_GRAPH_SIZES)}, and {GRAPH} as results.csv has it.") from None
    # The other columns say what they do of a training run.
    graph |= {key: _count(dict(given), key) for key in SCHEDULER_KEYS}
    trained = {key: value for key, value in given.items() if key not in (*_GRAPH_SIZES, *SCHEDULER_KEYS)}
    training = next(name for name, workload in WORKLOADS.items() if workload.has("backward"))
    run = _single_run(trained | {"workload": training, "seq_len": graph["input_len"] + graph["output_len"]})
    spec = RunSpec.parse(
        dict(run.spec) | graph | {"workload": given["workload"], "seq_len": None, "visual_tokens": None}
    )
    if unset := [key for key in RLHF_KEYS if getattr(spec, key) is None and key not in _OPTIONAL_OF_A_GRAPH]:
        raise BadInput(f"The row's {GRAPH} needs {unset[0]}.")
    return Run(
        spec, assumed={name: value for name, value in run.assumed.items() if _GROUPS.get(name) or name == "precision"}
    )


def _count(values: dict[str, Any], name: str) -> int | None:
    count: int | None = values.pop(name, None)
    if count is not None and count < 1:
        raise BadInput(f"{name}={count} is not valid: it should be at least 1.")
    return count


def _nested(cells: Cells) -> dict[str, Any]:
    """The values of one group of a spec."""
    return with_keys({}, {".".join(COLUMNS[name].path[1:]): value for name, value in cells})


@lru_cache(maxsize=1024)
def _engine(cells: Cells) -> PluginConfig:
    """A row is costed as the same options would be on the command line."""
    return PluginConfig(name="estimator", **{"framework": "unknown"} | _nested(cells))


@lru_cache(maxsize=1024)
def _model(cells: Cells) -> Model:
    values = _nested(cells)
    gated = values.setdefault("gated_mlp", values.get("ffn_hidden") != 4 * values["hidden"])
    if values.get("experts") == 0:
        values = {key: value for key, value in values.items() if key != "top_k" and "expert" not in key}
    return Model.parse(values if gated else _GPT_LIKE | values)


@lru_cache(maxsize=1024)
def _hardware(cells: Cells) -> Hardware:
    stated = _nested(cells)
    name, peaks = stated.pop("name"), stated.pop("peak_tflops", {})
    described = peaks and "memory_gib" in stated and "memory_gb_s" in stated
    preset = None if described and name not in preset_names() else _preset(name.lower())
    if preset is None and not peaks:
        raise BadInput(f"gpu={name[:80]} is not a preset. {suggest(name[:80], preset_names())}")
    values: dict[str, Any] = preset.model_dump() if preset else {"name": name, "peak_tflops": {}}
    if preset and "gpus_per_node" in stated:
        values["internode_gbps_per_node"] *= max(stated["gpus_per_node"], 1) / preset.gpus_per_node
    return Hardware.parse(values | stated | {"peak_tflops": values["peak_tflops"] | peaks})


@cache
def _preset(name: str) -> Hardware | None:
    return load_preset(name) if name in preset_names() else match_preset(name)
