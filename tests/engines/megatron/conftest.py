import pytest
import yaml

from runner.core.paths import CONF
from runner.engines.megatron import libraries
from runner.resolve.spec import resolve


@pytest.fixture
def spec_of():
    """Resolves a run of a preset; `shape` and `options` are the keys under `arch.` and `engine.`."""

    def resolved(arch, shape=None, options=None, device="cpu", **keys):
        preset = yaml.safe_load((CONF / "arch" / f"{arch}.yaml").read_text()) | (shape or {})
        values = {"arch": preset, "engine": {"name": "megatron", **(options or {})}, "device": device, **keys}
        return resolve(values, ["arch"])

    return resolved


@pytest.fixture
def plain_gpu_torch(monkeypatch):
    """This interpreter, which has neither Transformer Engine nor Apex, passes for one whose torch can use a GPU."""
    monkeypatch.setattr(libraries, "_can_use_a_gpu", lambda python: True)


@pytest.fixture
def deepspeed(tmp_path):
    """The options for a folder that has the marks of a Megatron-DeepSpeed checkout."""
    (tmp_path / "megatron").mkdir()
    (tmp_path / "megatron" / "arguments.py").write_text("import deepspeed")
    (tmp_path / "pretrain_gpt.py").touch()
    return {"code_base": str(tmp_path)}
