"""One point as it was asked for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from runner.core.knobs import with_keys
from runner.core.overrides import by_key, key_of, without_flags
from runner.core.secrets import blanked_override, refuse_secrets


@dataclass(frozen=True)
class Request:
    overrides: Sequence[str]
    """They ask for it again, and are only stored and printed. `--config-name` is among them, where it was given."""
    values: Mapping[str, Any]
    """As they were composed: null where nothing was given."""

    def __post_init__(self) -> None:
        """The overrides are recorded too, even one whose value a later one replaces."""
        for override in self.overrides:
            if blanked_override(override) != override:
                refuse_secrets(by_key([override]))

    @cached_property
    def explicit_keys(self) -> frozenset[str]:
        """The dotted keys that the user typed."""
        return frozenset(map(key_of, without_flags(self.overrides)))

    def overrides_but(self, keys: Collection[str]) -> list[str]:
        """Without those of these keys, or of any key under one."""
        under = tuple(f"{key}." for key in keys)
        return [override for override in self.overrides if not f"{key_of(override)}.".startswith(under)]

    def with_values(self, changes: Mapping[str, Any]) -> "Request":
        """By their dotted keys. The overrides stay as they are."""
        return Request(self.overrides, with_keys(self.values, changes))
