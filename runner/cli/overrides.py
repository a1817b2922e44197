"""Reads a command's words, and puts them in the form that Hydra's grammar takes."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from runner.cli.as_typed import as_typed, written_out
from runner.cli.keys import Chosen, chosen_of, kind_at
from runner.core.errors import Malformed, suggest
from runner.core.overrides import key_of
from runner.core.paths import CONF_VARIABLE

MOST_WORDS = 1000
LONGEST_WORD = 100_000
DEEPEST_NESTING = 20
_KEY = re.compile(r"(\+{0,2}|~)[\w./@-]+")
_PLAIN = re.compile(r"\+{0,2}[\w./]+=[\w.,/-]+", re.ASCII)
_STRUCTURE = re.compile(r"""[\['"]|\{(?![\w.]+\})""")  # but `{python} train.py` is text
_SWEEP_FUNCTION = re.compile(r"(range|choice|glob|interval|sort|shuffle|tag|int|float|str|bool)\(")
_ONE_WORD = re.compile(r"[\w./+-]+", re.ASCII)
_QUOTED_WORD = re.compile(r"'([\w.+-]+)'", re.ASCII)
_VALUE_FLAGS = {"--config-dir": "dir", "-cd": "dir", "--config-name": "name", "-cn": "name"}


@dataclass
class Words:
    overrides: list[str] = field(default_factory=list)
    out: str | None = None
    multirun: bool = False
    config_name: str = "config"


def split(words: Sequence[str]) -> Words:
    """Takes the flags and `out=` off. `--config-dir` joins the user's config folders, for child processes too."""
    if len(words) > MOST_WORDS or any(len(word) > LONGEST_WORD for word in words):
        raise Malformed(f"A command takes at most {MOST_WORDS} words of {LONGEST_WORD} characters. Use points=FILE.")
    found, rest = Words(), iter(words)
    chosen = chosen_of(dict(word.partition("=")[::2] for word in words))
    for word in rest:
        key, has_value, value = word.partition("=")
        if word in ("-m", "--multirun"):
            found.multirun = True
        elif key in _VALUE_FLAGS:
            if not (value := value if has_value else next(rest, "")):
                raise Malformed(f"{key} needs a value.")
            if _VALUE_FLAGS[key] == "name":
                found.config_name = value
            elif Path(value).is_dir():
                os.environ[CONF_VARIABLE] = os.pathsep.join(
                    [str(Path(value).absolute()), os.environ.get(CONF_VARIABLE, "")]
                )
            else:
                raise Malformed(f"{key} {value} is not a folder.")
        elif word.startswith("-"):
            flags = suggest(key, ["--multirun", "--help", "--cfg", *_VALUE_FLAGS])
            raise Malformed(f"{word[:80]} is not a flag. Settings are written key=value. {flags}")
        elif not _KEY.fullmatch(key) or not (has_value or key.startswith("~")):
            raise Malformed(
                f"'{word[:80]}' is not a setting. Write key=value, with no spaces round the = or after a comma."
            )
        elif key.lstrip("+") in ("out", "hydra.run.dir", "hydra.sweep.dir") and (
            key.endswith("out") or "${" not in value
        ):
            if not value:
                raise Malformed("out= needs a folder.")
            found.out = value
        else:
            found.overrides.append(in_grammar(word, chosen))
    return found


def in_grammar(word: str, chosen: Chosen = ()) -> str:
    """The word, with text quoted that Hydra would take for a number, or refuse, such as a path with an accent."""
    key, _, value = word.partition("=")
    if sum(map(value.count, "[{(")) > DEEPEST_NESTING and _depth(value) > DEEPEST_NESTING:
        raise Malformed(f"The value of {key} nests deeper than {DEEPEST_NESTING} levels.")
    word = as_typed(word, chosen)
    if _PLAIN.fullmatch(word) and ",," not in word and not word.endswith(",") and "=," not in word:
        return word
    try:
        parse(word)
    except Malformed:
        if _STRUCTURE.match(value) or _SWEEP_FUNCTION.match(value) or re.fullmatch(r"[\w.,-]*", value, re.ASCII):
            raise
        return f"{key}={quoted(value)}"
    return word


def _depth(value: str) -> int:
    deepest = depth = 0
    for character in value:
        depth += (character in "[{(") - (character in "]})")
        deepest = max(deepest, depth)
    return deepest


@functools.lru_cache(maxsize=65536)
def as_recorded(word: str, chosen: Chosen) -> str:
    """One point's word as it is stored and shown: one spelling for a value, and no quotes that a command needs not."""
    key, _, value = word.removeprefix("++").partition("=")
    if key.startswith("~"):
        return word
    kind = kind_at(key_of(word).split("."), chosen)
    if _ONE_WORD.fullmatch(value):  # a sweeper writes true as True, and a True that was typed has quotes by now
        return f"{key}={written_out(kind, value.lower() if value in ('True', 'False') else value)}"
    meant = kind.read(parse(word).value())
    plainest = _QUOTED_WORD.sub(r"\1", value if isinstance(meant, list | dict) else spelled(meant))
    for form in (plainest, value) if _QUOTED_WORD.search(value) or not isinstance(meant, str) else (value,):
        with contextlib.suppress(Malformed):
            again = parse(as_typed(f"{key}={form}", chosen))
            if not again.is_sweep_override() and repr(kind.read(again.value())) == repr(meant):
                return f"{key}={form}"
    return f"{key}={spelled(meant)}"


def spelled(value: object, *, from_python: bool = False, depth: int = 0) -> str:
    """A value in Hydra's grammar, where text stays text. `from_python` keeps the capital of True and False."""
    if isinstance(value, Mapping | list | tuple):
        if depth > 3 or len(value) > MOST_WORDS:
            raise Malformed(f"A value nests too deeply, or has over {MOST_WORDS} items.")
        inner = functools.partial(spelled, from_python=from_python, depth=depth + 1)
        if isinstance(value, Mapping):
            return "{" + ",".join(f"{key}:{inner(item)}" for key, item in value.items()) + "}"
        return "[" + ",".join(map(inner, value)) + "]"
    if value is None:
        return "null"
    if not isinstance(value, str | os.PathLike):
        return str(value) if from_python else str(value).lower()
    text = str(value)
    return text if _ONE_WORD.fullmatch(text) and isinstance(parse(f"a={text}").value(), str) else quoted(text)


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


@functools.lru_cache(maxsize=65536)
def parse(word: str) -> Override:
    try:
        return OverridesParser.create().parse_override(word)
    except HydraException as error:
        cause = str(error).splitlines()[0]
        raise Malformed(
            f"{word[:80]} cannot be read ({cause[:120]}). Quote a value that holds brackets or commas."
        ) from None


def config_flags(words: list[str]) -> list[str]:
    """`--config-dir` and `--config-name` with their values, which the printed commands need too."""
    flags = ("--config-", "-cd", "-cn")
    pairs = itertools.pairwise(["", *words])
    return [word for last, word in pairs if word.startswith(flags) or (last.startswith(flags) and "=" not in last)]
