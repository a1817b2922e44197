"""Completes the spec of a run that leaves some keys unstated, and says what it assumed."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from runner.core.errors import BadInput
from runner.core.layout import COMMON_RULES, enforce, fill_degrees
from runner.core.recompute import ALTERNATE, USUAL_MODULES, modules_to_try
from runner.core.rule import Rule
from runner.core.software import switch
from runner.core.spec import DEGREES, KNOBS, RunSpec, foreign_keys
from runner.core.stages import is_even
from runner.core.workloads import WORKLOADS
from runner.estimate.constants import priors
from runner.estimate.cost import estimate
from runner.estimate.framework_rules import framework_rules, untried_knobs
from runner.estimate.frameworks import Framework, framework_for
from runner.estimate.layouts import Layouts
from runner.estimate.runs import OPEN_LOSS, Run
from runner.estimate.setting import Setting, software
from runner.resolve.work import imply_recompute

_SPLITS = [key for key in DEGREES if key != "dp"]
_ENDS = {"first_stage_layers", "last_stage_layers"}
RECIPES_SINCE = 2025
"""The year that brought DeepEP, and Megatron's named modules of selective recompute."""


def complete_run(
    values: Mapping[str, Any],
    *,
    network_stated: bool = True,
    nodes: int | None = None,
    accumulation: int | None = None,
    ours: bool = False,
) -> Run:
    """`values` has the keys of a RunSpec that are known. The rest are as a command's, or else what is most usual.

    In a run that is `ours`, a null has its own meaning. In another's, the dispatcher and the modules may be any.
    """
    spec = RunSpec.parse(values)
    assert spec.hardware
    settings: dict[str, Any] = {key: getattr(spec, key) for key in values} | {"workload": spec.workload}
    if nodes and not settings.keys() & {"gpus", "dp"}:
        settings["gpus"] = nodes * spec.hardware.gpus_per_node
    fill_degrees(settings)
    if nodes and -(-settings["gpus"] // spec.hardware.gpus_per_node) != nodes:
        raise BadInput(
            f"nodes={nodes} does not go with gpus={settings['gpus']} and gpus_per_node={spec.hardware.gpus_per_node}. "
            "Give gpus_per_node."
        )
    if accumulation:
        _fill_batches(settings, accumulation)
    imply_recompute(settings)
    guessed = _usual(spec, settings.keys() | foreign_keys(spec.workload))
    settings |= guessed
    WORKLOADS[spec.workload].load("defaults").fill_work(settings)
    spec = spec.model_copy(update=settings)
    rules = (*COMMON_RULES, *framework_rules(spec))
    for key in (rule.key for rule in rules if rule.key in guessed and not rule.holds(spec)):
        if KNOBS[key].off is not None:  # the usual choice is one that this framework lacks
            spec = spec.model_copy(update={key: KNOBS[key].off})
    open_modules = not ours and "recompute_modules" not in values and spec.recompute == "selective"
    if open_modules:
        spec = next(_selective(spec, rules))
    enforce(rules, spec)
    if not ours and _merges_dispatch(spec):
        guessed["dispatcher"] = "deepep"
        spec = spec.model_copy(update={"engine": spec.engine.model_copy(update={"dispatcher": "deepep"})})
    # The run may well have run, so where the usual choice cannot fit, what it leaves open saves more memory.
    if (open_modules or guessed.keys() & {"recompute", "zero"}) and _cannot_fit(spec):
        for spec in _leaner(spec, rules, [*guessed, *["recompute_modules"] * open_modules]):  # noqa: B020
            if not _cannot_fit(spec):
                break
    if spec.recompute_modules and "recompute_modules" not in values:
        guessed["recompute_modules"] = spec.recompute_modules
    assert spec.hardware
    assumed = {
        key: getattr(spec, key, guessed.get(key))
        for key in (*guessed, *_defaults_that_matter(spec, values, nodes, accumulation))
    }
    if network_guessed := not network_stated and spec.gpus > spec.hardware.domain:
        assumed["internode_gbps_per_node"] = spec.hardware.internode_gbps_per_node
    framework = framework_of_spec(spec)
    # People swap the kernels of transformers' modules, the loss's above all.
    swappable = framework.transformers_modules and framework.layers_known == "fixed" and not ours
    if swappable and switch(spec, OPEN_LOSS) is None and WORKLOADS[spec.workload].has("passes"):
        assumed[OPEN_LOSS] = Setting.of(spec).framework.loss_tile
    if not (is_even(spec) or values.keys() & _ENDS or switch(spec, "ends_as_layers")):
        assumed["stages"] = "balanced"
    return Run(spec, len(guessed) + network_guessed, assumed=assumed)


def with_shared_experts(run: Run) -> Run:
    """Of a server that ran. If its replicas could not each hold the experts, its `dp` was that of attention alone."""
    spec = run.spec
    replicated = WORKLOADS[spec.workload].has("latency") and spec.arch.experts and spec.dp > 1 and spec.ep <= spec.tp
    if not replicated or switch(spec, "dp_attention") is not None or not _cannot_fit(spec):
        return run
    shared = spec.model_copy(update={"engine": spec.engine.model_copy(update={"dp_attention": True})})
    return replace(run, spec=shared, assumed={**run.assumed, "dp_attention": True})


def _is_recent(spec: RunSpec) -> bool:
    return (switch(spec, "year") or RECIPES_SINCE) >= RECIPES_SINCE


def _merges_dispatch(spec: RunSpec) -> bool:
    """Whether the run leaves its dispatcher open where people use DeepEP: across nodes, in software that has it."""
    assert spec.hardware
    if (
        spec.ep <= spec.hardware.gpus_per_node
        or switch(spec, "dispatcher")
        or not WORKLOADS[spec.workload].has("passes")
    ):
        return False
    return _is_recent(spec) and framework_of_spec(spec).known and "engine.dispatcher" not in untried_knobs(spec)


def _cannot_fit(spec: RunSpec) -> bool:
    return bool(estimate(Setting.of(spec, priors()), Layouts.of(spec)).would_prune)


def _selective(spec: RunSpec, rules: Sequence[Rule]) -> Iterator[RunSpec]:
    """The run with each choice of modules that its framework has, from the most usual to the leanest."""
    fused = switch(spec, "flash_attention")
    # Beside fused attention, which keeps no scores, nobody who can choose recomputes attention.
    chooses = _is_recent(spec) and (framework_of_spec(spec).flash_attention if fused is None else fused)
    choices = [*modules_to_try(spec.arch)] if chooses else [USUAL_MODULES]
    for group in (choices, [ALTERNATE], [USUAL_MODULES]):
        specs = (spec.model_copy(update={"recompute": "selective", "recompute_modules": names}) for names in group)
        if valid := [one for one in specs if all(rule.holds(one) for rule in rules)]:
            return (
                one.model_copy(update={"recompute_modules": None}) if one.recompute_modules == USUAL_MODULES else one
                for one in valid
            )
    return iter([spec])


def _leaner(spec: RunSpec, rules: Sequence[Rule], open_keys: Collection[str]) -> Iterator[RunSpec]:
    """The run with ever more of its open keys set to save memory."""
    if "recompute" in open_keys or "recompute_modules" in open_keys:
        choices = list(_selective(spec, rules))
        yield from choices
        spec = choices[-1]
    changes: dict[str, Any] = {"recompute": {"recompute": "full"}, "zero": {"zero": 3 if spec.pp == 1 else 1}}
    for key in (key for key in changes if key in open_keys):
        leaner = spec.model_copy(update=changes[key] | ({"recompute_modules": None} if key == "recompute" else {}))
        if all(rule.holds(leaner) for rule in rules):
            yield (spec := leaner)


def _fill_batches(settings: dict[str, Any], accumulation: int) -> None:
    """Each of `global_batch` and `micro_batch` from the other."""
    passes, total = settings["dp"] * accumulation, settings.get("global_batch")
    micro_batch = settings.get("micro_batch") or (total or 0) // passes
    if total and total != micro_batch * passes:
        sizes = f"micro_batch={micro_batch}" if "micro_batch" in settings else "any micro_batch"
        raise BadInput(
            f"global_batch={total} is not gradient_accumulation_steps={accumulation} times dp={settings['dp']} "
            f"times {sizes}."
        )
    settings |= {"global_batch": (micro_batch or 1) * passes} | ({"micro_batch": micro_batch} if micro_batch else {})


def framework_of_spec(spec: RunSpec) -> Framework:
    assert spec.hardware
    switches = software(dict(spec.engine), spec.workload)
    return framework_for(switches["framework"], switches.get("year"), spec.precision, spec.hardware.vendor)


def _usual(spec: RunSpec, settled: Collection[str]) -> dict[str, Any]:
    """What people most often choose. A command's default is a choice of ours, and says nothing of someone's run."""
    assert spec.hardware
    peaks = () if spec.hardware.vendor == "cpu" else spec.hardware.peak_tflops
    usual: dict[str, Any] = {"precision": "bf16" if "bf16" in peaks else "fp16" if "fp16" in peaks else "fp32"}
    usual["micro_batch"] = 1
    if spec.tp > 1 and "sequence_parallel" not in settled:
        usual["sequence_parallel"] = (getattr(spec.engine, "year", None) or 9999) >= 2023
    if WORKLOADS[spec.workload].has("backward"):
        usual |= {"zero": 3 if "zero" not in settled and framework_of_spec(spec).fsdp else 1, "recompute": "none"}
    return {key: value for key, value in usual.items() if key not in settled}


def _defaults_that_matter(
    spec: RunSpec, values: Mapping[str, Any], nodes: int | None, accumulation: int | None
) -> list[str]:
    """The unstated keys, left as a command leaves them, that this run could have had otherwise."""
    keys = ["gpus"] * (not nodes and "dp" not in values) + ["global_batch"] * (not accumulation)
    keys += _SPLITS * (spec.dp > 1 and "dp" not in values) + ["vpp"] * (spec.pp > 1)
    keys += ["ep"] * bool(spec.arch.experts and spec.gpus > 1) + ["visual_tokens"] * bool(
        spec.arch.vision and not spec.dataset
    )
    return [key for key in keys if key not in values and (key not in KNOBS or KNOBS[key].serves(spec.workload))]
