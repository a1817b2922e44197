"""The keys that concern a command as a whole, and not any one run."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from runner.core.errors import BadInput
from runner.core.overrides import key_of
from runner.core.record import Count, Record
from runner.tracking.options import Tracking


class CommandOptions(Record):
    out: str | None = None
    """The folder of the run, sweep or plan. By default a new one under `outputs/`."""
    prune: bool = True
    """Leave out the points that the estimator is sure cannot fit."""
    dry_run: bool = False
    """Show the points and their resources, and start nothing."""
    repeats: Annotated[Count, Field(le=1000)] = 1
    """How often each point is run, each time in a new process."""
    paired: list[str] | list[list[str]] = Field(default_factory=list)
    """Swept keys whose values move together, such as `[tp,pp]`; or several such lists."""
    points: str | None = None
    """A YAML file with a list of points, each a mapping of keys to values; or that list itself."""
    cases: list[Any] | None = None
    """Points of generation, each `[batch,input_len,output_len]`."""
    each_node: bool = False
    """Run each point on each node of the partition, `launcher.nodelist` or hostfile, and name the slow nodes."""
    tracking: Tracking = Field(default_factory=Tracking)

    @property
    def make_a_sweep(self) -> bool:
        return bool(self.points or self.paired or self.each_node) or self.cases is not None

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "CommandOptions":
        return cls.parse({key: values[key] for key in cls.model_fields if values.get(key) is not None})

    @classmethod
    def owns(cls, override: str) -> bool:
        """Whether an override sets one of these keys, or a key under one."""
        return key_of(override).partition(".")[0] in cls.model_fields

    def refuse_all_but(self, *keys: str, verb: str) -> None:
        """For a verb that would otherwise pass over the rest."""
        for key in sorted(type(self).model_fields.keys() - {"out", "tracking", *keys}):
            if getattr(self, key) != getattr(type(self)(), key):
                raise BadInput(f"{key}= is for a sweep, and means nothing to `{verb}`. Leave it out.")

    def folder(self) -> Path:
        """`out`, or a new name each time that this is asked."""
        return Path(self.out or f"outputs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(2).hex()}").expanduser()
