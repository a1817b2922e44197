"""Keeps Hydra's grammar from deciding a value's type: it would make 1.1 of `env.X=1.10`, and text of `seq_len=8k`."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from antlr4 import CommonTokenStream, InputStream  # type: ignore[import-untyped]
from antlr4.error.ErrorListener import ErrorListener  # type: ignore[import-untyped]
from hydra.grammar.gen.OverrideLexer import OverrideLexer
from hydra.grammar.gen.OverrideParser import OverrideParser

from runner.cli.keys import Chosen, kind_at
from runner.core.kinds import KeyPath, Kind
from runner.core.spelling import number, untyped

_TOKEN = re.compile(r"[^\s,:=\[\]{}()]+")
_MAY_BE_MISREAD = re.compile(r"[-+]?\.?\d.*|[-+]?(inf|nan)|true|false|yes|no|on|off|null", re.IGNORECASE)
_SAFE = re.compile(r"0|-?[1-9]\d*|true|false")
"""As text these come back from Hydra's number or switch unchanged."""
_TYPED = (OverrideLexer.INT, OverrideLexer.FLOAT, OverrideLexer.BOOL)
_OF_NUMBERS = ("range", "interval", "int", "float", "bool", "sort")


def as_typed(override: str, chosen: Chosen = ()) -> str:
    """The override with each value in the form that its key takes: text in quotes, and a number written out."""
    key, _, value = override.partition("=")
    if not any(map(_may_be_misread, _TOKEN.findall(value))) or not (tree := _tree(override)):
        return override
    parts, done = [], 0
    for primitive, path, computed in _primitives(tree, tuple(key.lstrip("+~").split("."))):
        start, stop = primitive.start.start, primitive.stop.stop + 1
        if not _may_be_misread(text := override[start:stop].strip()):
            continue
        kind = kind_at(path, chosen)
        if text.lower() == "null" and not (type(path[-1]) is int and str in kind.types):
            continue
        if kind.free or not isinstance(kind.unquoted(text), str):
            text = written_out(kind, text)
        elif not computed and _is_typed(primitive):
            text = f"'{text}'"
        parts += [override[done:start], text]
        done = stop
    return "".join([*parts, override[done:]])


def written_out(kind: Kind, text: str) -> str:
    """8192 for a length of 8k, true for True and bf16 for bfloat16. A learning rate of 1e-4 needs no other form."""
    read = text if kind.free else kind.unquoted(text)
    if type(read) in (int, float) and float in kind.types:
        with contextlib.suppress(ValueError):
            if number(text) == read and untyped(text) != text:
                return text
    return str(read).lower() if isinstance(read, bool) else str(read)


def _may_be_misread(text: str) -> bool:
    return bool(_MAY_BE_MISREAD.fullmatch(text)) and not _SAFE.fullmatch(text)


def _is_typed(primitive: Any) -> bool:
    tokens = [child.symbol.type for child in primitive.getChildren() if child.symbol.type != OverrideLexer.WS]
    return len(tokens) == 1 and tokens[0] in (*_TYPED, OverrideLexer.NULL)


class _Faults(ErrorListener):
    """Listens to the lexer and the parser, which would otherwise print."""

    seen = False

    def syntaxError(self, *_: object) -> None:
        self.seen = True


def _tree(override: str) -> Any:
    """None for an override outside the grammar."""
    lexer = OverrideLexer(InputStream(override))
    parser, faults = OverrideParser(CommonTokenStream(lexer)), _Faults()
    for reader in (lexer, parser):
        reader.removeErrorListeners()
        reader.addErrorListener(faults)
    tree = parser.override()
    return None if faults.seen else tree


def _primitives(node: Any, path: KeyPath, computed: bool = False) -> Iterator[tuple[Any, KeyPath, bool]]:
    """Each single value, the keys that lead to it, and whether a function that takes numbers is given it."""
    if isinstance(node, OverrideParser.PrimitiveContext):
        yield node, path, computed
        return
    if isinstance(node, OverrideParser.ListContainerContext):
        path = (*path, 0)
    elif isinstance(node, OverrideParser.DictKeyValuePairContext):
        path = (*path, node.getChild(0).getText().strip())
    elif isinstance(node, OverrideParser.FunctionContext):
        computed = node.getChild(0).getText() in _OF_NUMBERS
    for child in getattr(node, "children", None) or ():
        yield from _primitives(child, path, computed)
