"""Real profiled runs on the CPU, each with one fault that the test has planted."""

import gzip
import json

import pytest

from runner.calibration.observations import of_result
from runner.core.store import read_result
from runner.estimate.residuals import fitted_names

pytestmark = pytest.mark.engine

PLANTED = """
import os, sys, time

def delayed(owner, name, seconds):
    plain = getattr(owner, name)
    def call(*args, **named):
        time.sleep(seconds)
        return plain(*args, **named)
    setattr(owner, name, call)

if sys.orig_argv[-1].endswith(".worker"):
    import torch
    fault = os.environ["FAULT"]
    if fault == "loader":
        delayed(torch.utils.data._utils.fetch._MapDatasetFetcher, "fetch", 0.5)
    elif fault == "rank" and os.environ["RANK"] == "1":
        delayed(torch.nn.functional, "embedding", 0.8)
    elif fault == "collective":
        delayed(torch.distributed.ProcessGroup, "allreduce", 0.04)
"""
RUN = ("engine.profile=true", "device=cpu", "iters=3", "warmup=1")


def explained(meshrunner, *overrides, fault=None):
    (meshrunner.folder / "sitecustomize.py").write_text(PLANTED)
    planted = [f"env.PYTHONPATH={meshrunner.folder}", f"env.FAULT={fault}"] * bool(fault)
    ran = meshrunner(*RUN, *overrides, *planted)
    result = ran.result
    assert (result["status"], result["method"]["timed_steps"]) == ("ok", 3), ran.text
    assert sum(result["breakdown_s"].values()) == pytest.approx(result["metrics"]["profiled_step_s"], rel=0.05)
    for name in result["method"]["traces"]:
        assert json.loads(gzip.decompress((ran.out / name).read_bytes()))["traceEvents"]
    told = meshrunner("explain", ran.out)
    assert told.code == 0, told.text
    return ran, json.loads((told.out / "explain.json").read_text()) | {"text": told.text}


def test_a_slow_data_loader(meshrunner):
    ran, found = explained(meshrunner, "engine=megatron", "pp=2", "global_batch=2", "micro_batch=1", fault="loader")
    assert found["causes"][0]["kind"] == "data", found["text"]
    assert ran.result["metrics"]["data_wait_s"] == pytest.approx(1.0, rel=0.25)
    assert ran.result["method"]["traces"] == ["trace/rank0.json.gz", "trace/rank1.json.gz"]


def test_a_slow_rank(meshrunner):
    ran, found = explained(meshrunner, "arch=llama", "sp=2", "zero=1", fault="rank")
    assert (found["causes"][0]["kind"], found["causes"][0]["rank"]) == ("slow_rank", 1), found["text"]
    assert {"sp", "dp", "compute", "optimizer"} <= ran.result["breakdown_s"].keys()


def test_needless_recompute(meshrunner):
    """On one thread, since two that share a busy core are slow enough to be a cause of their own."""
    one_core = ("env.OMP_NUM_THREADS=1", "hardware.peak_tflops.fp32=0.1")
    _, found = explained(meshrunner, "arch=llama", "recompute=full", "seq_len=1024", *one_core)
    assert found["causes"][0]["kind"] == "change", found["text"]
    assert found["changes"][0]["overrides"] == ["recompute=none"]


def test_a_throttled_collective(meshrunner):
    ran, found = explained(meshrunner, "engine=megatron", "tp=2", fault="collective")
    assert (found["causes"][0]["kind"], found["causes"][0]["part"]) == ("part", "tp"), found["text"]
    assert "The part that differs most is tensor-parallel communication" in found["text"]
    assert "communication_s" in fitted_names(of_result(read_result(ran.out)).run)
    assert meshrunner("report", ran.out).code == 0
    assert "The part that differs most is tensor-parallel communication" in (ran.out / "report.html").read_text()
