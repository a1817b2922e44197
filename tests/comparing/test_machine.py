"""A run's evidence of its machine tells drift from change."""

import random
import re
import shlex
import sys

import pytest
from made_results import made, stored

from runner.comparing.comparison import compare
from runner.comparing.nodes import check_nodes

STEPS = 20


def run(step_s=1.0, machine=1.0, crowded=0.0, reference="host", **settings):
    """On a machine that is so many times slower, where other programs take `crowded` seconds of each step."""
    chance = random.Random(repr((step_s, machine, crowded)))
    result = made(steps=[step_s * machine * chance.gauss(1, 0.005) + crowded for _ in range(STEPS)], **settings)
    reference_s = [0.004 * machine * chance.gauss(1, 0.005) for _ in range(STEPS)]
    evidence = {"reference": reference, "reference_s": reference_s, "crowded_s": [crowded] * STEPS, "busy_share": 1.0}
    return result.model_copy(update={"method": {"machine": evidence}})


def verdict(base, new):
    return compare([base], [new]).series[0].rows[0].verdict


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ({"machine": 1.25}, "same"),
        ({"step_s": 1.2}, "worse"),
        ({"step_s": 1.2, "machine": 0.83}, "worse"),
        ({"step_s": 1.2, "machine": 1.2}, "worse"),
        ({"crowded": 0.5}, "unclear"),
        ({"step_s": 3.0, "crowded": 0.5}, "worse"),
        ({"step_s": 1.2, "machine": 1.2, "reference": "another"}, "worse"),
    ],
)
def test_drift_is_divided_out_and_hides_no_slowdown(new, expected):
    assert verdict(run(), run(**new)) == expected


def test_a_gpus_reference_may_share_a_slowdown_so_it_only_makes_a_point_unclear():
    base, new = run(), run(machine=1.2)
    for result in (base, new):
        del result.method["machine"]["crowded_s"]
    assert verdict(base, new) == "unclear"


def test_a_crowded_node_is_not_called_slow_and_a_slow_one_is():
    nodes = {"a": {}, "b": {}, "c": {}, "d": {}, "crowded": {"crowded": 0.4}, "slow": {"machine": 1.3}}
    (peers,) = check_nodes([run(**state, launcher__nodelist=name) for name, state in nodes.items()]).peers
    assert {node.name: node.verdict for node in peers.nodes[:2]} == {"crowded": "unclear", "slow": "worse"}


def test_an_unclear_point_passes_and_gets_the_command_that_settles_it(in_process, tmp_path):
    stored(tmp_path / "a", [run()])
    stored(tmp_path / "b", [run(crowded=0.5)])
    code, text = in_process("compare", "a", "b", "--threshold", "10%")
    assert (code, "unclear" in text, "compare a b --threshold 10% --interleave 5" in text) == (0, True, True)


@pytest.mark.engine
def test_two_working_folders_are_one_point_and_interleaving_settles_it(meshrunner):
    outs = []
    for side, step_s in (("old", 0.1), ("new", 0.12)):
        (folder := meshrunner.folder / side).mkdir()
        (folder / "step.py").write_text(f"for _ in range(8): print('step', {step_s})")
        argv = shlex.join([sys.executable, "step.py"])
        patterns = "engine.patterns.step_time_s='step ([0-9.]+)'"
        ran = meshrunner("engine=command", "engine.per=node", f"engine.argv={argv}", patterns, f"engine.cwd={folder}")
        assert ran.result["method"]["machine"]["reference_s"], ran.text
        outs.append(ran.out)
    (meshrunner.folder / "new" / "step.py").write_text("for _ in range(8): print('step', 0.3)")
    assert "unclear" in meshrunner("compare", *outs, "--noise", "10%").text
    settled = meshrunner("compare", *outs, "--noise", "10%", "--interleave", "2", "--out", "turns")
    assert (settled.code, bool(re.search(r"100 ms +300 ms", settled.text))) == (1, True), settled.text
    made_in_turn = sorted(meshrunner.folder.glob("turns/*/*/0/result.json"), key=lambda path: path.stat().st_mtime)
    assert [path.parts[-4] for path in made_in_turn] == ["base", "new", "new", "base"]
