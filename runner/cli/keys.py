"""Which keys exist and what each takes, read off the records that validate them."""

import contextlib
import difflib
import functools
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from runner.cli.command_options import CommandOptions
from runner.core.errors import BadInput, Malformed, suggest
from runner.core.hardware import Hardware
from runner.core.kinds import FREE, TEXT, KeyPath, Kind, kind_of, kind_of_records
from runner.core.model import DeltaNet, GlobalAttention, Indexer, Mamba, Model, Typical, Vision
from runner.core.paths import GROUPS
from runner.core.plugins import load_plugin, registered
from runner.core.presets import default_option
from runner.core.record import Record
from runner.core.software import Software
from runner.core.spec import RunSpec
from runner.planning.space import PlanOptions
from runner.profiling.options import ProfileKeys
from runner.tracking.options import Tracking
from runner.tuning.options import TuneOptions

OF_VERBS: dict[str, type[Record]] = {"plan": PlanOptions, "tune": TuneOptions, "profile": ProfileKeys}
TOP_LEVEL: tuple[type[Record], ...] = (RunSpec, CommandOptions, *OF_VERBS.values())
NESTED: dict[str, type[Record]] = {
    "arch": Model,
    "arch.vision": Vision,
    "arch.global_attention": GlobalAttention,
    "arch.indexer": Indexer,
    "arch.mamba": Mamba,
    "arch.delta_net": DeltaNet,
    "arch.typical": Typical,
    "hardware": Hardware,
    "tracking": Tracking,
}
Chosen = tuple[tuple[str, str], ...]
"""The engine and the launcher, as far as they are known: each group with its name."""
PLUGIN_GROUPS = ("engine", "launcher")
_HYDRAS_OWN = dict.fromkeys(("launcher", "job", "run", "sweep"), kind_of(str | int | float | bool))
"""Much under these goes to sbatch or into the environment. Hydra's schemas make numbers of the text that needs it."""


def chosen_of(names: Mapping[str, Any]) -> Chosen:
    return tuple((group, str(names[group])) for group in PLUGIN_GROUPS if str(names.get(group)) in registered(group))


def kind_at(path: KeyPath, chosen: Chosen = ()) -> Kind:
    """What a key of the composed config takes. Under an engine or launcher that is not known, what any of them does."""
    match path:
        case ["hydra", "sweeper", "params", *_]:
            return TEXT
        case ["hydra", node, *_]:
            return _HYDRAS_OWN.get(str(node), FREE)
        case ["engine" | "launcher" as group, *rest] if rest:
            return kind_of_plugin(group, dict(chosen).get(group)).at(rest)
    return kind_of_records(*TOP_LEVEL).at(path)


@functools.cache
def kind_of_plugin(group: str, name: str | None) -> Kind:
    """Of the options of an engine or a launcher; with no name, of them all."""
    return kind_of_records(
        *filter(None, (_options(group, plugin) for plugin in ([name] if name else registered(group))))
    )


def _options(group: str, name: str) -> type[Record] | None:
    with contextlib.suppress(BadInput):
        options: type[Record] = load_plugin(group, name).Options
        return options
    return None


@functools.cache
def _top_level_keys() -> frozenset[str]:
    return frozenset(key for record in TOP_LEVEL for key in record.model_fields).union(GROUPS)


def refuse_keys_of_other_verbs(values: Mapping[str, Any], verb: str | None) -> None:
    """Also a mistyped key of the command, for which a run would suggest only its own."""
    for key in values.keys() - _top_level_keys():
        own = [*CommandOptions.model_fields, *OF_VERBS.get(verb or "", Record).model_fields]
        if difflib.get_close_matches(key, own, cutoff=0.8):
            raise Malformed(f"{key} is not a key. {suggest(key, [*own, *RunSpec.model_fields])}")
    for owner, record in OF_VERBS.items():
        for key in record.model_fields:
            if owner != verb and values.get(key) is not None and key not in RunSpec.model_fields:
                asked = f"`{verb}`" if verb else "a run"
                raise Malformed(f"{key}={values[key]} means nothing to {asked}. Leave it out, or use `{owner}`.")


def unset_keys() -> dict[str, Any]:
    """Each top-level key that is no group, so that Hydra shows it and can interpolate it."""
    return {key: {} if key == "env" else None for key in keys_under("", {}) if key not in GROUPS}


def unset_switches(engine: str) -> dict[str, Any]:
    """The same for the switches of the software that an engine takes."""
    return {
        name: dict.fromkeys(keys_under(f"engine.{name}", {"engine": engine})) or None
        for name in keys_under("engine", {"engine": engine})
        if name in Software.model_fields
    }


def keys_under(group: str, chosen: Mapping[str, str]) -> dict[str, FieldInfo]:
    """Of the top level for an empty group. `chosen` may name the engine and the launcher."""
    if not group:
        return {name: field for record in TOP_LEVEL for name, field in record.model_fields.items()}
    root, *inner = group.split(".")
    if root in PLUGIN_GROUPS:
        kind = kind_of_plugin(root, chosen.get(root) or default_option(root)).at(inner)
    else:
        kind = kind_at([root, *inner])
    return {name: field for record in kind.records for name, field in record.model_fields.items() if name != "name"}


def choices(field: FieldInfo | None) -> list[str]:
    """The values of a key that takes only a few."""

    def within(annotation: Any) -> list[str]:
        if get_origin(annotation) is Literal:
            return list(map(str, get_args(annotation)))
        if get_origin(annotation) in (dict, list, tuple):
            return []
        return (
            ["true", "false"]
            if annotation is bool
            else [choice for part in get_args(annotation) for choice in within(part)]
        )

    return within(field.annotation) if field else []
