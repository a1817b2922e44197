"""Has Hydra read config files with our own YAML reader. Another Hydra app in the same process keeps Hydra's."""

import contextlib
import functools
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from runner.cli.groups import option_named
from runner.cli.hydra_private import ConfigRepository, FileConfigSource, header_of, option_file
from runner.cli.keys import chosen_of, kind_at, unset_keys, unset_switches
from runner.core.errors import BadInput, Malformed
from runner.core.kinds import TEXT, KeyPath, Kind
from runner.core.paths import CONF, group_options
from runner.core.presets import merged
from runner.core.user_files import read_at_most
from runner.core.yaml_files import read_yaml

LARGEST_CONFIG_BYTES = 2**24


class Repository(ConfigRepository):
    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        self.sources = [
            _Files(source.provider, source.path) if source.scheme() == "file" else source for source in self.sources
        ]


class _Files(FileConfigSource):
    def load_config(self, config_path: str) -> ConfigResult:
        name = Path(option_file(config_path))
        path = Path(f"{self.path}/{name}")
        header, values = _read(read_at_most(path, LARGEST_CONFIG_BYTES, limit_of="a config"), path, name)
        if isinstance(values, dict) and isinstance(values.get("defaults"), list):
            values = values | {"defaults": list(map(_by_own_name, values["defaults"]))}
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", OmegaConf.create(values), dict(header))


@functools.lru_cache(maxsize=256)
def _read(content: bytes, path: Path, name: Path) -> tuple[dict[str, str | None], Any]:
    """A file's header and values. Hydra asks again for each composition. `name` is the path within its folder."""
    try:
        header = header_of(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise Malformed(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None
    except ValueError as error:
        raise Malformed(f"{path} has a header that is not as in `# @package _global_`: {error}.") from None
    if name.parent.name == "parallelism" and header["package"] is None:  # its keys are top-level ones
        header["package"] = "_global_"
    package = name.parent.parts if header["package"] in (None, "_group_") else str(header["package"]).split(".")
    under = tuple(part for part in package if part not in ("_global_", "/"))
    chosen = chosen_of({name.parent.name: name.stem})

    def kind(keys: KeyPath) -> Kind:
        return TEXT if keys[:1] == ("defaults",) else kind_at((*under, *keys), chosen)

    if not isinstance(values := read_yaml(content, path, kind), dict | list | None):
        raise Malformed(f"{path} must hold keys and values, such as `tp: 2`.")
    if path == CONF / "config.yaml" and isinstance(values, dict):
        values = merged(unset_keys(), values)
    elif under == ("engine",) and chosen and isinstance(values, dict) and "defaults" not in values:
        values = values | merged(unset_switches(name.stem), values)  # the file's own keys come first
    return header, {} if values is None else values


def _by_own_name(default: Any) -> Any:
    """Such as `override /hardware: H100` in a defaults list. Hydra itself refuses an option that does not exist."""
    if isinstance(default, dict) and len(default) == 1:
        ((key, option),) = default.items()
        if (group := key.rpartition(" ")[2].lstrip("/")) in ("hardware", "precision") and isinstance(option, str):
            with contextlib.suppress(BadInput):
                return {key: option_named(group, option, group_options(group))}
    return default
