"""What users stored opens, whole. tests/stored has a sample of each format, and no sample may ever be edited."""

import json
import shutil
from pathlib import Path

import pytest

from runner.core.point import read_point
from runner.core.store import read_result
from runner.core.sweep import Sweep
from runner.estimate.constants import load_calibration
from runner.estimate.measured.store import _batch
from runner.explaining.explanation import Explanation
from runner.launch.slurm.arrays import read_array
from runner.launch.slurm.backlog import read_backlog
from runner.rlhf.planning.plan import read_any_plan
from runner.tracking.options import remembered
from runner.tuning.record import read_tuning

STORED = Path(__file__).with_name("stored")
READERS = {
    "**/result.json": lambda path: read_result(path.parent),
    "**/point.json": lambda path: read_point(path.parent),
    "**/plan.json": lambda path: read_any_plan(path.parent),
    "**/tune.json": lambda path: read_tuning(path.parent),
    "**/explain.json": lambda path: Explanation.model_validate_json(path.read_text()),
    "**/tracking.json": lambda path: remembered(path.parent),
    "**/calibration.json": lambda path: load_calibration(str(path)),
    "**/slurm/*.json": read_array,
    "**/backlog.json": lambda path: read_backlog(Sweep(path.parent, "", [], single=False)),
    "*/profiles/**/*.json": lambda path: _batch(path.parent, int(path.stem)),
}
SAMPLES = {str(path.relative_to(STORED)): read for pattern, read in READERS.items() for path in STORED.glob(pattern)}


def holds(opened, stored):
    if isinstance(stored, dict):
        return all(key == "format" or holds(opened[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return all(holds(*pair) for pair in zip(opened, stored, strict=True))
    return opened == stored


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_opens_whole(name):
    opened = SAMPLES[name](STORED / name).model_dump(mode="json")
    stored = json.loads((STORED / name).read_text())
    if name.startswith("format-1") and name.endswith("calibration.json"):  # see tests/calibration/test_format_1.py
        del stored["constants"], stored["interval_scale"]
    assert holds(opened, stored)


@pytest.mark.parametrize("path", sorted(STORED.glob("**/sweep.json")), ids=lambda path: str(path.relative_to(STORED)))
def test_a_frozen_point_is_still_a_valid_spec(path):
    points = Sweep.open(path.parent).points
    assert holds([point.model_dump(mode="json") for point in points], json.loads(path.read_text())["points"])
    assert holds(points[0].run_spec().model_dump(mode="json"), points[0].spec)


def test_no_sample_is_left_unread():
    assert {str(path.relative_to(STORED)) for path in STORED.glob("**/*.json") if path.name != "sweep.json"} == set(
        SAMPLES
    )


@pytest.mark.parametrize(
    "words", ["status sweep", "status tune", "report sweep", "report plan", "report rlhf", "compare sweep sweep"]
)
@pytest.mark.parametrize("version", sorted(path.parent for path in STORED.glob("*/sweep")), ids=lambda path: path.name)
def test_the_verbs_take_it(in_process, tmp_path, version, words):
    shutil.copytree(version, tmp_path, dirs_exist_ok=True)
    code, text = in_process(*words.split())
    assert code == 0, text
