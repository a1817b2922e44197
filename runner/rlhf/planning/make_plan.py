"""Turns the search for a placement into a plan, and writes its files."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.core.errors import BadInput
from runner.core.overrides import format_overrides, key_of
from runner.core.rlhf import PLACEMENT_KEYS
from runner.core.spec import PLACED_KEYS, PLACED_KNOBS, PLAIN_LAYOUT
from runner.core.sweep import TABLE_FILE
from runner.engines.base import model_facts
from runner.estimate.checked import beyond_checks
from runner.planning.export import WINNER_FOLDER, write_job_files
from runner.planning.plan import write_plan_file
from runner.planning.search import node_gpus
from runner.planning.sizing import growing_counts
from runner.planning.space import SearchSpace
from runner.rlhf.cost.iteration import Iteration, Placed
from runner.rlhf.cost.moves import Mesh
from runner.rlhf.cost.placement import MOST_GPUS, call_layouts, call_spec
from runner.rlhf.cost.predict import predicted
from runner.rlhf.planning.checks import check
from runner.rlhf.planning.layouts import TimedPlacement
from runner.rlhf.planning.plan import BEST, COLOCATED, ONE_LAYOUT, VERL, VERL_FILE, Placement, RlhfPlan
from runner.rlhf.planning.search import PlacementSpace
from runner.rlhf.planning.verl import best_for_verl, left_out_words, verl_overrides
from runner.tables.columns import prediction_cells, spec_row
from runner.tables.csv_files import write_table

_PLAIN = PLAIN_LAYOUT | {"first_gpu": 0, "micro_batch": 1}
_PLAIN |= {"zero": 1, "sequence_parallel": True, "offload": False}
_SAVERS_OFF = {knob.name: False for knob in PLACED_KNOBS if knob.saves_memory and knob.off is None}
_PLAIN |= _SAVERS_OFF


def write_plan(space: SearchSpace, folder: Path) -> RlhfPlan:
    plan = make_plan(space)
    write_files(folder, plan)
    return plan


def make_plan(asked: SearchSpace) -> RlhfPlan:
    gpus = asked.fixed.get("gpus")
    space = _space(asked, gpus) if gpus else _fewest(asked, node_gpus(asked)) or _space(asked, node_gpus(asked))
    space.refuse_invalid()
    iteration, spec = space.iteration, space.iteration.spec
    kinds = {ONE_LAYOUT: space.one_layout()}
    verl: dict[str, Any]
    try:
        kinds[VERL] = for_verl = best_for_verl(space)
        verl = {"verl": verl_overrides(iteration, for_verl.placed), "verl_remark": left_out_words(spec)}
    except BadInput as error:
        verl = {"verl_remark": str(error)}
    together = (kind for kind in kinds.values() if kind and {call.mesh for call in kind.placed} == {space.whole})
    kinds[COLOCATED] = space.colocated(best=min(together, key=lambda kind: kind.time_s, default=None))
    simpler = {name: kind for name in (VERL, COLOCATED, ONE_LAYOUT) if (kind := kinds.get(name))}
    best, lower_bound_s = space.best(min(simpler.values(), key=lambda kind: kind.time_s, default=None))
    plan = RlhfPlan(
        overrides=asked.typed,
        spec=spec.model_dump(mode="json"),
        model=model_facts(spec),
        assumptions=_assumptions(asked, iteration),
        total_tokens=asked.options.total_tokens or 1e9,
        price_per_gpu_hour=asked.options.price_per_gpu_hour,
    )
    if best is None:
        return plan.model_copy(update={"ways_out": _ways_out(asked, space)})
    return plan.model_copy(
        update={
            "assumptions": [*plan.assumptions, *_unchecked(iteration, best.placed)],
            "placements": _placements(asked, plan, iteration, {BEST: best} | simpler),
            "lower_bound_s": lower_bound_s,
            "gain_over_one_layout": simpler[ONE_LAYOUT].time_s / best.time_s - 1 if ONE_LAYOUT in simpler else None,
            "measuring": [check(asked, work, one) for work, one in zip(iteration.works, best.placed, strict=True)],
            **verl,
        }
    )


def _space(asked: SearchSpace, gpus: int, *, savers: bool = True) -> PlacementSpace:
    fixed = {knob.name: asked.fixed[knob.key] for knob in PLACED_KNOBS if knob.key in asked.fixed}
    if memory_share := getattr(asked.spec.engine, "memory_share", None):
        fixed["memory_share"] = memory_share
    iteration = Iteration(asked.spec.model_copy(update={"gpus": gpus}))
    return PlacementSpace(iteration, fixed if savers else _SAVERS_OFF | fixed)


def _fewest(asked: SearchSpace, first: int) -> PlacementSpace | None:
    """On the fewest GPUs, from `first` up, on which every call fits with no memory saver."""
    places = (asked.spec.placement or {}).values()
    first = max([first, *((place.first_gpu or 0) + (place.gpus or 1) for place in places)])
    for gpus in growing_counts(asked, first):
        if gpus > min(MOST_GPUS, 256 * first) or (asked.spec.device == "cpu" and gpus > first):
            break
        if not _space(asked, gpus, savers=False).unplaceable():
            return _space(asked, gpus)
    return None


def _placements(
    asked: SearchSpace, plan: RlhfPlan, iteration: Iteration, kinds: dict[str, TimedPlacement]
) -> list[Placement]:
    names: dict[tuple[str, ...], list[str]] = {}
    for name, kind in sorted(kinds.items(), key=lambda pair: pair[1].time_s):
        names.setdefault(tuple(_estimator_overrides(asked, iteration, kind.placed)), []).append(name)
    placements = []
    for overrides, alike in names.items():
        block = predicted(iteration, kinds[alike[0]].placed)
        gpu_hours = plan.total_tokens / block["tokens_per_s"] * iteration.spec.gpus / 3600
        cost = plan.price_per_gpu_hour and plan.price_per_gpu_hour * gpu_hours
        placements.append(
            Placement(names=alike, predicted=block, overrides=list(overrides), gpu_hours=gpu_hours, cost=cost)
        )
    return placements


def _estimator_overrides(asked: SearchSpace, iteration: Iteration, placed: Sequence[Placed]) -> list[str]:
    """Each call gets the keys in which it differs from what it would inherit."""
    kept = asked.request.overrides_but({"gpus", "parallelism", "placement", *(knob.key for knob in PLACED_KNOBS)})
    overrides = [override for override in kept if key_of(override) != "engine"]
    plain = _PLAIN | {key: value for key, value in asked.fixed.items() if key in PLACED_KEYS}
    overrides += format_overrides({key: value for key, value in plain.items() if value != _PLAIN[key] and key != "dp"})
    plain |= {"gpus": iteration.spec.gpus}
    values: dict[str, Any] = {}
    for work, one, home in zip(iteration.works, placed, (placed[home] for home in iteration.homes), strict=True):
        inherited = plain | (_keys(home) | {"offload": False} if work.call.does == "score" and one is not home else {})
        differing = {key: value for key, value in _keys(one).items() if value != inherited.get(key)}
        if differing.keys() & Mesh._fields or inherited["gpus"] != iteration.spec.gpus:
            differing = one.mesh._asdict() | differing
        values |= {f"placement.{work.call.name}.{key}": value for key, value in differing.items()}
    return [f"engine={asked.spec.engine.name}", *overrides, f"gpus={iteration.spec.gpus}", *format_overrides(values)]


def _keys(one: Placed) -> dict[str, Any]:
    """Keys that have nothing to act on are at their plain values."""
    keys = {**one.mesh._asdict(), **one.layout, "offload": one.offload}
    if "sequence_parallel" in keys and keys["tp"] == 1:
        keys["sequence_parallel"] = True
    if "recompute" not in keys and keys.get("zero") == 0:
        keys["zero"] = 1
    return keys


def _assumptions(asked: SearchSpace, iteration: Iteration) -> list[str]:
    spec, given, sentences = iteration.spec, asked.request.values, []
    if "gpus" not in asked.fixed:
        sentences.append(f"No gpus= was given, so this is for gpus={spec.gpus}: one node, or the fewest that will do.")
    if given.get("global_batch") is None:
        sentences.append(f"No global_batch= was given, so an iteration has {spec.global_batch} prompts.")
    if given.get("output_spread") is None or given.get("max_output_len") is None:
        sentences.append(
            f"Answers have a mean of {spec.output_len} tokens, and the longest {iteration.works[0].lengths.longest}; "
            "output_spread= and max_output_len= change that."
        )
    return sentences


def _unchecked(iteration: Iteration, placed: Sequence[Placed]) -> list[str]:
    """For the longest call that lies beyond the published runs. A forward pass is part of their training steps."""
    for work, one in sorted(zip(iteration.works, placed, strict=True), key=lambda pair: -pair[1].cost.run_s):
        layout = call_layouts(call_spec(work, one.mesh.gpus, dict(one.layout)), one.layout)
        if work.call.does != "score" and (sentence := beyond_checks(work.setting, layout)):
            return [sentence]
    return []


def _ways_out(asked: SearchSpace, space: PlacementSpace) -> list[str]:
    gpus, calls = space.whole.gpus, space.unplaceable()
    if not calls and (limit_gib := space.iteration.host_limit_gib) is not None:
        return [
            f"Each call fits alone, but not beside the other models with {limit_gib:g} GiB of host memory a node to "
            "offload them to. Raise launcher.memory_gib, or give more GPUs."
        ]
    if not calls:
        return ["Each call fits alone, but not beside the models that stay resident. Let more of them offload."]
    sentences = [f"Even with every other model offloaded, {gpus} GPUs cannot hold {', '.join(calls)}."]
    if "gpus" in asked.fixed and (enough := _fewest(asked, gpus + 1)):
        sentences.append(f"The fewest GPUs on which every call fits: gpus={enough.whole.gpus}")
    return sentences


def write_files(folder: Path, plan: RlhfPlan) -> None:
    write_plan_file(folder, plan)
    if plan.verl:
        words = " \\\n    ".join([*map(shlex.quote, plan.verl), '"$@"'])
        write_job_files(folder / WINNER_FOLDER, {VERL_FILE: f"#!/bin/sh\npython -m {words}"})
    work = plan.spec | dict.fromkeys(PLACED_KEYS)
    rows = [
        spec_row(work | {"placement": _as_given(one)})
        | {"sweep": folder.absolute().name, "status": "estimated", "notes": ", ".join(one.names)}
        | prediction_cells(one.predicted, False, None)
        | {"predicted_idle_share": one.predicted["idle_share"], "predicted_gpu_hours": one.gpu_hours}
        | {"overrides": " ".join(one.overrides)}
        for one in plan.placements
    ]
    write_table(folder / TABLE_FILE, rows, None if rows else spec_row(work) | prediction_cells({}, False, None))


def _as_given(placement: Placement) -> dict[str, Any]:
    """In full, as a spec holds it."""
    given = {}
    last = {call["role"]: call["name"] for call in placement.predicted["calls"]}
    for call in placement.predicted["calls"]:
        keys = [*PLACEMENT_KEYS[call["does"]], *["offload"] * (call["name"] in last.values())]
        given[call["name"]] = {key: (call | call["layout"])[key] for key in keys}
    return given
