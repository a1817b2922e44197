"""The engines that a plan is for, each with a search of the layouts that it takes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from runner.core.errors import BadInput
from runner.core.overrides import format_overrides
from runner.core.spec import KNOBS, LAYOUT_KEYS
from runner.planning.measuring import briefly_told, placed, run_of, unchecked_run
from runner.planning.search import Search, refuse_invalid, search
from runner.planning.sizing import sized, sized_alike
from runner.planning.space import SearchSpace, measuring_engines

MOST_VETTED = 2000
"""The rows of a ranking among which each knob that is on is put to its engine."""


def searches(asked: SearchSpace) -> tuple[list[Search], list[str]]:
    """One for the chosen engine, or for each that can run the work, or else for the estimator and with the reason."""
    if asked.chosen:
        return [runnable_search(placed(sized(asked)))], []
    spaces, objections = engine_spaces(asked)
    while spaces:
        found = []
        rivals = list(spaces.values())
        for name, space in zip(list(spaces), sized_alike(rivals), strict=True):
            try:
                found.append(runnable_search(placed(space)))
            except BadInput as error:
                objections[name] = briefly_told(error, name)
                del spaces[name]
        if found and (len(found) == len(rivals) or "gpus" in asked.fixed):  # or a dropout may have decided the GPUs
            return found, []
    return [runnable_search(sized(asked))], [why_estimated(asked, objections)]


def engine_spaces(asked: SearchSpace) -> tuple[dict[str, SearchSpace], dict[str, str]]:
    """By the names of the engines that measure its workload: the work as each would run it, or its objection."""
    spaces, objections = {}, {}
    for name in measuring_engines(asked.spec.workload):
        try:
            spaces[name] = _space_of(asked, name)
        except BadInput as error:
            objections[name] = briefly_told(error, name)
    return spaces, objections


def why_estimated(asked: SearchSpace, objections: Mapping[str, str]) -> str:
    framework = asked.switches.get("engine.framework")
    if framework and all("engine.framework" in asked.lacking(name) for name in objections):
        return f"No engine here runs engine.framework={framework}, so each command estimates its layout."
    return " ".join(["No engine here can run this, so the plan is the estimator's.", *objections.values()])


def _space_of(asked: SearchSpace, name: str) -> SearchSpace:
    """Raises BadInput where the engine cannot run the work in any layout."""
    if lacking := asked.lacking(name):
        raise BadInput(f"engine={name} does not take {' '.join(format_overrides(lacking))}")
    space = placed(asked.for_engine(name))
    # This spares a large search. With no layout key or switch given, only the work can be at fault.
    if not (space.in_flight_key or space.switches or space.fixed.keys() & LAYOUT_KEYS):
        space.engine.check(space.spec)
    return space


def runnable_search(space: SearchSpace) -> Search:
    """Without the knobs that its engine refuses for a reason that is no rule, such as a kernel that it lacks.

    Raises BadInput where no layout is left.
    """
    while True:
        found = search(space)
        refuse_invalid(found)
        if not (refused := set(_refused_keys(found)) if space.engine.measures else ()):
            return found
        space = space.barring(refused)


def _refused_keys(found: Search) -> Iterator[str]:
    space = found.space
    ranked = next(filter(len, (found.ranked, found.slow, found.leanest))).take(slice(MOST_VETTED))
    columns = ranked.columns()
    idle = {key: KNOBS[key].idle(space.spec) for key in columns if key in space.free_keys}
    firsts = {int(np.argmax(columns[key] != value)) for key, value in idle.items()}
    for position in sorted({0, *firsts}):
        layout = ranked.layout(position)
        if objection := _objection(space, layout):
            on = (key for key in reversed(idle) if columns[key][position] != idle[key])
            cures = (key for key in on if _objection(space, layout | {key: KNOBS[key].stated(idle[key])}) != objection)
            if key := next(cures, None):
                yield key
            elif position == 0:
                run_of(space, layout)  # this raises the objection


def _objection(space: SearchSpace, layout: Mapping[str, Any]) -> str | None:
    try:
        space.engine.check(unchecked_run(space, layout))
    except BadInput as error:
        return str(error)
    return None
