"""Which engine can measure a layout, and the overrides that ask it to."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from runner.core.errors import BadInput
from runner.core.knobs import with_keys
from runner.core.overrides import format_overrides, switched_on
from runner.core.spec import KNOBS, LAYOUT_KEYS, RunSpec
from runner.engines.base import load_engine
from runner.estimate.predict import predict
from runner.planning.space import SearchSpace
from runner.resolve.spec import complete, resolve


class MeasuringRun(NamedTuple):
    """A run that measures a layout."""

    spec: RunSpec
    values: dict[str, Any]
    """What to give besides the space's `shared_overrides`."""
    predicted: dict[str, Any]
    """For that engine's own software."""
    remarks: list[str]
    """How it differs from what was planned."""


def measuring_run(space: SearchSpace, layout: Mapping[str, Any]) -> MeasuringRun:
    """By the first engine that takes the layout. Raises BadInput with each engine's objection if none does."""
    objections = []
    if (key := space.in_flight_key) and layout["ep"] <= layout["tp"]:  # replicas that share nothing run alike
        replicas = layout["dp"]
        layout = {**layout, "dp": 1, "gpus": layout["gpus"] // replicas, key: -(-layout[key] // replicas)}
    for name in space.measuring_engines:
        try:
            return _run_on(space, layout, name)
        except BadInput as error:
            objection = str(error).splitlines()[0].partition(". ")[0].rstrip(".")
            objections.append(f"{objection}." if f"engine={name}" in objection else f"engine={name}: {objection}.")
    raise BadInput(" ".join(objections) or f"No installed engine runs workload={space.spec.workload}.")


def _run_on(space: SearchSpace, layout: Mapping[str, Any], name: str) -> MeasuringRun:
    spec = resolve(with_keys(_values_for(space, name), runnable(layout)), space.request.explicit_keys)
    if spec.arch != space.spec.arch:
        raise BadInput(f"engine={name} would run arch={spec.arch.name} in its place")
    predicted = predict(spec)
    if not predicted["fits"]:
        raise BadInput(f"engine={name} would need {predicted['device_memory_gib']:.0f} GiB for it, and run out")
    brief = briefly(space, layout, name)
    if space.engine.measures:
        return MeasuringRun(spec, brief, predicted, [])
    lacking = space.lacking(name)
    taken = {key: value for key, value in space.switches.items() if key.split(".")[1] in space.engine_values(name)}
    workload = {} if spec.workload == load_engine(name).workloads[0] else {"workload": spec.workload}
    remark = f"engine={name} does not take {' '.join(format_overrides(lacking))}, so this command runs without that."
    return MeasuringRun(spec, {"engine": name} | taken | workload | brief, predicted, [remark] * bool(lacking))


def _values_for(space: SearchSpace, name: str) -> dict[str, Any]:
    """A run at no rate shows the most that a replica can serve."""
    return {**space.request.values, "engine": space.engine_values(name), "workload": space.spec.workload, "rate": None}


def runnable(layout: Mapping[str, Any]) -> dict[str, Any]:
    """Without the switches that are off, which an engine need not know."""
    return {key: value for key, value in layout.items() if "." not in key or not KNOBS[key].is_off(value)}


def briefly(space: SearchSpace, layout: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The keys that ask an engine for a layout: those that are on, and those that would not be off by themselves."""
    layout = {key: value for key, value in runnable(layout).items() if "." not in key or key not in space.fixed}
    brief = {key: value for key, value in switched_on(layout).items() if key != "dp"}
    # A typed key may stand against a config file's, and a fixed `dp` against the one replica that is measured.
    typed, fixed = space.request.explicit_keys, space.fixed
    brief |= {key: value for key, value in layout.items() if key in typed or fixed.get(key, value) != value}
    try:
        values = with_keys(_values_for(space, name), dict.fromkeys(layout) | brief)
        spec = complete(values, space.request.explicit_keys)
    except BadInput:
        return layout
    return brief | {key: value for key, value in layout.items() if key in KNOBS and KNOBS[key].of(spec) != value}


def shared_overrides(space: SearchSpace, gpus: int) -> list[str]:
    """The user's overrides that hold for every layout, and Slurm where the GPUs lie on several nodes."""
    spec, request = space.spec, space.request
    of_a_point = {*LAYOUT_KEYS, "gpus", "rate", space.in_flight_key or "global_batch"}
    overrides = request.overrides_but(of_a_point if space.engine.measures else {*of_a_point, "workload", "engine"})
    spans_nodes = spec.hardware is not None and gpus > spec.hardware.gpus_per_node
    unplaced = spec.launcher.name == "local" and "launcher" not in request.explicit_keys
    return overrides + ["launcher=slurm"] * (spans_nodes and unplaced)
