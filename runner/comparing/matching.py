"""Pairs the points of two folders by what they do."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.core.errors import BadInput
from runner.core.result import Result
from runner.core.sweep import SWEEP_FILE, Sweep, load_results

UNFINISHED = "It has no result that can be read."
_METHOD = ("iters", "warmup", "budget_s", "time_limit_s", "seed", "profile", "launcher.chdir", "launcher.max_running")
"""Runs that differ only in these are repeats of one point."""
_CIRCUMSTANCES = (
    *("launcher", "hardware", "env", "calibration"),
    *(
        f"engine.{key}"
        for key in ("python", "code_base", "cache", "download_limit_s", "profile", "year", "kernels_off")
    ),
    *(f"arch.{key}" for key in ("name", "small", "typical", "source", "hf_config")),
)
"""These tell points apart only where one folder has the same work under several of them."""
_ROUTING = "engine.balanced_routing"

Settings = dict[str, Any]


@dataclass(frozen=True)
class Repeats:
    """The runs of one point."""

    results: Sequence[Result]

    @cached_property
    def settings(self) -> Settings:
        return settings_of(self.results[0])

    @cached_property
    def good(self) -> list[Result]:
        return [result for result in self.results if failure_of(result) is None]

    @property
    def overrides(self) -> list[str]:
        return self.results[0].overrides


@dataclass(frozen=True)
class Matches:
    pairs: list[tuple[Repeats, Repeats]]
    vanished: list[Repeats]
    appeared: list[Repeats]


def failure_of(result: Result) -> str | None:
    if result.status == "estimated":
        return None if result.predicted.get("fits", True) else "predicted not to fit"
    return None if result.status == "ok" else "unfinished" if result.reason == UNFINISHED else result.status


def read_runs(folder: Path) -> list[Result]:
    """With a stand-in for each point that has no result, so that a sweep which broke off cannot pass for whole."""
    folder = folder.parent if folder.is_file() and folder.name == "result.json" else folder
    found, faults = load_results(folder.absolute())
    if (folder / SWEEP_FILE).exists():
        sweep = Sweep.open(folder)
        missing = (point for number, point in enumerate(sweep.points) if sweep.point_folder(number) not in found)
        runs = [*found.values(), *(point.ended("cancelled", UNFINISHED) for point in missing)]
    else:
        runs = [] if faults else list(found.values())
    if not (found and runs):
        raise BadInput(faults[0] if faults else f"{folder} holds no results. Give the folder that was `out=`.")
    return runs


def flattened(values: Mapping[str, Any]) -> Settings:
    """A group's keys as `group.key`. What lies deeper stays one value."""
    flat: Settings = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            flat[key] = value
    return flat


def settings_of(result: Result) -> Settings:
    settings = {key: value for key, value in flattened(result.spec).items() if key not in _METHOD}
    if result.status != "estimated":
        settings[_ROUTING] = bool(settings.get("arch.experts")) and _was_balanced(result, settings)
    return settings


def _was_balanced(result: Result, settings: Settings) -> bool:
    """As it ran, whatever was asked: experts that all get tokens do other work than a few that get them all."""
    if result.status == "ok" or "routing" in result.method:
        return result.method.get("routing") == "balanced"
    return settings.get(_ROUTING, False) is not False  # it failed too early to say, and null is the default


def kind_of(result: Result) -> str:
    """Runs of different kinds are never compared."""
    engine = result.spec.get("engine")
    if isinstance(engine, dict) and engine.get("name") == "estimator":
        return "predictions"
    return "CPU runs" if result.spec.get("device") == "cpu" else "GPU runs"


def is_under(key: str, names: Sequence[str]) -> bool:
    return key in names or key.partition(".")[0] in names


def match(base: Sequence[Result], new: Sequence[Result], ignored: Sequence[str] = ()) -> Matches:
    sides = [[(result, settings_of(result)) for result in side if result.status != "invalid"] for side in (base, new)]
    known = [{key for _, settings in side for key in settings} for side in sides]
    every = sorted(key for key in known[0] | known[1] if not is_under(key, ignored))
    # A key that one side lacks altogether is one that its version of Meshrunner, or its engine, did not have.
    work = [key for key in every if key in known[0] & known[1] and not is_under(key, _CIRCUMSTANCES)]
    circumstances = [key for key in every if key not in work]
    alike: dict[str, tuple[list[tuple[Result, Settings]], ...]] = defaultdict(lambda: ([], []))
    for index, side in enumerate(sides):
        for result, settings in side:
            # A prediction is about its hardware, where a measurement only happened to be made on it.
            about = ["hardware.name"] * (result.status == "estimated" and "hardware.name" in every)
            alike[kind_of(result) + _key(settings, [*work, *about])][index].append((result, settings))
    found = Matches([], [], [])
    for both in alike.values():
        telling = [key for key in circumstances if any(_varies(side, key) for side in both)]
        old, now = (_by_key((_key(settings, telling), result) for result, settings in side) for side in both)
        found.pairs.extend((old[key], now[key]) for key in old if key in now)
        found.vanished.extend(old[key] for key in old if key not in now)
        found.appeared.extend(now[key] for key in now if key not in old)
    return _with_invalid(found, base, new)


def _with_invalid(found: Matches, base: Sequence[Result], new: Sequence[Result]) -> Matches:
    """An invalid point has no resolved spec, so it is known by the words that asked for it."""
    old, now = (_by_key((_words(one), one) for one in side if one.status == "invalid") for side in (base, new))
    pairs, vanished, appeared = list(found.pairs), [], []
    for point in found.vanished:
        if other := now.pop(_words(point.results[0]), None):
            pairs.append((point, other))
        else:
            vanished.append(point)
    for point in found.appeared:
        if other := old.pop(_words(point.results[0]), None):
            pairs.append((other, point))
        else:
            appeared.append(point)
    pairs += [(old.pop(key), now.pop(key)) for key in list(old) if key in now]
    return Matches(pairs, [*vanished, *old.values()], [*appeared, *now.values()])


def _words(result: Result) -> str:
    return json.dumps(sorted(result.overrides))


def _key(settings: Settings, keys: Sequence[str]) -> str:
    return json.dumps([_without_nulls(settings.get(key)) for key in keys], sort_keys=True)


def _without_nulls(value: Any) -> Any:
    """A key that is null was not given, as in a version that did not have it."""
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}


def _varies(side: Sequence[tuple[Result, Settings]], key: str) -> bool:
    return len(side) > 1 and any(settings.get(key) != side[0][1].get(key) for _, settings in side)


def _by_key(keyed: Iterable[tuple[str, Result]]) -> dict[str, Repeats]:
    groups = defaultdict(list)
    for key, result in keyed:
        groups[key].append(result)
    return {key: Repeats(results) for key, results in groups.items()}


def why_unmatched(base: Sequence[Result], new: Sequence[Result]) -> str:
    """For two folders with no point in common."""
    kinds = [sorted({kind_of(one) for one in side if one.status != "invalid"}) for side in (base, new)]
    if not set(kinds[0]) & set(kinds[1]):
        old, now = (" and ".join(side) or "only invalid points" for side in kinds)
        return f"BASE holds {old} and NEW holds {now}, which are never compared. Run both in the same way."
    first = next(one for one in new if one.status != "invalid" and kind_of(one) in kinds[0])
    own = settings_of(first)

    def differences(result: Result) -> dict[str, str]:
        other = settings_of(result)
        keys = [key for key in own if key in other and _key(own, [key]) != _key(other, [key])]
        keys = [key for key in keys if not is_under(key, _CIRCUMSTANCES)] or keys
        return {key: f"{key} ({other[key]!s:.40} and {own[key]!s:.40})" for key in keys}

    candidates = (one for one in base if one.status != "invalid" and kind_of(one) == kind_of(first))
    nearest = min(map(differences, candidates), key=len)
    groups = [key.partition(".")[0] for key in nearest]
    names = dict.fromkeys(group if groups.count(group) > 2 else key for key, group in zip(nearest, groups, strict=True))
    return (
        f"No point of NEW does the same work as one of BASE. The nearest differ in "
        f"{', '.join(list(nearest.values())[:5]) or 'what was swept'}{', and more' * (len(nearest) > 5)}. "
        f"To compare across that, add --ignore {','.join(names) or 'KEY'}."
    )
