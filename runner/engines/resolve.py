"""Turns the values that a user gave into one validated RunSpec."""

import functools
import json
import math
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from runner.core.errors import BadInput, Malformed, either
from runner.core.hf import read_model
from runner.core.images import image_tokens
from runner.core.layout import enforce
from runner.core.model import Model
from runner.core.record import Choice
from runner.core.spec import RLHF_KEYS, WORKLOAD_KEYS, RunSpec, foreign_keys
from runner.engines.base import Engine, EngineOptions, load_engine
from runner.engines.pinning import pinned_profile
from runner.engines.resolve_rlhf import described, fill_iteration

CPU_BUDGET_S = 10.0
DEFAULT_ARCH = "qwen2vl"
_MODEL_PARALLEL = ("tp", "pp", "cp", "sp")


def resolve(values: Mapping[str, Any], typed: Collection[str] = ()) -> RunSpec:
    """`values` is a composed config, null where nothing was given; `typed` has the keys of the command line."""
    spec = complete(values, typed)
    engine = load_engine(spec.engine.name)
    enforce(engine.all_rules(spec), spec)
    engine.check(spec)
    return spec


def complete(values: Mapping[str, Any], typed: Collection[str] = ()) -> RunSpec:
    """Checks keys and types and fills in the defaults, but does not yet ask whether the layout can run."""
    given = {key: value for key, value in values.items() if value is not None}
    if str(given.get("precision")).lower() == "auto":
        del given["precision"]
    if isinstance(given.get("calibration"), str):  # results.csv names it, and is read from any folder
        given["calibration"] = str(Path(given["calibration"]).expanduser().absolute())
    for group in ("arch", "engine"):
        if not isinstance(given.get(group), Mapping) or (group == "engine" and "name" not in given[group]):
            raise Malformed(f"No {group} is chosen. Give {group}=NAME; --help lists the names.")
    engine = load_engine(given["engine"]["name"])
    options, choice = _engine_options(json.dumps(given["engine"]))
    given |= {"arch": _model(json.dumps(given["arch"])), "engine": choice, "env": _variables(given.get("env", {}))}
    if given.get("workload") == "rlhf":
        given |= described(given)
    elif foreign := given.keys() & RLHF_KEYS:
        raise BadInput(f"{min(foreign)} is a key of workload=rlhf. Leave it out, or give that.")
    checked = RunSpec.parse(given)
    given = {key: getattr(checked, key) for key in given}

    defaults = dict(engine.defaults(given | {"engine": options}, typed))
    settings = {"workload": engine.workloads[0]} | defaults | given | {"arch": defaults.get("arch", given["arch"])}
    _check_workload(settings["workload"], given, engine, choice.name)
    settings.setdefault("precision", _best_precision(checked))
    if settings["precision"] not in engine.precisions:
        offered = either(f"precision={name}" for name in engine.precisions)
        raise BadInput(f"engine={choice.name} cannot run precision={settings['precision']}. Try {offered}.")
    if checked.device == "cpu":
        settings.setdefault("budget_s", CPU_BUDGET_S)
    fill_degrees(settings)
    (fill_iteration if settings["workload"] == "rlhf" else _fill_work)(settings)
    spec = engine.pinned(checked.model_copy(update=settings))
    pin = pinned_profile(spec)
    return spec if pin == spec.profile else spec.model_copy(update={"profile": pin})


def untouched_default_arch(arch: Model, typed: Collection[str]) -> bool:
    """Whether the model is only there because the root config names it."""
    return arch.name == DEFAULT_ARCH and not any(key.partition(".")[0] == "arch" for key in typed)


@functools.lru_cache(maxsize=1024)
def _model(arch_json: str) -> Model:
    return read_model(json.loads(arch_json))


@functools.lru_cache(maxsize=1024)
def _engine_options(engine_json: str) -> tuple[EngineOptions, Choice]:
    values = {key: value for key, value in json.loads(engine_json).items() if value is not None}
    if isinstance(python := values.get("python"), str):
        # Not resolved: a virtual environment's interpreter is a link to one that lacks its packages.
        values["python"] = str(Path(shutil.which(python) or python).expanduser().absolute())
    options = load_engine(values["name"]).Options.parse(values, "engine.")
    return options, Choice(**options.model_dump(mode="json"))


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


def _check_workload(workload: str, given: Mapping[str, Any], engine: Engine, name: str) -> None:
    if workload not in engine.workloads:
        offered = either(f"workload={option}" for option in engine.workloads)
        raise BadInput(f"engine={name} cannot run workload={workload}. Try {offered}.")
    for key in sorted(given.keys() & foreign_keys(workload)):
        users = either(f"workload={other}" for other, keys in WORKLOAD_KEYS.items() if key in keys)
        raise BadInput(f"{key}={given[key]} means nothing to workload={workload}. Leave it out, or use {users}.")


def _best_precision(spec: RunSpec) -> str:
    if spec.device == "cpu" or (spec.hardware and spec.hardware.vendor == "cpu"):
        return "fp32"
    peaks = spec.hardware.peak_tflops if spec.hardware else {"bf16": 1}
    return next(precision for precision in ("bf16", "fp16", "fp32") if precision in peaks or precision == "fp32")


def fill_degrees(settings: dict[str, Any]) -> None:
    """Sets `dp` and `gpus`, each from the other."""
    degrees = {key: settings.get(key, 1) for key in _MODEL_PARALLEL}
    replica = math.prod(degrees.values())
    product = " * ".join(f"{key}={degree}" for key, degree in degrees.items() if degree > 1) or "tp=1"
    gpus, dp, ep = settings.get("gpus"), settings.get("dp"), settings.get("ep", 1)
    if gpus and dp and gpus != replica * dp:
        raise BadInput(
            f"gpus={gpus} is not {product} * dp={dp}, which is {replica * dp}. Give only one of gpus and dp."
        )
    if gpus and gpus % replica:
        nearest = either(f"gpus={n * replica}" for n in (gpus // replica, gpus // replica + 1) if n)
        raise BadInput(f"gpus={gpus} is not a multiple of {product}. Try {nearest}.")
    # With neither given: the fewest replicas over which the experts can spread.
    settings["dp"] = dp or (gpus // replica if gpus else ep // math.gcd(ep, replica // degrees["pp"]))
    settings["gpus"] = replica * settings["dp"]


def _fill_work(settings: dict[str, Any]) -> None:
    model, keys = settings["arch"], WORKLOAD_KEYS[settings["workload"]]
    typical = model.typical
    for key in ("seq_len", "batch", "input_len", "output_len"):
        if key in keys:
            settings.setdefault(key, getattr(typical, key))
    if "micro_batch" in keys:
        total = settings.get("global_batch")
        settings.setdefault("micro_batch", max(total // settings["dp"], 1) if total else typical.micro_batch)
        settings.setdefault("global_batch", settings["micro_batch"] * settings["dp"])
    if "visual_tokens" in keys:
        # A short sequence keeps room for text: the preset's images shrink, by whole tiles, to at most half of it.
        tile = (model.vision and model.vision.tile_tokens) or 1
        room = (
            typical.visual_tokens
            if typical.visual_tokens < settings["seq_len"]
            else settings["seq_len"] // 2 // tile * tile
        )
        visual = settings.setdefault("visual_tokens", room)
        if visual >= settings["seq_len"]:
            raise BadInput(
                f"visual_tokens={visual} leaves no text in seq_len={settings['seq_len']}, which counts both. "
                f"Try seq_len={2 * visual}."
            )
        image_tokens(model, visual, settings.get("images"))
