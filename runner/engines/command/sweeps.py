"""Refuses a sweep whose points would run one command, or steps of sizes that are not known."""

import json
from collections.abc import Sequence
from typing import Any

from runner.core.errors import Malformed
from runner.core.spec import DEGREES
from runner.engines.base import SweepPoint
from runner.engines.command.options import ScriptOptions
from runner.engines.command.work import placeholder_values, step_sequences

_ALWAYS_MATTER = (
    *("engine", "launcher", "hardware", "device", "env", "gpus", "dp"),
    *("iters", "warmup", "time_limit_s", "calibration", "profile"),
)
_BATCHES = ("global_batch", "micro_batch", "accumulation")
_CARRIERS = dict.fromkeys(DEGREES, ("dp", "gpus")) | dict.fromkeys(_BATCHES, _BATCHES)
"""The placeholders from which a script can work out a key that it is not told."""


Asked = SweepPoint


def refuse_unheard(points: Sequence[SweepPoint]) -> None:
    """`points` are those of a sweep that run a user's script."""
    keys = dict.fromkeys(key for point in points for key in point.given)
    swept = [key for key in keys if any(point.given.get(key) != points[0].given.get(key) for point in points)]
    for key in (key for key in swept if key not in _ALWAYS_MATTER):
        commands: dict[str, Any] = {}
        for point in points:
            value = point.given.get(key)
            if commands.setdefault(_heard(point, key, swept), value) != value:
                name = "arch.layers" if key == "arch" else key
                raise Malformed(
                    f"{key} is swept, and does not reach the script, so one command would be ranked against itself. "
                    f"Put {{{name}}} in engine.argv. To run one command several times, give repeats=N."
                )
    for spec in (point.spec for point in points) if "micro_batch" in swept else ():
        if "micro_batch" in ScriptOptions.of(spec).placeholders and not step_sequences(spec):
            raise Malformed(
                f"micro_batch is swept, and global_batch={spec.global_batch} does not reach the script, so the size of "
                "a step is not known. Put {global_batch} or {accumulation} in engine.argv, or leave global_batch out."
            )


def _heard(point: SweepPoint, key: str, swept: Sequence[str]) -> str:
    """What reaches the script or changes its run, as far as `key` can be in it."""
    placeholders = ScriptOptions.of(point.spec).placeholders
    carriers = {name for name in placeholders if name in _CARRIERS.get(key, ()) or name.startswith(f"{key}.")}
    values = placeholder_values(point.spec) if carriers else {}
    direct = [point.given.get(name) for name in swept if name in _ALWAYS_MATTER or name in placeholders]
    return json.dumps([direct, [values[name] for name in sorted(carriers)]], default=str)
