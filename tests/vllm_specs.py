"""Specs for engine=vllm, and scripts that put questions to the real vLLM."""

import json
import os
import subprocess

import yaml
from commands import ROOT

from runner.core.hf import read_model, to_config
from runner.engines.base import default_interpreter
from runner.engines.vllm.adapter import Vllm
from runner.resolve.spec import resolve

BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def preset(name, quantised=None, **edits):
    """With `quantised`, as if it were read from a checkpoint that has this quantization_config."""
    arch = yaml.safe_load((ROOT / f"conf/arch/{name}.yaml").read_text()) | edits
    if quantised:
        arch["hf_config"] = to_config(read_model(arch)) | {"quantization_config": quantised}
    return arch


def spec(arch="llama", engine=None, args=None, make=resolve, **keys):
    engine = {"name": "vllm", "args": args or {}, **(engine or {})}
    return make({"arch": preset(arch) if isinstance(arch, str) else arch, "engine": engine, "device": "cuda"} | keys)


def ask_vllm(script, specs):
    """Runs a script of tests/engines/vllm in vLLM's interpreter, on the job of each named spec."""
    jobs = {name: Vllm().command(one, ROOT).job for name, one in specs.items()}
    env = os.environ | Vllm().command(spec(device="cpu"), ROOT).env | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    env |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "DO_NOT_TRACK": "1"}
    asked = [default_interpreter("vllm"), str(ROOT / "tests/engines/vllm" / script)]
    done = subprocess.run(asked, input=json.dumps(jobs), capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])
