"""The runs that measure the calls of a placement, one call each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from runner.core.errors import BadInput
from runner.core.knobs import dotted, with_keys
from runner.core.overrides import by_key, format_overrides, has_own_root
from runner.core.spec import KNOBS, PLACED_KEYS, PLACED_KNOBS, RLHF_KEYS, SCHEDULER_KEYS
from runner.core.training import FULL, TRAINING_KEYS
from runner.core.workloads import WORKLOADS
from runner.estimate.cost import estimate
from runner.estimate.layouts import Layouts
from runner.estimate.predict import predict
from runner.estimate.setting import Setting
from runner.planning.measuring import briefly_told, run_of
from runner.planning.space import SearchSpace, work_of
from runner.resolve.request import Request
from runner.rlhf.cost.calls import CallWork
from runner.rlhf.cost.iteration import Placed
from runner.rlhf.cost.placement import call_spec
from runner.rlhf.planning.plan import MeasuringCommand

_SWITCHES = [knob for knob in PLACED_KNOBS if knob.role == "software"]
_OF_THE_ITERATION = (
    *RLHF_KEYS,
    *SCHEDULER_KEYS,
    *(knob.key for knob in PLACED_KNOBS),
    "gpus",
    "global_batch",
    "input_len",
    "output_len",
)


def check(space: SearchSpace, work: CallWork, placed: Placed) -> MeasuringCommand:
    call, does = call_spec(work, placed.mesh.gpus, dict(placed.layout)), work.call.does
    layout: dict[str, Any]
    if does == "train":
        sizes: dict[str, Any] = {"workload": "train", "seq_len": call.seq_len}
        layout = {key: getattr(call, key) for key in ("gpus", *PLACED_KEYS, "global_batch")}
        layout |= {knob.key: placed.layout[knob.name] for knob in _SWITCHES if knob.name in placed.layout}
        remark = f"One of its {work.repeats} steps." if work.repeats > 1 else "Its one step."
    else:
        # Trainers are run for training only, so a forward pass is measured as a server's prefill.
        lengths = (call.input_len, call.output_len) if does == "generate" else (call.seq_len, 1)
        sizes = {"workload": "generate", "input_len": lengths[0], "output_len": lengths[1]}
        replica = {"tp": call.tp, "pp": call.pp, "ep": call.ep if call.ep == call.tp else 1, "dp": 1}
        server = call.engine.model_copy(update={"framework": None})
        served = call.model_copy(update=sizes | replica | {"cp": 1, "sp": 1, "batch": 1, "engine": server})
        served = served.model_copy(update=FULL._asdict())
        room = int(estimate(Setting.of(served), Layouts.of(served)).largest_batch)
        room = min(room, call.max_seqs or room)
        share = math.ceil((call.batch or call.global_batch or 1) * call.tp * call.pp / placed.mesh.gpus)
        layout = {"gpus": call.tp * call.pp, **replica, "batch": max(min(share, room), 1)}
        remark = f"{layout['batch']} of one replica's {share} sequences" if room < share else "One replica"
        remark += (
            ", all at the mean length, so that none waits for a long answer."
            if does == "generate"
            else ", as a prefill."
        )
    if does == "train" and work.setting.shape.vocab == 1:
        remark += " It has a language model's head in place of the scalar one."
    try:
        alone = _alone(space, work, sizes)
        command = _measuring(alone, layout, work.call.name, remark)
    except BadInput as error:
        return MeasuringCommand(call=work.call.name, remark=f"No engine here can measure it. {error}")
    undone = _against_files(space.request, alone.request, command.overrides)
    return command.model_copy(update={"overrides": [*command.overrides, *undone]})


def _against_files(iteration: Request, alone: Request, overrides: Sequence[str]) -> list[str]:
    """Leaving an override out does not undo what a config file says of the iteration, so these do."""
    settled = {"arch", "engine", *by_key(overrides)}
    if not (has_own_root(iteration.overrides) or "parallelism" in settled):
        return []
    keys = [key for key, value in iteration.values.items() if value not in (None, alone.values.get(key))]
    return format_overrides({key: alone.values.get(key) or "null" for key in keys if key not in settled})


def _measuring(asked: SearchSpace, layout: Mapping[str, Any], call: str, remark: str) -> MeasuringCommand:
    """By the first engine that takes the layout. Raises BadInput with each engine's objection if none does."""
    objections = []
    for name in asked.measuring_engines:
        try:
            run = run_of(asked.for_engine(name), layout)
            if not (predicted := predict(run.spec))["fits"]:
                raise BadInput(f"engine={name} would need {predicted['device_memory_gib']:.0f} GiB for it, and run out")
        except BadInput as error:
            objections.append(briefly_told(error, name))
            continue
        if lacking := " ".join(format_overrides(asked.lacking(name))):
            remark += f" engine={name} does not take {lacking}, so this command runs without that."
        expected_s = predicted[WORKLOADS[run.spec.workload].time_metric]
        return MeasuringCommand(call=call, overrides=run.overrides, expected_s=expected_s, remark=remark)
    raise BadInput(" ".join(objections) or f"No installed engine runs workload={asked.spec.workload}.")


def _alone(space: SearchSpace, work: CallWork, sizes: Mapping[str, Any]) -> SearchSpace:
    """As if the user had asked for a plan of this call alone."""
    request = space.request
    model = _model_overrides(request, work.call.role)
    untrained = [key for key in TRAINING_KEYS if work.call.does != "train" or not getattr(work.spec, key)]
    kept = request.overrides_but({*_OF_THE_ITERATION, *untrained, *({"arch"} & by_key(model).keys())})
    switches = dotted(dict(work.spec.engine), "engine.")
    foreign = [key for key in switches if key in KNOBS and not KNOBS[key].serves(sizes["workload"])]
    values = {**request.values, "engine": dict(work.spec.engine), "arch": work.spec.arch.model_dump(mode="json")}
    values = with_keys(values, dict.fromkeys((*_OF_THE_ITERATION, *untrained, *foreign)) | dict(sizes))
    alone = Request([*kept, *model, *format_overrides(sizes)], values)
    return replace(space, request=alone, spec=work_of(alone), fixed={}, chosen=False)


def _model_overrides(request: Request, role: str) -> list[str]:
    given = (request.values.get("roles") or {}).get(role) or {}
    keys = dict(given) if isinstance(given, Mapping) else {"name": given}
    base = "hf" if "source" in keys else keys.pop("name", None)
    return [
        *([f"arch={base}"] if base else []),
        *format_overrides({f"arch.{key}": value for key, value in keys.items()}),
    ]
