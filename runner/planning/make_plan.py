"""Turns a search into a plan: the best few with their commands and costs, and the files that hold them."""

import contextlib
from pathlib import Path
from typing import Any

import yaml

from runner.core.errors import BadInput
from runner.core.overrides import format_overrides
from runner.core.parameters import describe
from runner.core.store import write_atomically
from runner.core.sweep import TABLE_FILE
from runner.estimate.predict import figures
from runner.planning.measuring import measuring_engines, measuring_run, shared_words
from runner.planning.plan import POINTS_FILE, Candidate, Plan, write_plan_file
from runner.planning.search import Ranked, Search, least_headroom, refuse_invalid, search, token_times_s
from runner.planning.shortlist import distinct, near_variants, pareto_front
from runner.planning.sizing import sized, ways_out
from runner.planning.space import ESTIMATOR, SearchSpace
from runner.resolve.spec import resolve
from runner.tables.columns import prediction_cells, spec_row
from runner.tables.csv_files import write_table

MOST_ROWS = 2000
FEWEST_MEASURABLE = 3
NOTABLE_SHARE = 0.02
"""A difference in time below this is not worth a remark."""


def write_plan(space: SearchSpace, folder: Path) -> Plan:
    plan, found = make_plan(space)
    write_files(folder, plan, found)
    return plan


def make_plan(asked: SearchSpace) -> tuple[Plan, Search]:
    space = sized(asked)
    found = search(space)
    refuse_invalid(found)
    ranked = found.ranked
    picker = _Picker(space)
    best = [picker.pick(ranked, position) for position in _shown(space, ranked)]
    if space.spec.engine.name != ESTIMATOR and best and not picker.points:
        resolve(
            {**space.request.values, **best[0].layout}, space.request.explicit_keys
        )  # raises the engine's objection
    measurable = _measurable(picker, best)
    points = list(picker.points.values())
    faster = len(found.safe) and len(found.tight) and _gain(found.tight, found.safe) > NOTABLE_SHARE
    has_front = space.generates and not space.rate
    plan = Plan(
        overrides=list(space.request.overrides),
        spec=space.spec.model_copy(update=best[0].layout if best else dict(space.fixed)).model_dump(mode="json"),
        model=describe(space.spec.arch),
        fixed=dict(asked.fixed),
        load=None if space.load is None else dict(space.load),
        assumptions=_assumptions(asked, space),
        total_tokens=picker.tokens,
        price_per_gpu_hour=space.options.price_per_gpu_hour,
        considered=found.considered,
        dropped=dict(found.dropped.most_common()),
        limited=bool(len(found.slow)),
        best=best,
        risky=picker.pick(found.tight, 0) if faster and not space.rate else None,
        measurable=measurable,
        front=[picker.pick(ranked, position) for position in pareto_front(ranked)] if has_front else [],
        ways_out=_held_back(found) if len(found.safe) else ways_out(found),
        sweep_overrides=shared_words(space, max((point["gpus"] for point in points), default=1)),
        points=points,
    )
    return plan, found


def _shown(space: SearchSpace, ranked: Ranked) -> list[int]:
    """After the first, a layout that no engine can measure gives way to a variant of it that one can."""

    def can_be_measured(position: int) -> bool:
        with contextlib.suppress(BadInput):
            return bool(measuring_run(space, ranked.layout(position)))
        return False

    shown = distinct(ranked, space.options.top)
    for place, position in enumerate(shown[1:], 1):
        variants = (other for other in near_variants(ranked, position) if other == position or other not in shown)
        shown[place] = next(filter(can_be_measured, variants), position)
    return sorted(shown)


class _Picker:
    """Describes layouts, and gathers the runs that would measure them."""

    def __init__(self, space: SearchSpace) -> None:
        self.space = space
        self.tokens = space.options.total_tokens or (1e6 if space.generates else 1e9)
        self.points: dict[str, dict[str, Any]] = {}

    def pick(self, ranked: Ranked, position: int) -> Candidate:
        one, price = ranked.take([position]), self.space.options.price_per_gpu_hour
        layout, predicted = one.layout(0), one.predicted(0)
        if self.space.load is not None:
            ttft_s, tpot_s = token_times_s(self.space, one.setting, one.layouts, one.estimate)
            predicted |= {"ttft_s": float(ttft_s[0]), "tpot_s": float(tpot_s[0])}
        gpu_hours = float(one.gpu_s_per_token[0]) * self.tokens / 3600
        return Candidate(
            layout=layout,
            predicted=predicted,
            headroom_share=float(one.headroom[0]),
            tight=bool(one.headroom[0] < least_headroom(one.setting)),
            gpu_hours=gpu_hours,
            cost=price and price * gpu_hours,
            **self._measuring(layout, predicted),
        )

    def _measuring(self, layout: dict[str, Any], predicted: dict[str, Any]) -> dict[str, Any]:
        try:
            run = measuring_run(self.space, layout)
        except BadInput as error:
            return {"remark": f"No engine here can measure it. {error}"}
        words = [*shared_words(self.space, run.spec.gpus), *format_overrides(run.values)]
        self.points.setdefault(" ".join(words), run.values)
        copies, remarks = layout["gpus"] // run.spec.gpus, []
        if copies > 1:
            remarks.append(f"It measures one of the {copies} replicas.")
        if abs(slower := predicted["tokens_per_s"] / copies / run.predicted["tokens_per_s"] - 1) > NOTABLE_SHARE:
            remarks.append(
                f"With engine={run.spec.engine.name} it is predicted to take {abs(slower):.0%} "
                f"{'more' if slower > 0 else 'less'} time than with the software that was assumed."
            )
        return {"overrides": words, "remark": " ".join(remarks) or None}


def _gain(one: Ranked, other: Ranked) -> float:
    return float(other.gpu_s_per_token[0] / one.gpu_s_per_token[0] - 1)


def _measurable(picker: _Picker, best: list[Candidate]) -> list[Candidate]:
    """The best layouts of the first engine that runs the model, where the overall best leave too few to measure."""
    space = picker.space
    wanted = min(FEWEST_MEASURABLE, len(best))
    if sum(bool(one.overrides) for one in best) >= wanted or space.spec.engine.name != ESTIMATOR:
        return []
    for name in measuring_engines(space):
        try:
            ranked = search(space.for_engine(name)).ranked
        except BadInput:
            continue
        picks = [picker.pick(ranked, position) for position in distinct(ranked, wanted)]
        if any(one.overrides for one in picks):
            return [one for one in picks if one.overrides and one.layout not in [other.layout for other in best]]
    return []


def _held_back(found: Search) -> list[str]:
    """Where an engine's rules force tensor parallelism across nodes: what they rule out, and why."""
    space, setting = found.space, found.ranked.setting
    if space.spec.engine.name == ESTIMATOR or found.ranked.layout(0)["tp"] <= setting.device.domain:
        return []
    freer = search(space.for_engine(ESTIMATOR), setting).ranked
    try:
        measuring_run(space, freer.layout(0))
    except BadInput as error:
        return [
            f"tp spans nodes here. A layout that is ruled out would be {_gain(freer, found.ranked):.0%} faster. {error}"
        ]
    return []


def _assumptions(asked: SearchSpace, space: SearchSpace) -> list[str]:
    spec, fixed, told = space.spec, space.fixed, []
    if space.load is not None:
        told.append("For a server in its steady state: batch is the requests in flight, and TTFT and TPOT are means.")
    if "gpus" not in asked.fixed and space.rate:
        told.append(f"No gpus= was given, so layouts are ranked by the GPUs that rate={space.rate:g} needs.")
    elif "gpus" not in asked.fixed and space.generates:
        told.append("No gpus= was given, so this sizes one replica; more replicas add throughput in proportion.")
    elif "gpus" not in asked.fixed:
        told.append(f"No gpus= was given, so this is for gpus={fixed['gpus']}: one node, or the fewest that will do.")
    if "global_batch" in fixed and "global_batch" not in asked.fixed:
        tokens = fixed["global_batch"] * (spec.seq_len or 1)
        told.append(f"No global_batch= was given, so it is held at {fixed['global_batch']} ({tokens:,} tokens a step).")
    return told


def write_files(folder: Path, plan: Plan, found: Search) -> None:
    write_plan_file(folder, plan)
    if plan.points:
        text = yaml.safe_dump(plan.points, default_flow_style=None, sort_keys=False, width=1000)
        write_atomically(folder / POINTS_FILE, text, durable=False)
    ranked, generates = found.ranked.take(slice(MOST_ROWS)), found.space.generates
    shared = spec_row(plan.spec) | {"sweep": folder.absolute().name, "status": "estimated"}
    arrays = ranked.columns() | prediction_cells(figures(found.space.spec.workload, ranked.estimate), generates, None)
    arrays |= {"predicted_tokens_per_s_per_gpu": 1 / ranked.gpu_s_per_token, "headroom_share": ranked.headroom}
    arrays["predicted_gpu_hours"] = ranked.gpu_s_per_token * plan.total_tokens / 3600
    if found.space.load is not None:
        served_s = token_times_s(found.space, ranked.setting, ranked.layouts, ranked.estimate)
        arrays |= dict(zip(("predicted_served_ttft_s", "predicted_served_tpot_s"), served_s, strict=True))
    if plan.price_per_gpu_hour:
        arrays["predicted_cost"] = arrays["predicted_gpu_hours"] * plan.price_per_gpu_hour
    cells = zip(*(column.tolist() for column in arrays.values()), strict=True)
    write_table(folder / TABLE_FILE, [shared | dict(zip(arrays, row, strict=True)) for row in cells], shared | arrays)
