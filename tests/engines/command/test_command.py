import json

import pytest
from megatron_logs import line, memory

SCRIPT = """
import json, os, sys
rank = int(os.environ["RANK"])
print("argv", json.dumps(sys.argv[2:]))
for step in range(int(sys.argv[1])):
    print(json.dumps({"step_time_s": (100 if step < 1 else 1) + rank, "loss": 9 - step, "peak_memory_gib": 3 - rank}))
"""
ONCE = ("engine=command", "engine.per=node", "device=cpu")


@pytest.fixture
def script(tmp_path):
    return lambda text=SCRIPT: (tmp_path / "train.py").write_text(text)


def arguments(ran, rank=0):
    first = (ran.out / "ranks" / f"{rank}.log").read_text().splitlines()[0]
    return json.loads(first.removeprefix("argv"))


@pytest.mark.engine
def test_each_rank_gets_the_layout_and_the_slowest_sets_the_time(meshrunner, script):
    script()
    argv = "engine.argv={python} train.py {steps} --tp={tp} {sequence_parallel} {rank} {gpus_per_node}"
    ran = meshrunner("engine=command", argv, "tp=2", "warmup=1", "iters=3", "device=cpu")
    assert arguments(ran, rank=1) == ["--tp=2", "false", "1", "2"]
    assert ran.result["samples"]["step_time_s"] == [2, 2, 2]
    # With no model described, nothing is said that would need one.
    assert ran.result["metrics"] == {"step_time_s": 2, "loss": 6, "peak_memory_gib": 3}
    assert (ran.result["predicted"], ran.result["model"]) == ({}, {})


@pytest.mark.engine
def test_arguments_never_meet_a_shell(meshrunner, script, tmp_path):
    script()
    ran = meshrunner(
        *ONCE, "tp=7", """engine.argv={python} train.py 4 '$(touch x); a b' {{tp}} {tp} '{"a":1}' {nodes}"""
    )
    assert arguments(ran) == ["$(touch x); a b", "{tp}", "7", '{"a":1}', "1"]
    assert not (tmp_path / "x").exists()


@pytest.mark.engine
def test_a_script_that_runs_the_model_gets_rates_and_a_prediction(meshrunner, script):
    script("""print('{"step_time_s": 2, "tokens_per_s": 5}')""")
    words = ("arch=llama", "seq_len=100", "global_batch=4", "warmup=0", "engine.runs_arch=true")
    result = meshrunner(*ONCE, "engine.argv={python} train.py", *words).result
    assert (result["metrics"]["tokens_per_s"], result["metrics"]["script_tokens_per_s"]) == (200, 5)
    assert result["metrics"]["tflops_per_gpu"] > 0 < result["predicted"]["step_time_s"]


@pytest.mark.engine
def test_patterns_read_plain_text(meshrunner, script):
    script("for ms in (90, 10, 30, 20): print(f'step took {ms} ms, loss {ms / 10}')")
    patterns = (r"engine.patterns.step_time_ms='took (\d+) ms'", r"engine.patterns.loss='loss (\S+)'")
    result = meshrunner(*ONCE, "engine.argv={python} train.py", "warmup=1", *patterns).result
    assert result["metrics"] == {"step_time_s": 0.02, "loss": 2}


@pytest.mark.engine
def test_megatrons_lines_need_no_patterns(meshrunner, tmp_path):
    (tmp_path / "printed").write_text("\n".join([line(1, 900), memory(0, 2048), line(2, 250)]))
    result = meshrunner(*ONCE, "engine.argv=[cat,printed]", "warmup=1").result
    assert (result["metrics"]["step_time_s"], result["metrics"]["peak_memory_gib"]) == (0.25, 2)


@pytest.mark.parametrize(
    ("text", "status", "told"),
    [
        ("print('hello')", "crashed", "printed no step"),
        ("""print('{"step_time_s": 1}')""", "crashed", "Try warmup=0"),
        ("""print('{"step_time_s": 1, "loss": NaN}')""", "diverged", "loss is nan"),
        ("raise RuntimeError('CUDA out of memory')", "oom", "CUDA out of memory"),
    ],
)
@pytest.mark.engine
def test_a_failure_has_its_status(meshrunner, script, text, status, told):
    script(text)
    ran = meshrunner(*ONCE, "engine.argv={python} train.py")
    assert (ran.code, ran.result["status"], ran.result["metrics"]) == (1, status, {})
    assert told in ran.result["reason"]


@pytest.mark.engine
def test_a_missing_program_is_named(meshrunner):
    assert "no-such-program cannot be started" in meshrunner(*ONCE, "engine.argv=no-such-program").result["reason"]


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ((), "needs a command"),
        (("engine.argv=run {seq_length}",), "Did you mean seq_len"),
        (("engine.argv=run {arch.layers}",), "Give arch=NAME"),
        (("engine.argv=run", "engine.patterns.step_time_s=took"), "has no group"),
        (("engine.argv=run", "engine.patterns.loss='(.*)'"), "needs one pattern for the time"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(meshrunner, words, told):
    ran = meshrunner(*ONCE, *words)
    assert ran.code == 2
    assert told in ran.text
