"""Composes configs: through Hydra once for each choice of groups, with plain values laid over that."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from runner.cli.app import hydra_errors, lone_loader
from runner.cli.argv import parse_argv
from runner.cli.as_request import as_request
from runner.cli.command_options import CommandOptions
from runner.cli.groups import accepted, group_of
from runner.cli.hydra_settings import names_a_folder, refuse_passed_over
from runner.cli.keys import NESTED
from runner.cli.loader import is_ours, params_of
from runner.cli.overrides import ADD_MULTIRUN, flattened, parse, refuse_several_values
from runner.cli.verbs import VERBS, Verb
from runner.core.errors import BadInput, Malformed
from runner.core.overrides import key_of
from runner.core.paths import CONF, config_folders, own_configs
from runner.core.presets import read_preset
from runner.resolve.request import Request

_PRESET_GROUPS = ("arch", "hardware")
"""Among the shipped files, only these groups' own set their keys."""


@dataclass(frozen=True)
class _Base:
    """What one choice of groups composes."""

    values: dict[str, Any]
    interpolates: bool
    params: list[str]
    own_launcher: bool
    names_a_folder: bool


@dataclass(frozen=True)
class _Known:
    """What a loader has been asked. The command, the sweeper and the launcher each have a Composer, and share this."""

    groups: list[str] = field(default_factory=list)
    """Those at the top."""
    options: dict[str, list[str]] = field(default_factory=dict)
    bases: dict[str, dict[tuple[str, ...], _Base]] = field(default_factory=dict)
    """For each command, and each choice of groups."""


_KNOWN: weakref.WeakKeyDictionary[ConfigLoader, _Known] = weakref.WeakKeyDictionary()


class Composer:
    """`master` is the config of the whole command; each point is composed with its `hydra` overrides."""

    def __init__(self, loader: ConfigLoader, master: DictConfig | None = None, config_name: str = "config") -> None:
        self.loader, self._master = loader, master
        self._config_name = master.hydra.job.config_name if master else config_name
        self._known = _KNOWN.setdefault(loader, _Known())
        self._bases = self._known.bases.setdefault(f"{self._config_name} {master and master.hydra.overrides}", {})

    def _options(self, group: str) -> list[str]:
        """Hydra copies all its sources for each question, so it is not asked about what lies in no group."""
        known = self._known
        if not known.groups:
            known.groups.extend(self.loader.list_groups(""))
        if group not in known.options:
            exists = "." not in group and group.partition("/")[0] in known.groups
            known.options[group] = self.loader.get_group_options(group) if exists else []
        return known.options[group]

    def is_group(self, override: str) -> bool:
        return bool(self._options(group_of(override)))

    def accepted(self, override: str) -> str:
        """The override as Hydra takes it: with `++` before a key, or with a group's options by their own names."""
        return accepted(override, self._options)

    def through_hydra(self, overrides: Sequence[str]) -> DictConfig:
        if self._master is not None:
            return self.loader.load_sweep_config(self._master, list(overrides))
        return self.loader.load_configuration(self._config_name, list(overrides), RunMode.RUN)

    def base(self, overrides: Sequence[str]) -> _Base:
        """Raises Malformed where the groups of a point change a setting of the whole command."""
        groups = tuple(filter(self._chooses, overrides))
        if groups not in self._bases:
            self._bases[groups] = self._with_presets(groups) or self._composed(groups)
        return self._bases[groups]

    def _composed(self, groups: Sequence[str]) -> _Base:
        config = self.through_hydra(groups)
        refuse_passed_over(config)
        values = _container(config, resolve=False)
        interpolates = "${" in repr(values) or "???" in repr(values)
        return _Base(values, interpolates, params_of(config), is_ours(config, "launcher"), names_a_folder(config))

    def _with_presets(self, groups: Sequence[str]) -> _Base | None:
        """Where all files are the shipped ones, a further model or device needs no further composition."""
        chosen = dict(override.partition("=")[::2] for override in groups)
        presets = {group: chosen[group] for group in _PRESET_GROUPS if group in chosen}
        if not presets or self._config_name != "config" or own_configs():
            return None
        if not all((CONF / group / f"{option}.yaml").is_file() for group, option in chosen.items()):
            return None
        base = self.base([override for override in groups if key_of(override) not in presets])
        read = {group: read_preset(group, option, NESTED[group]) for group, option in presets.items()}
        return replace(base, values=base.values | read)

    def _chooses(self, override: str) -> bool:
        return self.is_group(override) or override.lstrip("+~").startswith("hydra.")

    def values(self, overrides: Sequence[str]) -> dict[str, Any]:
        """What Hydra composes from these overrides, resolved, without its own `hydra` node."""
        groups = list(filter(self._chooses, overrides))
        plain = [_plain(override) for override in overrides if override not in groups]
        if None in plain:
            return resolved(self.through_hydra(overrides))
        base = self.base(groups)
        values, interpolates = base.values, base.interpolates
        if interpolates and "hydra" in repr(values):
            return resolved(self.through_hydra(overrides))
        for path, value in filter(None, plain):
            if (updated := _with_value(values, path, value)) is None:
                return resolved(self.through_hydra(overrides))
            values = updated
        if not interpolates:
            return values
        config = OmegaConf.create(values)
        if self._master is not None:
            OmegaConf.copy_cache(self._master, config)  # so that ${now:} is the same in every point
        return _container(config, resolve=True)

    def request(self, overrides: Sequence[str], verb: str | None = None, config: DictConfig | None = None) -> Request:
        """`config` is what Hydra has composed from these overrides, where that is at hand."""
        self._refuse_replaced(overrides)
        request = as_request(overrides, self.values(overrides) if config is None else resolved(config), verb)
        if self._config_name == "config":
            return request
        return Request([f"--config-name={self._config_name}", *request.overrides], request.values)

    def _refuse_replaced(self, overrides: Sequence[str]) -> None:
        """Of `roles.critic=llama3-8b` and `roles.critic.layers=2`, Hydra would keep only one."""
        last = {key_of(override): override for override in overrides}
        for key in (key for key in last if "." in key and not key.startswith("hydra") and "@" not in key):
            parts = key.split(".")
            for parent in (".".join(parts[:depth]) for depth in range(1 + self.is_group(parts[0]), len(parts))):
                if parent in last:
                    value = None if last[parent].startswith("~") else parse(last[parent]).value()
                elif parent == "env" or self.is_group(parts[0]):  # no need to compose: these hold keys
                    continue
                else:
                    value = dict(flattened(self.base(overrides).values)).get(parent)
                if isinstance(value, str | int | float) and "${" not in str(value):
                    raise Malformed(
                        f"{parent}={value} and {key} cannot both hold: one would replace the other. "
                        f"Give only one, or give keys alone, as in {parent}.name={value}."
                    )


@functools.lru_cache(maxsize=1)
def _composer(folders: tuple[Path, ...], config_name: str, _edited: int) -> Composer:
    """Kept while the files are unchanged."""
    return Composer(lone_loader(folders), config_name=config_name)


def one_request(argv: Sequence[str], verb: str | None = None) -> tuple[Request, CommandOptions]:
    """For a verb that takes the overrides of one run. The options' `out` is what was given, or None."""
    line, name = parse_argv(argv), verb or "estimate"
    declared = VERBS.get(name) or Verb("", "")
    refuse_several_values(line.overrides, declared.one_value)
    with hydra_errors():
        folders = tuple(config_folders())
        users_files = (path for folder in folders if folder != CONF for path in folder.rglob("*.yaml"))
        composer = _composer(folders, line.config_name, max((p.stat().st_mtime_ns for p in users_files), default=0))
        overrides = list(map(composer.accepted, line.overrides))
        request, base = composer.request(overrides, verb), composer.base(overrides)
        options = CommandOptions.of(composer.values(overrides))
        out = line.out or (composer.through_hydra(overrides).hydra.run.dir if base.names_a_folder else options.out)
    if swept := [key for key in map(key_of, base.params) if key not in map(key_of, overrides)]:
        raise BadInput(
            f"hydra.sweeper.params sweeps {', '.join(swept)}, and `{name}` makes no sweep. "
            "Give each one value, or add ~hydra.sweeper.params."
        )
    if not base.own_launcher and (declared.starts_runs or "hydra/launcher" in map(key_of, overrides)):
        does = "starts its own runs" if declared.starts_runs else "starts no run"
        raise BadInput(f"`{name}` {does}, and takes no hydra/launcher. For a cluster, give launcher=slurm.")
    return request, options.model_copy(update={"out": out})


def options_of(config: DictConfig) -> CommandOptions:
    """Only these keys are resolved: another may refer to one that is swept."""
    return CommandOptions.of({key: _value(config.get(key)) for key in CommandOptions.model_fields})


def resolved(config: DictConfig) -> dict[str, Any]:
    outer = HydraConfig.instance().cfg
    try:
        if "hydra" in config:
            HydraConfig.instance().set_config(config)  # for ${hydra:...}
        return _container(config, resolve=True)
    finally:
        HydraConfig.instance().cfg = outer


def _container(config: DictConfig, *, resolve: bool) -> dict[str, Any]:
    if resolve:
        return {str(key): _value(config[key]) for key in config if key != "hydra"}
    job = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    return {str(key): value for key, value in dict(OmegaConf.to_container(job)).items()}  # type: ignore[arg-type]


def _value(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if OmegaConf.is_config(node) else node


@functools.lru_cache(maxsize=65536)
def _plain(override: str) -> tuple[tuple[str, ...], Any] | None:
    """The path and value of an override that only sets a scalar; None for any other, which is left to Hydra."""
    refuse_several_values([override], ADD_MULTIRUN)
    parsed = parse(override)
    value = parsed.value()
    scalar = not isinstance(value, list | dict) and "${" not in str(value) and value != "???"
    if scalar and parsed.is_force_add() and parsed.package is None:
        return tuple(parsed.key_or_group.split(".")), value
    return None


def _with_value(values: Mapping[str, Any], path: Sequence[str], value: Any) -> dict[str, Any] | None:
    """A copy that shares all that it does not change; None where the path leads through a list or a scalar."""
    key, *rest = path
    if not rest:
        return {**values, key: value}
    inner = values.get(key, {})
    updated = _with_value(inner, rest, value) if isinstance(inner, Mapping) else None
    return None if updated is None else {**values, key: updated}
