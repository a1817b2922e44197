"""Turns the search into a plan: how many replicas of what, with their figures, commands and cost."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from runner.core.errors import BadInput
from runner.core.spec import LAYOUT_KEYS, LOAD_KEYS, RunSpec
from runner.engines.base import model_facts
from runner.estimate.checked import beyond_checks
from runner.estimate.cost import estimate_of
from runner.estimate.predict import predicted
from runner.estimate.workloads.serve import cost_of
from runner.planning.bill import bill, tokens_of
from runner.planning.contenders import engine_spaces, why_estimated
from runner.planning.export import export_winner
from runner.planning.measuring import LayoutRun, briefly_told, run_of, shared_overrides, unchecked_run
from runner.planning.plan import Candidate, Plan, write_plan_file
from runner.planning.plan_files import write_candidates, write_points
from runner.planning.search import headroom, refuse_without_layouts
from runner.planning.serving.deployments import Deployment, deployments, served_setting
from runner.planning.serving.search import OUTDONE, search
from runner.planning.serving.words import assumptions, ways_out
from runner.planning.space import SearchSpace

CURVE = (0.1, 0.5, 0.8, 1.0, 1.15)
"""The loads at which the best layout's latency is drawn, as shares of its highest."""
SERVER_KEYS = ("gpus", "tp", "pp", "ep", "dp", "max_seqs", "max_batched_tokens")


class _Pick(NamedTuple):
    candidate: Candidate
    run: LayoutRun
    deployment: Deployment


def write_plan(space: SearchSpace, folder: Path) -> Plan:
    plan, winner = make_plan(space)
    write_plan_file(folder, plan)
    write_points(folder, plan)
    write_candidates(folder, plan, api_server=served_setting(space).framework.api_server)
    if winner:
        export_winner(winner, folder)
    return plan


def make_plan(asked: SearchSpace) -> tuple[Plan, RunSpec | None]:
    """With the spec of one replica of the best layout, if an engine can start it."""
    space, remarks = _runnable(asked)
    spec, setting = space.spec, served_setting(space)
    found = search(space, setting)
    if not (found.replicas or found.slow or found.too_large):
        refuse_without_layouts(space, found.dropped)
    ranked = deployments(space, found)
    picks = [_pick(asked, space, deployment) for deployment in ranked[: space.options.top]]
    found.dropped[OUTDONE] += len(ranked) - len(picks)
    best, first, winner = [pick.candidate for pick in picks], picks[0].deployment if picks else None, None
    if first:
        name, ends = _highest_name(first), first.highest_interval()
        best[0].predicted.update({f"{name}_low": ends[0], f"{name}_high": ends[1]})
        remarks += filter(None, [beyond_checks(setting, first.server.layout)])
        winner = _one_replica(space, first) if space.engine.measures else None
    measured = [pick.run.values for pick in picks if pick.run.spec.engine.name == spec.engine.name]
    plan = Plan(
        overrides=asked.typed,
        spec=spec.model_dump(mode="json"),
        engines={spec.engine.name: spec.engine.model_dump(mode="json")},
        model=model_facts(spec),
        fixed=dict(asked.fixed),
        load={key: value for key in LOAD_KEYS if key not in LAYOUT_KEYS and (value := getattr(spec, key)) is not None},
        assumptions=[*remarks, *assumptions(space, setting)],
        total_tokens=tokens_of(space),
        price_per_gpu_hour=space.options.price_per_gpu_hour,
        considered=found.dropped.total() + len(best),
        dropped=dict((+found.dropped).most_common()),
        limited=bool(found.slow or found.replicas),
        best=best,
        curve=list(_curve(first)) if first else [],
        server_command=winner and space.engine.server_command(winner),
        ways_out=ways_out(space, found, enough=bool(first and not first.falls_short)),
        sweep_overrides=shared_overrides(space, max((point["gpus"] for point in measured), default=1)),
        points=measured,
    )
    return plan, winner


def _runnable(asked: SearchSpace) -> tuple[SearchSpace, list[str]]:
    """The work as the chosen engine would serve it, or the first that can; or else the estimator's, with the reason."""
    if asked.chosen:
        _refuse_work(asked)
        return asked, []
    spaces, objections = engine_spaces(asked)
    for name, space in spaces.items():
        try:
            _refuse_work(space)
        except BadInput as error:
            objections[name] = briefly_told(error, name)
        else:
            return space, []
    return asked, [why_estimated(asked, objections)]


def _refuse_work(space: SearchSpace) -> None:
    """For what no layout would mend. The engine's rules say which layouts it takes."""
    smallest = dict.fromkeys(("gpus", "tp", "pp", "ep", "dp"), 1)
    space.engine.check(unchecked_run(space, smallest | {"requests": space.spec.requests or 1}))


def layout_of(deployment: Deployment) -> dict[str, Any]:
    """With its load, by the keys that ask for them."""
    load = {"concurrency": int(deployment.size)} if deployment.capacity.closed else {"rate": deployment.size}
    return {key: int(getattr(deployment.server.layout, key)) for key in SERVER_KEYS} | load


def _pick(asked: SearchSpace, space: SearchSpace, deployment: Deployment) -> _Pick:
    server, layout = deployment.server, layout_of(deployment)
    cost = estimate_of(server.setting, server.layout, cost_of(server, deployment.capacity.load(deployment.size)))
    figures = predicted(space.spec.workload, server.layout, cost) | {_highest_name(deployment): deployment.highest}
    run, remark = _run(asked, space, layout)
    candidate = Candidate(
        engine=space.spec.engine.name,
        layout=layout,
        predicted=figures,
        headroom_share=headroom(server.setting, server.layout, cost),
        tight=False,  # requests that find no room wait, and the simulation has them do so
        **bill(space, layout["gpus"], layout["gpus"] / figures["tokens_per_s"])._asdict(),
        overrides=run.overrides,
        remark=remark,
    )
    return _Pick(candidate, run, deployment)


def _run(asked: SearchSpace, space: SearchSpace, layout: dict[str, Any]) -> tuple[LayoutRun, str | None]:
    """With how it differs from the layout."""
    name, bounded = space.spec.engine.name, _bounds(space) | layout
    if not space.engine.measures:
        return run_of(space, bounded), None
    if layout["ep"] > layout["tp"]:
        remark = f"It only estimates: engine={name} does not measure ranks that share experts across dp."
        return run_of(asked, bounded | {"engine.framework": space.engine.framework}), remark
    remark = f"It measures one of the {layout['dp']} replicas."
    return measuring_run(space, layout), remark if layout["dp"] > 1 else None


def measuring_run(space: SearchSpace, layout: Mapping[str, Any]) -> LayoutRun:
    """Of one replica, with the planned lengths, which an engine would otherwise spread."""
    lengths = {} if space.spec.length_spread is not None or space.spec.recorded else {"length_spread": 0}
    return run_of(space, {**_bounds(space), **layout, **lengths})


def _bounds(space: SearchSpace) -> dict[str, int]:
    return {key: value for key in ("concurrency", "requests") if (value := getattr(space.spec, key))}


def _one_replica(space: SearchSpace, deployment: Deployment) -> RunSpec:
    ranks = {"dp": round(deployment.server.step.sharers), "gpus": deployment.replica_gpus}
    return unchecked_run(space, layout_of(deployment) | ranks)


def _highest_name(deployment: Deployment) -> str:
    return "highest_concurrency" if deployment.capacity.closed else "highest_rate_per_s"


def _curve(deployment: Deployment) -> Iterator[dict[str, float]]:
    capacity, server = deployment.capacity, deployment.server
    sizes: Sequence[float] = [share * deployment.highest for share in CURVE]
    for size in dict.fromkeys(max(round(size), 1) for size in sizes) if capacity.closed else sizes:
        figures = server.run(capacity.load(size)).figures(server.setting.latency_limits)
        yield {"concurrency" if capacity.closed else "rate": size} | figures
