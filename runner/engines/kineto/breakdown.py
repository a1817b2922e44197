"""A step's measured time in the parts that a prediction has, from what each rank saw of one profiled step."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from runner.core.metrics import COMMUNICATION_PARTS, RANK_PARTS
from runner.core.result import Measurement
from runner.engines.kineto.timeline import DATA, UNNAMED, WORK

_PART_OF_GROUP = {"expert_dp": "dp", "expert_tp": "ep", "tp+cp": "tp", "tp+dp": "dp", "embedding": "dp"}
_ACROSS_STAGES = ("embedding", "tp+pp", "ep+pp", "world")
"""These meet once a step, so in a pipeline the early stages' end is waited for in them."""
_OWN_SPEED = tuple(part for part in WORK if part != DATA)


def part_of(group: str) -> str:
    """All that the other groups across stages exchange is the gradients' norm, and the like."""
    return _PART_OF_GROUP.get(group, "optimizer" if group in _ACROSS_STAGES else group)


def with_breakdown(measured: Measurement, seen: Mapping[int, Mapping[str, Any]], stages: int) -> Measurement:
    """`seen` has each rank's `profiled` event. Ranks are numbered stage by stage.

    The step follows its busiest rank, which waits for no other, so that its collectives take only their own time.
    """
    parts = {rank: defaultdict(float, event["parts_s"]) for rank, event in seen.items()}
    busiest = max(parts, key=lambda rank: _total(parts[rank], WORK))
    each = max(len(seen) // stages, 1)
    peers = [parts[rank] for rank in parts if rank // each == busiest // each and rank != busiest]
    own, step_s, breakdown = parts[busiest], seen[busiest]["step_s"], defaultdict[str, float](float)
    own_s = _total(own, _OWN_SPEED)
    usual_s = min(statistics.median(_total(peer, _OWN_SPEED) for peer in peers), own_s) if peers else own_s
    for name, seconds in own.items():
        if name in _OWN_SPEED:
            seconds, waited = seconds * usual_s / own_s, "stragglers"
        elif name == "pp":
            seconds, waited = seen[busiest]["sends_s"], "bubble"
        elif name in _ACROSS_STAGES and stages > 1:
            seconds, waited = min(other[name] for other in parts.values() if name in other), "bubble"
        else:
            waited = name
        breakdown[part_of(name)] += seconds
        breakdown[part_of(waited)] += own[name] - seconds
    # Another rank ended later.
    last_s = max(sum(other.values()) for other in parts.values())
    breakdown["bubble" if stages > 1 else "idle"] += last_s - sum(own.values())
    ranks = [rank | {"work_s": _total(parts[rank["rank"]], WORK)} for rank in measured.ranks]
    traces = [event["trace"] for event in seen.values() if event["trace"]]
    measured = measured.model_copy(
        update={
            "breakdown_s": {part: seconds for part, seconds in breakdown.items() if seconds > 1e-6 * step_s},
            "metrics": measured.metrics | {"profiled_step_s": step_s},
            "method": measured.method | {"traces": traces, "busiest_rank": busiest},
            "ranks": ranks,
        }
    )
    usual = measured.step_breakdown_s()
    totals = {
        "rank_compute_s": _total(usual, RANK_PARTS),
        "communication_s": _total(usual, (*COMMUNICATION_PARTS, UNNAMED)),
        "data_wait_s": _total(usual, (DATA,)),
    }
    return measured.model_copy(update={"metrics": measured.metrics | {name: s for name, s in totals.items() if s}})


def _total(parts: Mapping[str, float], names: Sequence[str]) -> float:
    return sum(parts.get(name, 0.0) for name in names)
