import json
import re

import pytest
from commands import ROOT
from launch_scripts import FULL, LLAMA, UNTUNED, edited, script

from runner import api

H100 = "hardware=h100-80gb"
SHARDED = f"{LLAMA} --tensor-model-parallel-size 2 --use-distributed-optimizer"
GPT = (
    "--num-layers 24 --hidden-size 2048 --num-attention-heads 16 --seq-length 2048 --max-position-embeddings 2048 "
    "--micro-batch-size 2 --global-batch-size 512 --fp16 --merge-file merges.txt --checkpoint-activations"
)
WRITES_A_CONFIG = """cat <<EOF > ds.json
{"train_micro_batch_size_per_gpu": 2, "steps_per_print": $(date +%s), "zero_optimization": {"stage": $STAGE}}
EOF"""


def time_s(found):
    return found["predicted"]["step_time_s"]


def test_needless_recompute_comes_first_as_an_edit_of_the_scripts_flags(explain):
    found = explain((ROOT / "examples" / "pretrain_llama3_8b.sh").read_text(), H100)
    spec, first = found["spec"], found["changes"][0]
    assert (spec["gpus"], spec["tp"], spec["global_batch"], spec["zero"], spec["seq_len"]) == (64, 4, 512, 1, 8192)
    assert found["model"]["parameters"] == 8_030_261_248  # Llama-3-8B's
    assert first["overrides"] == ["recompute=none"]
    assert 0.2 < first["gain"] < 0.3  # one forward pass of four
    assert first["gain_low"] < first["gain"] < first["gain_high"]
    assert first["memory_gib"] > 5
    assert f"1. remove `{FULL}`: 2" in found["text"]
    assert [change["gain"] for change in found["changes"]] == sorted(
        (c["gain"] for c in found["changes"]), reverse=True
    )
    assert found["best_layout"]["gain"] > first["gain"]


@pytest.mark.parametrize("flags", UNTUNED, ids=range(len(UNTUNED)))
def test_each_edit_and_its_overrides_give_the_stated_gain_for_the_same_job_and_fit(explain, flags):
    found = explain(script(flags), H100)
    assert found["changes"]
    for change in (*found["changes"][:4], found["best_layout"]):
        for after in (
            explain(script(edited(flags, change["edit"])), H100),
            explain(script(flags), H100, *change["overrides"]),
        ):
            assert 1 - time_s(after) / time_s(found) == pytest.approx(change["gain"], abs=0.002), change
            assert after["predicted"]["fits"]
            for key in ("arch", "precision", "global_batch", "seq_len", "gpus"):
                assert after["spec"][key] == found["spec"][key]


def test_a_given_dp_holds_beside_a_changed_degree(explain):
    assert explain(script(SHARDED), H100, "tp=4", "dp=16")["spec"]["tp"] == 4
    assert "gpus=64 is not tp=4 * dp=32" in explain(script(SHARDED), H100, "tp=4", "dp=32")  # the script's own dp


def test_recompute_that_the_job_needs_is_not_removed(explain):
    found = explain(script(f"{LLAMA} --use-distributed-optimizer {FULL}"), H100, "seq_len=32768", "arch.context=32768")
    assert ["recompute=none"] not in [change["overrides"] for change in found["changes"]]
    assert all(change["device_memory_gib"] < 79 for change in found["changes"])


def test_a_job_that_does_not_fit_gets_the_changes_that_make_it_fit(explain):
    found = explain(script(LLAMA), H100)
    assert ("It does not fit" in found["text"], "Changes that make it fit" in found["text"]) == (True, True)
    assert all(change["memory_gib"] < -50 for change in found["changes"])
    assert found["changes"]


def test_values_that_only_running_would_give_are_named_with_their_overrides(explain):
    text = script(f"{LLAMA} --tensor-model-parallel-size $TP --seq-length $1 --save $(mktemp)", "TP=$(cat tp.txt)")
    refusal = " ".join(explain(text, H100).split())
    assert "--tensor-model-parallel-size depends on what `cat` gives on line 2. Give tp= or env.TP=." in refusal
    assert "--seq-length depends on its argument $1. Give seq_len= or the script's arguments after --." in refusal
    for given in (["tp=4", "seq_len=2048"], ["env.TP=4", "--", "2048"]):
        spec = explain(text, H100, *given)["spec"]
        assert (spec["tp"], spec["seq_len"]) == (4, 2048)


@pytest.mark.parametrize(
    ("flags", "before", "told"),
    [
        (f"{SHARDED} $(cat more_flags)", "", "Its list of flags depends on what `cat` gives"),
        (f"{SHARDED} --log-throughput $(cat more_flags)", "", "Its list of flags depends on"),
        (f"{SHARDED} $O", 'if [ -f big ]; then O="--sequence-parallel"; fi', "depends on a test of a file"),
        (f"{SHARDED} --my-new-kernel", "", "does not know what my_new_kernel=true does.*--ignore my_new_kernel"),
        (SHARDED, "export CUDA_LAUNCH_BLOCKING=1", "does not know what CUDA_LAUNCH_BLOCKING=1"),
        (f"{SHARDED} --swiglu false", "", "--swiglu takes no value"),
        (f"{SHARDED} --micro-batch-size 1.5", "", "--micro-batch-size needs one whole number"),
        (SHARDED.replace("--vocab-size 128256", ""), "", "Give arch.vocab="),
        (f"{SHARDED} --pipeline-model-parallel-size $P; done", "for P in 1 2; do", "may start 2 different jobs"),
        (f"{SHARDED} --num-experts 8 --moe-layer-freq '__import__(1)'", "", "is no count, and no list"),
        (f"{GPT} --deepspeed --deepspeed_config absent.json", "", "config is not here.*zero="),
    ],
    ids=range(11),
)
def test_what_could_be_another_job_is_refused_with_the_cause(explain, flags, before, told):
    assert re.search(told, " ".join(explain(script(flags, before), H100).split()))


def test_what_cannot_matter_need_not_be_known_and_what_was_assumed_is_said(explain):
    before = 'if [ -d ckpt ]; then O="--load ckpt --no-load-rng"; fi'
    found = explain(script(f'{SHARDED} $O $EXTRA --data-path $(ls data) --mine "$@"', before), H100, "--ignore", "mine")
    assert time_s(found) == time_s(explain(script(SHARDED), H100))
    assert ("EXTRA from its environment" in found["text"], "leaves out mine" in found["text"]) == (True, True)


def test_another_program_and_a_missing_gpu_are_refused(explain):
    assert "starts pretrain_bert.py" in explain(script(SHARDED).replace("_gpt", "_bert"), H100)
    assert "hardware=h100-80gb" in explain(script(SHARDED))


def test_megatron_deepspeed_has_its_stage_from_the_config_that_the_script_writes(explain):
    flags = f"{GPT} --deepspeed --deepspeed_config ds.json --zero-stage 1 --no-pipeline-parallel"
    found = explain(script(flags, f"STAGE=3\n{WRITES_A_CONFIG}"), "hardware=a100-80gb")
    spec = found["spec"]
    assert (spec["zero"], spec["engine"]["framework"], spec["arch"]["vocab"]) == (3, "megatron-deepspeed", 50257)
    edits = {change["overrides"][0].partition("=")[0]: change["edit"] for change in found["changes"]}
    assert edits["recompute"]["remove"] == ["--checkpoint-activations"]
    assert edits["zero"]["config"]["zero_optimization.stage"] < 3
    assert edits["engine.flash_attention"]["add"] == ["--use-flash-attn-v2"]


def test_an_old_checkout_gets_no_flag_that_it_lacks(explain):
    found = explain(script(f"{GPT} --tensor-model-parallel-size 4 --DDP-impl local"), "hardware=a100-80gb")
    added = " ".join(flag for change in (*found["changes"], found["best_layout"]) for flag in change["edit"]["add"])
    assert (found["spec"]["engine"]["year"], "overlap" in added, "--tensor-model" in added) == (2023, False, True)


@pytest.mark.parametrize("saved", [lambda text: text.replace("\n", "\r\n"), lambda text: f"\ufeff{text}"])
def test_a_script_from_windows_is_read_alike(explain, saved):
    text = script(SHARDED.replace(" --bf16", " \\\n --bf16"))
    assert time_s(explain(saved(text), H100, name="job.txt")) == time_s(explain(text, H100))


def test_no_secret_of_a_script_is_shown_or_stored(explain):
    secret = "hf_" + "aB3" * 12
    found = explain(script(f"{SHARDED} --hf-token {secret}", f"export HF_TOKEN={secret}"), H100, "--ignore", "hf_token")
    assert secret.lower() not in (json.dumps(found) + explain(script(f"{SHARDED} --swiglu {secret}"), H100)).lower()


def test_python_gets_what_the_file_holds(tmp_path):
    (path := tmp_path / "job.sh").write_text(script(f"{SHARDED} --seq-length $1"))
    found = api.explain(path, "--", "1024", hardware="h100-80gb", out=tmp_path / "out")
    assert (found, found["spec"]["seq_len"]) == (json.loads((tmp_path / "out" / "explain.json").read_text()), 1024)
