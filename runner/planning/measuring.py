"""Which engine can measure a layout, and the words that ask it to."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from runner.core.errors import BadInput
from runner.core.plugins import registered
from runner.core.spec import LAYOUT_KEYS, PLAIN_LAYOUT, RunSpec
from runner.engines.base import load_engine
from runner.estimate.frameworks import is_listed
from runner.estimate.predict import predict
from runner.planning.space import ESTIMATOR, SearchSpace
from runner.resolve.spec import resolve

_PREFERRED = ("megatron", "vllm", "autosp")


class MeasuringRun(NamedTuple):
    """A run that measures a layout."""

    spec: RunSpec
    values: dict[str, Any]
    """What to give besides the question's `shared_words`."""
    predicted: dict[str, Any]
    """For that engine's own software."""


def measuring_engines(space: SearchSpace) -> list[str]:
    """The chosen engine; with none chosen, each installed one that runs the workload and whose software is known."""
    if (chosen := space.spec.engine.name) != ESTIMATOR:
        return [chosen]
    names = [*(name for name in _PREFERRED if name in registered("engine")), *sorted(registered("engine"))]
    return [name for name in dict.fromkeys(names) if is_listed(name) and _runs(name, space.spec.workload)]


def _runs(name: str, workload: str) -> bool:
    try:
        return workload in load_engine(name).workloads
    except BadInput:  # a broken plugin is for `doctor` to report
        return False


def measuring_run(space: SearchSpace, layout: Mapping[str, Any]) -> MeasuringRun:
    """By the first engine that takes the layout. Raises BadInput with each engine's objection if none does."""
    objections = []
    if space.generates and layout["ep"] <= layout["tp"]:  # replicas that share nothing run alike
        replicas = layout["dp"]
        layout = {**layout, "dp": 1, "gpus": layout["gpus"] // replicas, "batch": -(-layout["batch"] // replicas)}
    for name in measuring_engines(space):
        try:
            return _trial_on(space, layout, name)
        except BadInput as error:
            objection = str(error).splitlines()[0].partition(". ")[0].rstrip(".")
            objections.append(f"{objection}." if f"engine={name}" in objection else f"engine={name}: {objection}.")
    raise BadInput(" ".join(objections) or f"No installed engine runs workload={space.spec.workload}.")


def _trial_on(space: SearchSpace, layout: Mapping[str, Any], name: str) -> MeasuringRun:
    request, engine = space.request, space.engine_values(name)
    base = {**request.values, "engine": engine, "workload": space.spec.workload}
    spec = resolve(base | dict(layout), request.explicit_keys)
    if spec.arch != space.spec.arch:
        raise BadInput(f"engine={name} would run arch={spec.arch.name} in its place")
    predicted = predict(spec)
    if not predicted["fits"]:
        raise BadInput(f"engine={name} would need {predicted['device_memory_gib']:.0f} GiB for it, and run out")
    brief = {key: value for key, value in layout.items() if key != "dp" and value != PLAIN_LAYOUT.get(key)}
    try:  # an engine's own defaults may differ from the plain ones
        short = resolve(base | dict.fromkeys(layout) | brief, request.explicit_keys)
        brief |= {key: value for key, value in layout.items() if getattr(short, key) != value}
    except BadInput:
        brief = dict(layout)
    if space.load is not None:
        brief["concurrency"] = brief.pop("batch")
        spec = resolve(
            base | {"batch": None, "workload": "serve"} | dict(space.load) | {"rate": None} | brief,
            request.explicit_keys,
        )
    own = {key: value for key, value in _dotted("engine", engine) if key in request.explicit_keys}
    if space.spec.engine.name != ESTIMATOR:
        return MeasuringRun(spec, brief, predicted)
    workload = {} if spec.workload == load_engine(name).workloads[0] else {"workload": spec.workload}
    return MeasuringRun(spec, {"engine": name} | own | workload | brief, predicted)


def _dotted(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _dotted(f"{key}.{name}", inner)
    else:
        yield key, value


def shared_words(space: SearchSpace, gpus: int) -> list[str]:
    """The user's words that hold for every layout, and Slurm where the GPUs lie on several nodes."""
    spec, request = space.spec, space.request
    own = {*LAYOUT_KEYS, "gpus", "global_batch", "batch", "concurrency", "rate"}
    if spec.engine.name == ESTIMATOR:
        own |= {"workload", *(key for key in request.explicit_keys if key.partition(".")[0] == "engine")}
    words = [word for word in request.overrides if word.partition("=")[0].lstrip("+~") not in own]
    spans_nodes = spec.hardware is not None and gpus > spec.hardware.gpus_per_node
    unplaced = spec.launcher.name == "local" and "launcher" not in request.explicit_keys
    return words + ["launcher=slurm"] * (spans_nodes and unplaced)
