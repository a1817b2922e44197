"""All that an estimate depends on besides the layout."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

from runner.core.errors import BadInput, either
from runner.core.software import FUSIONS, KERNELS_OFF, Software
from runner.core.spec import LAYOUT_KNOBS, RunSpec
from runner.core.workloads import WORKLOADS
from runner.estimate.collectives import Network
from runner.estimate.constants import Calibration, Constants, load_calibration
from runner.estimate.device import Device, describe
from runner.estimate.frameworks import Framework, framework_for
from runner.estimate.kernels import Kernels
from runner.estimate.layouts import Layouts
from runner.estimate.shape import Shape, Tower, decoder_shape, tower
from runner.estimate.values import GIB, Values, stack_records, where

FUSED_LOSS_TRAFFIC_BYTES = 28
"""Megatron's fused_cross_entropy.py is compiled, but still works over fp32 logits."""


@dataclass(frozen=True)
class Setting:
    workload: str
    shape: Shape
    tower: Tower
    device: Device
    framework: Framework
    constants: Constants
    interval_scale: Values = 1.0
    guesses: Values = 0.0
    """How many facts about the run were unknown, and filled in."""
    kernels: Callable[[Device, Framework, Constants, Values], Kernels] = Kernels
    network: Callable[[Device, Constants], Network] = Network
    """With `kernels`, where measured times take the place of analytic ones."""
    profiled: bool = False

    @classmethod
    def of(cls, spec: RunSpec, calibration: Calibration | None = None) -> Self:
        """With the spec's own calibration, unless one is given."""
        workload = WORKLOADS[spec.workload]
        if workload.has("graph"):
            single = either(name for name, other in WORKLOADS.items() if not other.has("graph"))
            raise BadInput(f"workload={spec.workload} has no single estimate. Try {single}.")
        if spec.hardware is None:
            raise BadInput("An estimate needs hardware, and none was found here. Give one, such as hardware=h100-80gb.")
        calibration = calibration or load_calibration(spec.calibration)
        if not calibration.covers(spec.hardware.name):
            raise BadInput(
                f"calibration={spec.calibration} was fitted on {', '.join(calibration.hardware)}, not on "
                f"hardware={spec.hardware.name}. Leave it out, or calibrate on runs of this hardware."
            )
        options = Software.parse(software(dict(spec.engine), spec.workload), prefix="engine.")
        if spec.arch.experts and options.balanced_routing is False:
            raise BadInput(
                "engine.balanced_routing=false cannot be predicted: the estimator takes tokens to go about evenly to "
                "the experts, and cannot know where a router sends them. Leave it out."
            )
        setting = cls(
            workload=spec.workload,
            shape=decoder_shape(spec.arch),
            tower=tower(spec.arch, spec.visual_tokens, spec.images),
            device=describe(spec.hardware, spec.precision, options.kv_precision, training=workload.has("backward")),
            framework=_framework(options, spec.precision, spec.hardware.vendor),
            constants=calibration.values,
            interval_scale=interval_scale(calibration, spec.workload),
        )
        if spec.profile is None:
            return setting
        from runner.estimate.measured.applied import with_profile  # late: it builds on this module

        return cast(Self, with_profile(setting, spec))

    def switched(self, layouts: Layouts) -> Self:
        """With the switches of the software that these layouts choose for themselves."""
        chosen = {name: value for name in _SEARCHED if (value := getattr(layouts, name)) is not None}
        facts = {_FACTS_OF_OPTIONS.get(name, name): value for name, value in chosen.items()}
        return replace(self, framework=replace(self.framework, **facts)) if facts else self

    @classmethod
    def gathered(cls, settings: Sequence[Self]) -> Self:
        """One for many runs of a workload, to go with Layouts of as many. They share constants and kernels."""
        columns = stack_records(settings)
        own = ("shape", "tower", "device", "framework", "guesses")
        return replace(settings[0], **{name: getattr(columns, name) for name in own})


def software(engine: Mapping[str, Any], workload: str) -> dict[str, Any]:
    """Those of an engine's options that are Software's, with the framework always named."""
    off = engine.get(KERNELS_OFF) or ()

    def decided(values: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
        return {key: value for key in keys if (value := False if key in off else values.get(key)) is not None}

    given = decided({**engine, "fusions": decided(engine.get("fusions") or {}, FUSIONS) or None}, SOFTWARE_KEYS)
    usual = WORKLOADS[workload].framework
    return {"framework": usual if engine["name"] == "estimator" else engine["name"]} | given


def _framework(options: Software, precision: str, vendor: str) -> Framework:
    framework = framework_for(options.framework, options.year, precision, vendor)
    if options.transformer_engine is not None:
        plain = framework_for(options.framework, options.year, precision, vendor, transformer_engine=False)
        if options.transformer_engine and plain == framework:
            raise BadInput(
                f"engine.transformer_engine=true is described for Megatron Core and what builds on it, and not for "
                f"engine.framework={options.framework}. Leave it out."
            )
        if not options.transformer_engine and plain != framework and precision == "fp8":
            raise BadInput("precision=fp8 needs Transformer Engine, and this run has none. Try precision=bf16.")
        framework = framework if options.transformer_engine else plain
    chosen = {fact: getattr(options, key) for key, fact in _FACTS_OF_OPTIONS.items()}
    chosen |= {fact: getattr(options.fusions, key) for key, fact in _FACTS_OF_FUSIONS.items()}
    if options.fusions.cross_entropy:
        chosen["loss_traffic_bytes"] = min(framework.loss_traffic_bytes, FUSED_LOSS_TRAFFIC_BYTES)
    elif options.fusions.cross_entropy is False:  # the defaults are those of Megatron's cross_entropy.py
        chosen |= {fact: max(getattr(framework, fact), getattr(Framework, fact)) for fact in _LOSS_FACTS}
    chosen = {fact: value for fact, value in chosen.items() if value is not None}
    return replace(framework, **chosen) if chosen else framework


def capacity_gib(setting: Setting, gpus: Values) -> Values:
    """What one rank can have. On a CPU the ranks share the machine's memory."""
    return setting.device.capacity_bytes / GIB / where(setting.device.cpu, gpus, 1.0)


def interval_scale(calibration: Calibration, workload: str) -> float:
    return calibration.interval_scale.get(WORKLOADS[workload].calibrated_as, 1.0)


_SEARCHED = [knob.name for knob in LAYOUT_KNOBS if knob.role == "software"]
SOFTWARE_KEYS = tuple(Software.model_fields)
_FACTS_OF_OPTIONS = {
    **{
        key: key for key in ("flash_attention", "tp_overlap", "optimizer_offload", "loss_tile", "eager", "memory_share")
    },
    "overlap": "dp_overlap",
}
_FACTS_OF_FUSIONS = {
    "masked_softmax": "fused_softmax",
    "bias_activation": "fused_activation",
    "bias_dropout": "fused_residual",
    "rotary": "fused_rotation",
    "gradient_accumulation": "fused_accumulation",
    "grouped_experts": "grouped_experts",
    "expert_permutation": "fused_permutation",
}
_LOSS_FACTS = ("loss_traffic_bytes", "loss_peak_bytes")
