"""The keys of the `tracking` group, which a tracked folder keeps for `resume` and `publish`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from runner.core.record import CountOrZero, Record
from runner.core.secrets import refuse_secrets
from runner.core.store import read_versioned, write_atomically

TRACKING_FILE = "tracking.json"
FORMAT = 1
_NOT_IN_A_PROJECT = "/\\#?%:"

Name = Annotated[str, Field(min_length=1, max_length=128)]
Tag = Annotated[str, Field(min_length=1, max_length=64)]


class Tracking(Record):
    name: Literal["none", "wandb"] = Field(default_factory=lambda: "wandb" if os.getenv("WANDB_PROJECT") else "none")
    project: Name | None = None
    """By default `WANDB_PROJECT`, or else `meshrunner`."""
    entity: Name | None = None
    """A user or team. By default `WANDB_ENTITY`, or else the login's own."""
    group: Name | None = None
    """By default the folder's name, with the sweep's identity."""
    tags: list[Tag] = Field(default_factory=list)
    """Added to each run's status and kind."""
    offline: bool = False
    """Write offline runs even where there is a login."""
    most_unmeasured: CountOrZero = 100
    """How many estimated, pruned and invalid points get a run of their own."""

    @model_validator(mode="before")
    @classmethod
    def _hold_no_secret(cls, given: Any) -> Any:
        """First, since any other refusal would repeat the value."""
        refuse_secrets(given, "tracking")
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.project and set(self.project) & set(_NOT_IN_A_PROJECT):
            raise ValueError(
                f"tracking.project={self.project} holds one of {_NOT_IN_A_PROJECT}, which W&B refuses. "
                "A team goes in tracking.entity=."
            )
        if not self.on and (given := self.model_fields_set) and "name" not in given:
            raise ValueError(f"tracking.{min(given)} is given, and tracking is off. Add tracking=wandb.")
        return self

    @property
    def on(self) -> bool:
        return self.name == "wandb"

    def remember(self, folder: Path) -> None:
        """With the project as it is now, since a later shell may have other variables."""
        if self.on:
            kept = {
                key: getattr(self, key) or os.getenv(f"WANDB_{key.upper()}") or None for key in ("project", "entity")
            }
            kept["offline"] = self.offline or os.getenv("WANDB_MODE") in ("offline", "dryrun")
            write_atomically(folder / TRACKING_FILE, json.dumps({"format": FORMAT} | self.model_dump() | kept) + "\n")


def remembered(folder: Path, **changes: Any) -> Tracking:
    """As the command that made the folder had it, whatever this shell's variables are."""
    path = folder / TRACKING_FILE
    stored = read_versioned(path, FORMAT) if path.exists() else {"name": "none"}
    stored.pop("format", None)
    return Tracking.parse(stored | changes, "tracking.")
