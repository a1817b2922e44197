"""Hydra's config loader, with our reading of files and our rules for sweeps.

Any sweeper and launcher composes through it, and a launcher that composes in its jobs takes it along.
"""

from collections.abc import Collection, Sequence
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_search_path import ConfigSearchPath
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from runner.cli.command_options import CommandOptions
from runner.cli.groups import accepted
from runner.cli.overrides import flattened, in_grammar, spelled
from runner.cli.own_yaml import Repository
from runner.core.errors import Malformed
from runner.core.overrides import key_of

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
        """`hydra.sweeper.params` is read as the command's words are, and makes the command a sweep."""
        config = super().load_configuration(config_name, overrides, run_mode, from_shell, validate_sweep_overrides)
        if params := _flat(config, _PARAMS):
            words = [self._param(key.removeprefix(f"{_PARAMS}."), value) for key, value in params.items()]
            with open_dict(config.hydra.sweeper):
                config.hydra.sweeper.params = dict(word.partition("=")[::2] for word in words)
            if config.hydra.mode is None and set(map(key_of, words)) - set(map(key_of, overrides)):
                config.hydra.mode = RunMode.MULTIRUN
        return config

    def _param(self, key: str, value: Any) -> str:
        word = f"{key}={value if isinstance(value, str) else spelled(value)}"
        if key == _PARAMS:
            raise Malformed(f"{word[:80]} must hold keys and their values, such as `tp: 1,2`.")
        if CommandOptions.owns(word) or key_of(word).startswith(("hydra.", "hydra/")):
            raise Malformed(f"{_PARAMS} has {key}, which is a setting of the whole command. Move it out of params.")
        return word if "${" in word else accepted(in_grammar(word), self.get_group_options)

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        """Hydra composes the command's own config without the swept groups, and would drop what they set for it."""
        config = super().load_sweep_config(master_config, sweep_overrides)
        ours, theirs = config.hydra.runtime.choices, master_config.hydra.runtime.choices
        if swept := [word for word in sweep_overrides if ours.get(key_of(word)) != theirs.get(key_of(word))]:
            typed = [*sweep_overrides, *OmegaConf.to_container(master_config.hydra.overrides.task)]  # type: ignore[misc]
            _refuse_other_settings(config, master_config, swept, {key_of(word) for word in typed})
        return config


def params_of(config: DictConfig) -> list[str]:
    """The words of `hydra.sweeper.params`."""
    return [f"{key.removeprefix(f'{_PARAMS}.')}={value}" for key, value in _flat(config, _PARAMS).items()]


def is_ours(config: DictConfig, plugin: str) -> bool:
    """`plugin` is sweeper or launcher."""
    return str(OmegaConf.select(config, f"hydra.{plugin}._target_")).startswith("hydra_plugins.meshrunner.")


def _refuse_other_settings(point: DictConfig, master: DictConfig, swept: Sequence[str], typed: Collection[str]) -> None:
    files = " ".join(word.lstrip("+") for word in swept)
    for setting in _OF_THE_COMMAND:
        own, common = _flat(point, setting), _flat(master, setting)
        for key in sorted(key for key in {*own, *common} if own.get(key) != common.get(key)):
            if key.startswith(f"{_PARAMS}."):
                if is_ours(master, "sweeper") or key_of(key.removeprefix(f"{_PARAMS}.")) in typed:
                    continue
                raise Malformed(
                    f"{files} has {_PARAMS} of its own, which this sweeper would drop. "
                    "Leave hydra/sweeper out, or run one command for each file."
                )
            if not any(key == one or key.startswith(f"{one}.") for one in typed):
                raise Malformed(
                    f"{files} changes {setting}, a setting of the whole command, which cannot be swept. "
                    "Move it from the file to the command, or run one command for each file."
                )


def _flat(config: DictConfig, key: str) -> dict[str, Any]:
    """What is set at or under a key, with no interpolation resolved."""
    parent, _, name = key.rpartition(".")
    holder = OmegaConf.select(config, parent) if parent else config
    if not isinstance(holder, DictConfig) or name not in holder.keys():  # noqa: SIM118  (`in` alone resolves)
        return {}
    given: Any = OmegaConf.to_container(OmegaConf.masked_copy(holder, name))
    return {} if given[name] is None else dict(flattened({key: given[name]}))
