"""A job from what a user has of it: a launch script, a DeepSpeed config, a log or a result."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.core.errors import BadInput
from runner.core.hardware import Hardware
from runner.core.knobs import dotted, top_level, with_keys
from runner.core.layout import enforce, fill_degrees, only
from runner.core.overrides import key_of
from runner.core.record import PluginConfig
from runner.core.result import Result
from runner.core.rule import Rule
from runner.core.software import Software, stands_for, switch
from runner.core.spec import DEGREES, KNOBS, RunSpec
from runner.engines.base import load_engine, why_unpredicted
from runner.engines.deepspeed_config import ACCUMULATION, DeepSpeedConfig, read_config
from runner.engines.logs.megatron import read_megatron_log
from runner.engines.megatron.arguments import Flag
from runner.engines.megatron.code_base import DEEPSPEED
from runner.engines.megatron.described import ENGINE
from runner.engines.megatron.imported import FOR_PREDICTION, import_log
from runner.engines.megatron.script_flags import defaults_of
from runner.engines.megatron.scripted import read_script, tuning_words
from runner.explaining.changed import CHANGEABLE_KEYS, changed, with_implied
from runner.explaining.edits import FlagEdits, config_edit
from runner.explaining.job import ExplainedJob
from runner.planning.space import estimator_name
from runner.resolve.request import Request
from runner.resolve.spec import resolve

_SLOWS_A_LITTLE = "timing_log_level"
"""Its timers wait for the GPU, and they are what tells a slow data loader."""
_OF_AN_ESTIMATE = ("calibration", "profile")
_NO_FSDP = only("zero", (0, 1), ENGINE)
"""Megatron's FSDP has checkpoints of its own format, so it is no edit to a job that is under way."""
_OVERLAPS = Rule("engine.overlap", "", lambda s: (not switch(s, "overlap")) | ((s.pp == 1) & (s.zero > 0)), "")
"""DeepSpeed does only under ZeRO, and outside a pipeline."""


def job_of_script(path: Path, arguments: Sequence[str], request: Request, ignored: Collection[str]) -> ExplainedJob:
    _need_hardware(request, "A script")
    # The layout keys that were typed are a change to the script's job, unless that cannot be read without them.
    # A change of a degree works `dp` out anew, so beside a typed `dp` the degrees are read with the script.
    changeable = CHANGEABLE_KEYS - set(DEGREES) if "dp" in request.explicit_keys else CHANGEABLE_KEYS
    typed = {key: KNOBS[key].of(request.values) for key in request.explicit_keys if key in changeable}
    try:
        values = with_keys(request.values, dict.fromkeys(typed))
        script = read_script(path, arguments, values, request.explicit_keys - typed.keys(), ignored)
    except BadInput:
        script, typed = read_script(path, arguments, request.values, request.explicit_keys, ignored), {}
    spec, stated, unmodelled = script.described
    remarks = [*_left_out(unmodelled, ignored), *script.remarks]
    _need(stated, "The script")
    hardware, each = stated["hardware"], script.gpus_per_node
    if (
        each
        and each < spec.gpus
        and each != hardware.gpus_per_node
        and "hardware.gpus_per_node" not in request.explicit_keys
    ):
        spec = spec.model_copy(
            update={"hardware": Hardware.parse(hardware.model_dump() | {"gpus_per_node": each}, "hardware.")}
        )
        remarks.append(f"A node is taken to have the {each} GPUs that the script uses of it.")
    if typed:
        RunSpec.parse(spec.model_dump() | top_level(typed))
        Software.parse(with_keys({"engine": {}}, typed)["engine"], "engine.")
        fill_degrees({key: typed.get(key, getattr(spec, key)) for key in (*DEGREES, "gpus") if key != "dp"})
        spec = changed(spec, with_implied(spec, typed)) or spec
    return _from_elsewhere(spec, script.known_arguments, script.flags, None, remarks)


def job_of_config(config: Any, name: str, request: Request, ignored: Collection[str]) -> ExplainedJob:
    typed = request.explicit_keys
    given = {key: value for key, value in dotted(request.values).items() if key in typed}
    read = read_config(config, name, given.get("zero"))
    remarks = [*_left_out(read.unmodelled, ignored), *tuning_words(read)]
    keys = _with_batch(read, given, name)
    needed = ("arch", "hardware") if "dataset" in given else ("arch", "hardware", "seq_len")
    if lacking := [key for key in needed if key not in typed]:
        raise BadInput(f"A DeepSpeed config does not say all. Give {' '.join(f'{key}=' for key in lacking)}")
    if "recompute" not in typed:
        remarks.append("No layer is taken to be recomputed. For gradient checkpointing, give recompute=full.")
    keys.setdefault("engine.framework", "transformers-deepspeed" if read.for_trainer else "deepspeed")
    spec = resolve(with_keys(request.values, keys), {*typed, *keys})
    steps = (spec.global_batch or 1) // (spec.dp * (spec.micro_batch or 1))
    if (configured := read.keys.get(ACCUMULATION, steps)) != steps:
        remarks.append(f"The batch that you gave takes {steps} steps of accumulation, and the config has {configured}.")
    held = {"pp", "vpp", "cp", "ep"} | {key for key in ("tp", "sp") if getattr(spec, key) == 1}  # each needs code
    return ExplainedJob(spec, config_edit, [_OVERLAPS] * _OVERLAPS.holds(spec), frozenset(held), remarks=remarks)


def _with_batch(read: DeepSpeedConfig, given: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The config's keys under the user's. DeepSpeed works a missing batch size out from the others, as this does."""
    for key in (*DEGREES, "gpus", "global_batch", "micro_batch"):  # they are used here before a spec checks them
        if type(size := given.get(key, 1)) is not int or size < 1:
            raise BadInput(f"{key}={str(size)[:80]} is not valid: it should be a whole number, 1 or more.")
    keys = {key: value for key, value in read.keys.items() if key != "dp"} | dict(given)
    steps = keys.pop(ACCUMULATION, None if ACCUMULATION in read.left_open else 0)
    replica = math.prod(keys.get(key, 1) for key in DEGREES if key != "dp")
    whole, micro = keys.get("global_batch"), keys.get("micro_batch")
    fill_degrees({key: keys[key] for key in (*DEGREES, "gpus") if key in keys})  # only for its refusals
    if "gpus" not in keys and (
        dp := keys.get("dp") or read.keys.get("dp") or (whole and micro and steps and whole // (micro * steps))
    ):
        keys["gpus"] = dp * replica
    if (
        (dp := keys.get("gpus", 0) // replica)
        and steps is not None
        and (steps or not read.left_open.keys() & {"global_batch", "micro_batch"} - given.keys())
    ):
        keys |= {"global_batch": micro * (steps or 1) * dp} if micro and not whole else {}
        keys |= {"micro_batch": max(whole // ((steps or 1) * dp), 1)} if whole and not micro else {}
    needed = dict.fromkeys(["gpus", "global_batch", "micro_batch", *read.left_open])
    if lacking := [key for key in needed if key not in keys and key not in (ACCUMULATION, "dp")]:
        raise BadInput(f"{name} leaves part of the job to its trainer. Give {' '.join(f'{key}=' for key in lacking)}")
    return keys


def job_of_log(path: Path, request: Request, ignored: Collection[str]) -> ExplainedJob:
    log = read_megatron_log(path)
    result = import_log(path, log, request.values, request.explicit_keys)
    return job_of_result(result, Request([], {}), ignored, log.listing.arguments)


def job_of_result(
    result: Result, request: Request, ignored: Collection[str], listed: Collection[str] = ()
) -> ExplainedJob:
    """`request` may give another calibration or profile. `listed` has the arguments that its log lists."""
    if not result.workload.has("passes") or stands_for(result.spec):
        raise BadInput("`explain` is for a run that trains. For serving, `plan` ranks the layouts and the limits.")
    values = {key: value for key, value in result.spec.items() if value is not None}
    for key in sorted(request.explicit_keys):
        if key not in _OF_AN_ESTIMATE:
            raise BadInput(f"{key}= cannot change a run that is over. Leave it out.")
        values[key] = request.values[key]
    remarks = _left_out(result.unmodelled, ignored)
    if "imported_from" in result.environment:
        _need(values, "The log")
        spec = RunSpec.parse(values)
        return _from_elsewhere(
            spec, listed or defaults_of(getattr(spec.engine, "framework", None)), None, result, remarks
        )
    spec = RunSpec.parse(values)
    if reason := (not result.unmodelled and why_unpredicted(spec)) or (
        spec.hardware is None and "its hardware is unknown"
    ):
        raise BadInput(f"The run has no prediction, since {reason}.")
    return ExplainedJob(spec, result=result, remarks=remarks)


def _from_elsewhere(
    spec: RunSpec, known: Collection[str], flags: Sequence[Flag] | None, result: Result | None, remarks: list[str]
) -> ExplainedJob:
    """Its software is not here, so the estimator stands for it, under Megatron's rules."""
    megatron = load_engine(ENGINE)
    switches = {name: value for name, value in spec.engine if name in Software.model_fields and value is not None}
    engine = PluginConfig(**{"framework": megatron.framework} | switches | {"name": estimator_name()})
    if spec.arch.experts and not switches.get("balanced_routing"):
        remarks.append("Tokens are taken to go evenly to the experts, as they do once a router has learned to balance.")
    spec = spec.model_copy(update={"engine": engine.model_copy(update={"balanced_routing": None})})
    enforce(load_engine(engine.name).all_rules(spec), spec)
    held = KNOBS.keys() - megatron.knobs - {f"engine.{name}" for name in megatron.Options.model_fields}
    held |= {"engine.dispatcher"}  # DeepEP is another library
    rules = [*megatron.rules, _OVERLAPS if switches.get("framework") == DEEPSPEED else _NO_FSDP]
    held |= {rule.key for rule in rules if not rule.holds(spec)}  # a fork may run what Megatron does not
    return ExplainedJob(
        spec, FlagEdits(known, flags), [rule for rule in rules if rule.holds(spec)], frozenset(held), result, remarks
    )


def _need_hardware(request: Request, source: str) -> None:
    if "hardware" not in request.explicit_keys and request.values["hardware"].get("name") == "detect":
        raise BadInput(f"{source} does not say which GPUs it runs on. Give them, as in hardware=h100-80gb.")


def _need(stated: Collection[str], source: str) -> None:
    if lacking := [f"{key}=" for key in FOR_PREDICTION if key not in stated]:
        raise BadInput(f"{source} does not say all that a prediction needs. Give {' '.join(lacking)}")


def _left_out(unmodelled: Iterable[str], ignored: Collection[str]) -> list[str]:
    """Raises BadInput for a setting that the estimator does not know, unless the user says to go on without it."""

    def name_of(setting: str) -> str:
        return key_of(setting.split()[0]).lstrip("-").replace("-", "_").lower()

    by_name, waived = {name_of(setting): setting for setting in unmodelled}, set(map(name_of, ignored))
    if absent := sorted(waived - by_name.keys()):
        raise BadInput(f"--ignore names {absent[0][:80]}, which is no setting of this job that lacks a prediction.")
    if refused := [name for name in by_name if name not in (*waived, _SLOWS_A_LITTLE)]:
        raise BadInput(
            f"The estimator does not know what {', '.join(map(by_name.__getitem__, refused))} "
            f"{'does' if len(refused) == 1 else 'do'}, so a prediction may be for another job. "
            f"To explain the job as if that were not there, add --ignore {','.join(refused)}"
        )
    return [f"The prediction leaves out {', '.join(by_name.values())}."] * bool(by_name)
