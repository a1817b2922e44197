"""Values that only running a script would give. Each stands in text as one character of Unicode's private use."""

import re
from dataclasses import dataclass

from runner.core.errors import BadInput

_FIRST, _MOST = 0xF0000, 0xFFFD
MARK = re.compile(f"[{chr(_FIRST)}-{chr(_FIRST + _MOST)}]")


@dataclass(frozen=True)
class Unknown:
    origin: str
    """What it comes from, in words that follow "depends on"."""
    variable: str | None = None
    """The one that would supply it."""
    unset: bool = False
    """Whether it is empty unless the script's caller gives it."""
    argument: bool = False
    """Whether it is one of the script's own arguments."""
    choices: tuple[str, ...] = ()
    """What it may be, where it comes from the branches of a condition that is not known."""

    def way_out(self) -> str | None:
        if self.argument:
            return "the script's arguments after --"
        return self.variable and f"env.{self.variable}="


class Unknowns:
    """Those of one script."""

    def __init__(self) -> None:
        self._marks: dict[Unknown, str] = {}
        self._listed: list[Unknown] = []

    def mark(self, unknown: Unknown) -> str:
        if unknown not in self._marks:
            if len(self._listed) > _MOST:
                raise BadInput(f"The script has over {_MOST:,} values that only running it would give.")
            self._marks[unknown] = chr(_FIRST + len(self._listed))
            self._listed.append(unknown)
        return self._marks[unknown]

    def within(self, text: str) -> list[Unknown]:
        return [self._listed[ord(mark) - _FIRST] for mark in MARK.findall(text)]

    def whole(self, text: str) -> Unknown | None:
        """The one that is all of the text."""
        return self.within(text)[0] if MARK.fullmatch(text) else None

    def derived(self, text: str) -> str:
        """For what is computed from a text that is not known."""
        first = self.within(text)[0]
        return self.mark(Unknown(first.origin, first.variable, argument=first.argument))

    def as_unset(self, text: str) -> str:
        """With nothing in place of what is empty unless it is given."""
        return MARK.sub(lambda found: "" if self.within(found[0])[0].unset else found[0], text)
