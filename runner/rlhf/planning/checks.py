"""The runs that measure the calls of a placement, one call each."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runner.core.errors import BadInput
from runner.core.overrides import format_overrides
from runner.core.spec import LAYOUT_KEYS, RLHF_KEYS
from runner.estimate.cost import estimate
from runner.estimate.layouts import Layouts
from runner.estimate.setting import Setting
from runner.planning.measuring import measuring_run, shared_words
from runner.planning.space import SearchSpace, work_of
from runner.resolve.request import Request
from runner.rlhf.cost.calls import Work
from runner.rlhf.cost.iteration import Placed
from runner.rlhf.cost.placement import call_spec
from runner.rlhf.planning.plan import Check

_OF_THE_ITERATION = (*RLHF_KEYS, *LAYOUT_KEYS, "gpus", "global_batch", "input_len", "output_len")


def check(space: SearchSpace, work: Work, one: Placed) -> Check:
    own, does = call_spec(work, one.mesh.gpus, dict(one.layout)), work.call.does
    layout: dict[str, Any]
    if does == "train":
        sizes: dict[str, Any] = {"workload": "train", "seq_len": own.seq_len}
        layout = {key: getattr(own, key) for key in ("gpus", *LAYOUT_KEYS, "global_batch")}
        remark = f"One of its {work.repeats} steps." if work.repeats > 1 else "Its one step."
    else:
        # Megatron is run for training only, so a forward pass is measured as vLLM's prefill.
        lengths = (own.input_len, own.output_len) if does == "generate" else (own.seq_len, 1)
        sizes = {"workload": "generate", "input_len": lengths[0], "output_len": lengths[1]}
        replica = {"tp": own.tp, "pp": own.pp, "ep": own.ep if own.ep == own.tp else 1, "dp": 1}
        server = own.engine.model_copy(update={"framework": None})
        served = own.model_copy(update=sizes | replica | {"cp": 1, "sp": 1, "batch": 1, "engine": server})
        room = int(estimate(Setting.of(served), Layouts.of(served)).largest_batch)
        share = math.ceil((own.batch or own.global_batch or 1) * own.tp * own.pp / one.mesh.gpus)
        layout = {"gpus": own.tp * own.pp, **replica, "batch": max(min(share, room), 1)}
        remark = f"{layout['batch']} of one replica's {share} sequences" if room < share else "One replica"
        remark += ", all at the mean length." if does == "generate" else ", as a prefill."
    if does == "train" and work.setting.shape.vocab == 1:
        remark += " It has a language model's head in place of the scalar one."
    try:
        asked = _question(space, work, sizes, offload=bool(one.layout.get("optimizer_offload")))
        run = measuring_run(asked, layout)
    except BadInput as error:
        return Check(call=work.call.name, remark=f"No engine here can measure it. {error}")
    words = [*shared_words(asked, run.spec.gpus), *format_overrides(run.values)]
    expected_s = run.predicted.get("step_time_s") or run.predicted["latency_s"]
    return Check(call=work.call.name, overrides=words, expected_s=expected_s, remark=remark)


def _question(space: SearchSpace, work: Work, sizes: Mapping[str, Any], *, offload: bool) -> SearchSpace:
    """As if the user had asked for a plan of this call alone."""
    request = space.request
    model_words = _model_words(request, work.call.role)
    dropped = {*_OF_THE_ITERATION, *(["arch"] if model_words[:1] and model_words[0].startswith("arch=") else [])}
    kept = [word for word in request.overrides if word.partition("=")[0].partition(".")[0].lstrip("+") not in dropped]
    words = [*kept, *model_words, *format_overrides(sizes), *["engine.optimizer_offload=true"] * offload]
    engine = dict(work.spec.engine) | {"optimizer_offload": offload or None}
    values = {**request.values, **dict.fromkeys(_OF_THE_ITERATION), **sizes, "engine": engine}
    alone = Request(words, values | {"arch": work.spec.arch.model_dump(mode="json")})
    return replace(space, request=alone, spec=work_of(alone), fixed={})


def _model_words(request: Request, role: str) -> list[str]:
    given = (request.values.get("roles") or {}).get(role) or {}
    keys = dict(given) if isinstance(given, Mapping) else {"name": given}
    base = "hf" if "source" in keys else keys.pop("name", None)
    return [
        *([f"arch={base}"] if base else []),
        *format_overrides({f"arch.{key}": value for key, value in keys.items()}),
    ]
