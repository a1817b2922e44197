"""`tune.json`: what a tuning run was asked, and how it ended. The rest of its folder is an ordinary sweep."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from runner.core.record import Record
from runner.core.store import read_versioned, write_atomically
from runner.core.workloads import WORKLOADS
from runner.tuning.options import TuneOptions

TUNE_FILE = "tune.json"
FORMAT = 1
Stop = Literal["confident", "exhausted", "infeasible", "runs", "gpu_hours", "failures"]


class Rates(Record):
    """How a search for the highest rate of one replica ended, in requests a second."""

    kept: float | None
    """The highest that kept the limits, below every one that did not."""
    broken: float | None
    """The lowest that did not."""
    predicted: float | None
    """The highest, as predicted before any was measured."""


class Outcome(Record):
    stop: Stop
    winner: int | None = None
    """The number of the point with the most tokens a second on each GPU, of those that kept the limits."""
    rates: Rates | None = None
    layout: dict[str, Any] | None = None
    runner_up: int | None = None
    lead: float | None = None
    """The winner's measured tokens a second on each GPU over the runner-up's, less 1."""
    tied: bool = False
    """Whether their 95% intervals overlap."""
    over_limits: list[int] = []  # noqa: RUF012 (pydantic copies it)
    """The points that ran, and broke a limit on TTFT or TPOT."""
    rival: dict[str, Any] | None = None
    rival_chance: float = 0.0
    chance: float | None = None
    """These three are as in `acquisition.Suggestion`. Release 0.1.0 stored no `chance`."""
    runs: int
    gpu_hours: float
    grid: int = 0
    """The layouts of a plan that are predicted to fit, which is what a search by hand would have to run."""
    grid_gpu_hours: float = 0.0
    """Predicted."""
    exports: list[str] = []  # noqa: RUF012 (pydantic copies it)


class Tuning(Record):
    format: int = FORMAT
    overrides: list[str]
    flags: list[str] = []  # noqa: RUF012 (pydantic copies it)
    """Such as `--config-dir`, which a command that runs the winner needs too."""
    values: dict[str, Any]
    """The composed config, with the model, the engine's options, the launcher and the hardware decided."""
    options: TuneOptions
    constants: dict[str, Any]
    """The calibration that it started from, so that a later shell needs no file of the first."""
    outcome: Outcome | None = None

    @property
    def searches_a_rate(self) -> bool:
        return is_a_load(self.values)

    def write(self, folder: Path) -> None:
        write_atomically(folder / TUNE_FILE, json.dumps(self.model_dump(mode="json"), indent=1) + "\n")


def is_a_load(values: Mapping[str, Any]) -> bool:
    return values.get("workload") in WORKLOADS and WORKLOADS[values["workload"]].has("load")


def read_tuning(folder: Path) -> Tuning:
    path = folder / TUNE_FILE
    return Tuning.parse(read_versioned(path, FORMAT), f"{path} is damaged: ")
