"""Predictions and plans do not move by accident. After a change that is meant to move them, run `make snapshot`."""

import contextlib
import io
import json
import tempfile
from pathlib import Path

import pytest

from runner import api
from runner.cli.main import dispatch

ESTIMATES, PLANS = (Path(__file__).with_name(f"{name}.jsonl") for name in ("estimates", "plans"))


def estimate(overrides):
    return api.estimate(*overrides.split())


def top_of_plan(overrides):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        dispatch(["plan", *overrides.split(), f"out={folder}"])
        plan = json.loads(Path(folder, "plan.json").read_text())
    keep = ("layout", "predicted", "overrides", "headroom_share", "gpu_hours")
    return [{key: one[key] for key in keep if key in one} for one in plan.get("best") or plan["placements"]]


def leaves(value, path=""):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, f"{path}/{key}")
    else:
        yield path, value


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_holds(now, pinned):
    """A figure may be added. None may move or go."""
    now, pinned = dict(leaves(now)), dict(leaves(pinned))
    near = {path: pytest.approx(value, rel=1e-7) if type(value) is float else value for path, value in pinned.items()}
    assert {path: now.get(path) for path in pinned} == near


@pytest.mark.parametrize(("overrides", "pinned"), read(ESTIMATES), ids=range(len(read(ESTIMATES))))
def test_an_estimate_has_not_moved(overrides, pinned):
    assert_holds(estimate(overrides), pinned)


@pytest.mark.parametrize(("overrides", "pinned"), read(PLANS), ids=range(len(read(PLANS))))
def test_the_top_of_a_plan_has_not_moved(overrides, pinned):
    assert_holds(top_of_plan(overrides), pinned)


def rounded(value):
    return json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.10g}"))


if __name__ == "__main__":
    for path, answer in ((ESTIMATES, estimate), (PLANS, top_of_plan)):
        path.write_text("".join(json.dumps([asked, rounded(answer(asked))]) + "\n" for asked, _ in read(path)))
