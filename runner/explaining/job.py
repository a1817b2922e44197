"""A job as `explain` has it, whatever it was read from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.core.result import Result
from runner.core.rule import Rule
from runner.core.spec import RunSpec
from runner.explaining.changed import as_typed
from runner.explaining.explanation import Edit

Terms = Callable[[RunSpec, RunSpec, Mapping[str, Any]], Edit | None]
"""From a job to a changed one, which differs by these keys. None where its code base has nothing for them."""


def as_overrides(_: RunSpec, __: RunSpec, keys: Mapping[str, Any]) -> Edit:
    return Edit(overrides=as_typed(keys))


@dataclass(frozen=True)
class ExplainedJob:
    spec: RunSpec
    terms: Terms = as_overrides
    rules: Sequence[Rule] = ()
    """Those of its code base, besides its engine's."""
    held: frozenset[str] = frozenset()
    """The keys that stay as they are, since its code base has nothing for them."""
    result: Result | None = None
    """Where it has run."""
    remarks: list[str] = field(default_factory=list)
