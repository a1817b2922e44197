"""The layouts that a tuning run may try, and the request that measures one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from runner.core.errors import BadInput
from runner.core.hardware import cpu_hardware
from runner.core.overrides import format_overrides
from runner.core.spec import RunSpec
from runner.engines.base import load_engine
from runner.engines.command.options import ScriptOptions
from runner.engines.command.work import told_its_batch
from runner.estimate.constants import Calibration, load_calibration
from runner.estimate.setting import Setting
from runner.planning.search import Ranked, refuse_invalid, search
from runner.planning.sizing import sized, ways_out
from runner.planning.space import MOST_GPUS, SearchSpace, search_space
from runner.resolve.freeze import Cluster
from runner.resolve.request import Request
from runner.tuning.options import TuneOptions
from runner.tuning.record import Tuning

MOST_OF_A_KIND = 700
"""Candidates from each of a plan's groups. A later round plans again, under its own calibration."""
MORE_MEMORY = 1.08
"""A layout that is predicted to miss by less than this may fit after all."""
AMPLE_RANK_GIB = 256.0
_DEGREES = ("tp", "pp", "vpp", "cp", "sp", "ep")
_WORKLOADS = ("train", "forward", "generate", "serve")


@dataclass(frozen=True)
class Space:
    asked: Request
    space: SearchSpace
    """With its GPUs and its global batch decided."""
    base: Calibration

    @classmethod
    def of(cls, tuning: Tuning, site: Cluster) -> Self:
        asked = Request(tuning.overrides, tuning.values)
        space = sized(search_space(asked, site))
        # With no profile at its start it takes none later, or its constants would be fitted to another model.
        spec = space.spec.model_copy(update={"profile": tuning.values.get("profile")})
        return cls(asked, replace(space, spec=spec), Calibration.parse(tuning.constants))

    @property
    def spec(self) -> RunSpec:
        return self.space.spec

    @property
    def served(self) -> bool:
        return self.space.load is not None

    def candidates(self, setting: Setting) -> dict[str, Any]:
        if not self.space.generates:
            roomier = replace(setting.device, capacity_bytes=setting.device.capacity_bytes * MORE_MEMORY)
            setting = replace(setting, device=roomier)
        groups = [ranked.take(slice(MOST_OF_A_KIND)).columns() for ranked in self.fitting(setting)]
        filled = [group for group in groups if len(group["gpus"])] or groups
        return {key: np.concatenate([group[key] for group in filled]) for key in groups[0]}

    def fitting(self, setting: Setting) -> list[Ranked]:
        """Those that are predicted to break a limit are among them: a run may show otherwise."""
        found = search(self.space, setting)
        return [found.safe, found.tight, found.slow]

    def request(self, layout: Mapping[str, Any], calibration: Path | None) -> Request:
        """Its words ask for the run alone. Its prediction is that of the calibration."""
        asked, own = self.asked, self.as_typed(layout)
        words = [word for word in asked.overrides if word.partition("=")[0].lstrip("+~") not in own]
        values = {**asked.values, **own} | {"calibration": calibration and str(calibration)}
        implied = {"dp", *(key for key in _DEGREES if own.get(key) == 1), *["sequence_parallel"] * (own["tp"] == 1)}
        return Request(
            [*words, *format_overrides({key: value for key, value in own.items() if key not in implied})], values
        )

    def as_typed(self, layout: Mapping[str, Any]) -> dict[str, Any]:
        return {self._typed(key): value for key, value in layout.items()}

    def _typed(self, key: str) -> str:
        """A served load is planned as a batch of the requests in flight."""
        return "concurrency" if key == "batch" and self.served else key

    def layout_of(self, spec: Mapping[str, Any], keys: list[str]) -> dict[str, Any]:
        return {key: spec[self._typed(key)] for key in keys}


def new_tuning(request: Request, site: Cluster, flags: Sequence[str] = ()) -> Tuning:
    """Raises BadInput for work that cannot be tuned, before anything is written or started."""
    own = TuneOptions.model_fields
    options = TuneOptions.parse({key: value for key in own if (value := request.values.get(key)) is not None})
    engine = request.values["engine"].get("name")
    words = [word for word in request.overrides if word.partition("=")[0].lstrip("+") not in own]
    # With no engine typed a plan takes every layout, and a run the default engine.
    words += [f"engine={engine}"] * ("engine" not in request.explicit_keys)
    values = {key: value for key, value in request.values.items() if key not in own}
    _refuse_untunable(values)

    values |= _unknown_cpus(Request(words, values), site)
    space = sized(search_space(Request(words, values), site))
    spec = space.spec
    assert spec.hardware
    if engine == "command" and not (values.get("global_batch") or told_its_batch(ScriptOptions.of(spec))):
        raise BadInput(
            "`tune` compares layouts at one global batch, and none reaches the script. Put {global_batch} in "
            "engine.argv, or give the global_batch that the script always runs."
        )
    if spec.device == "cpu" and spec.hardware.vendor != "cpu":
        raise BadInput(
            f"Runs on device=cpu say nothing of hardware={spec.hardware.name}. Leave hardware out to tune for this "
            "CPU, or use `plan` for a prediction."
        )
    found = search(space)
    refuse_invalid(found)
    if not any(map(len, (found.safe, found.tight, found.slow))):
        raise BadInput("\n".join([f"No layout of arch={spec.arch.name} is predicted to fit.", *ways_out(found)]))
    decided = spec.model_dump(mode="json", include={"arch", "engine", "launcher", "hardware", "device", "profile"})
    held = {key: space.fixed[key] for key in ("gpus", "global_batch") if key in space.fixed}
    return Tuning(
        overrides=words,
        flags=list(flags),
        values=values | decided | held | {"calibration": None},
        options=options,
        constants=load_calibration(spec.calibration).model_dump(mode="json"),
    )


def _unknown_cpus(request: Request, site: Cluster) -> dict[str, Any]:
    """A stand-in for other machines' CPUs, which no launcher describes. The first run shows how fast they are."""
    if request.values.get("device") != "cpu" or (decided := site.values(request, "cpu"))["hardware"] is not None:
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
    if values.get("workload") not in (None, *_WORKLOADS):
        raise BadInput(f"workload={values['workload']} cannot be tuned, since no engine measures it. Use `plan`.")
    if values.get("rate") is not None:
        raise BadInput(
            f"rate={values['rate']} would cap what every layout serves. Leave it out: `tune` finds the replica that "
            "serves the most on each GPU, and `plan` with its calibration says how many of them that rate needs."
        )
