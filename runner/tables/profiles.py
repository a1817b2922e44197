"""Gives the rows of a table a profile, in place of the one that each names."""

import contextlib
import functools
import os
from collections.abc import Sequence

from runner.core.errors import BadInput
from runner.core.hardware import Hardware, processor_pattern
from runner.core.processor import processor_name
from runner.estimate.measured import location
from runner.tables.csv_files import Row
from runner.tables.runs import run_of


def with_profiles(rows: Sequence[Row], store: str | None) -> list[Row]:
    """Each gets the newest timings of its hardware in the store, or none. Raises BadInput if no row gets any."""

    @functools.cache
    def pin(hardware_json: str) -> str:
        hardware, threads = Hardware.model_validate_json(hardware_json), None
        if hardware.vendor == "cpu":  # a table does not tell which, so it is taken to be this one
            hardware = hardware.model_copy(update={"driver_names": (processor_pattern(processor_name()),)})
            threads = os.environ.get("OMP_NUM_THREADS")
        device = location.device_folder(location.store_folder(store), hardware)
        return location.newest(device, location.software_name("any", threads), any_torch=True) or ""

    pinned = [{**row, "profile": ""} for row in rows]
    if store and store.lower() == location.OFF:
        return list(pinned)
    for row in pinned:
        hardware = None
        with contextlib.suppress(BadInput):  # its prediction tells why
            hardware = run_of(row).spec.hardware
        row["profile"] = pin(hardware.model_dump_json()) if hardware else ""
    if not any(row["profile"] for row in pinned):
        raise BadInput(f"{location.store_folder(store)} holds no timings of any row's hardware. Run `profile` there.")
    return list(pinned)
