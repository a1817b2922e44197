"""The tests of `[ ]` and `[[ ]]`. Each is true, false, or the unknown that it depends on."""

import fnmatch
import operator
import re
from collections.abc import Callable, Sequence

from runner.engines.scripts.unknowns import MARK, Unknown
from runner.engines.scripts.variables import Variables

Status = bool | Unknown
_OF_NUMBERS: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_OF_TEXTS = ("=", "==", "!=")


def negated(status: Status) -> Status:
    return not status if isinstance(status, bool) else status


def holds(test: Sequence[str], variables: Variables, *, patterns: bool) -> Status:
    """`test` has its words, expanded. `patterns` is for `[[ ]]`."""
    for joins, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        if (place := _outermost(test, joins)) is not None:
            both = [holds(side, variables, patterns=patterns) for side in (test[:place], test[place + 1 :])]
            unsure = (status for status in both if isinstance(status, Unknown))
            return decisive if decisive in both else next(unsure, not decisive)
    match test:
        case [left, sign, right] if sign in _OF_TEXTS or sign in _OF_NUMBERS:
            return _compared(left, sign, right, variables, patterns=patterns)
        case ["!", *rest] if rest:
            return negated(holds(rest, variables, patterns=patterns))
        case ["(", *inner, ")"]:
            return holds(inner, variables, patterns=patterns)
        case ["-z", text]:
            return negated(_is_filled(text, variables))
        case ["-z"] | ["-n"]:
            return True
        case ["-n", text] | [text]:
            return _is_filled(text, variables)
        case []:
            return False
        case [sign, _] if re.fullmatch("-[a-zA-Z]", sign):
            return Unknown(f"a test of a file ({sign})")
    return Unknown(f"the test `{MARK.sub('...', ' '.join(test))[:60]}`")


def matches(text: str, pattern: str, variables: Variables) -> Status:
    return pattern == "*" or _compared(text, "==", pattern, variables, patterns=True)


def _outermost(test: Sequence[str], joins: Sequence[str]) -> int | None:
    depth = 0
    for place, word in enumerate(test):
        depth += (word == "(") - (word == ")")
        if word in joins and not depth and 0 < place < len(test) - 1:
            return place
    return None


def _is_filled(text: str, variables: Variables) -> Status:
    text = variables.resolved(text)
    return bool(MARK.sub("", text)) or next(iter(variables.unknowns.within(text)), False)


def _compared(left: str, sign: str, right: str, variables: Variables, *, patterns: bool) -> Status:
    for unknown in variables.unknowns.within(left + right):
        # A script that asks which value an argument has is meant to be given one.
        if not unknown.unset or (unknown.argument and left and right):
            return unknown
    left, right = variables.resolved(left), variables.resolved(right)
    if sign in _OF_TEXTS:
        return (fnmatch.fnmatchcase(left, right) if patterns else left == right) != (sign == "!=")
    sides = [variables.arithmetic(side) if patterns else side.strip() for side in (left, right)]
    if unsure := variables.unknowns.within("".join(sides)):
        return unsure[0]
    return all(re.fullmatch(r"[-+]?\d{1,19}", side) for side in sides) and _OF_NUMBERS[sign](*map(int, sides))
