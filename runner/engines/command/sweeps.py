"""Refuses keys that do not reach the script, and a sweep whose steps are of sizes that are not known."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from runner.core.errors import Malformed
from runner.core.overrides import format_value
from runner.core.spec import DEGREES, KNOBS
from runner.engines.base import FIRST_KNOBS, SweepPoint
from runner.engines.command.options import ScriptOptions
from runner.engines.command.work import placeholder_values, step_sequences

_ALWAYS_MATTER = (
    *("engine", "launcher", "hardware", "device", "env", "gpus", "dp"),
    *("iters", "warmup", "time_limit_s", "calibration", "profile"),
)
_BATCHES = ("global_batch", "micro_batch", "accumulation")
_CARRIERS = dict.fromkeys(DEGREES, ("dp", "gpus")) | dict.fromkeys(_BATCHES, _BATCHES)
"""The placeholders from which a script can work out a key that it is not told."""


def refuse_unheard(points: Sequence[SweepPoint]) -> None:
    """`points` are those of a sweep that run a user's script."""
    keys = dict.fromkeys(key for point in points for key in point.given)
    swept = [key for key in keys if any(point.given.get(key) != points[0].given.get(key) for point in points)]
    for key in (key for key in swept if key not in _ALWAYS_MATTER):
        commands: dict[str, Any] = {}
        for point in points:
            value = point.given.get(key)
            if commands.setdefault(_reaching(point, key, swept), value) != value:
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


def refuse_unpassed(given: Mapping[str, Any], options: ScriptOptions) -> None:
    """A result must not record a layout that its script knew nothing of. `given` has the keys that are not null."""
    if options.runs_arch:
        return
    # Hydra has already turned an interpolation such as ${zero} into its value, so a value that is there counts.
    written = {word for text in (*options.argv, *given.get("env", {}).values()) for word in re.split(r"[\s=,]", text)}
    for key, value in given.items():
        if key not in KNOBS or key in _ALWAYS_MATTER or KNOBS[key].is_off(value) or (key, value) == ("micro_batch", 1):
            continue
        only_labels = KNOBS[key].role == "work" and key in FIRST_KNOBS  # such as the batch that a script always runs
        reaches = options.placeholders & {key, *_CARRIERS.get(key, ())} or format_value(value) in written
        if not (only_labels or reaches) and KNOBS[key].serves(given.get("workload", "train")):
            raise Malformed(
                f"{key}={format_value(value)} does not reach the script, so the result would record what may not "
                f"have run. Put {{{key}}} in engine.argv, or give engine.runs_arch=true if the script runs it anyway."
            )


def _reaching(point: SweepPoint, key: str, swept: Sequence[str]) -> str:
    """What reaches the script or changes its run, as far as `key` can be in it."""
    placeholders = ScriptOptions.of(point.spec).placeholders
    carriers = {name for name in placeholders if name in _CARRIERS.get(key, ()) or name.startswith(f"{key}.")}
    values = placeholder_values(point.spec) if carriers else {}
    direct = [point.given.get(name) for name in swept if name in _ALWAYS_MATTER or name in placeholders]
    return json.dumps([direct, [values[name] for name in sorted(carriers)]], default=str)
