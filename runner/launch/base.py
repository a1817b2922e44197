"""What a launcher provides."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from runner.core.errors import Malformed
from runner.core.hardware import Hardware
from runner.core.plugins import load_plugin
from runner.core.record import PluginConfig, Positive, Record
from runner.core.spec import RunSpec
from runner.core.sweep import Sweep

Task = Sequence[int]
"""The numbers of the points that one process runs. Most tasks have one."""


class LauncherOptions(Record):
    """The keys under `launcher.`."""

    name: str
    memory_gib: Positive | None = None
    """Host memory that a run may use on each node. A run that takes more ends as `oom`."""

    @classmethod
    def of(cls, choice: PluginConfig) -> Self:
        return cls.model_validate(dict(choice))


@dataclass(frozen=True)
class Allocation:
    """What one run is given."""

    nodes: int
    gpus_per_node: int
    """0 for a run on CPUs."""
    cpus_per_node: int
    time_s: float


@dataclass(frozen=True)
class Activity:
    state: str
    """`queued` or `running`."""
    detail: str = ""
    ending: bool = False
    """Its work is over, and only its processes are not yet gone."""


@dataclass(frozen=True)
class Node:
    """One machine, for `each_node=true`."""

    address: Mapping[str, Any]
    """The launcher's options that send a run there and nowhere else."""
    advice: Mapping[str, Any] = field(default_factory=dict)
    """Options that suit a run on each node, unless the user gave their own."""
    trouble: str | None = None
    """Why it cannot take a run now."""


class Launcher:
    """Register a subclass under the entry point group `meshrunner.launchers`, with a YAML file in the `launcher` group.

    It has each task run by `python -m runner.launch.supervisor FOLDER...`, which writes the results.
    """

    Options: ClassVar[type[LauncherOptions]] = LauncherOptions
    detached: ClassVar[bool] = False
    """Whether runs go on after the command that started them has ended."""

    def diagnose(self) -> str:
        """For `doctor`: what it has to work with. Raises BadInput where it cannot work, with how to mend that."""
        return "installed"

    def hardware(self, options: PluginConfig, device: str | None) -> Hardware | None:
        """What `hardware=detect` means here; None where it cannot tell."""
        return None

    def complete(self, options: PluginConfig, hardware: Hardware | None, device: str | None) -> PluginConfig:
        """Its options, with whatever it would look up later decided now."""
        return options

    def nodes(self, options: PluginConfig) -> list[Node]:
        """The machines that these options let a run go to; at least one."""
        raise Malformed(f"each_node=true needs launcher=slurm or launcher=ssh: launcher={options.name} has no nodes.")

    def gpus(self, spec: RunSpec) -> int | None:
        """How many GPUs this run could have. With None, it is not checked and never falls back to the CPU."""
        return None

    def check(self, spec: RunSpec, *, dry_run: bool) -> None:
        """Raises BadInput for a run that cannot be placed."""

    def allocation(self, spec: RunSpec) -> Allocation:
        return Allocation(1, spec.gpus if spec.device == "cuda" else 0, spec.gpus, spec.time_limit_s)

    def dry_run(self, sweep: Sweep, tasks: Sequence[Task]) -> None:
        """Writes what `start` would submit into the sweep's folder."""

    def start(self, sweep: Sweep, tasks: Sequence[Task], lock: int) -> None:
        """Called with the sweep locked. A child that submits inherits `lock`, in case this process is killed."""
        raise NotImplementedError

    def poll(self, sweep: Sweep) -> dict[int, Activity]:
        """The points that are queued or running, whoever started them. Called with the sweep locked.

        Points that have ended without a result are settled here.
        """
        raise NotImplementedError

    def top_up(self, sweep: Sweep, lock: int) -> None:
        """Starts what it had to hold back, as far as there is room now. Called as `start` is, after a poll."""

    def held_back(self, sweep: Sweep) -> str | None:
        """For a command that does not wait: a sentence on any points that only `top_up` will start."""
        return None

    def pause(self, sweep: Sweep) -> None:
        """Waits until it is worth polling again."""
        raise NotImplementedError

    def cancel(self, sweep: Sweep) -> None:
        """Asks all of the sweep's runs to stop. It follows a poll, and is repeated until none is left."""
        raise NotImplementedError


def ranks_per_node(spec: RunSpec) -> int:
    """For the fewest nodes that take the ranks evenly, without splitting a tensor-parallel group that one can hold."""
    most = min(getattr(spec.launcher, "gpus_per_node", None) or 1, spec.gpus)
    even = [ranks for ranks in range(most, 0, -1) if spec.gpus % ranks == 0]
    return next((ranks for ranks in even if ranks % spec.tp == 0), even[0])


def load_launcher(name: str) -> Launcher:
    launcher: Launcher = load_plugin("launcher", name)()
    return launcher


@functools.lru_cache(maxsize=256)
def launcher_choice(launcher_json: str) -> PluginConfig:
    """The `launcher` group, validated and with its defaults."""
    values = {key: value for key, value in json.loads(launcher_json).items() if value is not None}
    options = load_launcher(values.get("name", "")).Options.parse(values, "launcher.")
    return PluginConfig(**options.model_dump(mode="json"))
