"""The layouts that a tuning run may try, and the request that measures one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from runner.core.errors import BadInput
from runner.core.hardware import cpu_hardware
from runner.core.knobs import top_level
from runner.core.overrides import format_overrides
from runner.core.spec import KNOBS, SEARCHED_KNOBS, RunSpec, stated
from runner.core.workloads import WORKLOADS
from runner.engines.base import load_engine
from runner.estimate.constants import Calibration, from_stored, load_calibration
from runner.estimate.setting import Setting
from runner.planning.measuring import briefly, runnable
from runner.planning.search import refuse_invalid, search
from runner.planning.sizing import sized, suggestions
from runner.planning.space import MOST_GPUS, SearchSpace, search_space, split_options
from runner.resolve.freeze import Cluster
from runner.resolve.request import Request
from runner.tuning.forecast import Columns, meshes, numbered
from runner.tuning.options import TuneOptions
from runner.tuning.record import TUNE_FILE, Tuning, is_a_load

MOST_OF_A_KIND, MOST_OF_A_MESH = 200, 4
"""Candidates from each of a plan's groups. A later round plans again, under its own calibration."""
MEMORY_FACTORS = (1.0, 1.5, 1 / 1.5)
"""On the device's memory. The best layout of a model that is so far wrong is the best of a plan for such a device."""
AMPLE_RANK_GIB = 256.0


@dataclass(frozen=True)
class TuningSpace:
    asked: Request
    space: SearchSpace
    """With its GPUs and its global batch decided."""
    base: Calibration

    @classmethod
    def of(cls, tuning: Tuning, cluster: Cluster) -> Self:
        asked = Request(tuning.overrides, tuning.values)
        space = sized(search_space(asked, cluster))
        # With no profile at its start it takes none later, or its constants would be fitted to another model.
        spec = space.spec.model_copy(update={"profile": tuning.values.get("profile")})
        return cls(asked, replace(space, spec=spec), from_stored(tuning.constants, f"{TUNE_FILE}'s constants"))

    @property
    def spec(self) -> RunSpec:
        return self.space.spec

    def candidates(self, setting: Setting) -> dict[str, Any]:
        """They have the same keys under every calibration, so each memory saver has a column, used or not."""
        groups, device = [], setting.device
        # A server sizes its cache to what is free, so there another memory is another job.
        for factor in MEMORY_FACTORS[: 1 if self.space.in_flight_key else None]:
            supposed = replace(setting, device=replace(device, capacity_bytes=device.capacity_bytes * factor))
            found = search(self.space, supposed)
            groups += [_varied(self.with_every_key(ranked.columns())) for ranked in (*found.fitting, found.may_fit)]
        filled = [group for group in groups if len(group["gpus"])] or groups
        columns = {key: np.concatenate([group[key] for group in filled]) for key in filled[0]}
        firsts = np.sort(np.unique(numbered(columns), return_index=True)[1])
        return {key: column[firsts] for key, column in columns.items()}

    def with_every_key(self, columns: Columns) -> Columns:
        held, count = self.space.held, len(columns["gpus"])
        knobs = (knob for knob in SEARCHED_KNOBS if knob.key not in held and knob.serves(self.spec.workload))
        idle = {knob.key: np.full(count, knob.idle(self.spec)) for knob in knobs if knob.key not in columns}
        return {**columns, **idle}

    def request(self, layout: Mapping[str, Any], calibration: Path | None) -> Request:
        """Its overrides ask for the run alone. Its prediction is that of the calibration."""
        layout = stated(layout)
        brief = briefly(self.space, layout)
        overrides = [*self.asked.overrides_but({*top_level(layout), *brief}), *format_overrides(brief)]
        values = {**runnable(layout), "calibration": calibration and str(calibration)}
        return Request(overrides, self.asked.values).with_values(values)

    def layout_of(self, spec: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
        """Of a run, as `candidates` has it."""
        values = {key: KNOBS[key].of(spec) if key in KNOBS else spec[key] for key in keys}
        return {key: KNOBS[key].idle(self.spec) if value is None else value for key, value in values.items()}


def _varied(columns: Columns) -> Columns:
    """The first layouts, with few of any one mesh: its refinements would crowd out all others."""
    mesh = meshes(columns)
    order = np.argsort(mesh, kind="stable")
    places = np.arange(len(mesh)) - np.searchsorted(mesh[order], mesh[order])
    kept = np.sort(order[places < MOST_OF_A_MESH])[:MOST_OF_A_KIND]
    return {key: column[kept] for key, column in columns.items()}


def new_tuning(request: Request, cluster: Cluster, flags: Sequence[str] = ()) -> Tuning:
    """Raises BadInput for work that cannot be tuned, before anything is written or started."""
    options, request = split_options(TuneOptions, request)
    # With no engine typed a plan takes every layout, and a run the default engine.
    engine = request.values["engine"].get("name")
    overrides = [*request.overrides, *[f"engine={engine}"] * ("engine" not in request.explicit_keys)]
    _refuse_untunable(request.values)

    values = {**request.values, **_unknown_cpus(Request(overrides, request.values), cluster)}
    space = sized(search_space(Request(overrides, values), cluster))
    spec = space.spec
    assert spec.hardware
    space.engine.check_tunable(spec, values)
    if spec.device == "cpu" and spec.hardware.vendor != "cpu":
        raise BadInput(
            f"Runs on device=cpu say nothing of hardware={spec.hardware.name}. Leave hardware out to tune for this "
            "CPU, or use `plan` for a prediction."
        )
    if is_a_load(values):
        _refuse_for_a_rate(values, options)
    else:
        refuse_invalid(found := search(space))
        if not any(map(len, (*found.fitting, found.may_fit))):
            raise BadInput("\n".join([f"No layout of arch={spec.arch.name} is predicted to fit.", *suggestions(found)]))
    decided = spec.model_dump(mode="json", include={"arch", "engine", "launcher", "hardware", "device", "profile"})
    held = {key: space.fixed[key] for key in ("gpus", "global_batch") if key in space.fixed}
    return Tuning(
        overrides=overrides,
        flags=list(flags),
        values=values | decided | held | {"calibration": None},
        options=options,
        constants=load_calibration(spec.calibration).model_dump(mode="json"),
    )


def _unknown_cpus(request: Request, cluster: Cluster) -> dict[str, Any]:
    """A stand-in for other machines' CPUs, which no launcher describes. The first run shows how fast they are."""
    if request.values.get("device") != "cpu" or (decided := cluster.values(request, "cpu"))["hardware"] is not None:
        return {}
    launcher = dict(decided["launcher"])
    ranks = request.values.get("gpus")
    if type(ranks) is not int or not 0 < ranks <= MOST_GPUS:  # for the plan to refuse, or to choose
        ranks = launcher.get("gpus_per_node") or 1
    hardware = cpu_hardware(ranks * (launcher.get("cpus_per_gpu") or 1), ranks * AMPLE_RANK_GIB)
    return {"hardware": hardware.model_dump(mode="json")}


def _refuse_untunable(values: Mapping[str, Any]) -> None:
    engine = values["engine"].get("name")
    if engine and not load_engine(engine).measures:
        raise BadInput(f"engine={engine} measures nothing. Give an engine that does, or use `plan` for a prediction.")
    if values.get("workload") in WORKLOADS and WORKLOADS[values["workload"]].has("graph"):
        raise BadInput(f"workload={values['workload']} cannot be tuned, since no engine measures it. Use `plan`.")


def _refuse_for_a_rate(values: Mapping[str, Any], options: TuneOptions) -> None:
    for key in ("rate", "concurrency"):
        if values.get(key) is not None:
            raise BadInput(
                f"{key}={values[key]} would fix the load, and `tune` finds the highest rate that one replica serves. "
                f"Leave it out. `plan` with the calibration from `tune` then says how many replicas that {key} needs."
            )
    for key in sorted(options.model_fields_set & {"chance", "runs_a_round"}):
        raise BadInput(f"{key} is for a search over layouts, and workload=serve searches a rate. Leave it out.")
