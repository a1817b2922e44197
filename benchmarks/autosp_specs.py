"""The runs that the AutoSP benchmarks measure, resolved as the command line would."""

from typing import Any

import yaml

from runner.core.paths import CHECKOUT
from runner.core.spec import RunSpec
from runner.resolve.spec import resolve


def spec_of(arch: str, options: dict[str, Any], **keys: Any) -> RunSpec:
    preset = yaml.safe_load((CHECKOUT / "conf" / "arch" / f"{arch}.yaml").read_text())
    return resolve({"arch": preset, "engine": {"name": "autosp", **options}, "device": "cpu", **keys})
