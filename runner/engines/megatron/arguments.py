"""Megatron's arguments, from a command line or a log, and what arguments.toml declares of each."""

import fnmatch
import functools
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

Flags = dict[str, str | int | float | bool | list[str] | None]
"""True is a switch, and None or False a flag that is left out."""
OFF = frozenset(("none", "false", "0"))
_WITHOUT_THE_KERNEL = OFF | {"local", "unfused"}
_PUNCTUATION = re.compile(r"[\s\[\](),'\"]+")
_CLASS_OR_FRACTION = re.compile(r"^(?:attnbackend|positionembeddingtype|fp[48]recipe)\.|(?<=\d)\.0+$")
_NEGATION = re.compile(r"(?:no|disable)_(.+)")


@dataclass(frozen=True)
class Declared:
    """With no field set, the argument is harmless."""

    key: str | None = None
    """The one that stands for it."""
    switch: bool = False
    """Whether that key is a kernel's switch."""
    recipe: str | None = None
    """The key that a log's value is read into, where the flag may still be given to a run that has that key off."""
    only_in_logs: bool = False
    plain: frozenset[str] | None = None
    """The values that the estimator knows, if it does not know all."""
    falsifies: str | None = None
    """The key that any other value makes untrue."""
    only_with: str | None = None


class Arguments(dict[str, str]):
    """Each value in one spelling, however it was printed or typed."""

    def __init__(self, values: Mapping[str, str]) -> None:
        super().__init__({name: spelling(value) for name, value in values.items()})
        self.printed = values

    def is_set(self, *names: str) -> bool:
        return any(self.get(name, "none") not in OFF for name in names)

    def count(self, *names: str) -> int:
        """The first of them that is a positive number, or else 0."""
        return next((int(self[name]) for name in names if re.fullmatch(r"[1-9]\d{0,17}", self.get(name, ""))), 0)


class Flag(NamedTuple):
    argv: tuple[str, ...]
    """As they were typed, with the flag's values."""
    name: str
    value: str

    @property
    def option(self) -> str:
        return self.argv[0].partition("=")[0]

    @property
    def words(self) -> list[str]:
        """Its values, as they were typed."""
        return [*self.argv[0].split("=", 1)[1:], *self.argv[1:]]


def spelling(value: str) -> str:
    """A list is its items, with spaces between."""
    items = _PUNCTUATION.split(value.lower().replace("torch.float32", "fp32"))
    return " ".join(_CLASS_OR_FRACTION.sub("", item) for item in items if item) or "none"


def switches_on(value: str) -> bool:
    return value not in _WITHOUT_THE_KERNEL


def parse_flags(argv: Sequence[str]) -> dict[str, Flag]:
    """By argument. As in argparse, the last of a repeated flag counts. Megatron takes no abbreviation."""
    return {flag.name: flag for flag in split_flags(argv)}


def split_flags(argv: Sequence[str]) -> list[Flag]:
    groups: list[list[str]] = []
    for word in argv:
        if word.startswith("--") or not groups:
            groups.append([])
        groups[-1].append(word)
    return [*map(_flag, groups)]


def _flag(argv: Sequence[str]) -> Flag:
    option, *values = *argv[0].split("=", 1), *argv[1:]
    name, _, value = _tables()["flags"].get(option, "").partition("=")
    if not name:
        name = option.removeprefix("--").replace("-", "_").lower()
        if not declared(name) and (negated := _NEGATION.fullmatch(name)):
            name, value = negated[1], "false"
    return Flag(tuple(argv), name, spelling(" ".join(values)) if values else value or "true")


def declared(name: str) -> Declared | None:
    """None for an argument that we do not know."""
    by_name, patterns = _declarations()
    return by_name.get(name) or next((entry for pattern, entry in patterns if pattern.match(name)), None)


def needs_a_gpu(flag: Flag) -> bool:
    return _listed(flag.name, names := _tables()["untraced"]["of_gpus"]) or _listed(f"{flag.name}={flag.value}", names)


def is_outside_steps(flag: Flag) -> bool:
    """Whether it only concerns a job's data, checkpoints or logs."""
    tables = _tables()
    return any(_listed(flag.name, tables["harmless"][group]) for group in tables["untraced"]["harmless"].split())


def in_scripts(kind: str, name: str) -> bool:
    """Whether the argument is of that kind under [scripts]."""
    return _listed(name, _tables()["scripts"][kind])


def _listed(name: str, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())


def arguments_of_switches() -> dict[str, list[str]]:
    return {key: names.split() for key, names in _tables()["switches"].items()}


@functools.cache
def _tables() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


@functools.cache
def _declarations() -> tuple[dict[str, Declared], list[tuple[re.Pattern[str], Declared]]]:
    tables = _tables()
    by_name: dict[str, Declared] = {}

    def declare(names: str, **facts: Any) -> None:
        by_name.update({name: replace(by_name.get(name, Declared()), **facts) for name in names.split()})

    for names in tables["harmless"].values():
        declare(names)
    for names in tables["of_logs"].values():
        declare(names, only_in_logs=True)
    for key, names in (tables["keys"] | tables["switches"]).items():
        declare(names, key=key, switch=key in tables["switches"])
    for key, names in tables["recipes"].items():
        declare(names, recipe=key)
    for key, names in tables["off"].items():
        declare(names, plain=OFF, falsifies=None if key == "other" else key)
    for key, group in tables["plain"].items():
        for name, values in group.items():
            declare(name, plain=frozenset(values.split()), falsifies=None if key == "other" else key)
    for condition, names in tables["only_with"].items():
        declare(names, only_with=condition)
    return by_name, [(re.compile(fnmatch.translate(name)), entry) for name, entry in by_name.items() if "*" in name]
