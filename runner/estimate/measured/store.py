"""The timings of one device under one software: a folder of numbered files, none of which is ever changed.

A writer claims the next number with a hard link, which is atomic over NFS too, so there are no locks. The first N files
are the profile as it once stood, and a pin, `FOLDER@N.ID`, names just those.
"""

import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from runner.core.errors import BadInput
from runner.core.hardware import Hardware
from runner.core.record import Positive, Record
from runner.core.store import read_versioned, write_atomically

FORMAT = 1
_PIN = re.compile(r"(?P<folder>.+)@(?P<count>\d{1,6})\.(?P<id>[0-9a-f]{8})", re.DOTALL)
_WAY_OUT = "Give profile=none, or remove that folder and run `profile` again."
_DEVICE_KEYS = {"name", "vendor", "peak_tflops", "memory_gb_s", "compute_units", "power_w"}


class Timing(Record):
    """Something to time, or that has been timed."""

    kind: str
    """An operator, a collective, or `layers`."""
    variant: str
    """What else must be equal for the time to hold: a precision and a kernel, or the links."""
    shape: dict[str, Annotated[int, Field(strict=True, ge=1, le=2**50)]]
    """On a CPU, `ranks` tells how many processes shared the machine."""
    run: dict[str, Any] = Field(default_factory=dict)
    """For `layers`, the keys of the run whose layers they are."""
    versions: dict[str, str] = Field(default_factory=dict)
    """For `layers`, of the engine's packages."""
    seconds: dict[str, Annotated[Positive, Field(ge=1e-12, le=1e6)]] = Field(default_factory=dict)
    """By pass, or by layer."""
    asked: tuple[str, ...] = ()
    """Until it is timed, the names that `seconds` is to have."""

    def asking(self, names: Iterable[str]) -> Self:
        return self.model_copy(update={"asked": tuple(names)})

    def met_by(self, known: "Timing | None") -> bool:
        return known is not None and known.versions == self.versions and known.seconds.keys() >= set(self.asked)

    @property
    def key(self) -> str:
        return json.dumps([self.kind, self.variant, self.shape, self.run], sort_keys=True)


class TimingBatch(Record):
    """One file: what one run has timed."""

    format: int = FORMAT
    id: Annotated[str, Field(pattern=r"^[0-9a-f]{8}$")]
    device: dict[str, Any]
    environment: dict[str, Any]
    timings: list[Timing]


@dataclass(frozen=True, eq=False)
class Profile:
    device: Mapping[str, Any]
    timings: Mapping[str, Timing]
    """By key, the newest last."""

    def of_kind(self, kind: str, variant: str) -> list[Timing]:
        return [timing for timing in self.timings.values() if (timing.kind, timing.variant) == (kind, variant)]

    def is_of(self, hardware: Hardware) -> bool:
        """A table of runs does not tell a CPU's model, so there the rest decides."""
        return all(self.device.get(key) == value for key, value in device_facts(hardware).items())


def device_facts(hardware: Hardware) -> dict[str, Any]:
    """What tells one device from another. Its links and its count of neighbours do not, nor does fp4, never timed."""
    facts = hardware.model_dump(mode="json", include=_DEVICE_KEYS, exclude={"peak_tflops": {"fp4"}})
    return facts | (
        {"processor": hardware.driver_names[0]} if hardware.vendor == "cpu" and hardware.driver_names else {}
    )


def append(folder: Path, hardware: Hardware, environment: Mapping[str, Any], timings: Iterable[Timing]) -> None:
    batch = TimingBatch(
        id=os.urandom(4).hex(), device=device_facts(hardware), environment=dict(environment), timings=list(timings)
    )
    head = json.dumps(batch.model_dump(mode="json", exclude={"timings"}))[:-1]
    rows = ",\n".join(timing.model_dump_json(exclude_defaults=True) for timing in batch.timings)
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(_count(folder) + 1):
        write_atomically(path := _file(folder, number), f'{head}, "timings": [\n{rows}\n]}}\n', replace=False)
        if read_versioned(path, FORMAT).get("id") == batch.id:
            return


def newest_pin(folder: Path) -> str | None:
    count = _count(folder)
    return f"{folder}@{count}.{_batch(folder, count).id}" if count else None


def is_pin(text: str) -> bool:
    return bool(_PIN.fullmatch(text))


@lru_cache(maxsize=8)
def load(pin: str) -> Profile:
    parts = _PIN.fullmatch(pin)
    assert parts
    folder, count = Path(parts["folder"]), int(parts["count"])
    if not os.path.isfile(_file(folder, count)) or _batch(folder, count).id != parts["id"]:  # noqa: PTH113 (never raises)
        raise BadInput(f"profile={pin[:300]} is not there any more. Give profile=none, or the folder of another store.")
    batches = [_batch(folder, number) for number in range(1, count + 1)]
    timings: dict[str, Timing] = {}
    for timing in (timing for batch in batches if batch.device == batches[0].device for timing in batch.timings):
        if older := timings.pop(timing.key, None):  # it may have a backward pass that the newer one lacks
            timing = timing.model_copy(update={"seconds": older.seconds | timing.seconds})
        timings[timing.key] = timing
    return Profile(batches[0].device, timings)


def damaged(pin: str, fault: str) -> BadInput:
    return BadInput(f"profile={pin} is damaged: {fault}. {_WAY_OUT}")


def _file(folder: Path, number: int) -> Path:
    return folder / f"{number}.json"


def _count(folder: Path) -> int:
    """The directory is listed, since NFS may go on denying a name that was looked up before it existed."""
    return max(
        (int(path.stem) for path in folder.glob("*.json") if re.fullmatch(r"[1-9]\d{0,5}", path.stem)), default=0
    )


def _batch(folder: Path, number: int) -> TimingBatch:
    path = _file(folder, number)
    try:
        return TimingBatch.parse(read_versioned(path, FORMAT), f"{path} is damaged: ")
    except BadInput as error:
        raise BadInput(f"{error}\n{_WAY_OUT}") from None
