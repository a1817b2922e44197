"""What a plan is asked: the work, the keys held fixed, and the defaults that stand in for the rest."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field

from runner.core.errors import BadInput
from runner.core.examples import Epoch
from runner.core.hardware import Hardware
from runner.core.knobs import Knob, dotted
from runner.core.layout import ARRIVALS_AT_A_RATE
from runner.core.overrides import has_own_root, switched_on
from runner.core.plugins import registered
from runner.core.presets import default_option
from runner.core.record import Count, Positive, Record
from runner.core.rule import Rule
from runner.core.secrets import refuse_secrets
from runner.core.software import Software
from runner.core.spec import DEGREES, LAYOUT_KEYS, SEARCHED_KNOBS, RunSpec, in_flight_key
from runner.core.spelling import Spelled, amount, seconds
from runner.core.workloads import WORKLOADS
from runner.engines.base import Engine, engines_by_preference, load_engine, refuse_unimplemented, why_unpredicted
from runner.resolve.dataset import usual_global_batch
from runner.resolve.freeze import Cluster
from runner.resolve.request import Request
from runner.resolve.spec import complete

MOST_GPUS = 2**20
USUAL_STEP_TOKENS = 2**22
LARGEST_USUAL_STEP_TOKENS = 2**24
USUAL_MTBF_HOURS = 50_700.0
FAILURE_KEYS = ("gpu_mtbf_hours", "checkpoint_s", "restart_s")
Pause = Annotated[float, Field(strict=True, ge=0, le=1e6), Spelled(seconds)]
Options = TypeVar("Options", bound=Record)


class PlanOptions(Record):
    """The top-level keys that only a plan takes."""

    top: Annotated[Count, Field(le=100)] = 5
    """How many layouts are shown, each with its command."""
    total_tokens: Annotated[Positive, Field(le=1e21), Spelled(amount)] | None = None
    """Tokens to train on or to generate, for GPU-hours and cost. Unless given, an epoch of the `dataset`, or else a
    billion, or a million generated."""
    price_per_gpu_hour: Annotated[Positive, Field(le=1e12)] | None = None
    """In any currency; the cost is in the same one. With several values of `hardware`, give one for each, in order."""
    deadline_days: Annotated[Positive, Field(ge=1e-4, le=1e5)] | None = None
    """The days within which `total_tokens`, or an epoch of the `dataset`, must be done. With no `gpus`, the plan finds
    the fewest that keep it."""
    gpu_mtbf_hours: Annotated[Positive, Field(ge=1, le=1e15)] = USUAL_MTBF_HOURS
    """The mean time between a job's failures, times its GPUs. Llama 3's pretraining had 419 unexpected interruptions in
    54 days on 16,384 H100s ("The Llama 3 Herd of Models", section 3.3.4), which gives the default."""
    checkpoint_s: Pause = 60.0
    """How long training stands still for one checkpoint. The default is an assumption."""
    restart_s: Pause = 600.0
    """From a failure until training runs again from its last checkpoint. The default is an assumption."""


@dataclass(frozen=True)
class SearchSpace:
    request: Request
    """As it was typed, less the plan's own options, with the launcher, device and hardware decided."""
    spec: RunSpec
    """The work. Its layout means nothing."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """The searchable keys that were given, with `gpus` and the batch where they are decided."""
    options: PlanOptions = field(default_factory=PlanOptions)
    chosen: bool = True
    """Whether its engine is the user's choice. If not, it is the estimator, or one that a plan tries in its place."""
    barred: frozenset[str] = frozenset()
    """The knobs that its engine has, and refuses for this work."""

    @functools.cached_property
    def engine(self) -> Engine:
        """The estimator, which measures nothing, where none was chosen."""
        return load_engine(self.spec.engine.name)

    @functools.cached_property
    def measuring_engines(self) -> list[str]:
        """The chosen one. With none, each that runs the workload as a known framework: first those that lack least."""
        if self.engine.measures:
            return [self.spec.engine.name]
        return sorted(measuring_engines(self.spec.workload), key=lambda name: len(self.lacking(name)))

    @property
    def held(self) -> dict[str, Any]:
        """All that is not searched: the fixed keys, and the knobs that the engine cannot take, which stay off."""
        searchable = {*self.engine.searchable(self.spec)} - self.barred
        knobs = (knob for knob in SEARCHED_KNOBS if knob.key not in searchable and knob.serves(self.spec.workload))
        return {knob.key: self._off(knob) for knob in knobs if knob.key != "dp"} | dict(self.fixed)

    @property
    def free_keys(self) -> list[str]:
        """Of the knobs that a search may switch on."""
        held, workload = self.held, self.spec.workload
        knobs = (knob for knob in SEARCHED_KNOBS if knob.tries and knob.role != "work" and knob.serves(workload))
        return [knob.key for knob in knobs if knob.key not in held]

    def _off(self, knob: Knob) -> Any:
        if knob.role == "work":
            return knob.of(self.spec)
        if knob.blank is not None:
            return knob.blank
        return 1 if knob.off is None and knob.role == "layout" else knob.off

    def rules(self, spec: RunSpec) -> tuple[Rule, ...]:
        """For its spec with any switches, less those that hold only for a run: a plan is for a whole deployment."""
        rules = self.engine.all_rules(spec)
        if not WORKLOADS[spec.workload].has("load"):
            return tuple(rule for rule in rules if self.chosen or not self.in_flight_key or rule.key != "dp")
        # It finds the rate. Where it also chose the engine, ranks may share experts, which that would not measure.
        waived = ("dp", "arrivals") if self.chosen else ("dp", "arrivals", "ep")
        own = self.engine.rules if self.engine.measures else ()
        return tuple(
            rule for rule in rules if rule.key not in waived or not (rule in own or rule is ARRIVALS_AT_A_RATE)
        )

    @property
    def hardware(self) -> Hardware:
        assert self.spec.hardware
        return self.spec.hardware

    @property
    def typed(self) -> list[str]:
        """The overrides that ask for this plan again."""
        options = self.options.model_dump(exclude_unset=True)
        return [*self.request.overrides_but(options), *(f"{key}={value:.15g}" for key, value in options.items())]

    @property
    def in_flight_key(self) -> str | None:
        return in_flight_key(self.spec.workload)

    def holding(self, **values: Any) -> Self:
        """With more keys held fixed; None sets one free."""
        return replace(self, fixed={key: value for key, value in {**self.fixed, **values}.items() if value is not None})

    def barring(self, keys: Iterable[str]) -> Self:
        return replace(self, barred=self.barred.union(keys))

    def on(self, gpus: int) -> Self:
        """On so many GPUs, with the default global batch for them unless one was given."""
        sized = self.holding(gpus=gpus)
        if self.in_flight_key or self.request.values.get("global_batch"):
            return sized
        return sized.holding(global_batch=_usual_global_batch(self.spec, gpus, self.fixed))

    def for_engine(self, name: str) -> "SearchSpace":
        """The same work, limited to what that engine can run and costed as its software."""
        request = self.request.with_values({"engine": self.engine_values(name), "workload": self.spec.workload})
        if (spec := work_of(request)).arch != self.spec.arch:
            raise BadInput(f"engine={name} would run arch={spec.arch.name} in its place.")
        # A plan may be made far from its job, so the timings of another torch stand in for those of this machine's.
        profile = spec.profile or self.spec.profile
        return replace(self, request=request, spec=spec.model_copy(update={"profile": profile}))

    @property
    def switches(self) -> dict[str, Any]:
        """What was given under `engine.`, by dotted keys."""
        return dotted({**self.request.values["engine"], "name": None}, "engine.")

    def engine_values(self, name: str) -> dict[str, Any]:
        """Those of the given `engine.` keys that an engine takes. Whoever offers its run tells what is `lacking`."""
        given = self.request.values["engine"]
        if given["name"] == name:
            return dict(given)
        known = load_engine(name).Options.model_fields.keys() - {"framework", "year"}  # it is its own software
        return {key: value for key, value in given.items() if key in known and value is not None} | {"name": name}

    def lacking(self, name: str) -> dict[str, Any]:
        """The given switches that an engine does not take. It need not take one that is off."""
        if not (switches := self.switches):
            return {}
        taken = {"engine.framework": load_engine(name).framework} | dotted(self.engine_values(name), "engine.")
        lacked = {key: value for key, value in switches.items() if taken.get(key) != value}
        return switched_on(lacked)

    def fewest_gpus(self) -> int:
        """The smallest count that the fixed degrees divide."""
        stage = math.prod(self.fixed.get(key, 1) for key in DEGREES if key != "pp")
        return int(math.lcm(stage, self.fixed.get("ep", 1)) * self.fixed.get("pp", 1))


def search_space(request: Request, cluster: Cluster | None = None) -> SearchSpace:
    """Raises BadInput for work that no layout could make valid."""
    refuse_secrets(request.values)
    options, request = split_options(PlanOptions, request)
    values = (cluster or Cluster.of([request])).values(request, request.values.get("device") or "cuda")
    values = {**values, "engine": _engine(request)}
    if values["hardware"] is None:
        raise BadInput("A plan needs hardware, and none was found here. Give one, such as hardware=h100-80gb.")
    if values["hardware"].vendor == "cpu":
        _refuse_full_size(values, request)
        values["device"] = "cpu"
    decided = Request(request.overrides, values)
    spec = work_of(decided)
    keys = (*LAYOUT_KEYS, "gpus", in_flight_key(spec.workload) or "global_batch")
    fixed = {key: getattr(spec, key) if key != "dp" else values[key] for key in keys if values.get(key) is not None}
    space = SearchSpace(decided, spec, fixed | _given_switches(decided), options, names_its_engine(request))
    if not space.engine.measures:  # one that does is asked about each layout that is offered
        space.engine.check(spec)
    _refuse_idle_options(options, spec)
    gpus = fixed.get("gpus")
    if (gpus or space.fewest_gpus()) > MOST_GPUS:
        raise BadInput(f"A plan takes at most {MOST_GPUS:,} GPUs, and this needs {gpus or space.fewest_gpus():,}.")
    return space


def _refuse_idle_options(options: PlanOptions, spec: RunSpec) -> None:
    workload, given = WORKLOADS[spec.workload], options.model_fields_set
    if options.deadline_days and (workload.has("load") or workload.has("graph")):
        raise BadInput(f"deadline_days means nothing to workload={workload.name}. Leave it out.")
    if options.deadline_days and not (options.total_tokens or Epoch.of(spec)):
        raise BadInput("deadline_days needs the work that is due. Give total_tokens=, or a dataset= to train on.")
    for key in given.intersection(FAILURE_KEYS):
        if workload.has("graph") or not (workload.has("backward") and (options.total_tokens or options.deadline_days)):
            raise BadInput(f"{key} is for the days of workload=train, which need total_tokens. Leave it out.")


def split_options(record: type[Options], request: Request) -> tuple[Options, Request]:
    """The top-level keys that only one verb takes, and the request without them."""
    keys = record.model_fields
    given = {key: value for key in keys if (value := request.values.get(key)) is not None}
    values = {key: value for key, value in request.values.items() if key not in keys}
    own_root = has_own_root(request.overrides)
    # A run would refuse one that a config file sets, so the printed commands undo it.
    undone = [f"{key}=null" for key in given if key not in request.explicit_keys or own_root]
    return record.parse(given), Request([*request.overrides_but(given), *undone], values)


def measuring_engines(workload: str) -> list[str]:
    """Those that run the workload as a known framework, the most preferred first."""
    return [
        name
        for name, engine in engines_by_preference().items()
        if engine.measures and engine.framework and not engine.hidden and workload in engine.workloads
    ]


def names_its_engine(request: Request) -> bool:
    return "engine" in request.explicit_keys or request.values["engine"].get("name") != default_option("engine")


@functools.cache
def estimator_name() -> str:
    """Of the engine that measures nothing, and takes every switch."""
    return next(name for name in sorted(registered("engine")) if _is_estimator(name))


def _is_estimator(name: str) -> bool:
    try:
        engine = load_engine(name)
    except BadInput:  # a broken plugin is for `doctor` to report
        return False
    return not engine.measures and issubclass(engine.Options, Software)


def _engine(request: Request) -> dict[str, Any]:
    """With no engine chosen, the estimator, which takes every layout. It gets the options that were given."""
    engine = dict(request.values["engine"])
    if names_its_engine(request):
        return engine
    given = {key: engine[key] for key in engine.keys() - {"name"} if _is_given(request, f"engine.{key}", engine[key])}
    typed = {key.split(".")[1] for key in request.explicit_keys if key.startswith("engine.")}
    kept = {key: given[key] for key in engine if key in given and (key in typed or key in Software.model_fields)}
    return kept | {"name": estimator_name()}


def _given_switches(request: Request) -> dict[str, Any]:
    searched = {knob.key for knob in SEARCHED_KNOBS}
    switches = dotted(request.values["engine"], "engine.")
    return {key: value for key, value in switches.items() if key in searched and _is_given(request, key, value)}


def _is_given(request: Request, key: str, value: Any) -> bool:
    """Whether a key under `engine.` was typed, or is not as the engine has it by default."""
    if any(typed == key or typed.startswith(f"{key}.") for typed in request.explicit_keys):
        return True
    option = load_engine(request.values["engine"]["name"]).Options.model_fields.get(key.removeprefix("engine."))
    return value is not None and (option is None or value != option.default)


def _refuse_full_size(values: Mapping[str, Any], request: Request) -> None:
    bare = {key: values[key] for key in ("arch", "hardware")} | {"device": request.values.get("device")}
    load_engine(estimator_name()).check(complete(bare | {"engine": {"name": estimator_name()}}))


def work_of(request: Request) -> RunSpec:
    values = request.values
    if values.get("dp") is not None and values.get("gpus") is not None:
        # Beside `gpus`, a run's `dp` decides the other degrees; a plan's leaves them free.
        complete({**values, "gpus": None}, request.explicit_keys)
        values = {**values, "dp": None}
    spec = complete(values, request.explicit_keys)
    refuse_unimplemented(load_engine(spec.engine.name), spec)
    if reason := why_unpredicted(spec):
        raise BadInput(f"No layout can be predicted, since {reason}. Change that, or measure layouts with a sweep.")
    return _open_load(spec, values) if WORKLOADS[spec.workload].has("load") else spec


def _open_load(spec: RunSpec, values: Mapping[str, Any]) -> RunSpec:
    """Without what an engine fills in to measure a load: a plan is for the lengths as given, and for a steady state."""
    keys = ("concurrency", "length_spread", *["requests"] * (spec.arrivals != "recorded"))
    return spec.model_copy(update={key: None for key in keys if values.get(key) is None})


def _usual_global_batch(spec: RunSpec, gpus: int, fixed: Mapping[str, Any]) -> int:
    """The GPUs times a power of two, so that many layouts divide it, and near the tokens of a usual step."""
    if spec.examples:
        return math.lcm(usual_global_batch(vars(spec), gpus), fixed.get("dp", 1) * fixed.get("micro_batch", 1))
    seq_len = spec.seq_len or 1
    doublings = round(math.log2(USUAL_STEP_TOKENS / (gpus * seq_len)))
    sequences = gpus << min(max(doublings, 0), 2 if spec.arch.small else 4)
    while sequences * seq_len > LARGEST_USUAL_STEP_TOKENS and sequences % 2 == 0 and 16 * sequences > gpus:
        sequences //= 2
    return math.lcm(sequences, fixed.get("dp", 1) * fixed.get("micro_batch", 1))
