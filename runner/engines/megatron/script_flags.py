"""The flags of a launch, as far as they are known without running its script."""

import functools
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.core.errors import BadInput, either
from runner.engines.megatron.arguments import Flag, declared, in_scripts, parse_flags, split_flags
from runner.engines.megatron.code_base import DEEPSPEED
from runner.engines.megatron.logged_spec import KEYS_OF_COUNTS
from runner.engines.scripts.launch import Launch
from runner.engines.scripts.unknowns import MARK, Unknown

_IDLE_KEYS = ("engine.data", "seed", "iters")
_WITHOUT_A_FLAG = "Its list of flags"


def defaults_of(framework: str | None) -> dict[str, Any]:
    """Those of today's Megatron, unless the framework has its own."""
    tables = _tables()
    return {**tables["all"], **tables.get(framework or "", tables["megatron"])}


@functools.cache
def _tables() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("defaults.toml").read_text(encoding="utf-8"))


def matters(name: str) -> bool:
    """Whether the argument's value may change a step."""
    if (entry := declared(name)) is None or entry.plain or entry.recipe:
        return True
    if entry.key:
        return entry.key not in _IDLE_KEYS and name != "deepspeed_config"
    return isinstance(defaults_of(None).get(name) or defaults_of(DEEPSPEED).get(name), int)


class ScriptFlags:
    """`given` has the user's overrides by their dotted keys. Each may stand in for a value that is not known."""

    def __init__(self, launch: Launch, given: Mapping[str, Any]) -> None:
        self._unknowns, self._given = launch.unknowns, given
        self.lacking: list[str] = []
        """A sentence for each value that only running would give."""
        self.taken_as_unset = dict.fromkeys(launch.taken_as_unset)
        typed = split_flags(launch.argv)
        names = {flag.name for flag in typed}
        older = "megatron-lm" if any(in_scripts("older", name) for name in names) else None
        self.framework = DEEPSPEED if "deepspeed" in names else older
        self.defaults = defaults_of(self.framework)
        known = [word for flag in self._last_of_each(typed) for word in self._known(flag)]
        self.flags = parse_flags(known)

    def supplied(self, what: str, text: str, key: str | None) -> str | None:
        """The text, or what the user gave in its place. With neither, that is on record."""
        if not (unknowns := self._unknowns.within(text)):
            return text
        if key in self._given or ((key or "").startswith("arch") and "arch" in self._given):
            return str(self._given.get(key or "", "")) or None
        ways = [way for way in (key and f"{key}=", unknowns[0].way_out()) if way]
        advice = f"Give {either(ways)}" if ways else "Write its value into a copy of the script"
        self.lacking.append(f"{what} depends on {unknowns[0].origin}. {advice}.")
        return None

    def _last_of_each(self, typed: Sequence[Flag]) -> Iterator[Flag]:
        """As in argparse. What follows a flag that is overruled may still be more flags."""
        last = {flag.name: flag for flag in typed}
        for flag in typed:
            if last[flag.name] is flag:
                yield flag
            else:
                self._pass_over(flag.words[self._values_of(flag) :])

    def _values_of(self, flag: Flag) -> int:
        """How many of the words after it are its own: a word that is not known counts only where a value is due."""
        words, default = flag.words, self.defaults.get(flag.name)
        is_switch = isinstance(default, bool) or not flag.option.startswith("--")
        due = not is_switch and (default is not None or in_scripts("with_any_value", flag.name) or matters(flag.name))
        unsure = (place for place, word in enumerate(words) if MARK.fullmatch(word) and not (due and place == 0))
        return len(words) if due and flag.name.endswith("_path") else next(unsure, len(words))

    def _known(self, flag: Flag) -> list[str]:
        if MARK.search(flag.option) or not flag.option.startswith("--"):
            self._pass_over([*flag.argv])
            return []
        count = self._values_of(flag)
        words = flag.words[:count]
        self._pass_over(flag.words[count:])
        if not matters(flag.name) or not ((entry := declared(flag.name)) or flag.name in self.defaults):
            return [flag.option, *words]
        key = KEYS_OF_COUNTS.get(flag.name) or ((entry.key or entry.recipe) if entry else None)
        if (text := self.supplied(flag.option, " ".join(words), key)) is None:
            return []
        if MARK.search("".join(words)):
            return [flag.option, text] if flag.name in KEYS_OF_COUNTS else []
        self._check(flag, words)
        return [flag.option, *words]

    def _pass_over(self, words: Sequence[str]) -> None:
        """Words that belong to no flag, and so may be flags themselves."""
        for word in words:
            if not (unknowns := self._unknowns.within(word)):
                raise BadInput(f"The launch has the stray word {word[:40]!r} among its flags, which Megatron refuses.")
            for unknown in unknowns:
                if unknown.unset and MARK.fullmatch(word):
                    self.taken_as_unset |= {unknown.variable: None} if unknown.variable else {}
                elif not self._is_harmless(unknown):
                    self.supplied(_WITHOUT_A_FLAG, self._unknowns.mark(unknown), None)

    def _is_harmless(self, unknown: Unknown) -> bool:
        """Whether each thing that it may be is flags that do not matter."""
        flags = [flag for choice in unknown.choices for flag in split_flags(choice.split())]

        def is_idle(flag: Flag) -> bool:
            if flag.option.startswith("--"):
                return not matters(flag.name)
            inner = self._unknowns.within(" ".join(flag.argv))
            return len(inner) == len(flag.argv) and all(one.unset or self._is_harmless(one) for one in inner)

        return bool(unknown.choices) and all(map(is_idle, flags))

    def _check(self, flag: Flag, words: Sequence[str]) -> None:
        default, text = self.defaults.get(flag.name), " ".join(words)
        if isinstance(default, bool) and words:
            raise BadInput(f"{flag.option} takes no value, and is followed by {text[:40]!r}. Megatron refuses that.")
        if type(default) is int and not re.fullmatch(r"\d{1,18}", text):
            raise BadInput(f"{flag.option} needs one whole number, and has {text[:40]!r}. Megatron refuses that.")
        if isinstance(default, str) and not words:
            raise BadInput(f"{flag.option} needs a value, and has none. Megatron refuses that.")
