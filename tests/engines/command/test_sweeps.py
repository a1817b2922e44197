import json
import re

import pytest

from runner.tracking.charts import overview
from runner.tracking.source import read_source

SCRIPT = ("engine=command", "engine.per=node", "device=cpu")


@pytest.mark.parametrize(
    ("argv", "words", "key"),
    [
        ("run", "zero=0,1", "zero"),
        ("run", "seed=1,2", "seed"),
        ("run {zero}", "zero=0,1 tp=1,2", "tp"),
        ("run {global_batch}", "gpus=2 tp=1,2", "tp"),
        ("run {global_batch}", "global_batch=8 micro_batch=1,2", "micro_batch"),
        ("run {micro_batch}", "global_batch=8 micro_batch=1,2", "micro_batch"),
        ("run", "arch=llama,qwen2vl", "arch"),
    ],
)
def test_a_sweep_over_what_the_script_is_not_told_is_refused(in_process, tmp_path, argv, words, key):
    code, text = in_process("-m", *SCRIPT, f"engine.argv='{argv}'", *words.split(), "out=out")
    assert (code, bool(re.search(f"{key}(=. does not reach| is swept)", text))) == (2, True), text
    assert not (tmp_path / "out" / "sweep.json").exists()


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ("run", "env.NCCL_ALGO=Ring,Tree gpus=1,2 repeats=2 warmup=1,2 launcher.memory_gib=1,2"),
        ("run", "zero=1,2 env.STAGE=1,2 paired=[zero,env.STAGE]"),
        ("run ${zero}", "zero=1,2"),
        ("run {dp}", "gpus=2 tp=1,2"),
        ("run {accumulation}", "global_batch=8 micro_batch=1,2"),
        ("run {micro_batch}", "global_batch=1,2"),
        ("run {arch.hidden}", "arch=llama arch.hidden=256,512"),
    ],
)
def test_a_sweep_over_what_reaches_it_goes_ahead(in_process, argv, words):
    code, text = in_process("-m", *SCRIPT, f"engine.argv='{argv}'", *words.split(), "dry_run=true")
    assert code == 0, text


@pytest.mark.parametrize(
    ("words", "code"),
    [
        (["engine.argv=run", "tp=2"], 2),
        (["engine.argv=run", "recompute=full"], 2),
        (["engine.argv='run {steps}'", "micro_batch=4"], 2),
        (["engine.argv='run {tp}'", "tp=2"], 0),
        (["engine.argv='run --tp=2'", "tp=2"], 0),
        (["engine.argv=run", "zero=3", "env.STAGE=${zero}"], 0),
        (["engine.argv=run", "tp=1", "gpus=2", "global_batch=8", "seq_len=64"], 0),
        (["engine.argv=run", "tp=2", "arch=llama", "engine.runs_arch=true"], 0),
    ],
)
def test_a_layout_is_recorded_only_if_the_script_is_told_it_or_is_said_to_run_it(in_process, words, code):
    exited, text = in_process(*SCRIPT, *words, "dry_run=true")
    assert (exited, "does not reach the script" in text) == (code, code == 2), text


@pytest.mark.engine
def test_larger_steps_win_by_their_samples_in_every_view(meshrunner, tmp_path):
    (tmp_path / "step.py").write_text(
        "import sys\nfor _ in range(6): print('{\"step_time_s\": %s}' % (1 + int(sys.argv[1]) / 4))"
    )
    ran = meshrunner("-m", *SCRIPT, "engine.argv='{python} step.py {micro_batch}'", "micro_batch=1,4")
    assert [result["metrics"] for result in ran.results] == [
        {"step_time_s": 1.25, "samples_per_s": 0.8},
        {"step_time_s": 2, "samples_per_s": 2},
    ]
    assert "**Fastest:** `micro_batch=4`" in (ran.out / "report.md").read_text()
    table = ran.text.partition("samples/s")[2]
    assert table.index("micro_batch=4") < table.index("micro_batch=1")
    assert overview(list(read_source(ran.out).results.values()), set()).outcomes == ["samples_per_s"]
    assert "tokens_per_s" not in json.dumps(ran.results)


def test_tune_needs_the_script_to_run_its_global_batch(in_process):
    words = ("tune", *SCRIPT, "engine.runs_arch=true", "arch=llama", "gpus=2", "dry_run=true")
    code, text = in_process(*words, "engine.argv='run {micro_batch}'")
    assert (code, "Put {global_batch} in" in text) == (2, True), text
    assert in_process(*words, "engine.argv='run {micro_batch} {global_batch}'")[0] == 0
