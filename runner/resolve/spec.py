"""Turns the values that a user gave into one validated RunSpec."""

import functools
import json
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from runner.core.errors import BadInput, Malformed, either
from runner.core.hf.read import read_model, source_stamp
from runner.core.knobs import top_level
from runner.core.layout import enforce, fill_degrees
from runner.core.model import Model
from runner.core.overrides import format_value
from runner.core.record import PluginConfig
from runner.core.spec import DATASET_KEYS, KNOBS, RunSpec, foreign_keys
from runner.core.workloads import WORKLOADS
from runner.engines.base import Engine, EngineOptions, load_engine, refuse_unimplemented
from runner.resolve.profile_snapshot import profile_snapshot
from runner.resolve.work import refuse_trained_tower

CPU_BUDGET_S = 10.0


def resolve(values: Mapping[str, Any], explicit_keys: Collection[str] = ()) -> RunSpec:
    """`values` is a composed config, null where nothing was given; `explicit_keys` has the keys of the command line."""
    spec = complete(values, explicit_keys)
    engine = load_engine(spec.engine.name)
    refuse_unimplemented(engine, spec)
    enforce(engine.all_rules(spec), spec)
    engine.check(spec)
    return spec


def complete(values: Mapping[str, Any], explicit_keys: Collection[str] = ()) -> RunSpec:
    """Checks keys and types and fills in the defaults, but does not yet ask whether the layout can run."""
    given = {key: value for key, value in values.items() if value is not None}
    if str(given.get("precision")).lower() == "auto":
        del given["precision"]
    if isinstance(given.get("calibration"), str):  # results.csv names it, and is read from any folder
        given["calibration"] = str(Path(given["calibration"]).expanduser().absolute())
    for group in ("arch", "engine"):
        if not isinstance(given.get(group), Mapping) or (group == "engine" and "name" not in given[group]):
            raise Malformed(f"No {group} is chosen. Give {group}=NAME; --help lists the names.")
    _refuse_stray_dataset_keys(given)
    engine = load_engine(given["engine"]["name"])
    options, choice = _engine_options(engine_json := json.dumps(given["engine"]))
    model = _model(json.dumps(given["arch"]), source_stamp(given["arch"].get("source")))
    given |= {"arch": model, "engine": choice, "env": _variables(given.get("env", {}))}
    given |= WORKLOADS.get(str(given.get("workload")), WORKLOADS[engine.workloads[0]]).load("defaults").described(given)
    checked = RunSpec.parse(given)
    given = {key: getattr(checked, key) for key in given}

    defaults = dict(engine.defaults(given | {"engine": options}, explicit_keys))
    settings = {"workload": engine.workloads[0]} | top_level(defaults) | given
    settings |= {"arch": defaults.get("arch", given["arch"]), "engine": _with_switches(choice, defaults)}
    _check_workload(settings["workload"], given, engine, choice.name)
    _refuse_foreign_switches(settings["workload"], engine_json)
    settings.setdefault("precision", _best_precision(checked))
    if settings["precision"] not in engine.precisions:
        offered = either(f"precision={name}" for name in engine.precisions)
        raise BadInput(f"engine={choice.name} cannot run precision={settings['precision']}. Try {offered}.")
    if checked.device == "cpu":
        settings.setdefault("budget_s", CPU_BUDGET_S)
    fill_degrees(settings)
    refuse_trained_tower(settings)
    WORKLOADS[settings["workload"]].load("defaults").fill_work(settings)
    spec = engine.pinned(checked.model_copy(update=settings))
    snapshot = profile_snapshot(spec)
    return spec if snapshot == spec.profile else spec.model_copy(update={"profile": snapshot})


@functools.lru_cache(maxsize=1024)
def _model(arch_json: str, _stamp: object) -> Model:
    return read_model(json.loads(arch_json))


@functools.lru_cache(maxsize=1024)
def _engine_options(engine_json: str) -> tuple[EngineOptions, PluginConfig]:
    values = {key: value for key, value in json.loads(engine_json).items() if value is not None}
    if isinstance(python := values.get("python"), str):
        # Not resolved: a virtual environment's interpreter is a link to one that lacks its packages.
        values["python"] = str(Path(shutil.which(python) or python).expanduser().absolute())
    options = load_engine(values["name"]).Options.parse(values, "engine.")
    return options, PluginConfig(**options.model_dump(mode="json"))


def _with_switches(engine: PluginConfig, defaults: Mapping[str, Any]) -> PluginConfig:
    """With those of the defaults under `engine.` that were not given."""
    switches = {key.removeprefix("engine."): value for key, value in defaults.items() if key.startswith("engine.")}
    unset = {name: value for name, value in switches.items() if getattr(engine, name, None) is None}
    return engine.model_copy(update=unset) if unset else engine


def _variables(env: Any) -> Any:
    if not isinstance(env, Mapping):
        raise Malformed(f"env={env} is not a set of variables. Give env.NAME=value.")
    for name, value in env.items():
        if (
            not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.ASCII)
            or isinstance(value, Mapping | list)
            or "\0" in str(value)
        ):
            raise Malformed(f"env.{name}={value} is not a variable with one value. Quote it: \"env.NAME='a,b'\".")
    return {name: value for name, value in env.items() if value is not None}


def _refuse_stray_dataset_keys(given: Mapping[str, Any]) -> None:
    for key in sorted(given.keys() & {"examples", "recorded"}):
        raise Malformed(f"{key} follows from dataset=FILE, and cannot be given. Leave it out.")
    for key in (key for key in DATASET_KEYS if key in given and "dataset" not in given):
        plan = ", or use `plan`" * (key == "price_per_gpu_hour")
        raise Malformed(f"{key}={given[key]} means nothing to a run with no dataset. Leave it out{plan}, or give one.")


def _check_workload(workload: str, given: Mapping[str, Any], engine: Engine, name: str) -> None:
    if workload not in engine.workloads:
        offered = either(f"workload={option}" for option in engine.workloads)
        raise BadInput(f"engine={name} cannot run workload={workload}. Try {offered}.")
    for key in sorted(given.keys() & foreign_keys(workload)):
        raise _means_nothing(key, given[key], workload)


@functools.lru_cache(maxsize=1024)
def _refuse_foreign_switches(workload: str, engine_json: str) -> None:
    """One that is at its engine's default was set by nobody, or changes nothing."""
    options = _engine_options(engine_json)[0]
    given, defaults = {"engine": options}, {"engine": type(options).model_construct(name=options.name)}
    for key in sorted(foreign_keys(workload)):
        if KNOBS[key].role == "software" and (value := KNOBS[key].of(given)) != KNOBS[key].of(defaults):
            raise _means_nothing(key, value, workload)


def _means_nothing(key: str, value: Any, workload: str) -> BadInput:
    users = either(f"workload={other}" for other in filter(KNOBS[key].serves, WORKLOADS))
    return BadInput(f"{key}={format_value(value)} means nothing to workload={workload}. Leave it out, or use {users}.")


def _best_precision(spec: RunSpec) -> str:
    if spec.device == "cpu" or (spec.hardware and spec.hardware.vendor == "cpu"):
        return "fp32"
    peaks = spec.hardware.peak_tflops if spec.hardware else {"bf16": 1}
    return next(precision for precision in ("bf16", "fp16", "fp32") if precision in peaks or precision == "fp32")
