"""When the publisher may work beside a running sweep, and what becomes of one that is stuck."""

import math
import time

import pytest
from made_results import made

from runner.core.point import Point
from runner.core.sweep import Sweep
from runner.launch.base import Activity
from runner.tracking import process
from runner.tracking.options import Tracking


def tracked_sweep(folder, device):
    sweep = Sweep.create(folder, [Point(overrides=[], spec=made(device=device, seed=n).spec) for n in range(2)])
    Tracking(name="wandb").remember(folder)
    return sweep


@pytest.mark.parametrize(("device", "expected_s"), [("cpu", [3, 3]), ("cuda", [math.inf] * 2)])
def test_beside_cpu_runs_it_works_only_while_an_engine_loads(tmp_path, monkeypatch, device, expected_s):
    leaves, sweep = [], tracked_sweep(tmp_path, device)
    monkeypatch.setattr(process._Follower, "_give_leave", lambda _, __, until: leaves.append(until - time.monotonic()))
    first, second = {0: Activity("running"), 1: Activity("queued")}, {1: Activity("running")}
    with process.tracked(sweep, lambda *_: None) as observe:
        for active in (first, first, first, second, second):
            observe(sweep, active)
    assert leaves == pytest.approx(expected_s, abs=0.5)


def test_a_publisher_that_is_stuck_holds_nothing_up(tmp_path, monkeypatch):
    (tmp_path / "wandb.py").write_text("import time\ntime.sleep(3600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(process, "FAREWELL_S", 0.1)
    sweep, seen = tracked_sweep(tmp_path / "out", "cuda"), []
    with process.tracked(sweep, lambda *_: seen.append(None)) as observe:
        for turn in range(20_000):  # more than its pipe holds
            observe(sweep, {turn % 2: Activity("queued")})
    assert len(seen) == 20_000


def test_a_project_that_wandb_would_refuse_stops_no_sweep(meshrunner):
    job = ("-m", "engine=estimator", "arch=llama3-8b", "hardware=h100-80gb", "gpus=8", "zero=2,3")
    ran = meshrunner(*job, env={"WANDB_PROJECT": "team/project", "WANDB_MODE": "offline"})
    assert (ran.code, len(ran.rows)) == (0, 2)
    assert "Nothing was published to W&B" in ran.text
