"""The engine that runs nothing: its result is the prediction alone."""

from collections.abc import Collection, Mapping
from typing import Any, get_args

from runner.core.errors import BadInput, suggest
from runner.core.layout import RING_NEEDS_TRANSFORMER_ENGINE
from runner.core.rule import Rule
from runner.core.software import Precision, Software
from runner.core.spec import KNOBS, RunSpec
from runner.core.workloads import WORKLOADS
from runner.engines.base import Engine, EngineOptions
from runner.estimate.framework_entries import UNKNOWN
from runner.estimate.framework_rules import framework_rules, untried_knobs
from runner.estimate.frameworks import frameworks, is_listed

QLORA_FRAMEWORK = "autosp"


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
        # In a table an unlisted framework is a fact about someone's run; typed here, it is more likely a slip.
        if (framework := given["engine"].framework) not in (None, UNKNOWN) and not is_listed(framework):
            raise BadInput(
                f"engine.framework={framework} is not described. {suggest(framework, frameworks())} "
                "engine.framework=unknown stands for any other."
            )
        return super().defaults(given, typed)

    def pinned(self, spec: RunSpec) -> RunSpec:
        """Megatron Core, the usual framework, has no 4-bit weights."""
        if spec.peft != "qlora" or WORKLOADS[spec.workload].has("graph") or EstimatorOptions.of(spec).framework:
            return spec
        return spec.model_copy(update={"engine": spec.engine.model_copy(update={"framework": QLORA_FRAMEWORK})})

    def all_rules(self, spec: RunSpec) -> tuple[Rule, ...]:
        """A graph of calls has no layout of its own. Each call's is checked as it is costed."""
        if WORKLOADS[spec.workload].has("graph"):
            return ()
        return (*super().all_rules(spec), *framework_rules(spec))

    def searchable(self, spec: RunSpec) -> Collection[str]:
        return {*super().searchable(spec)}.difference(untried_knobs(spec))

    def check(self, spec: RunSpec) -> None:
        if not spec.arch.small and spec.hardware and spec.hardware.vendor == "cpu" and spec.device != "cpu":
            raise BadInput(
                f"This machine has no GPU to estimate arch={spec.arch.name} on. "
                "Name one, such as hardware=h100-80gb, or give device=cpu."
            )
