"""A script's variables: reading them through `${...}`, and setting them."""

import fnmatch
import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from runner.engines.scripts import words
from runner.engines.scripts.arithmetic import Unevaluable, evaluate
from runner.engines.scripts.state import State, Value
from runner.engines.scripts.unknowns import MARK, Unknown, Unknowns

_PARAMETER = re.compile(r"(#(?=.))?([A-Za-z_]\w*|\d+|[@*#?$!-])(?:\[([^]]*)\])?(.*)", re.DOTALL | re.ASCII)
_DEFAULT = re.compile(r"(:?)([-=+?])(.*)", re.DOTALL)
_TRIM = re.compile(r"(##?|%%?)(.*)", re.DOTALL)
_REPLACE = re.compile(r"(//?)([^/*?[#%]+)(?:/(.*))?", re.DOTALL)
_SLICE = re.compile(r":(\d{1,9})(?::(\d{1,9}))?")
_CASES: dict[str, Callable[[str], str]] = {",,": str.lower, "^^": str.upper}
_ALWAYS_SET = ("USER", "HOME", "HOSTNAME", "PATH", "RANDOM", "SECONDS", "?", "$", "!", "-")
_LONGEST_TRIMMED = 4096


class Variables:
    def __init__(self, given: Mapping[str, str], output: Callable[[str], str]) -> None:
        """`given` is the environment. `output` gives what some commands print."""
        self.given, self.output, self.unknowns = given, output, Unknowns()
        self.state = State({name: (value,) for name, value in given.items()}, exported=frozenset(given))
        self.under_slurm = False
        self.taken_as_unset: dict[str, None] = {}
        """The variables of the environment whose absence decided something."""

    def get(self, name: str) -> Value:
        state = self.state
        if name in ("@", "*"):
            return state.arguments
        if name == "#":
            return (str(len(state.arguments)),)
        if name.isdecimal() and (place := int(name[:9])):
            absent = Unknown(f"its argument ${place}", unset=True, argument=True)
            return state.arguments[place - 1 : place] or (self.unknowns.mark(absent),)
        if name in state.variables:
            return state.variables[name]
        if name in _ALWAYS_SET or (self.under_slurm and name.startswith("SLURM")):
            return (self.unknowns.mark(Unknown(f"${name}, which is set when the job runs", name)),)
        if state.unread:
            return (self.unknowns.mark(Unknown(f"${name}, which {state.unread} may set", name)),)
        return (self.unknowns.mark(Unknown(f"${name}, which the script does not set", name, unset=True)),)

    def set(self, name: str, text: str) -> None:
        """What the user gave for it stands in for a value that only running would give."""
        if name in self.given and MARK.search(text):
            text = self.given[name]
        elif (unknown := self.unknowns.whole(text)) and not unknown.way_out():
            text = self.unknowns.mark(replace(unknown, variable=name))
        self.state.variables[name] = (text, *self.state.variables.get(name, ())[1:])
        if self.state.exports_all:
            self.state.exported |= {name}

    def start_process(self, settings: Mapping[str, str]) -> None:
        """Keeps what a new shell inherits, with the `settings` that its starter adds."""
        state = self.state
        inherited = (name for name in state.variables if name in state.exported or name.startswith(("SLURM", "PWD")))
        state.variables = {name: state.variables[name] for name in inherited}
        state.variables |= {name: (value,) for name, value in settings.items()}
        state.exported, state.exports_all, state.integers = frozenset(state.variables), False, frozenset()

    def resolved(self, text: str) -> str:
        """With what is unset taken as empty, which is then on record."""
        unset = (unknown.variable for unknown in self.unknowns.within(text) if unknown.unset)
        self.taken_as_unset |= dict.fromkeys(filter(None, unset))
        return self.unknowns.as_unset(text)

    def arithmetic(self, expression: str) -> str:
        expanded = words.joined(expression, self)
        try:
            return str(evaluate(expanded, lambda name: "".join(self.get(name)[:1]), self.set))
        except Unevaluable as error:
            failed = Unknown(f"`{' '.join(expression.split())[:60]}`, which is no integer arithmetic")
            value = self.unknowns.derived(error.args[0]) if error.args else self.unknowns.mark(failed)
            for names in re.findall(r"(\w+)\s*(?:[-+*/%]?=(?!=)|\+\+|--)|(?:\+\+|--)(\w+)", expanded):
                self.set("".join(names), value)
            return value

    def parameter(self, expression: str) -> Value | str:
        if not (found := _PARAMETER.fullmatch(expression)):
            return self._unread(expression)
        counted, name, index, operation = found.groups()
        items, index = self.get(name), name if name in ("@", "*") else index
        if index in ("@", "*"):
            if counted:
                unsure = "".join(item for item in items if self.unknowns.whole(item))
                return self.unknowns.derived(unsure) if self.resolved(unsure) else str(len(items) - len(unsure))
            if not operation:
                return items if index == "@" else " ".join(items)
            if name == "@" and (cut := _SLICE.fullmatch(operation)) and int(cut[1]):
                return items[int(cut[1]) - 1 :][: int(cut[2] or len(items))]
            if not _DEFAULT.fullmatch(operation):
                return self._unread(expression)
            text = " ".join(items)
        elif index is None:
            text = "".join(items[:1])
        elif not (place := self.arithmetic(index)).isdecimal() or any(map(self.unknowns.whole, items[: int(place)])):
            return self._unread(expression)
        else:
            text = "".join(items[int(place) : int(place) + 1])
        if default := _DEFAULT.fullmatch(operation):
            return self._with_default(name, text if items else None, *default.groups())
        if not (counted or operation):
            return text
        if MARK.search(text):
            return self.unknowns.derived(text)
        edited = str(len(text)) if counted else self._edited(text, operation)
        return self._unread(expression) if edited is None else edited

    def _with_default(self, name: str, text: str | None, colon: str, sign: str, operand: str) -> str:
        unknown = self.unknowns.whole(text or "")
        if text and unknown and not unknown.unset:  # it may be empty or not
            if sign == "?":
                return text
            other = words.joined(operand, self)
            return (
                self.unknowns.mark(replace(unknown, choices=("", other)))
                if sign == "+"
                else self.unknowns.derived(text)
            )
        absent = text is None or unknown is not None or (colon and not text)
        if sign == "?":
            return self.unknowns.derived(text) if text and absent else text or ""
        self.resolved(text if text and unknown else "")
        if sign == "+":
            return "" if absent else words.joined(operand, self)
        if not absent:
            return text or ""
        value = words.joined(operand, self)
        if sign == "=":
            self.set(name, value)
        return value

    def _edited(self, text: str, operation: str) -> str | None:
        if operation in _CASES:
            return _CASES[operation](text)
        if cut := _SLICE.fullmatch(operation):
            return text[int(cut[1]) :][: int(cut[2] or len(text))]
        if found := _REPLACE.fullmatch(operation):
            old, new = (words.joined(part or "", self) for part in found.group(2, 3))
            return text.replace(old, new, 1 if found[1] == "/" else -1) if old and not MARK.search(old) else None
        if not (found := _TRIM.fullmatch(operation)) or len(text) > _LONGEST_TRIMMED:
            return None
        if MARK.search(pattern := words.joined(found[2], self)):
            return None
        sign, places = found[1], range(len(text) + 1)
        for place in places if sign in ("#", "%%") else reversed(places):
            gone, left = (text[:place], text[place:]) if sign[0] == "#" else (text[place:], text[:place])
            if fnmatch.fnmatchcase(gone, pattern):
                return left
        return text

    def _unread(self, expression: str) -> str:
        return self.unknowns.mark(Unknown(f"`${{{expression[:60]}}}`"))
