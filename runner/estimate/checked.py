"""What the estimator has been checked on, and how far a job lies from that. `make refit` writes data/checked.json."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from runner.core.errors import either
from runner.core.spec import DEGREES, RunSpec
from runner.core.workloads import WORKLOADS
from runner.estimate.framework_entries import UNKNOWN, entry_for, lineage
from runner.estimate.layouts import Layouts
from runner.estimate.values import Values, any_, log, maximum, where

if TYPE_CHECKING:
    from runner.estimate.setting import Setting

CHECKED = Path(__file__).parent / "data" / "checked.json"
MODEL_KINDS = ("dense", "experts")
_SPLITS = [*(key for key in DEGREES if key != "dp"), "ep"]


class Checked(NamedTuple):
    """Of the published runs that have a time. `choices` and `largest` are by a workload's `calibrated_as`."""

    sigmas: Mapping[str, float]
    """Of the causes in data/uncertainty.toml, from the errors with each source left out."""
    choices: Mapping[str, Sequence[str]]
    """As overrides, such as `hardware=h200`."""
    largest: Mapping[str, Mapping[str, Mapping[str, float]]]
    """Of each of `sizes`, for each of MODEL_KINDS."""


@dataclass(frozen=True)
class Unchecked:
    """Those of a job's choices that no published run had."""

    overrides: tuple[str, ...] = ()

    @property
    def count(self) -> int:
        return len(self.overrides)


@cache
def checked() -> Checked:
    return Checked(**json.loads(CHECKED.read_text(encoding="utf-8")))


def choices(spec: RunSpec, framework: str | None) -> Iterator[list[str]]:
    """Each of a job's choices, followed by any others whose runs would speak for it too."""
    assert spec.hardware
    yield from ([f"workload={spec.workload}"], [f"hardware={spec.hardware.name}"], [f"precision={spec.precision}"])
    if (entry := entry_for(framework)).name != UNKNOWN:  # that is a cause of error by itself
        yield [f"engine.framework={alike.name}" for alike in reversed(lineage(entry))]


def unchecked(spec: RunSpec, framework: str | None) -> Unchecked:
    known = checked().choices[WORKLOADS[spec.workload].calibrated_as]
    return Unchecked(tuple(alike[0] for alike in choices(spec, framework) if not any(one in known for one in alike)))


def sizes(workload: str, layouts: Layouts) -> dict[str, Values]:
    lengths: Sequence[str] = ("seq_len",)
    gpus = layouts.gpus
    if WORKLOADS[workload].has("decoding"):  # replicas that share nothing add no doubt
        lengths, gpus = ("input_len", "output_len"), maximum(layouts.tp, layouts.ep) * layouts.pp
    return {"gpus": gpus} | {key: getattr(layouts, key) for key in (*_SPLITS, *lengths)}


def doublings(setting: "Setting", layouts: Layouts) -> Values:
    """By which the size that is furthest out lies past the largest of the runs."""
    factors = [size / most for _, size, most in _larger(setting, layouts)]
    return log(reduce(maximum, factors, 1.0)) / math.log(2) if factors else 0.0


def beyond_checks(setting: "Setting", layout: Layouts) -> str | None:
    """One sentence on what no published run had, for one layout."""
    kind = " with experts" * bool(setting.shape.experts)
    past = [f"{key}={size:.0f} (those{kind} reach {most:.0f})" for key, size, most in _larger(setting, layout)]
    named = [*setting.unchecked.overrides, *past, *["this model's kind of layer"] * bool(setting.shape.unchecked)]
    return f"The interval is wider, since no published run checks {either(named)}." if named else None


def _larger(setting: "Setting", layouts: Layouts) -> Iterator[tuple[str, Values, Values]]:
    """Each size that passes the runs' largest in any layout, with that largest."""
    by_kind = checked().largest[WORKLOADS[setting.workload].calibrated_as]
    dense, experts = (by_kind[kind] for kind in MODEL_KINDS)
    for key, size in sizes(setting.workload, layouts).items():
        if any_(size > (most := where(setting.shape.experts > 0, experts[key], dense[key]))):
            yield key, size, most
