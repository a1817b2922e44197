"""What an engine adapter provides. Adapters run beside the launcher, so they never import their engine."""

import contextlib
import sys
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from runner.core.errors import BadInput, Malformed
from runner.core.layout import COMMON_RULES, Rule
from runner.core.model import Model
from runner.core.overrides import format_value
from runner.core.parameters import describe
from runner.core.paths import CHECKOUT
from runner.core.plugins import load_plugin, registered
from runner.core.record import Record
from runner.core.result import Measurement, Result
from runner.core.software import Software
from runner.core.spec import KNOBS, RunSpec
from runner.engines.collect import collect_steps

DEFAULT_ARCH = "qwen2vl"
FIRST_KNOBS = frozenset(
    (
        *("tp", "pp", "vpp", "cp", "sp", "ep", "dp", "zero", "sequence_parallel", "recompute", "micro_batch"),
        *("precision", "global_batch", "seq_len", "visual_tokens", "images", "batch", "input_len", "output_len"),
        *("max_ttft_s", "max_tpot_s", "rate", "concurrency", "requests", "length_spread"),
    )
)
"""What an engine implements unless it says otherwise. Never add to it: engines that exist know no later knob."""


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
    """Whether the launcher starts the command once a device. If not, it starts once a node and finds its own."""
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


class Engine:
    """Register a subclass under the entry point group `meshrunner.engines`, with a YAML file in the `engine` group."""

    Options: ClassVar[type[EngineOptions]] = EngineOptions
    workloads: ClassVar[tuple[str, ...]] = ("train",)
    """The first is the default."""
    precisions: ClassVar[tuple[str, ...]] = ("fp32", "fp16", "bf16")
    knobs: ClassVar[frozenset[str]] = FIRST_KNOBS
    """The top-level knobs that it implements. Any other must be off. It takes a switch of Software by its Options."""
    framework: ClassVar[str | None] = None
    """What the estimator costs it as: a name from estimate/data/frameworks.toml."""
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
        """Top-level values to use over the common defaults.

        `given` has the keys that are not null, with `arch` a Model and `engine` this engine's Options; `typed` has
        the dotted keys of the command line. What the user gave wins, but a returned `arch` replaces theirs.
        """
        return {}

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

    def searchable(self, spec: RunSpec) -> Collection[str]:
        """The knobs that reach what it runs. A search leaves the others off, or it would rank noise."""
        return implemented(self)

    def predictable(self, spec: RunSpec) -> bool:
        """False where the engine runs something other than the model that the spec describes."""
        return not self.unmodelled(spec)

    def unmodelled(self, spec: RunSpec) -> Sequence[str]:
        """The settings, as they were typed, that change the job in a way that the spec does not describe."""
        return ()

    def counts_own_flops(self, spec: RunSpec) -> bool:
        """Whether its TFLOP/s hold beside an unmodelled setting, because they do not follow from `arch`."""
        return False

    def export(self, spec: RunSpec, result: Result | None) -> Mapping[str, str]:
        """What a real job needs to run this layout: the text of each file, by its name."""
        return {}

    def describe(self, spec: RunSpec) -> dict[str, Any]:
        """The `model` block of the result: what the engine really builds."""
        return describe(spec.arch)

    def resources(self, spec: RunSpec) -> Resources:
        return Resources(spec.gpus)

    def sharing_key(self, spec: RunSpec) -> Hashable | None:
        """Points of a sweep with equal keys run in one process, whose worker goes through `Worker.cases()`."""
        return None

    def command(self, spec: RunSpec, folder: Path) -> Command:
        raise NotImplementedError

    def collect(self, spec: RunSpec, folder: Path) -> Measurement:
        """Reads what the workers left in the folder. Raises RunFailed where that shows no valid measurement."""
        return collect_steps(spec, folder)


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


def unmodelled_settings(spec: RunSpec) -> list[str]:
    """All that changes this job in a way that the spec does not describe. A result has it as `method.unmodelled`."""
    return list(load_engine(spec.engine.name).unmodelled(spec))


def why_unpredicted(spec: RunSpec) -> str | None:
    """Why this run gets no prediction, no MFU and no place in a calibration, if so."""
    engine = load_engine(spec.engine.name)
    if settings := unmodelled_settings(spec):
        return f"the estimator does not know what {', '.join(settings)} {'does' if len(settings) == 1 else 'do'}"
    return None if engine.predictable(spec) else f"engine={spec.engine.name} does not run the model of `arch` here"


def untouched_default_arch(arch: Model, typed: Collection[str]) -> bool:
    """Whether the model is only there because the root config names it."""
    return arch.name == DEFAULT_ARCH and not any(key.partition(".")[0] == "arch" for key in typed)


def interpreter(spec: RunSpec) -> str:
    """The Python that runs this spec's workers."""
    return getattr(spec.engine, "python", None) or default_interpreter(spec.engine.name, spec.device)


def default_interpreter(engine: str, device: str | None = None) -> str:
    """The one that `make` built for this engine. Beside a GPU build there may be one for CPUs."""
    names = [f".venv-{engine}-cpu"] * (device == "cpu") + [f".venv-{engine}"]
    built = (CHECKOUT / name / "bin" / "python" for name in names)
    return str(next((python for python in built if python.exists()), sys.executable))
