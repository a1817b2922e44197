"""Expands grids, paired values and lists of points, and hands them to any Hydra launcher in one batch."""

from collections.abc import Mapping, Sequence

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class MeshrunnerSweeper(Sweeper):
    def __init__(self, params: Mapping[str, str] | None = None) -> None:
        self._params = [f"{key}={values}" for key, values in (params or {}).items()]

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._context, self._config = hydra_context, config
        self._launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments: list[str]) -> list[Sequence[JobReturn]]:
        from runner.cli.command_options import CommandOptions
        from runner.cli.compose import Composer
        from runner.cli.grid import expand, with_own_sweeps
        from runner.cli.loader import params_of
        from runner.cli.overrides import in_grammar

        composer, controls = Composer(self._context.config_loader, self._config), CommandOptions.of(self._config)
        words = [composer.accepted(in_grammar(word)) for word in self._params] + arguments
        points = with_own_sweeps(
            expand(words, controls, composer), params_of(self._config), arguments, controls, composer
        )
        return [self._launcher.launch(points, initial_job_idx=0)]
