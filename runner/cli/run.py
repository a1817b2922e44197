"""A run or a sweep, from the command's words to its exit code."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from runner.cli.command_options import CommandOptions
from runner.cli.compose import Composer, as_request, hydra_app, resolved
from runner.cli.overrides import parse, split
from runner.cli.session import Detached, Interrupted, Session
from runner.core.errors import BadInput, Malformed
from runner.core.secrets import refuse_secrets
from runner.core.sweep import refuse_used
from runner.launch.joined import Joined, given_place, join
from runner.resolve.freeze import Cluster
from runner.tracking.process import publish_if_tracked

OUT_VARIABLE = "MESHRUNNER_OUT"


def run(words: Sequence[str]) -> int:
    typed = split(words)
    for word in typed.overrides:  # before a sweeper of Hydra's can write them down
        key, _, value = word.partition("=")
        if parse(word).is_sweep_override() or isinstance(parse(word).value(), str | list | dict):
            refuse_secrets(value, key.lstrip("+"))
    os.environ[OUT_VARIABLE] = str(CommandOptions(out=typed.out).folder())
    with hydra_app() as app:
        composer = Composer(app.config_loader, config_name=typed.config_name)
        overrides = [composer.accepted(word) for word in typed.overrides]
        if not typed.multirun and (several := [word for word in typed.overrides if parse(word).is_sweep_override()]):
            raise BadInput(f"{several[0]} has several values, which makes a sweep. Add -m: `python -m runner -m ...`.")
        for word in overrides:
            if CommandOptions.owns(word) and parse(word).is_sweep_override():
                raise Malformed(f"{word.lstrip('+')} cannot be swept: it is a setting of the whole command.")
        if typed.out:  # over the folder that a config file may name
            overrides += [f"hydra.{mode}.dir=${{oc.env:{OUT_VARIABLE}}}" for mode in ("run", "sweep")]
        master = composer.loader.load_configuration(typed.config_name, overrides, RunMode.MULTIRUN)
        _refuse_secrets_in(master)
        controls = CommandOptions.of(master)
        if controls.out and not typed.out:
            os.environ[OUT_VARIABLE] = str(controls.folder())
        multirun = typed.multirun or master.hydra.mode == RunMode.MULTIRUN or controls.make_a_sweep
        carried = _in_front_of(master.hydra.launcher._target_, single=not multirun)
        multirun = multirun or bool(carried)  # Hydra calls a launcher only in a sweep
        folder = Path(master.hydra.sweep.dir if multirun else master.hydra.run.dir)
        place = given_place() if OmegaConf.select(master, "launcher.name") == "local" else None
        if place and (multirun or controls.repeats > 1 or controls.dry_run or not (typed.out or controls.out)):
            raise BadInput("Under mpirun or torchrun, give one run, and out=DIR on a disk that all ranks share.")
        if place and place.node > 0:
            return join(folder.absolute(), place)
        refuse_used(folder)
        try:
            with contextlib.suppress(Interrupted):
                if multirun:
                    app.multirun(typed.config_name, _no_task, [*overrides, *carried, "hydra.mode=MULTIRUN"])
                else:
                    Session(folder, controls, single=True, site=Cluster(Joined(place)) if place else None).run(
                        [as_request(overrides, resolved(master))]
                    )
        except Detached as left:
            return left.code
    from runner.reporting.summarize import summarize  # late: a refusal should not wait for the views

    code = summarize(folder)
    publish_if_tracked(folder, controls.tracking)
    return code


def _refuse_secrets_in(master: DictConfig) -> None:
    """Before Hydra's sweeper writes the config into multirun.yaml, or its launcher into a job's pickle."""
    values: Any = OmegaConf.to_container(master)
    hydra = values.pop("hydra")
    refuse_secrets(values | {"hydra": {key: hydra[key] for key in ("job", "launcher", "sweeper")}})


def _in_front_of(launcher: str, *, single: bool) -> list[str]:
    """The overrides that put Meshrunner's launcher plugin between the sweeper and another of Hydra's launchers."""
    ours = "hydra_plugins.meshrunner.launcher.MeshrunnerLauncher"
    settings = {"_target_": ours, "carrier": launcher, "single": single}
    return [f"++hydra.launcher.{key}={value}" for key, value in settings.items()] if launcher != ours else []


def _no_task(config: DictConfig) -> None:
    raise Malformed("This Hydra sweeper calls the task itself. Choose one that hands its points to a launcher.")
