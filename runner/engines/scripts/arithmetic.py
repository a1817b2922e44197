"""Bash's arithmetic, on 64-bit integers."""

import operator
import re
from collections.abc import Callable

from runner.engines.scripts.unknowns import MARK

_TOKEN = re.compile(r"\s*(\d+#\w+|\w+|\*\*|<<|>>|\+\+|--|&&|\|\||[-+*/%<>=!]=|\S)")
_LEVELS: tuple[dict[str, Callable[[int, int], int]], ...] = (
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, right: left << right % 64, ">>": lambda left, right: left >> right % 64},
    {"+": operator.add, "-": operator.sub},
    {
        "*": operator.mul,
        "/": lambda left, right: _quotient(left, right),
        "%": lambda left, right: left - right * _quotient(left, right),
    },
    {"**": lambda left, right: pow(left, right, 2**64)},
)
"""The loosest first."""
_OPERATORS = {sign: (level, apply) for level, signs in enumerate(_LEVELS) for sign, apply in signs.items()}
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": operator.pos, "!": operator.not_, "~": operator.inv}
_ASSIGNMENTS = ("=", "+=", "-=", "*=", "/=", "%=")


class Unevaluable(Exception):
    """With the text that is unknown, or else with none, where bash would fail."""


def evaluate(expression: str, read: Callable[[str], str], write: Callable[[str, str], None]) -> int:
    """`read` and `write` are for the variables that it names."""
    if MARK.search(expression):
        raise Unevaluable(expression)
    reader = _Reader(tokens := _TOKEN.findall(expression), read, write)
    if {"&&", "||", "?"} & set(tokens) and {*_ASSIGNMENTS, "++", "--"} & set(tokens[2:]):
        raise Unevaluable  # both sides are worked out here, and bash would set nothing on the side that it skips
    try:
        value = reader.whole() if reader.tokens else 0
        while reader.took(","):
            value = reader.whole()
    except (IndexError, ValueError, ZeroDivisionError, RecursionError):
        raise Unevaluable from None
    if reader.tokens:
        raise Unevaluable
    return value


def _quotient(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


class _Reader:
    def __init__(self, tokens: list[str], read: Callable[[str], str], write: Callable[[str, str], None]) -> None:
        self.tokens, self._read, self._write = tokens[::-1], read, write

    def took(self, *signs: str) -> str | None:
        return self.tokens.pop() if self.tokens and self.tokens[-1] in signs else None

    def whole(self) -> int:
        if len(self.tokens) > 1 and self.tokens[-1].isidentifier() and self.tokens[-2] in _ASSIGNMENTS:
            name, sign, value = self.tokens.pop(), self.tokens.pop(), self.whole()
            return self._set(name, value if sign == "=" else _OPERATORS[sign[0]][1](self._variable(name), value))
        value = self._binary(0)
        if not self.took("?"):
            return value
        chosen = self.whole()
        self._expect(":")
        otherwise = self.whole()
        return chosen if value else otherwise

    def _binary(self, loosest: int) -> int:
        value = self._operand()
        while self.tokens and _OPERATORS.get(sign := self.tokens[-1], (-1, None))[0] >= loosest:
            level, apply = _OPERATORS[self.tokens.pop()]
            value = (apply(value, self._binary(level + (sign != "**"))) + 2**63) % 2**64 - 2**63
        return value

    def _operand(self) -> int:
        token = self.tokens.pop()
        if token in _UNARY:
            return int(_UNARY[token](self._operand()))
        if token in ("++", "--"):
            return self._set(name := self.tokens.pop(), self._variable(name) + int(f"{token[0]}1"))
        if token == "(":
            value = self.whole()
            self._expect(")")
            return value
        if not token.isidentifier():
            return _number(token)
        value = self._variable(token)
        if step := self.took("++", "--"):
            self._set(token, value + int(f"{step[0]}1"))
        return value

    def _variable(self, name: str) -> int:
        return evaluate(self._read(name), self._read, self._write)

    def _set(self, name: str, value: int) -> int:
        self._write(name, str(value))
        return value

    def _expect(self, sign: str) -> None:
        if not self.took(sign):
            raise ValueError(sign)


def _number(token: str) -> int:
    if "_" in token:  # Python would take it
        raise ValueError(token)
    base, _, digits = token.rpartition("#")
    return int(digits, int(base) if base else 16 if digits[:2].lower() == "0x" else 8 if digits[0] == "0" else 10)
