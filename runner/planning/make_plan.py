"""Turns the searches into a plan: the best few with their commands and costs."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from runner.core.errors import BadInput
from runner.core.examples import Epoch
from runner.core.knobs import top_level
from runner.core.spec import KNOBS, RunSpec
from runner.engines.base import model_facts
from runner.estimate.checked import beyond_checks
from runner.planning.adapters import lighter_work
from runner.planning.bill import bill, failure_words, tokens_of
from runner.planning.contenders import searches
from runner.planning.export import export_winner
from runner.planning.measuring import LayoutRun, run_of, shared_overrides
from runner.planning.plan import Candidate, Plan, write_plan_file
from runner.planning.plan_files import write_points, write_ranking
from runner.planning.ranking import Ranking, Row
from runner.planning.search import LARGE_HOST_GIB, Search, is_roomy
from runner.planning.sizing import savers_words, suggestions, without_savers
from runner.planning.space import SearchSpace

MOST_UNSURE = 2
"""The layouts that only may fit, of which a plan shows the fastest."""
NOTABLE_SHARE = 0.02
"""A difference in time below this is not worth a remark."""


def write_plan(space: SearchSpace, folder: Path) -> Plan:
    plan, ranking = make_plan(space)
    write_plan_file(folder, plan)
    write_points(folder, plan)
    write_ranking(folder, plan, ranking.ranked)
    if winner := with_winner(plan, ranking)[1]:
        export_winner(winner, folder)
    return plan


def with_winner(plan: Plan, ranking: Ranking) -> tuple[Plan, RunSpec | None]:
    return plan, run_of(ranking.lead.space, plan.best[0].layout).spec if plan.best else None


def make_plan(asked: SearchSpace) -> tuple[Plan, Ranking]:
    return plan_of(asked, *searches(asked))


def plan_of(asked: SearchSpace, found: Sequence[Search], remarks: Sequence[str]) -> tuple[Plan, Ranking]:
    ranking = Ranking(found)
    lead = ranking.lead
    space, rows = lead.space, ranking.ranked.distinct(asked.options.top)
    best = _picks(rows)
    points = list({str(run.values): run.values for _, run in best}.values())
    to_beat = rows[0].score / (1 + NOTABLE_SHARE) if rows else float("inf")
    tight = ranking.tight.distinct(1) if ranking.is_safe else []
    risky, may_fit = (
        [pick for pick, _ in _picks([row for row in some if row.score < to_beat])]
        for some in (tight, ranking.may_fit.distinct(MOST_UNSURE))
    )
    front = ranking.ranked.front() if space.in_flight_key else []
    # A layout leaves out the knobs that it leaves blank, so the spec must not have the winner's.
    layout = top_level(best[0][0].layout if best else space.held)
    layout = {key: value for key, value in layout.items() if key not in KNOBS or KNOBS[key].blank is None}
    plan = Plan(
        overrides=asked.typed,
        spec=space.spec.model_copy(update=layout).model_dump(mode="json"),
        engines={one.space.spec.engine.name: one.space.spec.engine.model_dump(mode="json") for one in found},
        model=model_facts(space.spec),
        fixed=dict(asked.fixed),
        assumptions=[*remarks, *_assumptions(asked, lead), *failure_words(space), *_unchecked(rows)],
        total_tokens=tokens_of(space),
        price_per_gpu_hour=space.options.price_per_gpu_hour,
        considered=ranking.considered,
        dropped=dict(ranking.dropped.most_common()),
        limited=any(len(one.slow) for one in found),
        best=[pick for pick, _ in best],
        risky=risky[0] if risky else None,
        may_fit=may_fit,
        front=[pick for pick, _ in _picks(front)],
        ways_out=(without_savers if ranking.is_safe else suggestions)(lead, *(one for one in found if one is not lead)),
        lighter_work=lighter_work(asked, space) if lead.savers or not ranking.is_safe else [],
        sweep_overrides=shared_overrides(space, max((point["gpus"] for point in points), default=1)),
        points=points,
    )
    return plan, ranking


def _picks(rows: list[Row]) -> list[tuple[Candidate, LayoutRun]]:
    """Without any that its engine refuses for what no one knob explains, such as too many tokens to generate."""
    picks = []
    for row in rows:
        with contextlib.suppress(BadInput):
            picks.append(_pick(row))
    return picks


def _pick(row: Row) -> tuple[Candidate, LayoutRun]:
    space, ranked = row
    run = run_of(space, layout := ranked.layout(0))
    copies = layout["gpus"] // run.spec.gpus
    return Candidate(
        engine=space.spec.engine.name,
        layout=layout,
        predicted=ranked.predicted(0),
        headroom_share=float(ranked.headroom[0]),
        tight=not is_roomy(ranked.setting, ranked.layouts, ranked.estimate)[0],
        **bill(space, layout["gpus"], float(ranked.gpu_s_per_token[0]))._asdict(),
        overrides=run.overrides,
        traceable=space.engine.traceable(run.spec) is not None,
        remark=f"It measures one of the {copies} replicas." if copies > 1 else None,
    ), run


def _unchecked(rows: list[Row]) -> list[str]:
    """Of the best layout."""
    sentences = (beyond_checks(ranked.setting, ranked.layouts.take(0)) for _, ranked in rows[:1])
    return [sentence for sentence in sentences if sentence]


def _assumptions(asked: SearchSpace, found: Search) -> list[str]:
    space, sentences = found.space, []
    spec, fixed = space.spec, space.fixed
    if "gpus" not in asked.fixed:
        if space.in_flight_key:
            outcome = "this sizes one replica; more replicas add throughput in proportion"
        else:
            outcome = f"this is for gpus={fixed['gpus']}: one node, or the fewest that will do"
        sentences.append(f"No gpus= was given, so {outcome}.")
    if "global_batch" in fixed and "global_batch" not in asked.fixed:
        batch, tokens = fixed["global_batch"], fixed["global_batch"] * (spec.seq_len or 1)
        if epoch := Epoch.of(spec):
            tokens = round(batch * epoch.tokens / epoch.sequences)
        sentences.append(f"No global_batch= was given, so it is held at {batch} ({tokens:,} tokens a step).")
    if found.savers:
        tried = savers_words(found, "and")
        sentences.append(f"Memory is short, so the search tried {tried} too ({', '.join(found.savers)}).")
        if not any(found.safe.setting.host_limits_gib):
            sentences[-1] += (
                f" A node is taken to have {LARGE_HOST_GIB:,} GiB at most. Give launcher.memory_gib= for yours."
            )
    return sentences
