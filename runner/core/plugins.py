"""Engines and launchers, ours and third parties', found through entry points."""

import functools
import importlib.util
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from runner.core.errors import Malformed, suggest


@functools.cache
def _all_entry_points() -> Any:
    """Once for all groups, since it reads a file of every installed package."""
    return entry_points()


@functools.cache
def registered(kind: str) -> dict[str, EntryPoint]:
    """`kind` is engine or launcher."""
    return {point.name: point for point in _all_entry_points().select(group=f"meshrunner.{kind}s")}


def load_plugin(kind: str, name: str) -> Any:
    known = registered(kind)
    if not isinstance(name, str) or name not in known:
        raise Malformed(f"No installed package provides {kind}={name}. {suggest(str(name), known)}")
    return _load(kind, known[name])


@functools.cache
def _load(kind: str, point: EntryPoint) -> Any:
    try:
        return point.load()
    except (ImportError, AttributeError) as error:
        raise Malformed(f"{kind}={point.name} is installed, but {point.value} does not load: {error}") from None


@functools.cache
def plugin_config_folders() -> list[Path]:
    """A plugin keeps its YAML files in `conf/`, inside its top-level package."""
    packages = {
        point.module.partition(".")[0] for kind in ("engine", "launcher") for point in registered(kind).values()
    }
    specs = (importlib.util.find_spec(package) for package in sorted(packages - {"runner"}))
    folders = (Path(place) / "conf" for spec in specs if spec for place in spec.submodule_search_locations or ())
    return [folder for folder in folders if folder.is_dir()]
