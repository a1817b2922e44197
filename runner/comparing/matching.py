"""Pairs the points of two folders by what they do."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.comparing.entries import UNFINISHED, Entry, compared_as, entries_by, grouped
from runner.core.errors import BadInput
from runner.core.overrides import key_of
from runner.core.result import Result
from runner.core.spec import DATASET_KEYS, KNOBS
from runner.core.sweep import SWEEP_FILE, Sweep, load_results
from runner.core.training import TRAINING_KEYS
from runner.engines.base import FIRST_KNOBS

_METHOD = ("iters", "warmup", "budget_s", "time_limit_s", "seed", "profile", "launcher.chdir", "launcher.max_running")
"""Runs that differ only in these are repeats of one point."""
_CIRCUMSTANCES = (
    *("launcher", "hardware", "env", "calibration"),
    *(f"engine.{key}" for key in ("python", "code_base", "cwd", "data", "tokenizer", "cache", "download_limit_s")),
    *(f"engine.{key}" for key in ("profile", "year", "kernels_off")),
    *(f"arch.{key}" for key in ("name", "small", "typical", "source", "hf_config")),
)
"""These tell points apart only where one folder has the same work under several of them."""
_ROUTING = "engine.balanced_routing"

Settings = dict[str, Any]


@dataclass(frozen=True)
class Matches:
    pairs: list[tuple[Entry, Entry]]
    vanished: list[Entry]
    appeared: list[Entry]


def read_runs(folder: Path) -> list[Result]:
    """With a stand-in for each point that has no result, so that a sweep which broke off cannot pass for whole."""
    folder = folder.parent if folder.is_file() and folder.name == "result.json" else folder
    results, faults = load_results(folder.absolute())
    if (folder / SWEEP_FILE).exists():
        sweep = Sweep.open(folder)
        missing = (point for number, point in enumerate(sweep.points) if sweep.point_folder(number) not in results)
        runs = [*results.values(), *(point.ended("cancelled", UNFINISHED) for point in missing)]
    else:
        runs = [] if faults else list(results.values())
    if not (results and runs):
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


def knobs_off(result: Result) -> Settings:
    """A knob that the result was stored without is off, and so is a searched switch that is false.

    What an imported log could have said, and did not, stays unknown.
    """
    unknown = FIRST_KNOBS if "imported_from" in result.environment else ()
    return {
        key: knob.off
        for key, knob in KNOBS.items()
        if (knob.tries and not knob.of(result.spec) if "." in key else key not in result.spec and key not in unknown)
    }


def settings_of(result: Result) -> Settings:
    spec = {key: value for key, value in result.spec.items() if key not in (*DATASET_KEYS, "examples")}
    if digest := result.spec.get("dataset_digest"):  # a file is known by its lengths, wherever it lies
        spec["dataset"] = digest
    settings = {key: value for key, value in flattened(spec).items() if key not in _METHOD} | knobs_off(result)
    if folder := settings.get("engine.cwd"):  # a command's paths are known by their place in its folder
        argv = settings.get("engine.argv") or ()
        settings["engine.argv"] = [word.replace(f"{folder.rstrip('/')}/", "").removeprefix("./") for word in argv]
        if "engine.cwd" not in map(key_of, result.overrides):  # it is only where the user happened to stand
            del settings["engine.cwd"]
    # Those of a run are among its engine's options already.
    settings["unmodelled"] = sorted(result.unmodelled) if "imported_from" in result.environment else []
    if result.status != "estimated" and not result.rehearsal:
        settings[_ROUTING] = bool(settings.get("arch.experts")) and _was_balanced(result, settings)
    return settings


def _was_balanced(result: Result, settings: Settings) -> bool:
    """As it ran, whatever was asked: experts that all get tokens do other work than a few that get them all."""
    if result.status == "ok" or "routing" in result.method:
        return result.method.get("routing") == "balanced"
    return settings.get(_ROUTING, False) is not False  # it failed too early to say, and null is the default


def is_under(key: str, names: Sequence[str]) -> bool:
    return key in names or key.partition(".")[0] in names


def match(base: Sequence[Result], new: Sequence[Result], ignored: Sequence[str] = ()) -> Matches:
    sides = [[result for result in side if result.status != "invalid"] for side in (base, new)]
    settings = {id(result): settings_of(result) for side in sides for result in side}
    known = [{key for result in side for key in settings[id(result)]} for side in sides]
    every = sorted(key for key in known[0] | known[1] if not is_under(key, ignored))
    shared = (known[0] & known[1]) | _asked_for([*sides[0], *sides[1]], every)
    work = [key for key in every if key in shared and not is_under(key, _CIRCUMSTANCES)]
    circumstances = [key for key in every if key not in work]

    def work_of(result: Result) -> str:
        # A prediction is about its hardware, where a measurement only happened to be made on it.
        about = ["hardware.name"] * (result.status == "estimated" and "hardware.name" in every)
        return compared_as(result).key + _key(settings[id(result)], [*work, *about])

    def points(results: Sequence[Result], keys: Sequence[str]) -> dict[str, Entry]:
        return entries_by(results, lambda result: _key(settings[id(result)], keys))

    by_work, matches = [grouped(side, work_of) for side in sides], Matches([], [], [])
    for job in by_work[0] | by_work[1]:
        both = [side.get(job, []) for side in by_work]
        repeated = [[settings[id(result)] for result in side] for side in both if len(side) > 1]
        telling = [key for key in circumstances if any(_varies(side, key) for side in repeated)]
        old, now = (points(side, telling) for side in both)
        matches.pairs.extend((old[key], now[key]) for key in old if key in now)
        matches.vanished.extend(old[key] for key in old if key not in now)
        matches.appeared.extend(now[key] for key in now if key not in old)
    return _with_invalid(matches, base, new)


def _asked_for(results: Iterable[Result], keys: Iterable[str]) -> set[str]:
    """The keys that count even where one side lacks them: the parts of a knob, and the switches that were typed.

    Any other such key is an option that one side's version of Meshrunner, or its engine, did not have.
    """
    typed = {key_of(override) for result in results for override in result.overrides} & KNOBS.keys()
    return {key for key in keys if key in typed or ("." in key and key.split(".")[0] in KNOBS)}


def _with_invalid(matches: Matches, base: Sequence[Result], new: Sequence[Result]) -> Matches:
    """An invalid point has no resolved spec, so it is known by its overrides."""
    old, now = (entries_by((run for run in side if run.status == "invalid"), _overrides) for side in (base, new))
    pairs, vanished, appeared = list(matches.pairs), [], []
    for point in matches.vanished:
        if other := now.pop(_overrides(point.first), None):
            pairs.append((point, other))
        else:
            vanished.append(point)
    for point in matches.appeared:
        if other := old.pop(_overrides(point.first), None):
            pairs.append((other, point))
        else:
            appeared.append(point)
    pairs += [(old.pop(key), now.pop(key)) for key in list(old) if key in now]
    return Matches(pairs, [*vanished, *old.values()], [*appeared, *now.values()])


def _overrides(result: Result) -> str:
    return json.dumps(sorted(result.overrides))


def _key(settings: Settings, keys: Sequence[str]) -> str:
    return json.dumps([without_nulls(settings.get(key)) for key in keys], sort_keys=True)


def without_nulls(value: Any) -> Any:
    """A key that is null was not given, as in a version that did not have it."""
    if not isinstance(value, dict):
        return value
    return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}


def _varies(side: Sequence[Settings], key: str) -> bool:
    return any(settings.get(key) != side[0].get(key) for settings in side)


def why_unmatched(base: Sequence[Result], new: Sequence[Result]) -> str:
    """For two folders with no point in common."""
    old, now = (grouped((run for run in side if run.status != "invalid"), compared_as) for side in (base, new))
    if not (kind := next((kind for kind in now if kind in old), None)):
        held = [" and ".join(sorted(kind.plural for kind in side)) or "only invalid points" for side in (old, now)]
        return f"BASE holds {held[0]} and NEW holds {held[1]}, which are never compared. Run both in the same way."
    first = now[kind][0]
    ours = settings_of(first)

    def differences(result: Result) -> dict[str, str]:
        theirs, shown = settings_of(result), [settings_of(side.shown()) for side in (result, first)]
        counted = (ours.keys() & theirs.keys()) | _asked_for([first, result], ours | theirs)
        keys = [key for key in ours | theirs if key in counted and _key(ours, [key]) != _key(theirs, [key])]
        keys = [key for key in keys if not is_under(key, _CIRCUMSTANCES)] or keys
        return {key: f"{key} ({shown[0].get(key)!s:.40} and {shown[1].get(key)!s:.40})" for key in keys}

    nearest = min(map(differences, old[kind]), key=len)
    if trained := [told for key, told in nearest.items() if key in TRAINING_KEYS]:
        return f"BASE and NEW train different weights, and so are never compared: they differ in {', '.join(trained)}."
    groups = [key.partition(".")[0] for key in nearest]
    names = dict.fromkeys(group if groups.count(group) > 2 else key for key, group in zip(nearest, groups, strict=True))
    return (
        f"No point of NEW does the same work as one of BASE. The nearest differ in "
        f"{', '.join(list(nearest.values())[:5]) or 'what was swept'}{', and more' * (len(nearest) > 5)}. "
        f"To compare across that, add --ignore {','.join(names) or 'KEY'}."
    )
