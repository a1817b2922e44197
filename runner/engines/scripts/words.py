"""Bash's expansions: quotes, variables, arrays, arithmetic and substitutions, and the splitting into words."""

import re
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from runner.core.errors import BadInput
from runner.engines.scripts.state import Value

LONGEST_TEXT = 2**20
_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!-]", re.ASCII)
_PLAIN = re.compile(r"[^\s\\'\"`$#]+")
_CLOSERS = {"(": ")", "{": "}", "[": "]"}


class Expansions(Protocol):
    def parameter(self, expression: str) -> Value | str:
        """Of what stands in `${...}`. It is a Value only where each item is a word of its own, as under `[@]`."""

    def arithmetic(self, expression: str) -> str: ...

    def output(self, commands: str) -> str: ...


class _Piece(NamedTuple):
    text: str
    splits: bool = False
    """Whether its white space parts words."""


_BETWEEN = _Piece(" ", splits=True)


def fields(raw: str, shell: Expansions) -> list[str]:
    """The words that a command gets from this source text."""
    words: list[str] = []
    is_open = False
    for text, splits in _pieces(raw, shell, comments=True):
        for number, part in enumerate(re.split(r"[ \t\n]+", text) if splits else [text]):
            is_open &= not number
            if part or not splits:
                words.append(words.pop() + part if is_open else part)
                is_open = True
    _refuse_long(sum(map(len, words)) + len(words))
    return words


def joined(raw: str, shell: Expansions, *, heredoc: bool = False) -> str:
    """As in an assignment, where nothing is split."""
    text = "".join(piece.text for piece in _pieces(raw, shell, heredoc=heredoc))
    _refuse_long(len(text))
    return text


def _refuse_long(length: int) -> None:
    if length > LONGEST_TEXT:
        raise BadInput(f"The script builds a text of over {LONGEST_TEXT:,} characters, which no launch needs.")


def _pieces(raw: str, shell: Expansions, *, heredoc: bool = False, comments: bool = False) -> Iterator[_Piece]:
    at, quoted, listed = 0, heredoc, False
    while at < len(raw):
        sign, rest = raw[at], at + 1
        if plain := _PLAIN.match(raw, at):
            yield _Piece(plain[0])
            rest = plain.end()
        elif sign == "\\":
            escaped, rest = raw[rest : rest + 1], rest + 1
            is_escape = not quoted or escaped in "$`\\" or (escaped == '"' and not heredoc)
            yield from [_Piece(escaped if is_escape else sign + escaped)] * (escaped != "\n")
        elif sign == "'" and not quoted:
            rest = (raw.find("'", rest) + 1) or len(raw) + 1
            yield _Piece(raw[at + 1 : rest - 1])
        elif sign == '"' and not heredoc:
            yield from [_Piece("")] * (quoted and not listed)  # "" is a word, and "${empty[@]}" is none
            quoted, listed = not quoted, False
        elif sign == "`" or (sign == "$" and (raw[rest : rest + 1] in _CLOSERS or _NAME.match(raw, rest))):
            value, rest = _expansion(raw, at, shell)
            listed |= not isinstance(value, str)
            for number, item in enumerate([value] if isinstance(value, str) else value):
                yield from [*[_BETWEEN] * bool(number), _Piece(item, splits=not quoted)]
        elif sign == "#" and comments and not quoted and (not at or raw[at - 1].isspace()):
            rest = raw.find("\n", at) % (len(raw) + 1)
        elif not (sign == "$" and not quoted and raw[rest : rest + 1] in ("'", '"')):
            yield _Piece(sign, splits=not quoted and sign.isspace())
        at = rest


def _expansion(raw: str, at: int, shell: Expansions) -> tuple[Value | str, int]:
    """Its value, and where the text goes on."""
    if raw[at] == "`":
        end = raw.find("`", at + 1) % (len(raw) + 1)
        return shell.output(raw[at + 1 : end]), end + 1
    if name := _NAME.match(raw, at + 1):
        return shell.parameter(name[0]), name.end()
    opener, end = raw[at + 1], _closing(raw, at + 1)
    inside = raw[at + 2 : end]
    if opener == "{":
        return shell.parameter(inside), end + 1
    if opener == "[" or (inside.startswith("(") and _closing(inside, 0) == len(inside) - 1):
        return shell.arithmetic(inside), end + 1
    return shell.output(inside), end + 1


def _closing(raw: str, at: int) -> int:
    """Where the bracket that opens here is closed."""
    awaited = [_CLOSERS[raw[at]]]
    while awaited and (at := at + 1) < len(raw):
        sign, in_quotes = raw[at], awaited[-1] == '"'
        if sign == awaited[-1]:
            awaited.pop()
        elif sign == "\\":
            at += 1
        elif sign == "'" and not in_quotes:
            at = raw.find("'", at + 1) % (len(raw) + 1)
        elif sign == '"':
            awaited.append(sign)
        elif sign in _CLOSERS and (raw[at - 1] == "$" or (not in_quotes and _CLOSERS[sign] == awaited[-1])):
            awaited.append(_CLOSERS[sign])
    return at
