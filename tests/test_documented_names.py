"""Every name that the user docs have shown can be imported from where they say, and called as they say."""

import importlib
import json
import os
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import pytest
from commands import ROOT

from runner import api

JOB = {"arch": "llama3-8b", "hardware": "h100-80gb", "gpus": 8}
NAMES = {
    "runner.api": "estimate run sweep plan load spec search_space BadInput",
    "runner.core.errors": "BadInput",
    "runner.core.layout": "only",
    "runner.core.record": "Count",
    "runner.core.result": "Measurement",
    "runner.core.spec": "RunSpec",
    "runner.engines.base": "Command Engine EngineOptions Resources interpreter",
    "runner.engines.collect": "collect_steps",
    "runner.engines.worker_protocol": "Worker run_worker",
    "runner.engines.worker_timing": "WallClock time_steps",
    "runner.launch.base": "Launcher",
}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("module", NAMES)
def test_the_names_are_where_the_docs_say(module):
    assert set(NAMES[module].split()) <= set(dir(importlib.import_module(module)))


def test_the_calls_of_the_api():
    step_time_s = api.estimate(zero=3, **JOB)["step_time_s"]
    result = api.run("engine=estimator", zero=3, **JOB)
    frame = api.sweep(engine="estimator", zero=[3, 1], out="runs/llama", **JOB)
    assert result.predicted["step_time_s"] == step_time_s == frame["predicted_step_time_s"][0]
    assert frame.equals(api.load("runs/llama"))


def test_the_cost_model_over_arrays_and_for_one_spec():
    from runner.estimate.cost import estimate
    from runner.estimate.layouts import Layouts
    from runner.estimate.predict import predict
    from runner.estimate.setting import Setting

    job = JOB | {"gpus": 64, "global_batch": 64, "micro_batch": 1, "zero": 1}
    spec = api.spec(engine="estimator", tp=2, **job)
    found = estimate(Setting.of(spec), Layouts.of(spec, tp=np.array([2, 4, 8]), dp=np.array([32, 16, 8])))
    each = [api.estimate(tp=tp, **job)["step_time_s"] for tp in (2, 4, 8)]
    assert found.time_s[found.fits] == pytest.approx(each)
    assert predict(spec)["step_time_s"] == each[0]


def test_a_fit_moves_the_constants_towards_slower_runs():
    from runner.estimate.constants import shipped
    from runner.estimate.fit import fit
    from runner.estimate.predict import predict
    from runner.tables.runs import read_runs, run_of

    frame = api.sweep(engine="estimator", tp=[1, 2, 4], zero=3, **JOB)
    frame.assign(status="ok", step_time_s=1.3 * frame["predicted_step_time_s"]).to_csv("runs.csv", index=False)
    fitted = fit([run_of(row) for row in read_runs(Path("runs.csv")).rows], shipped())
    Path("ours.json").write_text(json.dumps({"format": fitted.format, "constants": dict(fitted.constants)}))
    spec = api.spec(engine="estimator", zero=3, calibration="ours.json", **JOB)
    assert predict(spec)["step_time_s"] > 1.05 * frame["predicted_step_time_s"][0]


def test_a_search_and_the_record_of_a_plan():
    from runner.planning.plan import Plan
    from runner.planning.search import search

    frame = api.plan(**JOB)
    plan = Plan.model_validate_json((frame.attrs["folder"] / "plan.json").read_text())
    assert plan.best[0].layout["tp"] == frame.iloc[0]["tp"]
    ranked = search(api.search_space(**JOB)).ranked
    assert ranked.estimate.time_s[0] == pytest.approx(frame.iloc[0]["predicted_step_time_s"])


@pytest.mark.engine
def test_a_traced_step():
    from runner.engines.autosp.ulysses import job
    from runner.engines.autosp.worker_trace import trace

    short, long = (trace(job(api.spec(arch="llama", seq_len=tokens))).activation_bytes for tokens in (64, 256))
    assert 0 < short < long


@pytest.mark.engine
def test_the_example_engine_runs_under_the_supervisor(tmp_path):
    """It is found through the documented entry point group, and uses every name that it imports."""
    (tmp_path / "matmul-1.dist-info").mkdir()
    (tmp_path / "matmul-1.dist-info" / "METADATA").write_text("Name: matmul\nVersion: 1\n")
    points = "[meshrunner.engines]\nmatmul = meshrunner_matmul.adapter:Matmul\n"
    (tmp_path / "matmul-1.dist-info" / "entry_points.txt").write_text(points)
    env = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT / 'examples' / 'matmul_engine'}"}
    frozen = ["runner", "engine=matmul", "arch=llama", "device=cpu", "iters=2", "dry_run=true", "out=run"]
    for argv in (frozen, ["runner.launch.supervisor", str(tmp_path / "run")]):
        subprocess.run([sys.executable, "-m", *argv], env=env, check=True, timeout=120)
    assert json.loads(Path("run/result.json").read_text())["status"] == "ok"


def test_our_launchers_are_registered_as_a_third_partys_would_be():
    from runner.launch.base import Launcher

    launchers = {point.name: point.load() for point in entry_points(group="meshrunner.launchers")}
    for name in ("local", "slurm", "ssh"):
        assert issubclass(launchers[name], Launcher)
    assert {"start", "poll", "pause", "cancel"} <= vars(Launcher).keys()


def test_the_module_that_queued_batch_scripts_name():
    """Scripts that an earlier release wrote may still wait in a queue."""
    assert "-m runner.launch.slurm.job" in (ROOT / "tests" / "launch" / "slurm" / "two_nodes.sbatch").read_text()
    assert callable(importlib.import_module("runner.launch.slurm.job").main)


@pytest.mark.parametrize("name", ["estimate/data/frameworks.toml", "core/model.py", "core/hf/decoders.py"])
def test_a_linked_file_exists(name):
    assert (ROOT / "runner" / name).is_file()
