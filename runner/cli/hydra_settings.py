"""Hydra's own settings. Each is acted on, is known not to matter, or is refused here."""

import dataclasses
from typing import Any

from hydra.conf import HydraConf, JobConf, RunDir, SweepDir
from omegaconf import DictConfig, OmegaConf

from runner.cli.loader import is_ours, set_under
from runner.core.errors import Malformed, suggest

OUT_VARIABLE = "MESHRUNNER_OUT"
_SCHEMAS = {"hydra": HydraConf, "hydra.job": JobConf, "hydra.run": RunDir, "hydra.sweep": SweepDir}
_ONLY_IN_HYDRAS_JOBS = {
    "hydra.job.env_copy": "Export the variable in your shell, or give env.NAME=value.",
    "hydra.job.env_set": "Give env.NAME=value.",
    "hydra.job.chdir": "Each run works in its own folder already, so leave it out.",
    "hydra.callbacks": "Add hydra/launcher=basic, which calls them.",
}
"""Each with its way out. Hydra's launchers act on them, and Meshrunner's own starts no job of Hydra's."""


def refuse_passed_over(config: DictConfig) -> None:
    """What is not refused here either acts, or only shapes Hydra's own logs, help and copies of the config."""
    for node, schema in _SCHEMAS.items():
        known = [field.name for field in dataclasses.fields(schema)] + ["env"] * (schema is HydraConf)  # a group
        for key in OmegaConf.select(config, node).keys() - set(known):
            raise Malformed(f"{node}.{key} is not a key. {suggest(key, known)}")
    if _given(config, "hydra.sweep.subdir", "${hydra.job.num}"):
        raise Malformed("hydra.sweep.subdir cannot be changed: each point's folder is its number. Leave it out.")
    if is_ours(config, "sweeper"):
        for key in config.hydra.sweeper.keys() - {"_target_", "params"}:
            raise Malformed(f"hydra.sweeper.{key} means nothing to Meshrunner's sweeper. Choose a hydra/sweeper.")
    if not is_ours(config, "launcher") or "carrier" in config.hydra.launcher:
        return
    for key in sorted(config.hydra.launcher.keys() - {"_target_"}):
        raise Malformed(
            f"hydra.launcher.{key} means nothing to Meshrunner's launcher. "
            "Give launcher=slurm and its launcher.KEY options, or choose a hydra/launcher."
        )
    for setting, way_out in _ONLY_IN_HYDRAS_JOBS.items():
        if _given(config, setting):
            raise Malformed(f"{setting} means nothing to Meshrunner's launcher. {way_out}")


def names_a_folder(config: DictConfig) -> bool:
    return OUT_VARIABLE not in str(set_under(config, "hydra.run.dir"))


def _given(config: DictConfig, setting: str, default: Any = None) -> bool:
    return any(value not in (default, None, False, []) for value in set_under(config, setting).values())
