"""What LoRA and QLoRA would need, where training more does not fit. They are other work, so a plan never picks one."""

import contextlib
from dataclasses import replace

from runner.core.errors import BadInput
from runner.core.overrides import format_overrides
from runner.core.workloads import WORKLOADS
from runner.planning.contenders import searches
from runner.planning.measuring import own_keys
from runner.planning.ranking import Ranking
from runner.planning.sizing import fewest_that_fit
from runner.planning.space import SearchSpace, estimator_name, work_of
from runner.resolve.request import Request

LIGHTER = {"none": ("lora", "qlora"), "lora": ("qlora",), "qlora": ()}
"""By `peft`, those that need less memory."""


def lighter_work(asked: SearchSpace, sized: SearchSpace) -> list[str]:
    """`sized` is the search that was made. They get its GPUs and its batch."""
    if not WORKLOADS[asked.spec.workload].has("backward") or asked.spec.device == "cpu":
        return []
    asked = asked.holding(**{key: sized.fixed[key] for key in ("gpus", "global_batch")})
    sentences = []
    for peft in LIGHTER[asked.spec.peft]:
        with contextlib.suppress(BadInput):  # such as qlora in fp8
            sentences.append(_need(_with_peft(asked, peft)))
    if not sentences:
        return []
    return ["LoRA or QLoRA would need less memory. They train fewer weights, so they are not ranked here:", *sentences]


def _with_peft(asked: SearchSpace, peft: str) -> SearchSpace:
    """Under any engine, if the chosen one lacks it."""
    overrides = [*asked.request.overrides_but({"peft", "freeze_vision"}), f"peft={peft}"]
    values = {key: value for key, value in asked.request.values.items() if key != "freeze_vision"}  # adapters freeze it
    request = Request(overrides, {**values, "peft": peft, "global_batch": asked.fixed["global_batch"]})
    if "peft" not in asked.engine.knobs:
        request = Request(request.overrides_but({"engine"}), {**request.values, "engine": {"name": estimator_name()}})
        asked = replace(asked, chosen=False, fixed={key: asked.fixed[key] for key in ("gpus", "global_batch")})
    return replace(asked, request=request, spec=work_of(request))


def _need(asked: SearchSpace) -> str:
    found, _ = searches(asked)
    ranking, spec, gpus = Ranking(found), asked.spec, asked.fixed["gpus"]
    work = f"peft={spec.peft} (lora_rank={spec.lora_rank} lora_targets={spec.lora_targets})"
    if not ranking.is_safe:
        enough = fewest_that_fit([one.space for one in found], gpus + 1)
        return f"{work} would not fit well either" + (f": it needs gpus={enough}" if enough else ".")
    space, ranked = ranking.ranked.distinct(1)[0]
    keys = " ".join(format_overrides({"peft": spec.peft} | own_keys(space, ranked.layout(0))))
    least_gib = min(group.estimate.device_gib.min() for _, group in ranking.ranked.groups)
    fastest = f"The fastest layout takes {ranked.estimate.time_s[0]:,.1f} s a step"
    if spec.dataset:
        fastest += f", and {ranked.estimate.epoch_hours[0]:,.2f} hours an epoch"
    return f"{work} would fit, in as little as {least_gib:,.1f} GiB a GPU. {fastest}: {keys}"
