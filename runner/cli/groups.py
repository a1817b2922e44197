"""Which option of a config group a user means."""

import re
from collections.abc import Callable, Sequence

from runner.cli.overrides import format_for_hydra
from runner.core.errors import Malformed, either, suggest
from runner.core.hardware import match_preset
from runner.core.spelling import one_of

Options = Callable[[str], Sequence[str]]
"""Gives a group's options, and none for a key that is no group."""
_SAYS_NOTHING_MORE = re.compile(r"nvidia|amd|tesla|instinct|gpu|sxm\d?|hbm\d?e?")
_MEMORY = re.compile(r"([1-9]\d{0,3})g(?:i?b)?")


def group_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~").partition("@")[0]


def accepted(override: str, options: Options) -> str:
    """A group's options by their own names. Any other key gets the `++` that adds it: RunSpec says which exist."""
    key, _, value = override.partition("=")
    if not (known := options(group_of(override))):
        return override if override.startswith(("+", "~", "hydra.", "hydra/")) else f"++{override}"
    if (key.startswith("~") and not value) or value.startswith("glob("):
        return override
    listed = value[len("choice(") : -1] if value.startswith("choice(") else value
    chosen = [option_named(group_of(override), option.strip().strip("'\""), known) for option in listed.split(",")]
    return f"{key}={','.join(option if option[0].isalpha() else format_for_hydra(option) for option in chosen)}"


def option_named(group: str, name: str, known: Sequence[str]) -> str:
    if option := one_of(name, known) or (group == "hardware" and _device(name[:80], known)):
        return option
    raise Malformed(f"{group}={name[:80]} is not an option. {suggest(name[:80], known)}")


def _device(name: str, presets: Sequence[str]) -> str | None:
    """As a driver or a vendor names it. Each word must be true of the preset, or `h100-ours` would pass for an H100."""
    words = [word for word in re.split(r"[^a-z0-9]+", name.lower()) if word and not _SAYS_NOTHING_MORE.fullmatch(word)]
    sizes = [int(size[1]) for word in words if (size := _MEMORY.fullmatch(word))]
    model = {word for word in words if not _MEMORY.fullmatch(word)}
    alike = [preset for preset in presets if model and model <= set(preset.lower().split("-"))]
    if alike and (device := match_preset(name, *sizes[:1])) and device.name in alike:
        return device.name
    if len(alike) > 1:
        raise Malformed(f"hardware={name} does not name one preset. Choose from {either(alike)}.")
    return None
