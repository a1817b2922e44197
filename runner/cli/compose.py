"""Composes configs: through Hydra once for each choice of groups, with plain values laid over that."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.cli.command_options import CommandOptions
from runner.cli.groups import accepted, group_of
from runner.cli.keys import chosen_of, kind_at, kind_of_plugin, refuse_keys_of_other_verbs
from runner.cli.loader import Loader, is_ours, params_of
from runner.cli.overrides import as_recorded, parse, split
from runner.core.errors import BadInput, Malformed
from runner.core.overrides import key_of
from runner.core.paths import CONF, config_folders
from runner.core.spec import RunSpec
from runner.resolve.request import Request


@contextlib.contextmanager
def hydra_errors() -> Iterator[None]:
    """Hydra's errors, and those of the YAML files, come out as bad input."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        cause = error.__cause__ or error
        told = "\n".join(dict.fromkeys(filter(None, (str(error), str(cause))))).partition("Config search path")[0]
        raise Malformed("\n".join(line for line in told.splitlines()[:6] if line.strip())) from None
    except RecursionError:
        raise Malformed("A YAML file or a value nests too deeply. Check your own config files.") from None


def _search_path(folders: Sequence[Path]) -> ConfigSearchPath:
    search_path = create_config_search_path(f"file://{folders[0]}")
    for folder in reversed(folders[1:]):
        search_path.append("meshrunner", f"file://{folder}", anchor=SearchPathQuery(provider="main"))
    return search_path


@contextlib.contextmanager
def hydra_app() -> Iterator[Hydra]:
    """Hydra over our config folders."""
    version.setbase("1.3")
    try:
        with hydra_errors():
            app = Hydra("meshrunner", Loader(_search_path(config_folders())))
            GlobalHydra.instance().initialize(app)
            yield app
    finally:
        GlobalHydra.instance().clear()


@dataclass(frozen=True)
class _Base:
    """What one choice of groups composes."""

    values: dict[str, Any]
    interpolates: bool
    params: list[str]
    own_launcher: bool


@dataclass(frozen=True)
class _Known:
    """What a loader has been asked. The command, the sweeper and the launcher each have a Composer, and share this."""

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
        if group not in self._known.options:
            self._known.options[group] = [] if "." in group else self.loader.get_group_options(group)
        return self._known.options[group]

    def is_group(self, word: str) -> bool:
        return bool(self._options(group_of(word)))

    def accepted(self, word: str) -> str:
        """The word as Hydra takes it: with `++` before a key, or with a group's options by their own names."""
        return accepted(word, self._options)

    def through_hydra(self, overrides: Sequence[str]) -> DictConfig:
        if self._master is not None:
            return self.loader.load_sweep_config(self._master, list(overrides))
        return self.loader.load_configuration(self._config_name, list(overrides), RunMode.RUN)

    def base(self, overrides: Sequence[str]) -> _Base:
        """Raises Malformed where the groups of a point change a setting of the whole command."""
        groups = tuple(filter(self._chooses, overrides))
        if groups not in self._bases:
            config = self.through_hydra(groups)
            values = _container(config, resolve=False)
            interpolates = "${" in repr(values) or "???" in repr(values)
            self._bases[groups] = _Base(values, interpolates, params_of(config), is_ours(config, "launcher"))
        return self._bases[groups]

    def _chooses(self, word: str) -> bool:
        return self.is_group(word) or word.lstrip("+~").startswith("hydra.")

    def values(self, overrides: Sequence[str]) -> dict[str, Any]:
        """What Hydra composes from these overrides, resolved, without its own `hydra` node."""
        groups = list(filter(self._chooses, overrides))
        plain = [_plain(word) for word in overrides if word not in groups]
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

    def request(self, overrides: Sequence[str]) -> Request:
        return as_request(overrides, self.values(overrides))


@functools.lru_cache(maxsize=1)
def _composer(folders: tuple[Path, ...], config_name: str, _edited: int) -> Composer:
    """Kept while the files are unchanged. It leaves Hydra's global instance alone, as the caller may be a Hydra app."""
    if version.getbase() is version._UNSPECIFIED_:
        version.setbase("1.3")
    setup_globals()
    if "name" not in JobRuntime().conf:
        JobRuntime().set("name", "meshrunner")
    return Composer(Loader(_search_path(folders)), config_name=config_name)


def one_request(words: Sequence[str], verb: str | None = None) -> tuple[Request, CommandOptions]:
    """For a verb that takes the overrides of one run. The controls' `out` is what was given, or None."""
    typed = split(words)
    with hydra_errors():
        folders = tuple(config_folders())
        edited = max(
            (path.stat().st_mtime_ns for own in folders if own != CONF for path in own.rglob("*.yaml")), default=0
        )
        composer = _composer(folders, typed.config_name, edited)
        overrides = [composer.accepted(word) for word in typed.overrides]
        values, base = composer.values(overrides), composer.base(overrides)
    if swept := [key_of(word) for word in base.params if key_of(word) not in map(key_of, overrides)]:
        raise BadInput(
            f"hydra.sweeper.params sweeps {', '.join(swept)}, and `{verb or 'estimate'}` makes no sweep. "
            "Give each one value, or add ~hydra.sweeper.params."
        )
    if verb in ("tune", "profile") and not base.own_launcher:
        raise BadInput(
            f"`{verb}` starts its own runs, and takes no hydra/launcher. For a cluster, give launcher=slurm."
        )
    controls = CommandOptions.of(values)
    return as_request(overrides, values, verb), controls.model_copy(update={"out": typed.out or controls.out})


def as_request(overrides: Sequence[str], values: Mapping[str, Any], verb: str | None = None) -> Request:
    """A composed config without what concerns only Hydra or the command as a whole, and with one spelling a value."""
    for group in ("arch", "engine", "launcher", "hardware"):
        if not isinstance(values.get(group), Mapping):
            raise Malformed(f"No {group} is chosen. Give {group}=NAME; --help lists the names.")
    rest = {key: value for key, value in values.items() if key not in CommandOptions.model_fields}
    if isinstance(rest.get("parallelism"), Mapping):  # its file has no `@package` line
        layout = rest.pop("parallelism")
        rest |= {key: value for key, value in layout.items() if rest.get(key) is None}
    if not RunSpec.model_fields.keys() >= rest.keys():
        refuse_keys_of_other_verbs(rest, verb)
    chosen = chosen_of({group: rest[group].get("name") for group in ("engine", "launcher")})
    rest = kind_at(()).read(rest) | {group: kind_of_plugin(group, name).read(rest[group]) for group, name in chosen}
    own = [
        word for word in overrides if not CommandOptions.owns(word) and not word.removeprefix("++").startswith("hydra")
    ]
    return Request([as_recorded(word, chosen) for word in own], rest)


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
    own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    return {str(key): value for key, value in dict(OmegaConf.to_container(own)).items()}  # type: ignore[arg-type]


def _value(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if OmegaConf.is_config(node) else node


@functools.lru_cache(maxsize=65536)
def _plain(word: str) -> tuple[tuple[str, ...], Any] | None:
    """The path and value of a word that only sets a scalar; None for any other, which is left to Hydra."""
    override = parse(word)
    if override.is_sweep_override():
        raise BadInput(
            f"{word.lstrip('+')} has several values, which makes a sweep. Add -m, or quote them as one value."
        )
    value = override.value()
    scalar = not isinstance(value, list | dict) and "${" not in str(value) and value != "???"
    if scalar and override.is_force_add() and override.package is None:
        return tuple(override.key_or_group.split(".")), value
    return None


def _with_value(values: Mapping[str, Any], path: Sequence[str], value: Any) -> dict[str, Any] | None:
    """A copy that shares all that it does not change; None where the path leads through a list or a scalar."""
    key, *rest = path
    if not rest:
        return {**values, key: value}
    inner = values.get(key, {})
    updated = _with_value(inner, rest, value) if isinstance(inner, Mapping) else None
    return None if updated is None else {**values, key: updated}
