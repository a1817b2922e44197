"""The kinds of work. A workload is a row here, and a module that costs it."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Trait = Literal[
    "sequences", "examples", "passes", "backward", "decoding", "latency", "batch", "load", "scheduler", "graph"
]
"""What a knob may need of a workload.

`sequences`: all examples have `seq_len` tokens. `examples`: a dataset may give their lengths.
`passes`: whole sequences go through the model in micro-batches.
`backward`: it trains. `decoding`: it generates tokens. `latency`: someone waits for them. `batch`: a fixed batch of
requests. `load`: requests that arrive over time. `scheduler`: requests that take turns on a server.
`graph`: several calls on several models.
"""

USUAL_CONCURRENCY = 8
"""The clients of a served load that has neither `rate` nor `concurrency`."""
LOAD_S = 60
"""How long requests go on arriving at a rate, unless their count is given."""
TURNS, FEWEST_REQUESTS = 10, 50
"""Unless their count is given, the requests of each client, and of all together."""


@dataclass(frozen=True)
class Workload:
    name: str
    traits: frozenset[Trait]
    time_metric: str
    """The time by which its runs are ranked."""
    tokens: Callable[[Any], Any]
    """Those that count for throughput within that time, of a spec or of arrays of layouts."""
    cost: str
    """The module that costs it. Like `planner` and `defaults`, it is loaded late, as engines are."""
    framework: str = "megatron-core"
    """What it is costed as where neither the user nor the engine names one."""
    calibrated_as: str = "train"
    """Its key in a calibration's `interval_scale`."""
    planner: str = "runner.planning.make_plan"
    defaults: str = "runner.resolve.work"
    """The module that reads its keys and fills in those that were not given."""

    def has(self, trait: Trait) -> bool:
        return trait in self.traits

    def load(self, part: Literal["cost", "planner", "defaults"]) -> Any:
        return _import(getattr(self, part))


_import = functools.cache(importlib.import_module)


def _in_a_step(s: Any) -> Any:
    return 1.0 * s.global_batch * s.seq_len


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(
            "train",
            frozenset(("sequences", "examples", "passes", "backward")),
            "step_time_s",
            _in_a_step,
            "runner.estimate.workloads.train",
        ),
        Workload(
            "forward",
            frozenset(("sequences", "examples", "passes")),
            "step_time_s",
            _in_a_step,
            "runner.estimate.workloads.train",
        ),
        Workload(
            "generate",
            frozenset(("decoding", "latency", "batch")),
            "latency_s",
            lambda s: 1.0 * s.batch * s.output_len,
            "runner.estimate.workloads.generate",
            framework="vllm",
            calibrated_as="generate",
        ),
        Workload(
            "serve",
            frozenset(("examples", "decoding", "latency", "load", "scheduler")),
            "latency_s",
            lambda s: 1.0 * s.concurrency * s.output_len,
            "runner.estimate.workloads.serve",
            framework="vllm",
            calibrated_as="generate",
            planner="runner.planning.serving.make_plan",
        ),
        Workload(
            "rlhf",
            frozenset(("passes", "backward", "decoding", "scheduler", "graph")),
            "step_time_s",
            lambda s: 1.0 * s.global_batch * s.samples * (s.input_len + s.output_len),
            "runner.rlhf.cost.predict",
            planner="runner.rlhf.planning.make_plan",
            defaults="runner.rlhf.resolve",
        ),
    )
}
