"""A row of a table as a run: what it asks for, and what was measured."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from runner.core.errors import BadInput, suggest
from runner.core.hardware import Hardware, load_preset, match_preset, preset_names
from runner.core.layout import COMMON_RULES, enforce
from runner.core.model import Model
from runner.core.record import PluginConfig
from runner.core.spec import RunSpec, foreign_keys
from runner.estimate.constants import Calibration, priors
from runner.estimate.cost import estimate
from runner.estimate.frameworks import framework_for
from runner.estimate.layouts import Layouts
from runner.estimate.setting import Setting
from runner.tables import columns
from runner.tables.csv_files import Row, Table, read_table

_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "on"), True)
_TRUTH |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "off"), False)
_NEEDED = ("gpu", "layers", "hidden", "heads", "vocab")
_NOT_INPUTS = frozenset((*columns.LABELS, *columns.MEASUREMENTS, "memory_kind"))
_GPT_LIKE = {"norm": "layer", "positions": "fixed", "qkv_bias": True, "out_bias": True, "mlp_bias": True}


@dataclass(frozen=True)
class Run:
    spec: RunSpec
    guesses: int = 0
    """How many facts that matter were unknown, and filled in."""
    measured: Mapping[str, float] = field(default_factory=dict)
    """By the names of `columns.MEASUREMENTS`."""
    memory_kind: str | None = None
    status: str = "ok"

    def setting(self, calibration: Calibration) -> Setting:
        setting = Setting.of(self.spec, calibration)
        return replace(setting, guesses=self.guesses) if self.guesses else setting

    def setting_key(self) -> tuple[object, ...]:
        """Equal for two runs, while both exist, only if their settings are. Rows that are alike share their parts."""
        spec = self.spec
        parts = id(spec.arch), id(spec.hardware), id(spec.engine)
        return (*parts, spec.workload, spec.precision, spec.visual_tokens, spec.images, spec.profile, self.guesses)


def read_runs(path: Path) -> Table:
    return read_table(path, columns.KNOWN, columns.NUMBERS)


def generates(row: Mapping[str, Any]) -> bool:
    workload = str(row.get("workload") or "").strip().lower()
    return workload == "generate" if workload else bool(row.get("input_len") or row.get("output_len"))


def run_of(row: Row) -> Run:
    """Raises BadInput for a row that does not describe a valid run."""
    inputs = [(name, cell) for name, cell in row.items() if cell and name in _INPUTS]
    given = {name: value for name, cell in inputs if (value := _value(name, cell)) is not None}
    spec, guesses = _spec(given, "generate" if generates(row) else given.get("workload", "train"))
    kind, status = (row.get(name, "").strip().lower() for name in ("memory_kind", "status"))
    return Run(spec, guesses, measurements(row), kind or None, status or "ok")


def measurements(row: Row) -> dict[str, float]:
    """Those of the row's `gpu` that are positive numbers. They are no inputs, so a bad one stops no prediction."""
    if row.get("ran_on"):
        return {}
    found = {name: _number(row[name]) for name in columns.MEASUREMENTS if row.get(name)}
    return {name: value for name, value in found.items() if 0 < value < math.inf}


def unusable_measurements(row: Row) -> str | None:
    """A sentence that names what `measurements` passed over."""
    if row.get("ran_on"):
        return f"Not compared: it ran on {row['ran_on'][:80]}, and the prediction is for {row.get('gpu', '')[:80]}."
    usable = measurements(row)
    cells = [f"{name}={row[name][:40]}" for name in columns.MEASUREMENTS if row.get(name) and name not in usable]
    return f"Not compared with {', '.join(cells)}: a measurement is a bare positive number." if cells else None


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


@lru_cache(maxsize=4096)
def _value(name: str, cell: str) -> Any:
    word = cell.strip() if name in ("calibration", "profile", "gpu") else cell.strip().lower()
    if word in ("", "n/a", "na", "null", "nan", "unknown"):
        return None
    if name in columns.WORDS:
        return word
    if name in columns.FLAGS:
        if word not in _TRUTH:
            raise BadInput(f"{name}={cell[:80]} is neither true nor false.")
        return _TRUTH[word]
    if not math.isfinite(number := _number(word)):
        raise BadInput(f"{name}={cell[:80]} is not a number.")
    return int(number) if number.is_integer() else number


def _spec(given: dict[str, Any], workload: str) -> tuple[RunSpec, int]:
    needed = (*_NEEDED, *(("batch", "input_len", "output_len") if workload == "generate" else ("seq_len",)))
    if missing := [name for name in needed if name not in given]:
        raise BadInput(f"The row needs {', '.join(missing)}.")
    foreign = foreign_keys(workload)
    values = {key: given[key] for key in columns.RUN if key in given and key not in foreign}
    values |= {
        "workload": workload,
        "arch": _model(_subset(given, (*columns.DECODER, *columns.VISION))),
        "hardware": _hardware(_subset(given, ("gpu", *columns.HARDWARE, *columns.PEAKS))),
        "engine": _engine(_subset(given, columns.SOFTWARE)),
    }
    spec = RunSpec.parse(values)
    facts = _usual(spec, given)
    spec = spec.model_copy(update=facts | _degrees(spec, given, facts))
    enforce(COMMON_RULES, spec)
    # The row may well have run, so where the usual choice cannot fit, what it leaves open saves more memory.
    for key, value in (("recompute", "selective"), ("recompute", "full"), ("zero", 3 if spec.pp == 1 else 1)):
        if key in facts:
            if not estimate(Setting.of(spec, priors()), Layouts.of(spec)).would_prune:
                break
            spec = spec.model_copy(update={key: value})
    assert spec.hardware
    network_unknown = "internode_gbps_per_node" not in given and spec.gpus > _domain(spec.hardware)
    return spec, len(facts) + network_unknown


def _domain(hardware: Hardware) -> int:
    return hardware.link_domain or hardware.gpus_per_node


def _usual(spec: RunSpec, given: Mapping[str, Any]) -> dict[str, Any]:
    """What people most often choose for the keys that the row leaves open."""
    assert spec.hardware
    year = getattr(spec.engine, "year", None)
    framework = framework_for(getattr(spec.engine, "framework", None), year, spec.precision, spec.hardware.vendor)
    usual: dict[str, Any] = {"precision": "bf16" if "bf16" in spec.hardware.peak_tflops else "fp16"}
    if spec.workload != "generate":
        usual |= {"micro_batch": 1} | ({"sequence_parallel": (year or 9999) >= 2023} if spec.tp > 1 else {})
    if spec.workload == "train":
        usual |= {"zero": 3 if framework.fsdp else 1, "recompute": "none"}
    return {key: value for key, value in usual.items() if key not in given}


def _degrees(spec: RunSpec, given: Mapping[str, Any], facts: Mapping[str, Any]) -> dict[str, Any]:
    replica = spec.tp * spec.pp * spec.cp * spec.sp
    dp = spec.dp if "dp" in given or "gpus" not in given else max(spec.gpus // replica, 1)
    if given.get("gpus", replica * dp) != replica * dp:
        raise BadInput(f"gpus={spec.gpus} is not tp * pp * cp * sp * dp, which is {replica * dp}.")
    degrees = {"dp": dp, "gpus": replica * dp}
    if spec.workload == "generate" or spec.global_batch:
        return degrees
    return degrees | {"global_batch": dp * (spec.micro_batch or facts["micro_batch"])}


def _subset(given: Mapping[str, Any], names: tuple[str, ...]) -> tuple[tuple[str, Any], ...]:
    return tuple([(name, given[name]) for name in names if name in given])


@lru_cache(maxsize=1024)
def _engine(cells: tuple[tuple[str, Any], ...]) -> PluginConfig:
    options = {name: value for name, value in cells if name not in columns.FUSION}
    if fusions := {columns.FUSION[name]: value for name, value in cells if name in columns.FUSION}:
        options["fusions"] = fusions
    return PluginConfig(name="estimator", **{"framework": "unknown"} | options)


@lru_cache(maxsize=1024)
def _model(cells: tuple[tuple[str, Any], ...]) -> Model:
    values = {name: value for name, value in cells if name not in columns.VISION}
    if vision := {columns.VISION[name]: value for name, value in cells if name in columns.VISION}:
        values["vision"] = vision
    gated = values.setdefault("gated_mlp", values.get("ffn_hidden") != 4 * values["hidden"])
    if not values.get("experts"):
        values = {key: value for key, value in values.items() if key != "top_k" and "expert" not in key}
    return Model.parse(values if gated else _GPT_LIKE | values)


@lru_cache(maxsize=1024)
def _hardware(cells: tuple[tuple[str, Any], ...]) -> Hardware:
    given = dict(cells)
    own = {key: given[column] for column, key in columns.HARDWARE.items() if column in given}
    peaks = {precision: given[column] for column, precision in columns.PEAKS.items() if column in given}
    described = peaks and "memory_gib" in own and "memory_gb_s" in own
    preset = None if described and given["gpu"] not in preset_names() else _preset(given["gpu"].lower())
    if preset is None and not peaks:
        raise BadInput(f"gpu={given['gpu'][:80]} is not a preset. {suggest(given['gpu'][:80], preset_names())}")
    values: dict[str, Any] = preset.model_dump() if preset else {"name": given["gpu"], "peak_tflops": {}}
    if preset and "gpus_per_node" in own:
        values["internode_gbps_per_node"] *= max(own["gpus_per_node"], 1) / preset.gpus_per_node
    return Hardware.parse(values | own | {"peak_tflops": values["peak_tflops"] | peaks})


@cache
def _preset(name: str) -> Hardware | None:
    return load_preset(name) if name in preset_names() else match_preset(name)


_INPUTS = columns.KNOWN - _NOT_INPUTS
