"""Specs for the estimator's tests, resolved as the command line would."""

from functools import cache

import yaml

from runner.core.hardware import load_preset
from runner.core.paths import CONF
from runner.resolve.spec import resolve


@cache
def _arch(name):
    return yaml.safe_load((CONF / "arch" / f"{name}.yaml").read_text())


@cache
def _hardware(name):
    return load_preset(name).model_dump()


def spec_of(arch, hardware="h100-80gb", *, engine=None, changed=None, **keys):
    """`changed` has hardware figures that replace the preset's."""
    groups = {"arch": _arch(arch) if isinstance(arch, str) else arch, "engine": {"name": "estimator"} | (engine or {})}
    return resolve(groups | {"hardware": _hardware(hardware) | (changed or {})} | keys)
