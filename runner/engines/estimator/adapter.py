"""The engine that runs nothing: its result is the prediction alone."""

from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any, get_args

from runner.core.errors import BadInput, suggest
from runner.core.layout import RING_NEEDS_TRANSFORMER_ENGINE, Rule
from runner.core.software import FUSIONS, Precision, Software
from runner.core.spec import KNOBS, RunSpec
from runner.core.workloads import USUAL_CONCURRENCY, WORKLOADS
from runner.engines.base import Engine, EngineOptions
from runner.estimate.frameworks import frameworks, is_listed

_OF_TRAINING = ("transformer_engine", "overlap", *(f"fusions.{name}" for name in FUSIONS))
_FOREIGN_OPTIONS = {
    "train": ("kv_precision", "eager"),
    "forward": ("kv_precision", "eager", "optimizer_offload", "overlap", "fusions.gradient_accumulation"),
    "generate": ("optimizer_offload", "loss_tile", *_OF_TRAINING),
}


class EstimatorOptions(Software, EngineOptions):
    pass


class Estimator(Engine):
    Options = EstimatorOptions
    workloads = tuple(WORKLOADS)
    precisions = get_args(Precision)
    rules = (RING_NEEDS_TRANSFORMER_ENGINE,)
    knobs = frozenset(KNOBS)
    measures = False

    def defaults(self, given: Mapping[str, Any], typed: Collection[str]) -> Mapping[str, Any]:
        is_load = WORKLOADS[given.get("workload", self.workloads[0])].has("load")
        return {"concurrency": USUAL_CONCURRENCY} if is_load and "rate" not in given else {}

    def all_rules(self, spec: RunSpec) -> tuple[Rule, ...]:
        """An RLHF iteration has no layout of its own. Each call's is checked as it is costed."""
        return () if WORKLOADS[spec.workload].has("graph") else super().all_rules(spec)

    def check(self, spec: RunSpec) -> None:
        # In a table an unlisted framework is a fact about someone's run; typed here, it is more likely a slip.
        options = EstimatorOptions.of(spec)
        framework = options.framework
        if framework not in (None, "unknown") and not is_listed(framework):
            raise BadInput(
                f"engine.framework={framework} is not described. {suggest(str(framework), frameworks())} "
                "engine.framework=unknown stands for any other."
            )
        for key in _FOREIGN_OPTIONS.get(spec.workload, ()):
            if attrgetter(key)(options) is not None:
                raise BadInput(f"engine.{key} means nothing to workload={spec.workload}. Leave it out.")
        if not spec.arch.small and spec.hardware and spec.hardware.vendor == "cpu" and spec.device != "cpu":
            raise BadInput(
                f"This machine has no GPU to estimate arch={spec.arch.name} on. "
                "Name one, such as hardware=h100-80gb, or give device=cpu."
            )
