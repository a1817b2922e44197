"""All that an estimate depends on besides the layout."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self

from runner.core.errors import BadInput, either
from runner.core.examples import Epoch
from runner.core.knobs import Knob
from runner.core.limits import NO_LIMITS, LatencyLimits
from runner.core.software import FUSIONS, KERNELS_OFF, ROUTER, SERVER_ARGS, WEIGHT_FORMAT, Software, switch
from runner.core.spec import KNOBS, LAYOUT_KNOBS, RunSpec
from runner.core.stages import Stack
from runner.core.traffic import Traffic
from runner.core.training import Training
from runner.core.workloads import WORKLOADS
from runner.estimate.checked import Unchecked, unchecked
from runner.estimate.collectives import Network
from runner.estimate.constants import Calibration, Constants, load_calibration
from runner.estimate.device import Device, ServedWeights, describe
from runner.estimate.framework_entries import framework_of
from runner.estimate.frameworks import COMPILED, FACTS, FUSED_KERNELS, UNCOMPILED, Framework, framework_for
from runner.estimate.kernels import Kernels
from runner.estimate.layouts import Layouts
from runner.estimate.server_arguments import ServerArguments
from runner.estimate.shape import Shape, Tower, decoder_shape, tower
from runner.estimate.values import GIB, Values, any_, stack_records, where

if TYPE_CHECKING:
    from runner.estimate.ragged import Ragged

FUSED_LOSS_TRAFFIC_BYTES = 28
"""Megatron's fused_cross_entropy.py is compiled, but still works over fp32 logits."""
SOFTWARE_KEYS = tuple(Software.model_fields)
_SEARCHED = {knob.name: knob for knob in LAYOUT_KNOBS if knob.role == "software"}
_FACT_NAMES = {
    "overlap": "dp_overlap",
    "fusions_masked_softmax": "fused_softmax",
    "fusions_bias_activation": "fused_activation",
    "fusions_bias_dropout": "fused_residual",
    "fusions_rotary": "fused_rope",
    "fusions_gradient_accumulation": "fused_accumulation",
    "fusions_grouped_experts": "grouped_experts",
    "fusions_expert_permutation": "fused_permutation",
}
"""Where a switch sets a field of Framework that has another name than its own."""
_READ_APART = (
    *("transformer_engine", "fused_kernels", "kv_precision", "balanced_routing", "ends_as_layers"),
    *("fusions_cross_entropy", "bf16_gradients", *WEIGHT_FORMAT, *(f"args_{name}" for name in SERVER_ARGS)),
)
"""The switches that are no single field of Framework."""
_LOSS_FACTS = ("loss_traffic_bytes", "loss_peak_bytes")
_SET_BY_FLAGS = (
    *("flash_attention", "dropout", "fused_rope", "fused_accumulation", "tp_overlap", "dp_overlap", "pp_overlap"),
    *("fp8_params", "gradient_bytes", "reduce_bytes", "sharded_gradient_bytes", "step_bytes", "splits_experts_from"),
    *_LOSS_FACTS,
)
"""What our engine asks of Megatron in every run that it launches, whatever the code base's own recipes do."""


@dataclass(frozen=True)
class PendingProfile:
    """Says which timings a setting is to have. Its user builds them with `cost.with_timings`, as `evaluate` does."""

    pin: str
    hardware_json: str
    precision: str
    workload: str
    framework_name: str
    framework: Framework
    device: Device
    shape: Shape

    def __call__(self, *_: object) -> NoReturn:
        raise TypeError("This setting's timings are not built yet. Pass it through cost.with_timings.")


@dataclass(frozen=True)
class Setting:
    workload: str
    shape: Shape
    stack: Stack
    tower: Tower
    device: Device
    framework: Framework
    constants: Constants
    interval_scale: Values = 1.0
    memory_scales: tuple[float, float] = (1.0, 1.0)
    """On the memory interval's reach below and above."""
    host_limits_gib: tuple[float | None, float | None] = (None, None)
    """The host memory that the launcher allows a node, and each of its GPUs."""
    arguments: ServerArguments = ServerArguments()  # noqa: RUF009 (it is frozen)
    guesses: Values = 0.0
    """How many facts about the run were unknown, and filled in."""
    may_loop_experts: Values = 0.0
    """Whether the run leaves it open if transformers loops over experts, as it does before version 5 and in a
    checkpoint's own code."""
    unchecked: Unchecked = Unchecked()  # noqa: RUF009 (it is frozen)
    kernels: Callable[[Device, Framework, Constants, Values], Kernels] = Kernels
    network: Callable[[Device, Constants], Network] = Network
    """With `kernels`, where measured times take the place of analytic ones."""
    profiled: bool = False
    """Whether they do. Until the timings are built, both are a PendingProfile."""
    ragged: "Ragged | None" = None
    epoch: Epoch | None = None
    """With `ragged`, of its dataset, whose lengths then take the place of a layout's `seq_len` and of `tower`."""
    traffic: Traffic | None = None
    latency_limits: LatencyLimits = NO_LIMITS
    """With `traffic`, of a served load."""
    rows: Sequence["Setting"] = ()
    """Those that it was gathered from, where any has a dataset."""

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
        given, launcher = software(options_of(spec), spec.workload), spec.launcher
        options = Software.parse(given, prefix="engine.")
        if spec.arch.experts and options.balanced_routing is False:
            raise BadInput(
                "engine.balanced_routing=false cannot be predicted: the estimator takes tokens to go about evenly to "
                "the experts, and cannot know where a router sends them. Leave it out."
            )
        widens_mxfp8 = options.fp8_recipe == "mxfp8" and "fp4" not in spec.hardware.peak_tflops
        if widens_mxfp8 and workload.has("passes"):
            raise BadInput(
                f"engine.fp8_recipe=mxfp8 needs block scaling in the chip, which comes with fp4, and "
                f"hardware={spec.hardware.name} has none. Try engine.fp8_recipe=blockwise."
            )
        kernels_off = switch(spec, KERNELS_OFF)  # an imported run has none
        launched_as = None if kernels_off is None else framework_of(spec.engine.name, spec.workload)
        framework = _framework(options, given_switches(given), spec.precision, spec.hardware.vendor, launched_as)
        setting = cls(
            workload=spec.workload,
            shape=decoder_shape(spec.arch, Training.of(spec)),
            stack=Stack.of(spec),
            tower=tower(spec.arch, spec.visual_tokens, spec.images),
            device=describe(
                spec.hardware,
                spec.precision,
                options.kv_precision,
                training=workload.has("backward"),
                only_experts=spec.quantized == "experts",
                block_scales=options.fp8_recipe in ("blockwise", "mxfp8"),
                weight_only=bool(options.weight_only) or widens_mxfp8,
                served=ServedWeights.of(options),
                server=framework.timed_as,
                mxfp4_kernels=framework.mxfp4_kernels,
            ),
            framework=framework,
            constants=calibration.values,
            interval_scale=interval_scale(calibration, spec.workload),
            arguments=ServerArguments.of(spec, options.args),
            memory_scales=calibration.memory_scales,
            unchecked=unchecked(spec, options.framework),
            host_limits_gib=(getattr(launcher, "memory_gib", None), getattr(launcher, "memory_gib_per_gpu", None)),
        )
        if spec.arch.experts and setting.framework.transformers_modules and options.fusions.grouped_experts is None:
            setting = replace(setting, may_loop_experts=1.0)
        if workload.has("load"):
            setting = replace(setting, traffic=Traffic.of(vars(spec)), latency_limits=LatencyLimits.of(vars(spec)))
        if spec.examples:
            from runner.estimate.ragged import Ragged  # late: most estimates have no dataset

            setting = replace(setting, ragged=Ragged.of(spec), epoch=Epoch.of(spec))
        if ROUTER in (kernels_off or ()):
            setting = replace(setting, framework=replace(setting.framework, even_routing=True))
        if spec.profile is None:
            return setting
        from runner.estimate.measured import location  # late: most estimates have no profile

        if (pin := location.find(spec.profile, spec.hardware)) is None:
            return setting
        pending = PendingProfile(
            pin=pin,
            hardware_json=spec.hardware.model_dump_json(),
            precision=spec.precision,
            workload=spec.workload,
            framework_name=str(options.framework),
            framework=setting.framework,
            device=setting.device,
            shape=setting.shape,
        )
        return replace(setting, kernels=pending, network=pending, profiled=True)

    def switched(self, layouts: Layouts) -> Self:
        """With the switches of the software that these layouts choose for themselves."""
        values, chosen = vars(layouts), []
        for name, knob in _SEARCHED.items():
            if (value := values.get(name)) is None or (stated := value != knob.blank) is False or not any_(stated):
                continue
            chosen.append((knob, value if knob.blank is None else where(stated, value, getattr(self.framework, name))))
        facts = _facts(chosen)
        return replace(self, framework=replace(self.framework, **facts)) if facts else self

    @classmethod
    def gathered(cls, settings: Sequence[Self]) -> Self:
        """One for many runs of a workload, to go with Layouts of as many. They share constants and kernels."""
        columns = stack_records(settings)
        varied = ("shape", "stack", "tower", "device", "framework", "arguments", "guesses", "unchecked")
        rows = settings if any(setting.ragged for setting in settings) else ()
        return replace(
            settings[0], rows=rows, **{name: getattr(columns, name) for name in (*varied, "may_loop_experts")}
        )


def options_of(spec: RunSpec) -> dict[str, Any]:
    """The keys under `engine.` that are not null."""
    given = {key: value for key, value in (spec.engine.model_extra or {}).items() if value is not None}
    return given | {"name": spec.engine.name}


def software(engine: Mapping[str, Any], workload: str) -> dict[str, Any]:
    """Those of an engine's options that are Software's, with the framework always named."""
    off = dict.fromkeys(engine.get(KERNELS_OFF) or (), False)

    def decided(values: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
        return {key: value for key, value in {**values, **off}.items() if value is not None and key in keys}

    groups = {"fusions": decided(engine.get("fusions") or {}, FUSIONS) or None}
    groups["args"] = decided(args, SERVER_ARGS) or None if isinstance(args := engine.get("args"), Mapping) else None
    given = decided({**engine, **groups}, SOFTWARE_KEYS)
    return {"framework": given.get("framework") or framework_of(engine["name"], workload)} | given


def given_switches(options: Mapping[str, Any], prefix: str = "engine.") -> Iterator[tuple[Knob, Any]]:
    """Those of an engine's options that are switches and are not null, with their values."""
    for name, value in options.items():
        if isinstance(value, dict):
            yield from given_switches(value, f"{prefix}{name}.")
        elif value is not None and (knob := KNOBS.get(f"{prefix}{name}")):
            yield knob, value


def _facts(switches: Iterable[tuple[Knob, Values]]) -> dict[str, Values]:
    """The fields of Framework that these switches set. Raises BadInput for one that the cost model would not hear."""
    facts = {}
    for knob, value in switches:
        if value is None or knob.name in _READ_APART:
            continue
        if (fact := _FACT_NAMES.get(knob.name, knob.name)) not in FACTS:
            raise BadInput(f"The estimator does not know what {knob.key} does. Leave it out.")
        facts[fact] = value
    return facts


def _described(options: Software, precision: str, vendor: str, launched_as: str | None, **more: bool) -> Framework:
    more["fused_kernels"] = bool(options.fused_kernels)
    framework = framework_for(options.framework, options.year, precision, vendor, **more)
    if launched_as is None or framework.reducer != "megatron":
        return framework
    own = framework_for(launched_as, None, precision, vendor, **more)
    return replace(framework, **{fact: getattr(own, fact) for fact in _SET_BY_FLAGS})


def _framework(
    options: Software, switches: Iterable[tuple[Knob, Any]], precision: str, vendor: str, launched_as: str | None
) -> Framework:
    described = partial(_described, options, precision, vendor, launched_as)
    framework = described()
    if options.transformer_engine is not None:
        plain = described(transformer_engine=False)
        if options.transformer_engine and plain == framework:
            raise BadInput(
                f"engine.transformer_engine=true is described for Megatron Core and what builds on it, and not for "
                f"engine.framework={options.framework}. Leave it out."
            )
        if not options.transformer_engine and plain != framework and precision in ("fp8", "fp4"):
            raise BadInput(
                f"precision={precision} needs Transformer Engine, and this run has none. Try precision=bf16."
            )
        framework = framework if options.transformer_engine else plain
    chosen = _facts(switches)
    compiles = framework.compile if options.compile is None else options.compile
    if options.fused_kernels is not None and not compiles:  # the compiler fuses them anyway
        chosen = dict.fromkeys(FUSED_KERNELS, options.fused_kernels) | chosen
    if options.compile not in (None, framework.compile):
        chosen = (COMPILED if options.compile else UNCOMPILED) | chosen
    if options.bf16_gradients is not None:
        if framework.reducer != "megatron":
            raise BadInput(
                "engine.bf16_gradients is described for Megatron Core and what builds on it, and not for "
                f"engine.framework={options.framework}. Leave it out."
            )
        width, widened = (2, 4) if options.bf16_gradients else (4, 0)  # the optimizer needs its shard in fp32
        chosen |= dict.fromkeys(("gradient_bytes", "reduce_bytes"), width) | {"step_bytes": widened}
        chosen["sharded_gradient_bytes"] = 0
    if options.eager is not None:
        chosen["layer_graphs"] = not options.eager
    if options.fusions.cross_entropy:
        chosen["loss_traffic_bytes"] = min(framework.loss_traffic_bytes, FUSED_LOSS_TRAFFIC_BYTES)
    elif options.fusions.cross_entropy is False:  # the defaults are those of Megatron's cross_entropy.py
        chosen |= {fact: max(getattr(framework, fact), getattr(Framework, fact)) for fact in _LOSS_FACTS}
    return replace(framework, **chosen) if chosen else framework


def capacity_gib(setting: Setting, gpus: Values) -> Values:
    """What one rank can have. On a CPU the ranks share the machine's memory."""
    return setting.device.capacity_bytes / GIB / where(setting.device.cpu, gpus, 1.0)


def interval_scale(calibration: Calibration, workload: str) -> float:
    return calibration.interval_scale.get(WORKLOADS[workload].calibrated_as, 1.0)
