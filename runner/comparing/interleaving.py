"""Runs both sides of some points again, in turn, so that whatever the machine does falls on both alike."""

from collections.abc import Iterator, Sequence

from runner.comparing.comparison import Pair
from runner.comparing.machine import INTERLEAVED
from runner.core.point import Point
from runner.core.result import Result
from runner.core.spec import RunSpec
from runner.engines.base import interpreter
from runner.resolve.provenance import provenance

ROUNDS = 5
SIDES = ("base", "new")


def turns(pairs: Sequence[Pair], rounds: int, sitting: str) -> Iterator[tuple[str, int, list[Point]]]:
    """Each side's name, its round and its points. The side that goes first changes, so a trend favours neither."""
    for number in range(rounds):
        for side in (0, 1) if number % 2 == 0 else (1, 0):
            yield SIDES[side], number, [_again(pair[side].good[0], number, sitting) for pair in pairs]


def _again(result: Result, repeat: int, sitting: str) -> Point:
    frozen = {name: getattr(result, name) for name in ("overrides", "spec", "model", "predicted")}
    return Point(**frozen, repeat=repeat, environment=provenance() | {INTERLEAVED: sitting})


def why_unrepeatable(pair: Pair) -> str | None:
    """Why a new run of either side would not be of the code that it measured."""
    old, new = (side.good[0] for side in pair)
    if any("imported_from" in run.environment for run in (old, new)):
        return "a log from elsewhere cannot be run again here"
    places = [_place(run) for run in (old, new)]
    if places[0] != places[1]:
        return None
    if changed := changed_versions(old, new):
        return f"both sides ran in one environment, whose {changed} has changed since. Give each its own engine.python"
    commit = "git_commit" if any(places[0][1:]) else "meshrunner_commit"
    if old.environment.get(commit) != new.environment.get(commit):
        return "both sides ran in one folder, whose commit has changed since. Give each its own checkout"
    return None


def changed_versions(old: Result, new: Result) -> str:
    """The names of the packages that differ."""
    before, now = (run.environment.get("versions") or {} for run in (old, new))
    return ", ".join(name for name in before if now.get(name, before[name]) != before[name])


def _place(result: Result) -> tuple[str | None, ...]:
    """Its interpreter, and the folders of the user's own code."""
    spec = RunSpec.parse(result.spec)
    folders = (getattr(spec.engine, name, None) for name in ("cwd", "code_base"))
    return interpreter(spec), *folders, spec.env.get("PYTHONPATH")
