"""Calibrations of release 0.1.0 keep their meaning.

In format-1/, that release's `calibrate` made each NAME.json from NAME.csv, and its `predict` gave the `predicted_`
columns under it. The CPU's runs were measured. The others are made up: a cost model's times for a cluster that is 1.4
or 0.85 times as slow, or has an eighth of the network, a quarter of the PCIe or half of the host's speed, with 1.5%
noise.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from runner.cli.compose import one_request
from runner.core.errors import BadInput
from runner.estimate import constants, format_1
from runner.estimate.constants import FORMAT, Calibration, definitions, from_stored, load_calibration, priors, shipped
from runner.resolve.freeze import Cluster
from runner.tables.predict import predict_rows
from runner.tables.runs import read_runs
from runner.tuning.space import TuningSpace, new_tuning

MADE = Path(__file__).with_name("format-1")
NAMES = sorted(path.stem for path in MADE.glob("*.json"))


def stored(name):
    return json.loads((MADE / f"{name}.json").read_text())


def errors(name, calibration=None, metric=None):
    """log(predicted / measured). With no calibration, as that release predicted."""
    rows = read_runs(MADE / f"{name}.csv").rows
    metric = metric or ("latency_s" if "latency_s" in rows[0] else "step_time_s")
    pairs = zip(rows, predict_rows(rows, calibration) if calibration else rows, strict=True)
    return np.log([float(cells[f"predicted_{metric}"]) / float(row[metric]) for row, cells in pairs])


@pytest.mark.parametrize("name", NAMES)
def test_it_still_predicts_the_times_that_it_was_fitted_to(name):
    then, now, bare = (abs(errors(name, each)).mean() for each in (None, from_stored(stored(name), name), shipped()))
    # Over PCIe a pair is now faster than a larger group, as NVIDIA's timings show, and no one factor can undo that.
    assert now < then + (0.13 if name == "slow-pcie" else 0.07)
    assert now < 0.6 * bare


@pytest.mark.parametrize("name", [name for name in NAMES if "peak_memory_gib" in (MADE / f"{name}.csv").read_text()])
def test_it_still_predicts_their_memory(name):
    then, now = (abs(errors(name, each, "peak_memory_gib")).mean() for each in (None, from_stored(stored(name), name)))
    assert now < then + 0.04


@pytest.mark.parametrize("name", NAMES)
def test_a_refit_of_the_shipped_constants_leaves_those_predictions(name, monkeypatch):
    before = errors(name, from_stored(stored(name), name))
    refitted = Calibration(constants=priors().constants, interval_scale=shipped().interval_scale)
    monkeypatch.setattr(constants, "shipped", lambda: refitted)
    assert errors(name, from_stored(stored(name), name)) == pytest.approx(before, abs=0.02)


def test_what_its_runs_did_not_speak_of_is_as_shipped():
    release = format_1.release()
    untouched = from_stored({"format": 1, "constants": release.constants, "interval_scale": release.interval_scale}, "")
    assert (untouched.constants, untouched.interval_scale) == (shipped().constants, shipped().interval_scale)
    trained = from_stored(stored("slower"), "")
    for name in ("persistent_step_s", "exposed_scheduler_share", "cache_speed", "pcie_speed"):
        assert trained.constants[name] == shipped().constants[name]
    wider = from_stored({"format": 1, "constants": {}, "interval_scale": {"train": 2 * 1.206}}, "")
    assert wider.interval_scale["train"] == pytest.approx(2 * shipped().interval_scale["train"])


def test_every_heir_is_a_constant_and_every_old_constant_is_accounted_for():
    heirs = format_1.release().heirs
    assert {heir.name for heir in heirs} <= definitions().keys()
    dropped = format_1.release().constants.keys() - {name for heir in heirs for name in heir.powers}
    assert dropped == {"pipeline_sync_s", "slow_replay_gap_s", "held_gathers"}  # docs/methods/calibrate.md names them


def test_it_is_migrated_once(tmp_path):
    migrated = load_calibration(MADE / "vllm.json")
    migrated.write(path := tmp_path / "again.json")
    assert json.loads(path.read_text())["format"] == FORMAT and load_calibration(path) == migrated


def test_a_stored_tuning_run_resumes_from_its_migrated_calibration():
    request, _ = one_request(["engine=autosp", "arch=llama", "device=cpu", "gpus=1"], "tune")
    tuning = new_tuning(request, cluster := Cluster.of([request])).model_copy(
        update={"constants": stored("slower") | {"hardware": []}}
    )
    assert TuningSpace.of(tuning, cluster).base.constants == load_calibration(MADE / "slower.json").constants


@pytest.mark.parametrize(
    ("content", "told"),
    [
        ({"format": 1, "constants": {"link_speed": 0.5}}, "link_speed, which is not a constant of format 1"),
        ({"format": 2, "constants": {"link_efficiency": 0.5}}, "link_efficiency, which is not a constant of format 2"),
        ({"format": 1, "constants": {"memory_efficiency": 1e300}}, "amounts to memory_speed="),
        ({"format": 1, "constants": {"slowdown": -1}}, "is not a calibration"),
        ({"format": 0, "constants": {}}, "is not a calibration"),
    ],
)
def test_a_damaged_one_is_refused(content, told):
    with pytest.raises(BadInput, match=told):
        from_stored(content, "ours.json")
