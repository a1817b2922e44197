"""Compares kinds and counts of GPUs for one piece of work, each by its best layout."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from runner.core.errors import BadInput
from runner.core.overrides import by_key, key_of
from runner.core.spec import RunSpec
from runner.core.workloads import WORKLOADS
from runner.planning.deadline import DeadlineSearch
from runner.planning.export import export_winner
from runner.planning.make_plan import make_plan, plan_of, with_winner
from runner.planning.plan import Candidate, ClusterChoice, Plan, write_plan_file
from runner.planning.plan_files import write_candidates, write_points
from runner.planning.space import SearchSpace


class _Planned(NamedTuple):
    space: SearchSpace
    plan: Plan
    winner: RunSpec | None

    @property
    def name(self) -> str:
        gpus = self.plan.best[0].layout["gpus"] if self.plan.best else self.space.fixed.get("gpus")
        return f"{f'{gpus:,} x ' if gpus else ''}{self.space.hardware.name}"

    @property
    def candidate(self) -> Candidate:
        plan, best = self.plan, self.plan.best[0]
        alone = [override for override in plan.overrides if key_of(override) not in ("deadline_days", "top", "gpus")]
        cluster = ClusterChoice(
            spec=plan.spec | {"engine": plan.engines[best.engine or ""]},
            price_per_gpu_hour=plan.price_per_gpu_hour,
            overrides=[*alone, *[f"gpus={self.space.fixed.get('gpus')}"] * ("gpus" in self.space.fixed)],
        )
        return best.model_copy(update={"cluster": cluster})


def write_comparison(spaces: Sequence[SearchSpace], typed: Sequence[str], folder: Path) -> None:
    """`typed` has the overrides of the whole command."""
    _refuse(spaces[0])
    planned, others, objections = list[_Planned](), list[_Planned](), dict[str, BadInput]()
    for space in spaces:
        try:
            own, *more = _planned(replace(space, options=space.options.model_copy(update={"top": 1})))
        except BadInput as error:
            gpus = space.fixed.get("gpus")
            objections[f"{f'{gpus:,} x ' if gpus else ''}{space.hardware.name}"] = error
        else:
            planned, others = [*planned, own], others + more
    if not planned:
        raise next(iter(objections.values()))
    deadline = spaces[0].options.deadline_days
    ranked = sorted((one for one in planned if one.plan.best), key=lambda one: _order(one, deadline))
    left_out = [f"{one.name} has no layout. {' '.join(one.plan.ways_out)}" for one in planned if not one.plan.best]
    left_out += [f"{name} is left out. {error}" for name, error in objections.items()]
    first = (ranked or planned)[0]
    plan = first.plan.model_copy(
        update={
            "overrides": list(typed),
            "best": [one.candidate for one in ranked],
            "other_sizes": [one.candidate for one in others if one.plan.best],
            "deadline_days": deadline,
            "considered": sum(one.plan.considered for one in planned),
            "dropped": dict(sum((Counter(one.plan.dropped) for one in planned), Counter[str]()).most_common()),
            "assumptions": _assumptions(ranked or planned),
            "ways_out": left_out,
            "points": [_hardware(one.space) | one.plan.points[0] for one in ranked if one.plan.points],
            "risky": None,
            "may_fit": [],
            "front": [],
            "lighter_work": [],
            "sweep_overrides": [],
        }
    )
    write_plan_file(folder, plan)
    write_points(folder, plan)
    write_candidates(folder, plan)
    if first.winner:
        export_winner(first.winner, folder)


def _refuse(space: SearchSpace) -> None:
    if WORKLOADS[space.spec.workload].has("graph"):
        raise BadInput(f"A plan for workload={space.spec.workload} takes one hardware and one gpus. Plan each apart.")
    if "top" in space.options.model_fields_set:
        raise BadInput("top means nothing where clusters are compared, since each shows its best. Leave it out.")


def _planned(space: SearchSpace) -> list[_Planned]:
    """That of its cluster, and then those of other sizes that were tried."""
    if WORKLOADS[space.spec.workload].has("load"):
        from runner.planning.serving.make_plan import make_plan as serving_plan  # late: it loads the simulation

        return [_Planned(space, *serving_plan(space))]
    if "gpus" in space.fixed or not space.options.deadline_days:
        return [_Planned(space, *with_winner(*make_plan(space)))]
    sizes = DeadlineSearch(space)
    sized = {gpus: space.holding(gpus=gpus) for gpus in (sizes.chosen, *sizes.round_counts)}
    return [_Planned(one, *with_winner(*plan_of(one, *sizes.tried[gpus][:2]))) for gpus, one in sized.items()]


def _order(one: _Planned, deadline: float | None) -> tuple[float, bool, float]:
    """Those that are in time come first, by their cost. With no price, GPU-hours stand for it."""
    best = one.plan.best[0]
    falls_short = best.tight or bool(one.plan.limited and one.plan.ways_out and one.plan.curve)
    return max(best.days or 0, deadline) if deadline else 0, falls_short, best.cost or best.gpu_hours


def _hardware(space: SearchSpace) -> dict[str, str]:
    return {key: value for key, value in by_key(space.request.overrides).items() if key == "hardware"}


def _assumptions(planned: Sequence[_Planned]) -> list[str]:
    """What does not hold for all is said of its own cluster."""
    shared = set.intersection(*(set(one.plan.assumptions) for one in planned))
    own = [
        f"{one.name}: {sentence}"
        for one in planned
        for sentence in (*one.plan.assumptions, *one.plan.ways_out)
        if sentence not in shared and one.plan.best
    ]
    return [*(sentence for sentence in planned[0].plan.assumptions if sentence in shared), *own]
