"""Meshrunner as users install it: from a wheel and from a git URL, into a new environment outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import ROOT

pytestmark = pytest.mark.network

# `make installs` names an interpreter of each supported version.
PYTHONS = os.environ.get("INSTALL_PYTHONS", sys.executable).split()


def call(*words, cwd=None):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    ran = subprocess.run(list(map(str, words)), cwd=cwd, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, as a repository of its own."""
    copy = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "all"],
    ):
        call("git", *words, cwd=copy)
    return copy


@pytest.mark.parametrize("python", PYTHONS, ids=lambda python: Path(python).name)
def test_the_main_job_a_sweep_a_plan_and_a_plugin_work(repository, tmp_path, python):
    call(python, "-m", "venv", tmp_path / "env")
    pip, meshrunner = tmp_path / "env/bin/pip", tmp_path / "env/bin/meshrunner"
    call(pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
    call(pip, "install", "--no-compile", *tmp_path.glob("*.whl"), repository / "examples/matmul_engine")
    assert "torch" not in call(pip, "freeze")

    def result(*words):
        out = tmp_path / f"out {len(list(tmp_path.glob('out *')))}"
        call(meshrunner, *words, f"out={out}", cwd=tmp_path)
        return out

    assert "needs torch, deepspeed" in call(meshrunner, "doctor", cwd=tmp_path)
    # The worker borrows the checkout's interpreter, and runs the installed package's code in it.
    main_job = result("arch=qwen2vl", "sp=2", "iters=2", "warmup=0", f"engine.python={sys.executable}")
    assert json.loads((main_job / "result.json").read_text())["metrics"]["loss"] > 0
    sweep = result("-m", "engine=matmul", "arch=llama", "device=cpu", "engine.products=1,2", "iters=3")
    assert (sweep / "results.csv").read_text().count(",ok,") == 2

    call(pip, "install", "--no-deps", "--force-reinstall", f"git+file://{repository}")
    plan = result("plan", "arch=llama3-8b", "hardware=h100-80gb", "gpus=8")
    assert "Plotly" in (plan / "report.html").read_text()
    explained = result("explain", repository / "examples/pretrain_llama3_8b.sh", "hardware=h100-80gb")
    assert json.loads((explained / "explain.json").read_text())["changes"]
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    estimate = result("engine=estimator", "arch=hf", "arch.source=config.json", "hardware=h100-80gb")
    assert json.loads((estimate / "result.json").read_text())["model"]["parameters"] == 6_738_415_616  # Llama 2 7B
