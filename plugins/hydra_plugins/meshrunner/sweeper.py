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
        from runner.cli.compose import Composer, options_of
        from runner.cli.grid import expand, with_own_sweeps
        from runner.cli.loader import params_of
        from runner.cli.overrides import in_grammar

        composer, options = Composer(self._context.config_loader, self._config), options_of(self._config)
        overrides = [composer.accepted(in_grammar(param)) for param in self._params] + arguments
        points = with_own_sweeps(
            expand(overrides, options, composer), params_of(self._config), arguments, options, composer
        )
        return [self._launcher.launch(points, initial_job_idx=0)]
