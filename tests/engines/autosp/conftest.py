import pytest
import yaml

from runner.core.paths import CONF
from runner.resolve.spec import resolve


@pytest.fixture
def spec_of():
    """Resolves a run of a preset; `shape` and `options` are the keys under `arch.` and `engine.`."""

    def resolved(arch, shape=None, options=None, **keys):
        preset = yaml.safe_load((CONF / "arch" / f"{arch}.yaml").read_text()) | (shape or {})
        engine = yaml.safe_load((CONF / "engine" / "autosp.yaml").read_text()) | (options or {})
        typed = [f"arch.{key}" for key in shape or {}]
        return resolve({"arch": preset, "engine": engine, "device": "cpu", **keys}, typed)

    return resolved
