"""The keys of `profile`."""

from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator

from runner.core.record import Record, Seconds
from runner.planning import space
from runner.resolve.request import Request

Part = Literal["operators", "layers", "collectives"]


class ProfileKeys(Record):
    """The top-level keys that only `profile` takes."""

    parts: Annotated[tuple[Part, ...], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)] = get_args(
        Part
    )
    """What `profile` times: one of these, or a list."""
    refresh: bool = False
    """Have `profile` time again what its store has already."""
    one_rank: bool = False
    """Have `profile` run one rank of the given layout with its collectives faked, and do nothing else."""


class ProfileOptions(ProfileKeys):
    """With the keys of a run that mean something else here."""

    budget_s: Seconds | None = None
    """Timed seconds of all the runs together."""
    profile: str | Literal[False] | None = None
    """The store to add to."""


def split_options(request: Request) -> tuple[ProfileOptions, Request]:
    """The command's options, and the request without those that no run takes."""
    given = {key: value for key in ProfileOptions.model_fields if (value := request.values.get(key)) is not None}
    return ProfileOptions.parse(given), space.split_options(ProfileKeys, request)[1]
