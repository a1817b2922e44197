"""What an engine adapter provides. Adapters run beside the launcher, so they never import their engine."""

import contextlib
import json
import sys
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from runner.core.architecture import REORDERED
from runner.core.errors import BadInput, Malformed, either
from runner.core.hf.beyond_shape import checkpoint_keys, left_out, takes_stored_weights, unmodelled_keys
from runner.core.layout import COMMON_RULES
from runner.core.model import Model
from runner.core.overrides import format_value
from runner.core.parameters import describe
from runner.core.paths import CHECKOUT
from runner.core.plugins import load_plugin, registered
from runner.core.presets import default_option
from runner.core.record import Record
from runner.core.result import Measurement, Result
from runner.core.rule import Rule
from runner.core.secrets import blanked_override
from runner.core.software import Software
from runner.core.spec import KNOBS, RunSpec
from runner.core.training import Training
from runner.engines.collect import collect_steps

FIRST_KNOBS = frozenset(
    (
        *("tp", "pp", "vpp", "cp", "sp", "ep", "dp", "zero", "sequence_parallel", "recompute", "micro_batch"),
        *("precision", "global_batch", "seq_len", "visual_tokens", "images", "batch", "input_len", "output_len"),
        *("max_ttft_s", "max_tpot_s", "rate", "concurrency", "requests", "length_spread"),
    )
)
"""What an engine implements unless it says otherwise. Never add to it: engines that exist know no later knob."""
FIRST_BLOCKS = frozenset(
    ("embedding", "residual", "attention", "mla", "sliding_window", "mlp", "moe", "head", "vision", "projector")
)
"""What an engine builds unless it says otherwise. Never add to it, either."""
LONGEST_SETTING = 160
NOTES_FILE = "README.txt"
"""Of an export: how to use its other files, and what they cannot hold."""
BLOCKING_VARIABLES = ("CUDA_LAUNCH_BLOCKING", "HIP_LAUNCH_BLOCKING", "PYTORCH_NO_CUDA_MEMORY_CACHING")
"""With one of these, any engine on a GPU waits for each kernel or allocation."""
_FP32_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")
"""They turn fp32 GEMMs into TF32."""


class EngineOptions(Record):
    """The keys under `engine.`."""

    name: str
    python: str | None = None
    """The worker's interpreter. By default the one that `make engines` built for this engine, or else this one."""

    @classmethod
    def of(cls, spec: RunSpec) -> Self:
        return cls.parse(spec.engine.model_dump(), "engine.")

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        for name in (name for name in values if name not in cls.model_fields):
            refuse_switch(str(values.get("name")), name)
        return super().parse(values, prefix)


def refuse_switch(engine: str, name: str) -> None:
    """For a key under `engine.` that this engine lacks. Only one that no engine could have is left to be a slip."""
    if name in Software.model_fields:
        raise Malformed(f"engine.{name} is not implemented by engine={engine}. Leave it out, or choose another engine.")


class SweepPoint(NamedTuple):
    given: Mapping[str, Any]
    """The composed config, null where nothing was given."""
    spec: RunSpec


@dataclass(frozen=True)
class Resources:
    gpus: int
    """Devices in all. On CPUs, that many processes compute."""
    torchrun: bool = True
    """Whether the command starts once a device, as under torchrun. If not, it starts once a node and finds its own."""
    own_threads: bool = False
    """Whether the engine chooses its count of CPU threads itself. If not, each rank gets its share of the cores."""


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    """Never passed through a shell."""
    env: Mapping[str, str] = field(default_factory=dict)
    """The user's `env.` keys win over these."""
    job: Mapping[str, Any] = field(default_factory=dict)
    """JSON for the worker, which finds it beside the spec in `Worker.job`."""
    cwd: Path | None = None
    """By default the run's folder."""


class Traceable(NamedTuple):
    spec: RunSpec
    """The run with the software that a trace can have. A rehearsal's prediction is for this."""
    lacks: Sequence[str] = ()
    """The GPU-only kernels that the real run would use, and that the trace goes without."""
    sharing_key: Hashable | None = None
    """Rehearsals with equal keys run in one process, whose worker goes through `Worker.cases()`."""


class Engine:
    """Register a subclass under the entry point group `meshrunner.engines`, with a YAML file in the `engine` group."""

    Options: ClassVar[type[EngineOptions]] = EngineOptions
    workloads: ClassVar[tuple[str, ...]] = ("train",)
    """The first is the default."""
    precisions: ClassVar[tuple[str, ...]] = ("fp32", "fp16", "bf16")
    knobs: ClassVar[frozenset[str]] = FIRST_KNOBS
    """The top-level knobs that it implements. Any other must be off. It takes a switch of Software by its Options."""
    blocks: ClassVar[frozenset[str] | None] = FIRST_BLOCKS
    """The kinds of block that it can build. None is for an engine that leaves the model to something else."""
    framework: ClassVar[str | None] = None
    """What the estimator costs it as: a name from its own framework.toml, or from estimate/data/frameworks.toml."""
    rules: ClassVar[tuple[Rule, ...]] = ()
    """Its own rules of a valid layout, besides the common ones."""
    packages: ClassVar[tuple[str, ...]] = ()
    """Distributions that its interpreter must have."""
    optional_packages: ClassVar[tuple[str, ...]] = ()
    """Distributions that it uses where its interpreter has them."""
    install: ClassVar[str] = ""
    """The command that brings them."""
    measures: ClassVar[bool] = True
    """False for an engine that starts no process, whose result is the prediction alone."""
    hidden: ClassVar[bool] = False
    """True for one that only a verb starts."""
    supports_fake_collectives: ClassVar[bool] = False
    """Whether `profile` can run one rank of it alone."""
    preference: ClassVar[int] = 0
    """Of the engines that can run a layout, a plan offers the one with the highest."""

    def defaults(self, given: Mapping[str, Any], typed: Collection[str]) -> Mapping[str, Any]:
        """Values to use over the common defaults: top-level ones, and switches such as `engine.kv_precision`.

        `given` has the keys that are not null, with `arch` a Model and `engine` this engine's Options; `typed` has
        the dotted keys of the command line. What the user gave wins, but a returned `arch` replaces theirs.
        These give a quantised checkpoint its own precision and format.
        """
        workload = given.get("workload", self.workloads[0])
        # A CPU has no quantised kernels, so there a run says that it left the quantisation out.
        if given.get("device") == "cpu" or not takes_stored_weights(workload):
            return {}
        keys, taken = checkpoint_keys(given["arch"], given.get("precision")), implemented(self)
        if keys.get("precision") not in self.precisions:
            return {}
        return {key: value for key, value in keys.items() if key in taken}

    def pinned(self, spec: RunSpec) -> RunSpec:
        """The spec with what its prediction needs to know of this installation, such as `engine.kernels_off`."""
        return spec

    def all_rules(self, spec: RunSpec) -> tuple[Rule, ...]:
        return (*COMMON_RULES, *self.rules)

    def needs(self, spec: RunSpec) -> tuple[str, ...]:
        """The distributions that this run's interpreter must have, where that depends on the options."""
        return self.packages

    def diagnose(self, versions: Mapping[str, str], vendor: str | None) -> list[str]:
        """For `doctor`: each fault of an installation, as sentences that end with the command that mends it.

        `versions` has those of its packages that are installed. `vendor` is `nvidia` or `amd`, or None with no GPUs.
        """
        return []

    def check(self, spec: RunSpec) -> None:
        """Raises BadInput for what it cannot run, besides what its rules say."""

    def check_installed(self, spec: RunSpec) -> None:
        """Raises BadInput where its installation cannot serve a run that is about to start. A plan does not ask."""

    def check_sweep(self, points: Sequence[SweepPoint]) -> None:
        """Raises Malformed where its points of one sweep, each valid alone, could not be ranked against each other."""

    def check_tunable(self, spec: RunSpec, given: Mapping[str, Any]) -> None:
        """Raises BadInput where `tune` could not compare its layouts. `given` is the composed config."""

    def server_command(self, spec: RunSpec) -> str | None:
        """The one line that starts a real server with this layout, where its engine has one."""
        return None

    def measured_loads(self, spec: RunSpec, folder: Path) -> Sequence[tuple[float, Measurement]]:
        """By rate, all that a served load went through under the option `rate_search`. `tune` reads them."""
        return ()

    def searchable(self, spec: RunSpec) -> Collection[str]:
        """The knobs that reach what it runs. A search leaves the others off, or it would rank noise."""
        return implemented(self)

    def predictable(self, spec: RunSpec) -> bool:
        """False where the engine runs something other than the model that the spec describes."""
        return not _unmodelled(self, spec)

    def unmodelled(self, spec: RunSpec) -> Sequence[str]:
        """The settings, as they were typed, that change the job in a way that the spec does not describe."""
        return ()

    def counts_own_flops(self, spec: RunSpec) -> bool:
        """Whether its TFLOP/s hold beside an unmodelled setting, because they do not follow from `arch`."""
        return False

    def export(self, spec: RunSpec, result: Result | None) -> Mapping[str, str]:
        """What a real job needs to run this layout: the text of each file, by its name."""
        return {}

    def real_command(self, spec: RunSpec, folder: Path) -> Command | None:
        """What torchrun starts in a real job, whose `export` lies in the folder. With one, that gets a batch script."""
        return None

    def describe(self, spec: RunSpec) -> dict[str, Any]:
        """The `model` block of the result: what the engine really builds."""
        return model_facts(spec)

    def resources(self, spec: RunSpec) -> Resources:
        return Resources(spec.gpus)

    def sharing_key(self, spec: RunSpec) -> Hashable | None:
        """Points of a sweep with equal keys run in one process, whose worker goes through `Worker.cases()`."""
        return None

    def command(self, spec: RunSpec, folder: Path) -> Command:
        raise NotImplementedError

    def traceable(self, spec: RunSpec) -> Traceable | None:
        """What `rehearse` would trace of this run. None for an engine that cannot run on fake tensors."""
        return None

    def untraced(self, spec: RunSpec) -> Sequence[str]:
        """What keeps a run that is not `traceable` from it."""
        return self.unmodelled(spec)

    def rehearsal(self, spec: RunSpec, folder: Path) -> Command:
        """One process with no GPU, which traces the run and reports `traced`. `spec` is the real run's."""
        raise NotImplementedError

    def collect(self, spec: RunSpec, folder: Path) -> Measurement:
        """Reads what the workers left in the folder. Raises RunFailed where that shows no valid measurement."""
        return collect_steps(spec, folder)


def model_facts(spec: RunSpec) -> dict[str, Any]:
    """The size of its model, and what of the checkpoint's config that leaves out."""
    unbuilt = as_typed(left_out(spec))
    return describe(spec.arch, Training.of(spec)) | ({"left_out": unbuilt} if unbuilt else {})


def load_engine(name: str) -> Engine:
    engine: Engine = load_plugin("engine", name)()
    return engine


def engines_by_preference() -> dict[str, Engine]:
    """The installed engines, the most preferred first. One that cannot be loaded is left for `doctor` to report."""
    engines = {}
    for name in sorted(registered("engine")):
        with contextlib.suppress(BadInput):
            engines[name] = load_engine(name)
    return dict(sorted(engines.items(), key=lambda named: -named[1].preference))


def implemented(engine: Engine) -> frozenset[str]:
    """The keys of all its knobs, with the switches under `engine.`."""
    switches = {f"engine.{name}" for name in engine.Options.model_fields}
    return engine.knobs | {key for key in KNOBS if ".".join(key.split(".")[:2]) in switches}


def refuse_unimplemented(engine: Engine, spec: RunSpec) -> None:
    """Not a method, so that no engine can leave it out."""
    for key, knob in KNOBS.items():
        if knob.role != "software" and key not in engine.knobs and not knob.is_off(value := knob.of(spec)):
            raise BadInput(
                f"engine={spec.engine.name} does not implement {key}, so it cannot run {key}={format_value(value)}. "
                "Leave it out, or choose another engine."
            )
    if engine.measures and engine.blocks is not None and (lacked := spec.arch.architecture.kinds - engine.blocks):
        blocks = sorted(lacked - {REORDERED})
        what = f"{either(blocks)} blocks" if blocks else "an order of layers given by arch.mixers or arch.mlps"
        raise BadInput(
            f"engine={spec.engine.name} cannot build arch={spec.arch.name}: it does not implement {what}. "
            "Choose another engine, such as engine=estimator."
        )
    if not engine.measures and (reason := why_unpredicted(spec)):
        raise BadInput(f"There is no prediction: {reason}. Measure the run instead, or ask for a job without that.")


def unmodelled_settings(spec: RunSpec) -> list[str]:
    """All that changes this job in a way that the spec does not describe. A result has it as `method.unmodelled`."""
    return _unmodelled(load_engine(spec.engine.name), spec)


def _unmodelled(engine: Engine, spec: RunSpec) -> list[str]:
    of_source = [f"the checkpoint's {setting}" for setting in as_typed(unmodelled_keys(spec))]
    variables = BLOCKING_VARIABLES + _FP32_VARIABLES * (spec.precision == "fp32") if spec.device != "cpu" else ()
    return [*engine.unmodelled(spec), *as_typed(set_variables(spec, variables)), *of_source]


def set_variables(spec: RunSpec, names: Collection[str]) -> Iterator[tuple[str, str]]:
    """The keys and values of those among these variables that the run switches on."""
    return ((f"env.{name}", value) for name, value in spec.env.items() if name in names and value not in ("", "0"))


def as_typed(settings: Iterable[tuple[str, Any]]) -> list[str]:
    """Keys and values as overrides to show, each short and with no secret."""
    texts = ((key, value if isinstance(value, str) else json.dumps(value, default=str)) for key, value in settings)
    return [blanked_override(f"{key}={text}")[:LONGEST_SETTING] for key, text in texts]


def why_unpredicted(spec: RunSpec) -> str | None:
    """Why this run gets no prediction, no MFU and no place in a calibration, if so."""
    engine = load_engine(spec.engine.name)
    if settings := _unmodelled(engine, spec):
        return f"the estimator does not know what {', '.join(settings)} {'does' if len(settings) == 1 else 'do'}"
    return None if engine.predictable(spec) else f"engine={spec.engine.name} does not run the model of `arch` here"


def untouched_default_arch(arch: Model, typed: Collection[str]) -> bool:
    """Whether the model is only there because the root config names it."""
    return arch.name == default_option("arch") and not any(key.partition(".")[0] == "arch" for key in typed)


def interpreter(spec: RunSpec) -> str:
    """The Python that runs this spec's workers."""
    return getattr(spec.engine, "python", None) or default_interpreter(spec.engine.name, spec.device)


def default_interpreter(engine: str, device: str | None = None) -> str:
    """The one that `make` built for this engine. Beside a GPU build there may be one for CPUs."""
    names = [f".venv-{engine}-cpu"] * (device == "cpu") + [f".venv-{engine}"]
    built = (CHECKOUT / name / "bin" / "python" for name in names)
    return str(next((python for python in built if python.exists()), sys.executable))
