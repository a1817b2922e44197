"""Reads steps from a script's own output: lines of JSON, or lines that match the user's patterns."""

import contextlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from runner.engines.logs.steps import WATCHED, Step
from runner.engines.logs.text import blocks, lines_with
from runner.engines.worker_protocol import RunFailed

TIME_UNITS_S = {"step_time_s": 1.0, "step_time_ms": 1e-3}
METRIC_NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")
MOST_METRICS = 64
_LONGEST_LINE = 2**14
_MOST_OBJECTS_A_LINE = 1024
_NO_NUMBER = re.compile(r"(?<![a-z])[-+]?(nan|inf(?:inity)?|none|null)(?![a-z])", re.IGNORECASE)
_NOT_JSON = re.compile(r"(?<=[:\s])-?(nan|inf|None)(?=\s*[,}])")
_OBJECT = re.compile(r'\{ ?"')
_RANK = re.compile(r"\[rank[ :=]?(\d{1,6})\]|(?<!_)rank[ =](\d{1,6})\b", re.IGNORECASE)
# torchrun --tee; Open MPI's --tag-output; and srun --label or MPICH's -prepend-rank.
_PREFIX = re.compile(r"\[default(\d{1,6})\]:|,(\d{1,6})\]<std(?:out|err)>:|^ *(\d{1,6}): |^\[(\d{1,6})\] ")

Values = dict[str, float | None]


class Printed(NamedTuple):
    values: Values
    """None for a `null`."""
    prefix: tuple[int, ...] = ()
    """The numbers that launchers put before the line."""

    @property
    def timed(self) -> bool:
        return any(self.values.get(name) for name in TIME_UNITS_S)


def json_records(path: Path, keys: Mapping[str, str]) -> Iterator[Printed]:
    """The numbers of each object. `keys` has the script's key for each of our names."""
    names = {key: name for name, key in keys.items()}
    taken = {*keys, *(TIME_UNITS_S if keys.keys() & TIME_UNITS_S.keys() else ())} - names.keys()
    for block in blocks(path):
        for line in lines_with(block, ['{"', '{ "']):
            for before, record in _objects(line):
                values: Values = {}
                for key in (key for key in record if key not in taken):
                    with contextlib.suppress(ValueError, OverflowError):
                        values[names.get(key, key)] = _json_number(record[key])
                yield _printed(values, before)


def _objects(line: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with the text before it. A logger may put its time there, and two ranks' lines may run together."""
    # An f-string spells these as Python does.
    line = _NOT_JSON.sub(lambda match: "null" if match[1] == "None" else "NaN", line)
    decoder, end = json.JSONDecoder(), 0
    with contextlib.suppress(ValueError, RecursionError):
        for _ in range(_MOST_OBJECTS_A_LINE):
            if not (match := _OBJECT.search(line, end)):
                return
            before = line[end : match.start()]
            record, end = decoder.raw_decode(line, match.start())
            yield before, record


def _json_number(value: object) -> float | None:
    if value is None or isinstance(value, int | float):
        return None if value is None else float(value)
    if isinstance(value, str) and _NO_NUMBER.fullmatch(value):
        return _number(value)
    raise ValueError(value)


def _number(text: str) -> float | None:
    return None if text.lower() in ("none", "null") else float(text)


def _printed(values: Values, before: str) -> Printed:
    before = before[:200]
    if "rank" not in values and (match := _RANK.search(before)):
        values["rank"] = int(match[match.lastindex or 0])
    return Printed(values, tuple(int(match[match.lastindex or 0]) for match in _PREFIX.finditer(before)))


def pattern_records(path: Path, patterns: Mapping[str, str], *, shared: bool = False) -> Iterator[Printed]:
    """The number in the first group of each pattern that matches a line. `shared` is for several ranks' output."""
    readers = {name: _Pattern(pattern) for name, pattern in patterns.items()}
    matching = [
        (line, by_name)
        for block in blocks(path)
        for line in block.split("\n")
        if (
            by_name := {
                name: matches for name, reader in readers.items() if (matches := reader.matches(line[:_LONGEST_LINE]))
            }
        )
    ]
    # Python writes a line and its end apart, so ranks' lines run together. One line alone has the fewest matches.
    each = {
        name: min((len(by_name[name]) for _, by_name in matching if name in by_name), default=1) for name in readers
    }
    for line, by_name in matching:
        turns = {name: matches[:: each[name]] if shared else matches[:1] for name, matches in by_name.items()}
        end = 0
        for turn in range(max(map(len, turns.values()))):
            of_turn = {name: matches[turn] for name, matches in turns.items() if turn < len(matches)}
            places = [match.place for match in of_turn.values()]
            yield _printed({name: match.number for name, match in of_turn.items()}, line[end : min(places)])
            end = max(places)


class _Match(NamedTuple):
    place: int
    number: float | None


class _Pattern:
    """A user's pattern, which also finds `nan` where it asks for digits."""

    def __init__(self, pattern: str) -> None:
        self._compiled = re.compile(pattern)
        self._digits = "1.0"
        """What it last matched, and so would match again."""

    def matches(self, line: str) -> list[_Match]:
        digits, plain, small = self._digits, self._in(line, {}), line.lower()
        # Beside `nan`, a loose pattern would take the line's next number.
        if not ("nan" in small or "inf" in small or (not plain and ("none" in small or "null" in small))):
            return plain
        replaced: dict[int, str] = {}
        grown = 0

        def stand_in(match: re.Match[str]) -> str:
            nonlocal grown
            if plain and _number(match[1]) is None:
                return match[0]
            start = match.start() + grown
            replaced.update(dict.fromkeys(range(start, start + len(digits)), match[1]))
            grown += len(digits) - len(match[0])
            return digits

        return self._in(_NO_NUMBER.sub(stand_in, line), replaced) or plain

    def _in(self, line: str, replaced: Mapping[int, str]) -> list[_Match]:
        matches = []
        for match in self._compiled.finditer(line):
            with contextlib.suppress(ValueError, AttributeError):
                matches.append(_Match(match.start(1), _number(replaced.get(match.start(1), match[1]))))
                self._digits = self._digits if _NO_NUMBER.fullmatch(match[1]) else match[1][:32]
        return matches


def as_steps(records: Sequence[Values]) -> list[Step]:
    """Each time makes a step. A value on a line of its own joins the step before it, or else the next.

    Which of the two shows at the first time: values that a script prints ahead of its times belong to the next.
    """
    steps: list[Step] = []
    names: set[str] = set()
    leading: set[str] = set()
    waiting: dict[str, float] = {}
    current: dict[str, float] = {}
    unit = _time_key(records)
    for record in _without_nulls(records):
        seconds = {name: record.pop(name, 0) * unit_s for name, unit_s in TIME_UNITS_S.items()}[unit]
        skipped = bool(record.pop("skipped", False))
        names.update(
            [name for name in record if name not in names and METRIC_NAME.fullmatch(name)][: MOST_METRICS - len(names)]
        )
        values = {name: value for name, value in record.items() if name in names or name in WATCHED}
        if 0 < seconds < math.inf:
            current, waiting = waiting | values, {}
            steps.append(Step(seconds, current, skipped))
            continue
        leading.update(() if steps else values)
        for name, value in values.items():
            (waiting if name in leading else current)[name] = value
    # What is printed last is no start of a step, whichever side of its time it usually stands.
    current.update({name: value for name, value in waiting.items() if not math.isfinite(value)})
    return steps


def _time_key(records: Sequence[Values]) -> str:
    """A script that prints both units prints each time twice."""
    for record in records:
        times_s = [time * unit_s for name, unit_s in TIME_UNITS_S.items() if (time := record.get(name))]
        if times_s and max(times_s) > 2 * min(times_s) > 0:
            both = " and ".join(f"{name}={record[name]:g}" for name in TIME_UNITS_S)
            raise RunFailed("crashed", f"A line has {both}, which disagree. Print one, or name it in engine.json_keys.")
    return max(TIME_UNITS_S, key=lambda name: sum(bool(record.get(name)) for record in records))


def _without_nulls(records: Sequence[Values]) -> Iterable[dict[str, float]]:
    """A `null` stands for a step with no loss, or for NaN, as some writers of JSON spell it.

    It is NaN where the numbers stop for good: for longer than they ever paused.
    """
    failed_from = {}
    for name in WATCHED:
        places = [place for place, record in enumerate(records) if name in record]
        printed = [turn for turn, place in enumerate(places) if records[place][name] is not None]
        if len(printed) > 1:
            pause = max(later - earlier for earlier, later in zip([-1, *printed], printed, strict=False))
            if printed[-1] + pause < len(places):
                failed_from[name] = places[printed[-1] + pause]
    for place, record in enumerate(records):
        failed = {name: math.nan for name, start in failed_from.items() if place >= start and name in record}
        yield {name: value for name, value in record.items() if value is not None} | failed
