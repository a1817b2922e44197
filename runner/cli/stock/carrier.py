"""The Hydra launcher that the user chose."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict, read_write

from runner.cli.compose import Composer
from runner.core.overrides import without_flags
from runner.core.sweep import Sweep
from runner.launch.base import Task


@dataclass(frozen=True)
class Carrier:
    target: str
    """Its class."""
    params: Mapping[str, Any]
    """The keys under `hydra.launcher.`."""
    context: HydraContext
    config: DictConfig

    @property
    def name(self) -> str:
        return str(self.config.hydra.runtime.choices["hydra/launcher"])

    def launch(
        self, sweep: Sweep, tasks: Sequence[Task], job: Callable[[DictConfig], object], **instead: Any
    ) -> Sequence[Any]:
        """Has `job` called once for each task, with the task's place in the list as `hydra.job.num`."""
        config = copy.deepcopy(self.config)
        with read_write(config.hydra), open_dict(config.hydra):
            del config.hydra["launcher"]
            config.hydra.launcher = {"_target_": self.target, **self.params}
        launcher = Plugins.instance().instantiate_launcher(self.context, job, config)
        if instead:  # not through the config, which would read a ${NAME} of the shell's as its own
            launcher.params |= instead  # type: ignore[attr-defined]
        accepted = Composer(self.context.config_loader, self.config).accepted
        folders = ["." if sweep.single else task[0] for task in tasks]
        overrides = [
            [*map(accepted, without_flags(sweep.points[task[0]].overrides)), f"hydra.sweep.subdir='{folder}'"]
            for task, folder in zip(tasks, folders, strict=True)
        ]
        return launcher.launch(overrides, initial_job_idx=0)
