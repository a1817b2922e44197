"""Turns a composed config into a Request."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.cli.command_options import CommandOptions
from runner.cli.keys import chosen_of, kind_at, kind_of_plugin, refuse_keys_of_other_verbs
from runner.cli.overrides import as_recorded
from runner.core.errors import Malformed
from runner.core.overrides import key_of
from runner.core.spec import RunSpec
from runner.resolve.request import Request


def as_request(overrides: Sequence[str], values: Mapping[str, Any], verb: str | None = None) -> Request:
    """Without what concerns only Hydra or the command as a whole, and with one spelling for each value."""
    for group in ("arch", "engine", "launcher", "hardware"):
        if not isinstance(values.get(group), Mapping):
            raise Malformed(f"No {group} is chosen. Give {group}=NAME; --help lists the names.")
    job = {key: value for key, value in values.items() if key not in CommandOptions.model_fields}
    if not RunSpec.model_fields.keys() >= job.keys():
        refuse_keys_of_other_verbs(job, verb)
    chosen = chosen_of({group: job[group].get("name") for group in ("engine", "launcher")})
    job = kind_at(()).read(job) | {group: kind_of_plugin(group, name).read(job[group]) for group, name in chosen}
    recorded = [
        as_recorded(override, chosen)
        for override in overrides
        if not CommandOptions.owns(override) and not _is_hydras(override)
    ]
    return Request(recorded, job)


def _is_hydras(override: str) -> bool:
    """But for a deletion, such as `~hydra.sweeper.params`, which a printed command needs too."""
    return key_of(override).startswith(("hydra.", "hydra/")) and not override.startswith("~")
