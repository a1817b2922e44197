"""A job from elsewhere in our keys, as its arguments and the user describe it. Nothing is assumed."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from runner.core.errors import BadInput
from runner.core.hardware import Hardware
from runner.core.hf import read_model
from runner.core.knobs import top_level, with_keys
from runner.core.layout import COMMON_RULES, enforce, expert_tp, fill_degrees, shard_copies
from runner.core.model import Model
from runner.core.overrides import format_value
from runner.core.recompute import USUAL_MODULES
from runner.core.record import PluginConfig
from runner.core.spec import KNOBS, PLAIN_LAYOUT, RunSpec
from runner.engines.logs.megatron import MegatronLog
from runner.engines.megatron.arguments import Arguments
from runner.engines.megatron.hybrids import shortest_period
from runner.engines.megatron.logged_recipe import logged_recipe
from runner.engines.megatron.logged_spec import (
    logged_ends_as_layers,
    logged_framework,
    logged_model,
    logged_routing,
    logged_run,
    logged_switches,
)
from runner.engines.megatron.logged_stages import (
    ENDS,
    SPLIT_ARGUMENTS,
    end_layers,
    keys_of_split,
    logged_split,
    uneven_arguments,
)
from runner.engines.megatron.unmodelled import shown, unmodelled_arguments

ENGINE = "megatron"
_KEYS = (
    *(key for key, knob in KNOBS.items() if knob.serves("train")),
    *("gpus", "device", "seed", "warmup", "iters", "calibration"),
)
_GROUPS = ("arch", "engine", "hardware", "launcher")
_ANY_MODEL = Model(layers=1, hidden=1, heads=1, vocab=1)
Merge = Callable[[Mapping[str, Any], Mapping[str, Any], str], dict[str, Any]]
"""What the user gave and what the arguments say, as one. The text stands before each key."""


class Described(NamedTuple):
    spec: RunSpec
    """What is not `stated` is a stand-in."""
    stated: dict[str, Any]
    unmodelled: dict[str, str | None]
    """Each setting with the key that it makes untrue, if any."""


def described(
    log: MegatronLog, args: Arguments, values: Mapping[str, Any], typed: Collection[str], merge: Merge
) -> Described:
    """`values` is a composed config, null where nothing was given; `typed` has the keys of the command line."""
    given, unmodelled = given_keys(values), unmodelled_arguments(args)
    untrue = set(unmodelled.values())
    recipe = logged_recipe(args).keys
    run = {key: value for key, value in (logged_run(log, args) | top_level(recipe)).items() if key not in untrue}
    engine = _engine(log, args, recipe, typed_options(values, typed), merge)
    groups = {"engine": engine} | _groups({} if "arch" in untrue else logged_model(args), values, typed, merge)
    stated = merge(given, run, "") | groups | {"workload": "train"}
    unmodelled |= _add_the_split(stated, args)
    spec = _spec(stated)
    for key in _idle_keys(spec) - given.keys():
        stated.pop(key, None)
        spec = spec.model_copy(update={key: None})
    return Described(spec, stated, unmodelled)


def given_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in values.items() if value not in (None, "auto", {}) and key not in _GROUPS}
    if given.get("workload") == "train":
        del given["workload"]
    checked = RunSpec.parse(given | {"arch": _ANY_MODEL, "engine": PluginConfig(name=ENGINE)})
    for key in given.keys() - _KEYS:
        raise BadInput(f"{key}={given[key]} means nothing to a training job from elsewhere. Leave it out.")
    return {key: getattr(checked, key) for key in given}


def agreed(given: Mapping[str, Any], logged: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    for key in sorted(given.keys() & logged.keys()):
        if given[key] != logged[key]:
            raise BadInput(
                f"{prefix}{key}={format_value(given[key])} was given, and the file says {format_value(logged[key])}. "
                "Leave out what the file states, or check that it is the right file."
            )
    return {**logged, **given}


def _edits(group: str, values: Mapping[str, Any], typed: Collection[str]) -> dict[str, Any]:
    named = {key.split(".")[1] for key in typed if key.startswith(f"{group}.")}
    return {key: value for key, value in values[group].items() if key in named}


def typed_options(values: Mapping[str, Any], typed: Collection[str]) -> dict[str, Any]:
    """By their dotted keys under `engine.`."""
    if (engine := values["engine"].get("name")) != ENGINE:
        raise BadInput(
            f"Only Megatron's logs and scripts are read, and not those of engine={engine}. Leave engine out."
        )
    options = _edits("engine", values, typed)
    if isinstance(options.get("fusions"), Mapping):
        options |= {f"fusions.{name}": value for name, value in options.pop("fusions").items()}
    return {key: value for key, value in options.items() if value is not None}


def _engine(
    log: MegatronLog, args: Arguments, recipe: Mapping[str, Any], options: Mapping[str, Any], merge: Merge
) -> PluginConfig:
    switches = logged_switches(args) | with_keys({"engine": {}}, recipe)["engine"]
    if "framework" in options and switches.get("transformer_engine"):
        del switches["transformer_engine"]  # each framework that is described with it has it by default
    if routing := logged_routing(args):
        agreed(options, {"balanced_routing": routing == "balanced"}, "engine.")
    named = {"name": ENGINE} | ({"framework": framework} if (framework := logged_framework(log, args)) else {})
    return PluginConfig(**with_keys(named, merge(options, switches, "engine.")))


def _groups(
    shape: Mapping[str, Any], values: Mapping[str, Any], typed: Collection[str], merge: Merge
) -> dict[str, Any]:
    """The model and the hardware, where they are known."""
    groups: dict[str, Any] = {}
    arch_edits, hardware_edits = (_edits(group, values, typed) for group in ("arch", "hardware"))
    if "arch" in typed:
        # A preset leaves out the multi-token prediction that the job may have trained.
        trained = agreed(arch_edits, {key: shape[key] for key in shape.keys() & {"mtp_layers"}}, "arch.")
        groups["arch"] = read_model({**values["arch"], **trained})
        agreed({key: getattr(groups["arch"], key) for key in ("layers", "hidden", "heads")}, shape, "arch.")
        if shape:  # a log has no letter for attention that sees everything among windows
            own = shortest_period(groups["arch"].mixer_letters.replace("G", "A"))
            agreed({"mixers": own}, {"mixers": shape.get("mixers", "A")}, "arch.")
    elif arch_edits or "vocab" in shape:
        groups["arch"] = Model.parse({"name": "imported"} | merge(arch_edits, shape, "arch."), "arch.")
    if values["hardware"].get("name") != "detect":
        groups["hardware"] = Hardware.parse(values["hardware"], "hardware.")
    elif hardware_edits:
        raise BadInput(f"hardware.{min(hardware_edits)} has nothing to change. Name a preset with hardware=.")
    return groups


def _add_the_split(stated: dict[str, Any], args: Arguments) -> dict[str, None]:
    """Adds the keys that give the log's pipeline stages. Where none do, it returns the arguments as unmodelled."""
    uneven, typed = uneven_arguments(args), {key: stated[key] for key in ENDS if key in stated}
    if not (uneven or (typed and args.keys() & SPLIT_ARGUMENTS)):
        return {}
    if "arch" not in stated or "num_layers" not in args:  # the stages cannot be worked out
        stated |= agreed(typed, {key: count for key, name in ENDS.items() if (count := args.count(name))}, "")
        unread = [name for name in uneven if name not in ENDS.values() and not logged_ends_as_layers(args)]
        return {shown(name, args[name]): None for name in unread}
    spec = RunSpec.parse({key: value for key, value in stated.items() if key not in ENDS})
    if (split := logged_split(args, spec.pp, spec.vpp)) and spec.pp > 1:
        agreed(typed, end_layers(split, spec.pp), "")
    if (keys := keys_of_split(args, spec, typed)) is None:
        return {shown(name, args[name]): None for name in uneven}
    stated |= top_level(keys)
    stated["engine"] = PluginConfig(**with_keys({"engine": dict(spec.engine)}, keys)["engine"])
    return {}


def _idle_keys(spec: RunSpec) -> set[str]:
    """Those of a recipe that say no more than null does."""
    whole_by_default = not getattr(spec.engine, "framework", None)  # another framework splits experts in its own way
    idle = {
        "expert_tp": whole_by_default and expert_tp(spec) == expert_tp(spec.model_copy(update={"expert_tp": None})),
        "shard_group": shard_copies(spec) == 1,
        "recompute_layers": spec.recompute_layers is None,
        "recompute_modules": spec.recompute_modules == USUAL_MODULES,
    }
    return {key for key, is_idle in idle.items() if is_idle}


def _spec(stated: dict[str, Any]) -> RunSpec:
    """Completes the degrees in `stated`. In the spec, what it lacks is a stand-in."""
    if stated.keys() & {"gpus", "dp"}:
        RunSpec.parse({"arch": _ANY_MODEL} | stated)
        fill_degrees(stated)
        stated |= {key: stated.get(key, 1) for key, off in PLAIN_LAYOUT.items() if off == 1 and off is not True}
    elif "hardware" in stated:
        raise BadInput(
            f"The log does not say on how many of hardware={stated['hardware'].name} it ran. Give gpus=N as well."
        )
    if "hardware" in stated:
        stated.setdefault("device", "cuda")
        if stated["device"] == "cpu" and stated["hardware"].vendor != "cpu":
            raise BadInput(f"A log is from device=cpu or from hardware={stated['hardware'].name}. Give only one.")
    spec = RunSpec.parse({"arch": _ANY_MODEL, "micro_batch": 1} | stated)
    if stated.keys() >= {"arch", "gpus"}:
        enforce(COMMON_RULES, spec)
    return spec
