"""Overrides as they are stored and printed, such as `tp=2`. Only `cli` knows the whole of Hydra's grammar."""

from collections.abc import Iterable, Mapping
from typing import Any

from runner.core.spec import KNOBS, LAYOUT_KNOBS


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def without_flags(overrides: Iterable[str]) -> list[str]:
    return [override for override in overrides if not override.startswith("--")]


def has_own_root(overrides: Iterable[str]) -> bool:
    """Whether they name a root config of the user's, which may set a key whose override is left out."""
    return "--config-name" in by_key(overrides)


def by_key(overrides: Iterable[str]) -> dict[str, str]:
    """Each key's value, as it was written."""
    return {key_of(override): override.partition("=")[2] for override in overrides}


def format_value(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def format_overrides(values: Mapping[str, Any]) -> list[str]:
    return [f"{key}={format_value(value)}" for key, value in values.items()]


def switched_on(values: Mapping[str, Any]) -> dict[str, Any]:
    """Without the knobs that are off. Such a layout is printed as `format_overrides(switched_on(layout))`."""
    return {key: value for key, value in values.items() if key not in KNOBS or not KNOBS[key].is_off(value)}


def layout_of(spec: Any) -> dict[str, Any]:
    """The values of all that a search may choose, of a spec, dumped or not."""
    return {knob.key: value for knob in LAYOUT_KNOBS if (value := knob.of(spec)) is not None}
