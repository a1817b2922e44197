"""The constants of the cost model, and the files that hold fitted values of them."""

import json
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

from pydantic import Field

from runner.core.errors import BadInput, suggest
from runner.core.record import Count, CountOrZero, Positive, Record
from runner.core.store import read_versioned, write_atomically
from runner.estimate import format_1

FORMAT = 2
"""A constant that is removed or changes its meaning needs a new format, and a migration as in format_1.py."""
LARGEST_BYTES = 2**20
_DATA = Path(__file__).parent / "data"
SHIPPED = _DATA / "shipped.json"
MEMORY_SCALES = ("memory_low", "memory_high")


class Constants(SimpleNamespace):
    """One attribute for each entry in data/constants/. A fit gives arrays, to try many values at once."""


@dataclass(frozen=True)
class Definition:
    """An entry in data/constants/. The fitted values are in data/shipped.json."""

    meaning: str
    prior: float
    """The value before any fit."""
    spread: float
    """The prior's standard deviation, as a share of the value."""
    bounds: tuple[float, float]
    """What physics allows. A calibration may widen them, up to `limit`."""
    limit: float = math.inf

    @property
    def extremes(self) -> tuple[float, float]:
        """What no calibration may pass."""
        return self.prior / 1000, min(self.prior * 1000, self.limit)


class Calibration(Record):
    """Fitted constants. One that is absent has its shipped value."""

    format: Count = FORMAT
    hardware: tuple[str, ...] = ()
    """The names of the hardware that it may be applied to; any, if empty."""
    runs: CountOrZero = 0
    """How many it was fitted to."""
    profiled: bool = False
    """Whether their predictions used a profile. If not, it makes up for the same errors as a profile would."""
    constants: dict[str, Positive]
    interval_scale: dict[str, Annotated[Positive, Field(le=100)]] = {}  # noqa: RUF012 (pydantic copies it)
    """By workload (`train`, `generate`): what the sigmas of runner.estimate.intervals are multiplied by.

    Under MEMORY_SCALES, the same for the shares of runner.estimate.memory_interval."""

    @cached_property
    def values(self) -> Constants:
        return Constants(**self.constants)

    @cached_property
    def memory_scales(self) -> tuple[float, float]:
        below, above = (self.interval_scale.get(name, 1.0) for name in MEMORY_SCALES)
        return below, above

    def covers(self, hardware_name: str) -> bool:
        return not self.hardware or hardware_name in self.hardware

    def write(self, path: Path) -> None:
        write_atomically(path, json.dumps(self.model_dump(mode="json"), indent=1) + "\n")


@cache
def definitions() -> Mapping[str, Definition]:
    entries: dict[str, Any] = {}
    for path in sorted((_DATA / "constants").glob("*.toml")):
        entries |= tomllib.loads(path.read_text(encoding="utf-8"))
    return {name: Definition(**entry | {"bounds": tuple(entry["bounds"])}) for name, entry in entries.items()}


@cache
def priors() -> Calibration:
    """The constants before any fit."""
    return Calibration(constants={name: definition.prior for name, definition in definitions().items()})


@cache
def shipped() -> Calibration:
    """A constant that has been added since the last fit has its prior."""
    fitted = Calibration.parse(read_versioned(SHIPPED, FORMAT))
    constants = {name: fitted.constants.get(name, prior) for name, prior in priors().constants.items()}
    return Calibration(**fitted.model_dump() | {"constants": constants})


def load_calibration(path: str | Path | None) -> Calibration:
    """The file's constants over the shipped ones; with no file, the shipped ones."""
    if path is None:
        return shipped()
    path = Path(path)
    if path.exists() and not (path.is_file() and path.stat().st_size <= LARGEST_BYTES):
        raise BadInput(f"{path} is not a calibration, which is a small JSON file. `calibrate` writes one.")
    return _load(path, path.stat().st_mtime_ns if path.is_file() else 0)


@lru_cache(maxsize=8)
def _load(path: Path, _modified_ns: int) -> Calibration:
    return from_stored(read_versioned(path, FORMAT), str(path))


def from_stored(content: Mapping[str, Any], where: str) -> Calibration:
    """A calibration of any format, over the shipped constants. `where` names it in an error."""
    stored, base = Calibration.parse(dict(content), f"{where} is not a calibration: "), shipped()
    constants, scales = stored.constants, stored.interval_scale
    known = format_1.release().constants if stored.format == 1 else base.constants
    for name in constants.keys() - known.keys():
        raise BadInput(
            f"{where} sets {name[:80]}, which is not a constant of format {stored.format}. {suggest(name[:80], known)}"
        )
    if stored.format == 1:
        constants, scales = format_1.constants(constants), format_1.interval_scales(scales, base.interval_scale)
    for name, value in constants.items():
        least, most = definitions()[name].extremes
        if not least <= value <= most:
            sets = "amounts to" if stored.format == 1 else "sets"
            raise BadInput(f"{where} {sets} {name}={value}, which must be from {least:g} to {most:g}. Calibrate again.")
    merged = {"constants": base.constants | constants, "interval_scale": base.interval_scale | scales}
    return Calibration(**stored.model_dump() | merged | {"format": FORMAT})
