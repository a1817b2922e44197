"""Reads one option of a config group, such as an `arch`, as Hydra composes it but without starting Hydra."""

import copy
import functools
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from runner.core.errors import Malformed, suggest
from runner.core.kinds import FREE, TEXT, KeyPath, Kind, kind_of_records
from runner.core.paths import CONF, config_folders, group_options
from runner.core.record import Record
from runner.core.spelling import one_of
from runner.core.user_files import read_at_most
from runner.core.yaml_files import read_yaml

LARGEST_PRESET_BYTES = 2**16
_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?(?:[ \t]*(?:#[ \t]*@(?!package).*)?\r?\n)*+[ \t]*#[ \t]*@package[ \t]+(\S+)")


def read_preset(group: str, name: str, record: type[Record] | None = None) -> dict[str, Any]:
    """The keys of `group=name`, from the user's folders or ours, merged with those that its `defaults` list names.

    `record` is what will validate them. Its fields decide how a value with no quotes is read, such as `name: 1.10`.
    """
    if not (option := one_of(name, options := group_options(group))):
        raise Malformed(f"{group}={name[:80]} is not a preset. {suggest(name[:80], options)}")
    return _composed(PurePosixPath(group, f"{option}.yaml"), group, record, ())


def read_preset_file(path: Path, group: str, record: type[Record] | None = None) -> dict[str, Any]:
    """The same for a file that lies anywhere. Its `defaults` list names presets of the group."""
    return _merged_with_defaults(path, PurePosixPath(group), group, record, ())


@functools.cache
def default_option(group: str) -> str:
    """The option that conf/config.yaml chooses."""
    path = CONF / "config.yaml"
    defaults = read_yaml(path.read_bytes(), path, lambda _: TEXT)["defaults"]
    return next(str(default[group]) for default in defaults if isinstance(default, dict) and group in default)


def _composed(name: PurePosixPath, group: str, record: type[Record] | None, chain: tuple[Path, ...]) -> dict[str, Any]:
    path = next((folder / name for folder in config_folders() if (folder / name).is_file()), None)
    if path is None or path in chain:
        raise Malformed(f"{chain[-1].name} builds on {name.stem[:80]}, which is not a preset or builds on it in turn.")
    return _merged_with_defaults(path, name.parent, group, record, chain)


def _merged_with_defaults(
    path: Path, folder: PurePosixPath, group: str, record: type[Record] | None, chain: tuple[Path, ...]
) -> dict[str, Any]:
    defaults, values = _parsed(read_at_most(path, LARGEST_PRESET_BYTES, limit_of="a preset"), path, group, record)
    composed: dict[str, Any] = {}
    for default in defaults if "_self_" in defaults else (*defaults, "_self_"):
        if default == "_self_":
            composed = merged(composed, values)
            continue
        base, _, package = default.partition("@")
        if package != "_here_" and (package or "/" in base):
            raise Malformed(f"{path} puts {default[:80]} under another key. Write {base[:80]}@_here_.")
        name = PurePosixPath((folder / f"{base.removesuffix('.yaml')}.yaml").as_posix().lstrip("/"))
        composed = merged(composed, _composed(name, group, record, (*chain, path)))
    return composed


@functools.lru_cache(maxsize=256)
def _parsed(content: bytes, path: Path, group: str, record: type[Record] | None) -> tuple[tuple[str, ...], Any]:
    """A file's `defaults` list, and its own keys of the group."""
    package = header[1].decode(errors="replace") if (header := _HEADER.match(content)) else "_group_"
    if package not in ("_group_", "_global_", group):
        raise Malformed(f"{path} has `@package {package[:80]}`, so it sets no key of {group}. Take that line out.")
    depth = int(package == "_global_")

    def kind_at(keys: KeyPath) -> Kind:
        return TEXT if keys[:1] == ("defaults",) else kind_of_records(record).at(keys[depth:]) if record else FREE

    values = read_yaml(content, path, kind_at) or {}
    defaults = (values.pop("defaults", None) or []) if isinstance(values, dict) else []
    if not isinstance(defaults, list) or not all(isinstance(default, str) for default in defaults):
        raise Malformed(f"The `defaults` of {path} must list other {group} presets, as in [NAME, _self_].")
    if depth and isinstance(values, dict):
        for key in sorted(values.keys() - {group}):
            raise Malformed(f"{path} also sets {key[:80]}, and only its {group} is wanted here. Move that key out.")
        values = values.get(group, {})
    if not isinstance(values, dict):
        raise Malformed(f"{path} must hold keys and values, as the files of conf/{group} do.")
    if "${" in repr(values):
        raise Malformed(f"{path} has a ${{...}}, which is resolved only in a command's own groups. Write the value.")
    return tuple(defaults), values


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings merge key by key, and all else is replaced."""
    values = dict(base)
    for key, value in over.items():
        both_mappings = isinstance(value, dict) and isinstance(values.get(key), dict)
        values[key] = merged(values[key], value) if both_mappings else copy.deepcopy(value)
    return values
