"""What a config file says of the sweep, or of the whole command, is acted on or refused."""

import json
from pathlib import Path

import pytest

from runner import api

ESTIMATE = ["--config-dir", "conf", "engine=estimator", "arch=llama", "hardware=h100-80gb", "out=out"]
FILES = {
    "a": "seed: 1\nhydra: {mode: MULTIRUN, sweeper: {params: {tp: '1,2'}}}",
    "b": "seed: 2\nhydra:\n  sweeper:\n    params:\n      seq_len: 1k,2k\n      precision: float16",
    "plain": "seed: 3",
    "both": "hydra: {sweeper: {params: {+experiment@_global_: 'a,plain', seq_len: 64}}}",
    "repeats": "repeats: 3",
    "dry": "dry_run: true",
    "pruned": "prune: false",
    "folder": "out: elsewhere",
    "listed": "points: p.yaml",
    "tracked": "defaults: [{override /tracking: wandb}]",
    "launched": "defaults: [{override /hydra/launcher: basic}]",
    "hidden": "hydra: {sweeper: {params: {dry_run: true}}}",
}


@pytest.fixture(autouse=True)
def files(tmp_path):
    for name, text in FILES.items():
        path = tmp_path / "conf" / ("study" if name == "both" else "experiment") / f"{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# @package _global_\n{text}\n")
    (tmp_path / "p.yaml").write_text("- {+experiment: a, tp: 4}\n- {+experiment: b}\n")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("-m +experiment=a,b,plain", [(1, 1, 256), (1, 2, 256), (2, 1, 1024), (2, 1, 2048), (3, 1, 256)]),
        ("-m +experiment=a,b tp=4", [(1, 4, 256), (2, 4, 1024), (2, 4, 2048)]),
        ("points=p.yaml", [(1, 4, 256), (2, 1, 1024), (2, 1, 2048)]),
        ("+study=both", [(1, 1, 64), (1, 2, 64), (3, 1, 64)]),
        ("+experiment=b", [(2, 1, 1024), (2, 1, 2048)]),
        ("-m +experiment=b hydra/sweeper=basic seq_len=32", [(2, 1, 32)]),
        ("-m +experiment=plain,repeats repeats=1", [(3, 1, 256), (0, 1, 256)]),
    ],
)
def test_each_files_own_sweep_is_run(in_process, words, expected):
    code, text = in_process(*ESTIMATE, *words.split())
    assert code == 0, text
    specs = [json.loads(path.read_text())["spec"] for path in sorted(Path("out").glob("*/result.json"))]
    assert [(spec["seed"], spec["tp"], spec["seq_len"]) for spec in specs] == expected


REFUSED = {
    "-m +experiment=plain,repeats": "experiment=repeats changes repeats",
    "-m +experiment=plain,dry": "changes dry_run",
    "-m +experiment=plain,dry hydra/launcher=basic": "changes dry_run",
    "-m +experiment=plain,dry hydra/launcher=basic hydra/sweeper=basic": "changes dry_run",
    "-m +experiment=plain,pruned": "changes prune",
    "-m +experiment=plain,folder": "changes out",
    "-m +experiment=plain,listed": "changes points",
    "-m +experiment=plain,tracked": "changes tracking",
    "-m +experiment=plain,launched": "changes hydra.launcher",
    "-m +experiment=a,b hydra/sweeper=basic": "which this sweeper would drop",
    "-m +experiment=hidden": "params has dry_run",
    "plan +experiment=a": "sweeps tp, and `plan` makes no sweep",
    "tune +experiment=b": "sweeps seq_len, precision",
    "tune hydra/launcher=submitit_slurm": "give launcher=slurm",
}


@pytest.mark.parametrize(("words", "told"), REFUSED.items(), ids=REFUSED)
def test_what_would_be_dropped_is_refused_before_anything_runs(in_process, words, told):
    code, text = in_process(*words.split(), *ESTIMATE)
    assert (code, told in text, list(Path().glob("**/result.json"))) == (2, True, []), text


def test_a_file_may_choose_hydras_launcher(in_process):
    code, text = in_process("--config-dir", "conf", "+experiment=launched", "--cfg", "hydra", "-p", "hydra.launcher")
    assert (code, "BasicLauncher" in text) == (0, True)


def test_the_ways_out_of_a_files_sweep_work(monkeypatch, tmp_path):
    monkeypatch.setenv("MESHRUNNER_CONF", str(tmp_path / "conf"))
    keys = {"arch": "llama", "hardware": "h100-80gb"}
    assert api.estimate("+experiment=a", tp=1, **keys) == api.estimate("+experiment=a", "~hydra.sweeper.params", **keys)
    with pytest.raises(api.BadInput, match="points= is for a sweep"):
        api.estimate("+experiment=listed", **keys)
