"""Where configs are looked for, and where caches go. Workers import this, so it needs the standard library alone."""

import os
from pathlib import Path

from runner.core.plugins import plugin_config_folders

PACKAGE = Path(__file__).resolve().parents[1]
CHECKOUT = PACKAGE.parent
CONF = CHECKOUT / "conf" if (CHECKOUT / "conf" / "parallelism").is_dir() else PACKAGE / "conf"
CONF_VARIABLE = "MESHRUNNER_CONF"
GROUPS = ("arch", "parallelism", "precision", "engine", "launcher", "workload", "hardware", "tracking")
"""The config groups of conf/config.yaml."""


def config_folders() -> list[Path]:
    """The user's own folders, then the shipped one, then the plugins'. The first that has an option wins."""
    return [*_own_folders(), CONF, *plugin_config_folders()]


def own_configs() -> str:
    """The value of MESHRUNNER_CONF with which a later command finds the same files, from any folder."""
    return os.pathsep.join(dict.fromkeys(map(str, _own_folders())))


def _own_folders() -> list[Path]:
    named = os.environ.get(CONF_VARIABLE, "").split(os.pathsep)
    return [Path(folder).expanduser().absolute() for folder in named if folder]


def group_options(group: str) -> list[str]:
    return sorted({path.stem for folder in config_folders() for path in (folder / group).glob("*.yaml")})


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
