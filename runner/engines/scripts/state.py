"""What a script has set so far, and what is left of that after branches of which either may have run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from runner.engines.scripts.unknowns import Unknown, Unknowns

Value = tuple[str, ...]
"""An array. As in bash, a plain variable is one of one item."""


@dataclass
class State:
    variables: dict[str, Value] = field(default_factory=dict)
    arguments: Value = ()
    files: dict[str, str] = field(default_factory=dict)
    """The text that it has written to each path."""
    unread: str | None = None
    """A file that it has sourced, and that is not here. That may have set any variable."""
    exported: frozenset[str] = frozenset()
    """The variables that another script inherits."""
    exports_all: bool = False
    """As after `set -a`."""
    integers: frozenset[str] = frozenset()
    """The variables of `declare -i`, whose assignments are arithmetic."""

    def copy(self) -> Self:
        return replace(self, variables=dict(self.variables), files=dict(self.files))


def merged(states: Sequence[State], cause: Unknown, unknowns: Unknowns) -> State:
    """What differs between them becomes unknown."""
    if len(states) == 1:
        return states[0]

    def either(choices: Sequence[str]) -> str:
        return unknowns.mark(replace(cause, unset=False, choices=tuple(dict.fromkeys(choices))))

    def text(texts: Sequence[str]) -> str:
        if len(set(texts)) == 1:
            return texts[0]
        before, middles, after = _differences([re.findall(r"\s+|\S+", text) for text in texts])
        unsure = either(["".join(middle).strip() for middle in middles])
        return " ".join(filter(None, ["".join(before), unsure, "".join(after)]))

    def value(values: Sequence[Value]) -> Value:
        if len(set(values)) == 1:
            return values[0]
        if all(len(items) <= 1 for items in values):
            return (text(["".join(items) for items in values]),)
        before, middles, after = _differences(values)
        return *before, either([" ".join(middle) for middle in middles]), *after

    names = dict.fromkeys(name for state in states for name in state.variables)
    paths = dict.fromkeys(path for state in states for path in state.files)
    return State(
        variables={name: value([state.variables.get(name, ()) for state in states]) for name in names},
        arguments=value([state.arguments for state in states]),
        # A script that writes a file only if it is absent means it to hold the same.
        files={path: text([state.files[path] for state in states if path in state.files]) for path in paths},
        unread=next(filter(None, (state.unread for state in states)), None),
        exported=frozenset().union(*(state.exported for state in states)),
        exports_all=any(state.exports_all for state in states),
        integers=frozenset().union(*(state.integers for state in states)),
    )


def _differences(rows: Sequence[Sequence[str]]) -> tuple[Sequence[str], list[Sequence[str]], Sequence[str]]:
    """What all begin with, what each has of its own, and what all end with."""

    def shared(sequences: Sequence[Sequence[str]]) -> int:
        columns = list(zip(*sequences, strict=False))
        return next((place for place, column in enumerate(columns) if len(set(column)) > 1), len(columns))

    first = shared(rows)
    last = shared([row[first:][::-1] for row in rows])
    return rows[0][:first], [row[first : len(row) - last] for row in rows], rows[0][len(rows[0]) - last :]
