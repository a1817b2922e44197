"""The run that a layout stands for, and the overrides that ask for it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from runner.core.errors import BadInput
from runner.core.knobs import with_keys
from runner.core.overrides import format_overrides, switched_on
from runner.core.rate_search import rounded
from runner.core.record import PluginConfig
from runner.core.spec import KNOBS, LAYOUT_KEYS, RunSpec
from runner.launch.base import LauncherOptions
from runner.planning.space import SearchSpace
from runner.resolve.request import Request
from runner.resolve.spec import complete, resolve

ACROSS_NODES = "slurm"
"""The launcher of a command whose GPUs lie on several nodes, where none was given."""


class LayoutRun(NamedTuple):
    spec: RunSpec
    values: dict[str, Any]
    """What to give besides the space's `shared_overrides`."""
    overrides: list[str]
    """Of the whole command."""


def run_of(space: SearchSpace, layout: Mapping[str, Any]) -> LayoutRun:
    """Under the space's engine. Raises BadInput where that refuses it."""
    layout = _measured_part(space, layout)
    spec = resolve(_values(space, runnable(layout)), space.request.explicit_keys)
    values = own_keys(space, layout)
    return LayoutRun(spec, values, [*shared_overrides(space, spec.gpus), *format_overrides(values)])


def unchecked_run(space: SearchSpace, layout: Mapping[str, Any]) -> RunSpec:
    return complete(_values(space, runnable(_measured_part(space, layout))), space.request.explicit_keys)


def _measured_part(space: SearchSpace, layout: Mapping[str, Any]) -> Mapping[str, Any]:
    """Replicas of a server that share nothing run alike, so an engine measures one."""
    if not (key := space.in_flight_key) or not space.engine.measures or layout["ep"] > layout["tp"]:
        return layout
    replicas = layout["dp"]
    each = {name: -(-layout[name] // replicas) for name in (key, "requests") if layout.get(name)}
    each |= {"rate": rounded(layout["rate"] / replicas)} if layout.get("rate") else {}
    return {**layout, "dp": 1, "gpus": layout["gpus"] // replicas, **each}


def _values(space: SearchSpace, layout: Mapping[str, Any]) -> dict[str, Any]:
    return with_keys({**space.request.values, "workload": space.spec.workload}, layout)


def briefly_told(objection: BadInput, engine: str) -> str:
    """Its first sentence, with the engine's name."""
    sentence = str(objection).splitlines()[0].partition(". ")[0].rstrip(".")
    return f"{sentence}." if f"engine={engine}" in sentence else f"engine={engine}: {sentence}."


def runnable(layout: Mapping[str, Any]) -> dict[str, Any]:
    """Without the switches that are off, which an engine need not know."""
    return {
        key: value for key, value in layout.items() if "." not in key or not (key in KNOBS and KNOBS[key].is_off(value))
    }


def own_keys(space: SearchSpace, layout: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `briefly`, after the engine's where the user did not choose it."""
    if space.chosen:
        return briefly(space, layout)
    spec = space.spec
    workload = {} if spec.workload == space.engine.workloads[0] else {"workload": spec.workload}
    return {"engine": spec.engine.name} | space.switches | workload | briefly(space, layout)


def briefly(space: SearchSpace, layout: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that ask for a layout: those that are on, and those that would not be off by themselves."""
    layout = {key: value for key, value in runnable(layout).items() if "." not in key or key not in space.fixed}
    brief = {key: value for key, value in switched_on(layout).items() if key != "dp"}
    # A typed key may stand against a config file's, and a fixed `dp` against the one replica that is measured.
    typed, fixed = space.request.explicit_keys, space.fixed
    brief |= {key: value for key, value in layout.items() if key in typed or fixed.get(key, value) != value}
    try:
        spec = complete(_values(space, dict.fromkeys(layout) | brief), space.request.explicit_keys)
    except BadInput:
        return layout
    return brief | {key: value for key, value in layout.items() if key in KNOBS and KNOBS[key].of(spec) != value}


def shared_overrides(space: SearchSpace, gpus: int) -> list[str]:
    """The user's overrides that hold for every layout, and a launcher where the GPUs lie on several nodes."""
    of_a_point = {*LAYOUT_KEYS, "gpus", "rate", "requests", space.in_flight_key or "global_batch"}
    overrides = space.request.overrides_but(of_a_point if space.chosen else {*of_a_point, "workload", "engine"})
    return overrides + [f"launcher={ACROSS_NODES}"] * _needs_a_launcher(space, gpus)


def placed(space: SearchSpace) -> SearchSpace:
    """With the launcher that all its commands will have, since what an engine takes may depend on that."""
    if space.in_flight_key or not _needs_a_launcher(space, space.fixed.get("gpus", 1)):
        return space
    of_any = {key: value for key, value in space.spec.launcher if key in LauncherOptions.model_fields}
    request, launcher = space.request, {"launcher": PluginConfig(**of_any | {"name": ACROSS_NODES})}
    request = Request([*request.overrides, f"launcher={ACROSS_NODES}"], {**request.values, **launcher})
    return replace(space, request=request, spec=space.spec.model_copy(update=launcher))


def _needs_a_launcher(space: SearchSpace, gpus: int) -> bool:
    spec = space.spec
    spans_nodes = space.engine.measures and spec.hardware is not None and gpus > spec.hardware.gpus_per_node
    return spans_nodes and spec.launcher.name == "local" and "launcher" not in space.request.explicit_keys
