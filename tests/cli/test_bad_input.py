"""Bad input exits 2 before anything starts, with its cause and a way out."""

import os
import shutil
import time
import venv
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runner.core.spec import RunSpec

CASES = {
    "spp=2": "spp is not a key. Did you mean sp",
    "arch=qwen2v": "Did you mean qwen2vl",
    "arch.layer=2": "Did you mean layers",
    "engine.stratgy=stock": "Did you mean strategy?",
    "launcher.partition=gpu": "launcher.partition is not a key",
    "sp=two": "sp=two is not valid",
    "sp=true": "sp=True is not valid",
    "sp=0": "greater than or equal to 1",
    "sp=1,2": "Add -m",
    "sp=range(1,3)": "Add -m",
    "sp": "is not a verb",
    "sp=2 = 3": "is not a setting",
    "--sp=2": "is not a flag",
    "plna": "Did you mean plan?",
    "sp=16": "Try sp=8.",
    "sp=2 gpus=3": "Try gpus=2 or gpus=4.",
    "sp=2 dp=2 gpus=2": "Give only one of gpus and dp.",
    "dp=2 global_batch=3": "Try global_batch=2 or global_batch=4.",
    "tp=2": "engine=autosp does not implement tp",
    "precision=int4": "Try precision=fp32, precision=fp16 or precision=bf16.",
    "batch=8": "batch=8 means nothing to workload=train",
    "workload=generate": "engine=autosp cannot run workload=generate",
    "seq_len=64 visual_tokens=64": "leaves no text",
    "arch=qwen2vl-72b": "device=cpu",
    "device=cuda": "needs 1 GPU",
    "engine.python=/nowhere/python": "cannot be run",
    "env.HF_TOKEN=hf_abcdefghij": "Export it in your shell",
    "env.A-B=1": "is not a variable",
    "seed=${nothing}": "nothing",
    "seed=[1": "cannot be read",
    "~arch": "No arch is chosen",
    "-m sp=1,2 spp=3": "spp is not a key",
    "-m tp=3,5": "None of the 2 points is valid",
    "-m device=cpu,cuda": "cannot be swept",
    "-m repeats=1,2": "cannot be swept",
    "-m sp=1,2 dp=1,2,4 paired=[sp,dp]": "sp has 2, dp has 3",
    "-m sp=1,2 paired=[sp,tp]": "paired names tp",
    "-m points=absent.yaml": "cannot be read",
    "-m points=[null]": "must hold a list of points",
    "-m seed=interval(0,1)": "is not a list of values",
    "top=3": "Leave it out, or use `plan`.",
    "plan max_runs=3": "Leave it out, or use `tune`.",
    "plan prune=false": "means nothing to `plan`",
    "profile repeats=3": "means nothing to `profile`",
    "import /dev/null dry_run=true": "means nothing to `import`",
    "engine=estimator recompute=FULL engine.kv_precision=fp8": "means nothing to workload=train",
    "engine=estimator calibration=/dev/zero": "is not a calibration",
    "status absent": "holds no run or sweep",
    "resume absent": "holds no run or sweep",
}


@pytest.mark.parametrize(("words", "told"), CASES.items(), ids=CASES)
def test_refused(in_process, words, told):
    code, text = in_process(*words.split(), *["out=out"] * ("=" in words))
    assert (code, Path("out").exists()) == (2, False)
    assert told in text
    assert len(text.splitlines()) <= 6
    assert "hf_abc" not in text


def test_a_missing_engine_names_the_command_that_brings_it(in_process, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    code, text = in_process("engine.python=bare/bin/python")
    assert code == 2
    assert "needs torch, deepspeed, transformers" in text
    assert "pip install" in text


@pytest.mark.parametrize(
    "words", ["seed=range(1000000000000)", "seed=range(1000) iters=range(1,1000) warmup=range(1000)"]
)
def test_a_huge_sweep_is_refused_without_being_spelled_out(in_process, words):
    began = time.process_time()
    code, text = in_process("-m", *words.split())
    assert (code, "100,000" in text) == (2, True)
    assert time.process_time() - began < 20  # spelling it out would take hours


def test_a_yaml_file_that_nests_without_end_is_refused(meshrunner, tmp_path):
    (tmp_path / "arch").mkdir()
    (tmp_path / "arch" / "deep.yaml").write_text("[" * 1000)
    ran = meshrunner("--config-dir", ".", "arch=deep")
    assert (ran.code, "nests too deeply" in ran.text) == (2, True)


def test_a_yaml_file_whose_aliases_explode_is_refused(in_process):
    Path("conf/arch").mkdir(parents=True)
    lines = ["a0: &a0 [x, x]", *(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, 60))]
    Path("conf/arch/mine.yaml").write_text("\n".join(lines))
    code, text = in_process("--config-dir", "conf", "arch=mine")
    assert (code, "mine.yaml" in text, "100,000" in text) == (2, True, True)


def test_a_broken_yaml_file_is_named(in_process):
    Path("conf/arch").mkdir(parents=True)
    Path("conf/arch/mine.yaml").write_text("layers: [1\n")
    code, text = in_process("--config-dir", "conf", "arch=mine")
    assert (code, "mine.yaml" in text) == (2, True)


KEYS = [
    *RunSpec.model_fields,
    "arch.layers",
    "arch.heads",
    "arch.vision",
    "arch.vision.merge",
    "arch.name",
    "engine.name",
]
KEYS += [
    "engine.lr",
    "hardware.memory_gib",
    "hardware.name",
    "launcher.name",
    "env.X",
    "paired",
    "repeats",
    "points",
    "cases",
    "x.y",
]
ODD = [
    "null",
    "true",
    "-1",
    "0",
    "1e400",
    "nan",
    "2.5",
    "9" * 30,
    "[]",
    "[1,2]",
    "{a:1}",
    "''",
    "${sp}",
    "???",
    "é",
    "1,2",
    "a b",
]
WORDS = st.builds(
    "{}{}={}".format,
    st.sampled_from(["", "", "", "+", "~"]),
    st.sampled_from(KEYS),
    st.integers(1, 9).map(str)
    | st.sampled_from(ODD)
    | st.text(st.characters(codec="ascii", min_codepoint=1), max_size=5),
)


@settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 2 * settings().max_examples)),
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(WORDS, min_size=1, max_size=2), st.sampled_from(["dry_run=true", "engine=estimator", "-m", "plan"]))
def test_any_overrides_give_a_result_or_a_refusal(in_process, words, mode):
    shutil.rmtree("out", ignore_errors=True)
    rehearsed = ["dry_run=true"] * (mode == "-m")
    code, text = in_process(mode, *rehearsed, "hardware=h100-80gb", *words, "out=out")
    assert code in (0, 1, 2)
    assert text.startswith("error: ") or code != 2
