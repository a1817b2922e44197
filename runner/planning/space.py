"""What a plan is asked: the work, the keys held fixed, and the defaults that stand in for the rest."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self

from pydantic import Field

from runner.core.errors import BadInput
from runner.core.layout import Rule
from runner.core.record import Count, Positive, Record
from runner.core.secrets import refuse_secrets
from runner.core.spec import DEGREES, LAYOUT_KEYS, LOAD_KEYS, PLAIN_LAYOUT, RunSpec
from runner.core.spelling import Spelled, amount
from runner.engines.base import load_engine
from runner.resolve.freeze import Cluster
from runner.resolve.request import Request
from runner.resolve.spec import complete

ESTIMATOR = "estimator"
MOST_GPUS = 2**20
USUAL_STEP_TOKENS = 2**22
LARGEST_USUAL_STEP_TOKENS = 2**24
_DEFAULT_ENGINE = "autosp"


class PlanOptions(Record):
    """The top-level keys that only a plan takes."""

    top: Annotated[Count, Field(le=100)] = 5
    """How many layouts are shown, each with its command."""
    total_tokens: Annotated[Positive, Field(le=1e21), Spelled(amount)] | None = None
    """Tokens to train on or to generate, for GPU-hours and cost. Unless given, a billion, or a million generated."""
    price_per_gpu_hour: Annotated[Positive, Field(le=1e12)] | None = None
    """In any currency; the cost is in the same one."""


@dataclass(frozen=True)
class SearchSpace:
    request: Request
    """As it was typed, less the plan's own options, with the launcher, device and hardware decided."""
    spec: RunSpec
    """The work. Its layout means nothing."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """The layout keys that are not searched, with `gpus`, `global_batch` and `batch` where they are decided."""
    options: PlanOptions = field(default_factory=PlanOptions)
    load: Mapping[str, Any] | None = None
    """For `workload=serve`, the keys of the load. `spec` then generates, with the requests in flight as its batch."""

    @property
    def rules(self) -> tuple[Rule, ...]:
        return load_engine(self.spec.engine.name).all_rules(self.spec)

    @property
    def generates(self) -> bool:
        return self.spec.workload == "generate"

    @property
    def rate(self) -> float | None:
        return (self.load or {}).get("rate")

    def holding(self, **values: Any) -> Self:
        """With more keys held fixed; None sets one free."""
        return replace(self, fixed={key: value for key, value in {**self.fixed, **values}.items() if value is not None})

    def on(self, gpus: int) -> Self:
        """On so many GPUs, with the default global batch for them unless one was given."""
        sized = self.holding(gpus=gpus)
        if self.generates or self.request.values.get("global_batch"):
            return sized
        return sized.holding(global_batch=_usual_global_batch(self.spec, gpus, self.fixed))

    def for_engine(self, name: str) -> "SearchSpace":
        """The same work, limited to what that engine can run and costed as its software."""
        request = Request(self.request.overrides, {**self.request.values, "engine": self.engine_values(name)})
        return replace(self, request=request, spec=work_of(request))

    def engine_values(self, name: str) -> dict[str, Any]:
        """Those of the given `engine.` keys that an engine takes."""
        given = self.request.values["engine"]
        if given["name"] == name:
            return dict(given)
        known = load_engine(name).Options.model_fields.keys() - {"framework", "year"}  # it is its own software
        return {key: value for key, value in given.items() if key in known and value is not None} | {"name": name}

    def fewest_gpus(self) -> int:
        """The smallest count that the fixed degrees divide."""
        stage = math.prod(self.fixed.get(key, 1) for key in DEGREES if key != "pp")
        return int(math.lcm(stage, self.fixed.get("ep", 1)) * self.fixed.get("pp", 1))


def search_space(request: Request, site: Cluster | None = None) -> SearchSpace:
    """Raises BadInput for work that no layout could make valid."""
    refuse_secrets(request.values)
    own = PlanOptions.model_fields
    options = PlanOptions.parse({key: value for key in own if (value := request.values.get(key)) is not None})
    values = (site or Cluster.of([request])).values(request, request.values.get("device") or "cuda")
    values = {key: value for key, value in values.items() if key not in own} | {"engine": _engine(request)}
    words = [word for word in request.overrides if word.partition("=")[0].lstrip("+") not in own]
    if values["hardware"] is None:
        raise BadInput("A plan needs hardware, and none was found here. Give one, such as hardware=h100-80gb.")
    if values["hardware"].vendor == "cpu":
        _refuse_full_size(values, request)
        values["device"] = "cpu"
    load = None
    if values.get("workload") == "serve":
        load, values = _as_batch(values)
    decided = Request(words, values)
    fixed = {key: values[key] for key in (*LAYOUT_KEYS, "gpus", "global_batch", "batch") if values.get(key) is not None}
    spec = work_of(decided)
    searchable = load_engine(spec.engine.name).searchable(spec)
    unheard = {key: PLAIN_LAYOUT.get(key, 1) for key in LAYOUT_KEYS if key not in searchable}
    space = SearchSpace(decided, spec, unheard | fixed, options, load)
    gpus = fixed.get("gpus")
    if (gpus or space.fewest_gpus()) > MOST_GPUS:
        raise BadInput(f"A plan takes at most {MOST_GPUS:,} GPUs, and this needs {gpus or space.fewest_gpus():,}.")
    return space


def _engine(request: Request) -> dict[str, Any]:
    """With no engine chosen, the estimator, which takes every layout."""
    engine = dict(request.values["engine"])
    if "engine" in request.explicit_keys or engine.get("name") != _DEFAULT_ENGINE:
        return engine
    return {key: value for key, value in engine.items() if f"engine.{key}" in request.explicit_keys} | {
        "name": ESTIMATOR
    }


def _as_batch(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keys of a served load, and the values with a batch in their place."""
    if values.get("batch") is not None:
        raise BadInput(f"batch={values['batch']} means nothing to workload=serve. Give concurrency={values['batch']}.")
    load = {key: values[key] for key in LOAD_KEYS if values.get(key) is not None}
    batched = {**values, **dict.fromkeys(LOAD_KEYS), "workload": "generate"}
    RunSpec.parse({**dict(complete(batched | {"dp": None})), **load})
    return load, batched | {"batch": load.get("concurrency")}


def _refuse_full_size(values: Mapping[str, Any], request: Request) -> None:
    bare = {key: values[key] for key in ("arch", "hardware")} | {"device": request.values.get("device")}
    load_engine(ESTIMATOR).check(complete(bare | {"engine": {"name": ESTIMATOR}}))


def work_of(request: Request) -> RunSpec:
    values = request.values
    if values.get("dp") is not None and values.get("gpus") is not None:
        # Beside `gpus`, a run's `dp` decides the other degrees; a plan's leaves them free.
        complete({**values, "gpus": None}, request.explicit_keys)
        values = {**values, "dp": None}
    spec = complete(values, request.explicit_keys)
    if not load_engine(spec.engine.name).predictable(spec):
        raise BadInput(f"engine={spec.engine.name} with these options runs nothing that can be predicted, or planned.")
    return spec


def _usual_global_batch(spec: RunSpec, gpus: int, fixed: Mapping[str, Any]) -> int:
    """The GPUs times a power of two, so that many layouts divide it, and near the tokens of a usual step."""
    seq_len = spec.seq_len or 1
    doublings = round(math.log2(USUAL_STEP_TOKENS / (gpus * seq_len)))
    sequences = gpus << min(max(doublings, 0), 2 if spec.arch.small else 4)
    while sequences * seq_len > LARGEST_USUAL_STEP_TOKENS and sequences % 2 == 0 and 16 * sequences > gpus:
        sequences //= 2
    return math.lcm(sequences, fixed.get("dp", 1) * fixed.get("micro_batch", 1))
