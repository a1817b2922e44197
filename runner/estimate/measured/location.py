"""Where profiles are kept, and which one an estimate gets: STORE/DEVICE/SOFTWARE."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from runner.core.errors import BadInput
from runner.core.hardware import Hardware
from runner.estimate.measured import store

STORE_VARIABLE = "MESHRUNNER_PROFILES"
OFF = "none"


def store_folder(given: str | None) -> Path:
    data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return Path(os.path.expanduser(given or os.environ.get(STORE_VARIABLE) or f"{data}/meshrunner/profiles")).absolute()  # noqa: PTH111 (never raises)


def device_folder(root: Path, hardware: Hardware) -> Path:
    facts = store.device_facts(hardware)
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:8]
    return root / f"{_slug(hardware.name + ' ' + facts.get('processor', ''))}-{digest}"


def software_name(torch_version: str, threads: str | None) -> str:
    """`threads` is a CPU rank's count of them, where that is set and does not follow from the count of ranks."""
    return _slug(f"torch {torch_version}") + (f"_threads-{_slug(threads)}" if threads else "")


def find(
    given: str | None, hardware: Hardware, software: Callable[[], str] = str, *, any_torch: bool = True
) -> str | None:
    """The pin for a value of `profile=`. `software` is asked only if the store knows the device.

    With `any_torch`, or in a store that the user has named, the newest profile stands in where none has that software.
    """
    if given is not None and given.lower() == OFF:
        return None
    if given is not None and store.is_pin(given):
        if not (profile := store.load(given)).is_of(hardware):
            raise BadInput(
                f"profile={given} was timed on {profile.device.get('name')}, which is not hardware={hardware.name} "
                "as it is described here. Give profile=none, or run `profile` on this hardware."
            )
        return given
    device = device_folder(store_folder(given), hardware)
    pin = newest(device, software(), any_torch=any_torch or bool(given)) if os.path.isdir(device) else None  # noqa: PTH112
    if given is not None and pin is None:
        raise BadInput(
            f"profile={given[:300]} holds no timings of hardware={hardware.name}. "
            "Run `profile` with the same folder on this hardware, or give profile=none."
        )
    return pin


def newest(device: Path, software: str, *, any_torch: bool) -> str | None:
    if software and (pin := store.newest_pin(device / software)):
        return pin
    threads = software.partition("_")[2]
    others = [folder for folder in device.glob("torch-*") if any_torch and folder.name.partition("_")[2] == threads]
    return store.newest_pin(max(others, key=lambda folder: folder.stat().st_mtime)) if others else None


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-.")[:80]
