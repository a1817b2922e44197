"""What one `profile` command is for: the model's likely layouts, the engines that run them, and the store."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runner.core.errors import BadInput
from runner.core.hardware import Hardware
from runner.core.knobs import top_level
from runner.core.spec import RunSpec
from runner.core.workloads import WORKLOADS
from runner.engines.base import default_interpreter, interpreter, load_engine
from runner.engines.probe import probe_for
from runner.estimate.measured import location, store
from runner.launch.local import Local
from runner.planning.search import refuse_invalid, search
from runner.planning.shortlist import distinct
from runner.planning.sizing import sized
from runner.planning.space import SearchSpace, search_space
from runner.profiling.layers import layer_runs
from runner.profiling.options import ProfileOptions
from runner.resolve.freeze import Cluster
from runner.resolve.profile_snapshot import software_of
from runner.resolve.request import Request

BUDGET_S = {"cpu": 60.0, "cuda": 300.0}
LAYOUTS = 4
"""How many of the best layouts, no two alike, have their operators timed."""
LAYER_LAYOUTS = 2
MOST_CPU_RANKS = 8


@dataclass(frozen=True)
class Work:
    spec: RunSpec
    """The best layout, on the device that is to be profiled."""
    likely: list[RunSpec]
    """All whose operators are wanted, the best first."""
    layer_runs: list[RunSpec]
    python: str
    root: Path
    software: str
    asked_gpus: int | None
    remarks: list[str]

    @property
    def hardware(self) -> Hardware:
        assert self.spec.hardware
        return self.spec.hardware

    @property
    def folder(self) -> Path:
        return location.device_folder(self.root, self.hardware) / self.software

    def make_folder(self) -> None:
        """Before anything is timed, so that no timing is lost for want of a place."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.root).close()
        except OSError as error:
            raise BadInput(f"Timings cannot be kept in {self.root}: {error.strerror}. Give profile=FOLDER.") from None


def work_for(request: Request, options: ProfileOptions, cluster: Cluster) -> Work:
    given = options.profile
    if given is False or (given and (given.lower() == location.OFF or store.is_pin(given))):
        raise BadInput(f"profile={given} is no place to keep timings. Give a folder, or leave it out.")
    space = _space(request, cluster)
    spec, asked_gpus = space.spec, space.fixed.get("gpus")
    spaces = _on_cpu(space) if spec.device == "cpu" else [sized(space)]
    likely = [spec.model_copy(update=top_level(layout)) for each in spaces for layout in _best(each, LAYOUTS)]
    if not likely:
        refuse_invalid(search(spaces[0]))
        raise BadInput(f"No layout of arch={spec.arch.name} fits as given, so none is worth timing. `plan` tells why.")
    engines = space.measuring_engines
    python = getattr(spec.engine, "python", None) or default_interpreter(engines[0] if engines else spec.engine.name)
    runs, remarks = list[RunSpec](), list[str]()
    for name in engines if "layers" in options.parts else ():
        try:
            runs += _layer_runs(spaces, name, python) if load_engine(name).supports_fake_collectives else []
        except BadInput as error:
            remarks.append(f"The layers of engine={name} are not timed: {str(error).splitlines()[0]}")
    root, software = location.store_folder(given), software_of(spec, python)
    return Work(likely[0], [*likely, *runs[::-1]], runs, python, root, software, asked_gpus, remarks)


def cpu_ranks(spec: RunSpec, asked_gpus: int | None) -> int:
    """How many processes fill one machine."""
    assert spec.hardware
    per_node = getattr(spec.launcher, "gpus_per_node", None) or spec.hardware.compute_units
    return min(per_node, asked_gpus or MOST_CPU_RANKS)


def _space(request: Request, cluster: Cluster) -> SearchSpace:
    values = {**request.values, "profile": location.OFF, "budget_s": None}
    if (workload := WORKLOADS.get(str(values.get("workload")))) and workload.has("graph"):
        raise BadInput(
            f"workload={workload.name} is made of others. Profile its model with workload=train and generate."
        )
    if values.get("device") == "cpu" and cluster.values(request, "cpu")["hardware"] is None:
        # A cluster does not describe its CPUs. Each run tells its own model of processor.
        here = Local().hardware(cluster.values(request, "cpu")["launcher"], "cpu")
        values["hardware"] = here and here.model_dump(mode="json")
    space = search_space(Request(request.overrides, values), cluster)
    hardware = space.spec.hardware
    assert hardware
    device = "cpu" if hardware.vendor == "cpu" else "cuda"
    if values.get("device") not in (None, device):
        raise BadInput(
            f"device={values['device']} cannot time hardware={hardware.name}, and a profile holds only for the "
            "hardware that it was made on. Leave one of the two out."
        )
    return search_space(Request(request.overrides, values | {"device": device}), cluster)


def _on_cpu(space: SearchSpace) -> list[SearchSpace]:
    """One rank with all the cores and a rank on each core run different kernels, so both are wanted."""
    if space.fewest_gpus() > 1 or space.in_flight_key:
        return [sized(space)]
    small = space if "micro_batch" in space.fixed else space.holding(micro_batch=1)
    counts = dict.fromkeys([1, cpu_ranks(space.spec, space.fixed.get("gpus"))])
    return [small.on(count) for count in counts]


def _best(space: SearchSpace, count: int) -> list[dict[str, Any]]:
    ranked = search(space).ranked
    return [ranked.layout(position) for position in distinct(ranked, count)]


def _layer_runs(spaces: list[SearchSpace], engine: str, python: str) -> list[RunSpec]:
    of_engine = [space.for_engine(engine) for space in spaces]
    probe_for(spec := of_engine[0].spec)
    if interpreter(spec) != python:
        raise BadInput(f"it has an interpreter of its own. Profile it apart, with engine={engine}.")
    layouts = _cpu_layouts(of_engine) if spec.device == "cpu" else _best(of_engine[0], LAYER_LAYOUTS)
    return layer_runs(of_engine[0], layouts)


def _cpu_layouts(spaces: list[SearchSpace]) -> list[dict[str, Any]]:
    """For each count of ranks: the best layout whose layers exchange nothing, and the best whose layers do."""
    layouts = []
    for space in spaces:
        ranked = search(space.holding(pp=1, vpp=1, gpus=cpu_ranks(space.spec, space.fixed["gpus"]))).ranked
        exchanges = np.broadcast_to(ranked.layouts.tp * ranked.layouts.sp * ranked.layouts.ep > 1, len(ranked))
        layouts += [ranked.layout(places[0]) for kind in (~exchanges, exchanges) if len(places := np.flatnonzero(kind))]
    return layouts
