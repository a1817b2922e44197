"""Starts Hydra over our config folders."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml
from hydra import version
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from runner.cli.hydra_private import Hydra, create_config_search_path, has_version_base
from runner.cli.loader import Loader
from runner.core.errors import Malformed
from runner.core.paths import config_folders


@contextlib.contextmanager
def hydra_errors() -> Iterator[None]:
    """Hydra's errors, and those of the YAML files, come out as bad input."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        cause = error.__cause__ or error
        message = "\n".join(dict.fromkeys(filter(None, (str(error), str(cause))))).partition("Config search path")[0]
        raise Malformed("\n".join(line for line in message.splitlines()[:6] if line.strip())) from None
    except RecursionError:
        raise Malformed("A YAML file or a value nests too deeply. Check your own config files.") from None


def _search_path(folders: Sequence[Path]) -> ConfigSearchPath:
    search_path = create_config_search_path(f"file://{folders[0]}")
    for folder in reversed(folders[1:]):
        search_path.append("meshrunner", f"file://{folder}", anchor=SearchPathQuery(provider="main"))
    return search_path


@contextlib.contextmanager
def hydra_app() -> Iterator[Hydra]:
    version.setbase("1.3")
    try:
        with hydra_errors():
            app = Hydra("meshrunner", Loader(_search_path(config_folders())))
            GlobalHydra.instance().initialize(app)
            yield app
    finally:
        GlobalHydra.instance().clear()


def lone_loader(folders: Sequence[Path]) -> Loader:
    """It leaves Hydra's global instance alone, as the caller may be a Hydra app."""
    if not has_version_base():
        version.setbase("1.3")
    setup_globals()
    if "name" not in JobRuntime().conf:
        JobRuntime().set("name", "meshrunner")
    return Loader(_search_path(folders))
