"""Puts overrides in the form that Hydra's grammar takes, and back in the form that is stored."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from runner.cli.as_typed import as_typed, written_out
from runner.cli.keys import Chosen, kind_at
from runner.core.errors import BadInput, Malformed
from runner.core.overrides import key_of

MOST_ITEMS = 1000
DEEPEST_NESTING = 20
ADD_MULTIRUN = "Add -m, as in `python -m runner -m ...`, or quote them as one value."
_PLAIN = re.compile(r"\+{0,2}[\w./]+=[\w.,/-]+", re.ASCII)
_STRUCTURE = re.compile(r"""[\['"]|\{(?![\w.]+\})""")  # but `{python} train.py` is text
_SWEEP_FUNCTION = re.compile(r"(range|choice|glob|interval|sort|shuffle|tag|int|float|str|bool)\(")
_ONE_WORD = re.compile(r"[\w./+-]+", re.ASCII)
_QUOTED_WORD = re.compile(r"'([\w.+-]+)'", re.ASCII)


def in_grammar(override: str, chosen: Chosen = ()) -> str:
    """The override, with text quoted that Hydra would take for a number, or refuse, such as a path with an accent."""
    key, _, value = override.partition("=")
    if sum(map(value.count, "[{(")) > DEEPEST_NESTING and _depth(value) > DEEPEST_NESTING:
        raise Malformed(f"The value of {key} nests deeper than {DEEPEST_NESTING} levels.")
    if key_of(override) == "points" and value.startswith("["):  # YAML, and not Hydra's grammar
        return f"{key}={quoted(value)}"
    override = as_typed(override, chosen)
    if _PLAIN.fullmatch(override) and ",," not in override and not override.endswith(",") and "=," not in override:
        return override
    try:
        parse(override)
    except Malformed:
        if _STRUCTURE.match(value) or _SWEEP_FUNCTION.match(value) or re.fullmatch(r"[\w.,-]*", value, re.ASCII):
            raise
        return f"{key}={quoted(value)}"
    return override


def _depth(value: str) -> int:
    deepest = depth = 0
    for character in value:
        depth += (character in "[{(") - (character in "]})")
        deepest = max(deepest, depth)
    return deepest


@functools.lru_cache(maxsize=65536)
def as_recorded(override: str, chosen: Chosen) -> str:
    """As it is stored and shown: one spelling for a value, and only the quotes that a command needs."""
    key, _, value = override.removeprefix("++").partition("=")
    if key.startswith("~"):
        return override
    kind = kind_at(key_of(override).split("."), chosen)
    if _ONE_WORD.fullmatch(value):  # a sweeper writes true as True, and a True that was typed has quotes by now
        return f"{key}={written_out(kind, value.lower() if value in ('True', 'False') else value)}"
    meant = kind.read(parse(override).value())
    plainest = _QUOTED_WORD.sub(r"\1", value if isinstance(meant, list | dict) else format_for_hydra(meant))
    for form in (plainest, value) if _QUOTED_WORD.search(value) or not isinstance(meant, str) else (value,):
        with contextlib.suppress(Malformed):
            again = parse(as_typed(f"{key}={form}", chosen))
            if not again.is_sweep_override() and repr(kind.read(again.value())) == repr(meant):
                return f"{key}={form}"
    return f"{key}={format_for_hydra(meant)}"


def format_for_hydra(value: object, *, from_python: bool = False, depth: int = 0) -> str:
    """A value in Hydra's grammar, where text stays text. `from_python` keeps the capital of True and False."""
    if isinstance(value, Mapping | list | tuple):
        if depth > 3 or len(value) > MOST_ITEMS:
            raise Malformed(f"A value nests too deeply, or has over {MOST_ITEMS} items.")
        inner = functools.partial(format_for_hydra, from_python=from_python, depth=depth + 1)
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


_parser = functools.cache(OverridesParser.create)


@functools.lru_cache(maxsize=65536)
def parse(override: str) -> Override:
    try:
        return _parser().parse_override(override)
    except HydraException as error:
        if override.endswith(","):
            raise Malformed(f"{override[:80]} ends in a comma. Write its values with no space between them.") from None
        cause = str(error).splitlines()[0]
        raise Malformed(
            f"{override[:80]} cannot be read ({cause[:120]}). Quote a value that holds brackets or commas."
        ) from None


def refuse_several_values(overrides: Iterable[str], way_out: str) -> None:
    for override in overrides:
        if ("," in override or "(" in override) and parse(override).is_sweep_override():
            raise BadInput(f"{override.removeprefix('++')} has several values, which makes a sweep. {way_out}")
