"""Hydra's config loader, with our reading of files and our rules for sweeps.

Any sweeper and launcher composes through it, and a launcher that composes in its jobs takes it along.
"""

from collections.abc import Collection, Sequence
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from runner.cli.command_options import CommandOptions
from runner.cli.groups import accepted
from runner.cli.hydra_private import ConfigLoaderImpl
from runner.cli.keys import PLUGIN_GROUPS, kind_at
from runner.cli.overrides import flattened, format_for_hydra, in_grammar
from runner.cli.own_yaml import Repository
from runner.core.errors import Malformed
from runner.core.overrides import by_key, key_of
from runner.core.plugins import registered

_PARAMS = "hydra.sweeper.params"
_OF_THE_COMMAND = (
    *CommandOptions.model_fields,
    "hydra.launcher",
    "hydra.sweeper",
    "hydra.sweep.dir",
    "hydra.callbacks",
)


class Loader(ConfigLoaderImpl):
    def __init__(self, config_search_path: ConfigSearchPath) -> None:
        super().__init__(config_search_path)
        self.repository = Repository(config_search_path)

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        """`hydra.sweeper.params` is read as the command's overrides are, and makes the command a sweep."""
        config = super().load_configuration(config_name, overrides, run_mode, from_shell, validate_sweep_overrides)
        _keep_chosen_options(config, overrides)
        if params := set_under(config, _PARAMS):
            swept = [self._param(key.removeprefix(f"{_PARAMS}."), value) for key, value in params.items()]
            with open_dict(config.hydra.sweeper):
                config.hydra.sweeper.params = dict(override.partition("=")[::2] for override in swept)
            if config.hydra.mode is None and set(map(key_of, swept)) - set(map(key_of, overrides)):
                config.hydra.mode = RunMode.MULTIRUN
        return config

    def _param(self, key: str, value: Any) -> str:
        override = f"{key}={value if isinstance(value, str) else format_for_hydra(value)}"
        if key == _PARAMS:
            raise Malformed(f"{override[:80]} must hold keys and their values, such as `tp: 1,2`.")
        if CommandOptions.owns(override) or key_of(override).startswith(("hydra.", "hydra/")):
            raise Malformed(f"{_PARAMS} has {key}, which is a setting of the whole command. Move it out of params.")
        return override if "${" in override else accepted(in_grammar(override), self.get_group_options)

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        """Hydra composes the command's own config without the swept groups, and would drop what they set for it."""
        config = super().load_sweep_config(master_config, sweep_overrides)
        ours, theirs = config.hydra.runtime.choices, master_config.hydra.runtime.choices
        if swept := [
            override for override in sweep_overrides if ours.get(key_of(override)) != theirs.get(key_of(override))
        ]:
            explicit = [*sweep_overrides, *OmegaConf.to_container(master_config.hydra.overrides.task)]  # type: ignore[misc]
            _refuse_other_settings(config, master_config, swept, {key_of(override) for override in explicit})
        return config


def params_of(config: DictConfig) -> list[str]:
    """The overrides of `hydra.sweeper.params`."""
    return [f"{key.removeprefix(f'{_PARAMS}.')}={value}" for key, value in set_under(config, _PARAMS).items()]


def is_ours(config: DictConfig, plugin: str) -> bool:
    """`plugin` is sweeper or launcher."""
    return str(OmegaConf.select(config, f"hydra.{plugin}._target_")).startswith("hydra_plugins.meshrunner.")


def _keep_chosen_options(config: DictConfig, overrides: Sequence[str]) -> None:
    """`precision=fp32` chooses a file, and Hydra would let the `precision: fp16` of a later file win over it."""
    given = by_key(override for override in overrides if not override.startswith("~"))
    for group, option in given.items():
        if config.hydra.runtime.choices.get(group) != option or f"{group}.name" in given:
            continue
        if names := kind_at([group]).names:
            if option in (*names, "auto"):
                OmegaConf.update(config, group, None if option == "auto" else option, force_add=True)
        elif option in (registered(group) if group in PLUGIN_GROUPS else kind_at([group, "name"]).names):
            for name in {*set_under(config, f"{group}.name").values()} - {option}:
                raise Malformed(
                    f"{group}={option} is given, and a config file sets {group}.name={name}. "
                    f"In the file, write `defaults: [{{override /{group}: {name}}}]`, which gives way to the command."
                )


def _refuse_other_settings(
    point: DictConfig, master: DictConfig, swept: Sequence[str], explicit_keys: Collection[str]
) -> None:
    files = " ".join(override.lstrip("+") for override in swept)
    for setting in _OF_THE_COMMAND:
        of_point, common = set_under(point, setting), set_under(master, setting)
        for key in sorted(key for key in {*of_point, *common} if of_point.get(key) != common.get(key)):
            if key.startswith(f"{_PARAMS}."):
                if is_ours(master, "sweeper") or key_of(key.removeprefix(f"{_PARAMS}.")) in explicit_keys:
                    continue
                raise Malformed(
                    f"{files} has {_PARAMS} of its own, which this sweeper would drop. "
                    "Leave hydra/sweeper out, or run one command for each file."
                )
            if not any(key == given or key.startswith(f"{given}.") for given in explicit_keys):
                raise Malformed(
                    f"{files} changes {setting}, a setting of the whole command, which cannot be swept. "
                    "Move it from the file to the command, or run one command for each file."
                )


def set_under(config: DictConfig, key: str) -> dict[str, Any]:
    """What is set at or under a key, with no interpolation resolved."""
    parent, _, name = key.rpartition(".")
    holder = OmegaConf.select(config, parent) if parent else config
    if not isinstance(holder, DictConfig) or name not in holder.keys():  # noqa: SIM118  (`in` alone resolves)
        return {}
    given: Any = OmegaConf.to_container(OmegaConf.masked_copy(holder, name))
    return {} if given[name] is None else dict(flattened({key: given[name]}))
