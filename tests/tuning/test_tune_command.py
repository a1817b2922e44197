import csv
import json
import shlex
import shutil

import pytest
from commands import ROOT, events, wait_for

TRIAL = ("tune", "engine=trial", "arch=llama", "device=cpu", "gpus=2", "global_batch=4", "iters=9", "warmup=0")


def outcome(ran):
    return json.loads((ran.out / "tune.json").read_text())["outcome"]


def test_it_ends_with_a_measured_winner_and_goes_on_with_a_larger_budget(trial):
    ran = trial(*TRIAL, "pp=1", "max_runs=2", "margin=0.0", "chance=0.001")
    assert (ran.code, ran.statuses, outcome(ran)["stop"]) == (0, ["ok", "ok"], "runs"), ran.text
    first = ran.results

    assert trial("resume", ran.out, "max_runs=3").code == 0
    results, ended = ran.results, outcome(ran)
    assert results[:2] == first
    assert {(one["spec"]["global_batch"], one["spec"]["gpus"], one["spec"]["pp"]) for one in results} == {(4, 2, 1)}
    times_s = [one["metrics"]["step_time_s"] for one in results]
    assert (ended["runs"], ended["winner"]) == (3, times_s.index(min(times_s)))
    assert ended["lead"] == pytest.approx(sorted(times_s)[1] / min(times_s) - 1)
    assert 0 < ended["gpu_hours"] < ended["grid_gpu_hours"]

    # Each prediction is from before its run: the first is far off, and the next has learnt that steps take 10 ms.
    assert results[0]["spec"]["calibration"] is None
    assert results[0]["predicted"]["step_time_s"] > 5 * 0.01
    assert results[1]["predicted"]["step_time_s"] < results[0]["predicted"]["step_time_s"] / 3
    trial("predict", ran.out / "results.csv", "--out", "again.csv")
    with (trial.folder / "again.csv").open() as file:
        again_s = [float(row["predicted_step_time_s"]) for row in csv.DictReader(file)]
    assert again_s == pytest.approx([one["predicted"]["step_time_s"] for one in results])

    text = trial("status", ran.out).text
    assert "on the CPU, not on GPUs" in text
    rerun = trial(*shlex.split(text.partition("To run it again: python -m runner ")[2].splitlines()[0]))
    assert rerun.result["spec"] | {"calibration": None} == results[ended["winner"]]["spec"] | {"calibration": None}


def test_a_tuning_of_the_first_release_goes_on(trial, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "stored" / "format-1" / "tune", tmp_path / "old")
    assert "The likeliest to beat the best" in " ".join(trial("status", folder).text.split())
    ran = trial("resume", folder, "max_runs=2")
    assert ran.code == 0, ran.text
    ended = json.loads((folder / "tune.json").read_text())["outcome"]
    assert ended["runs"] == 2 and ended["rival_chance"] <= ended["chance"] <= 1
    assert "The chance for any untried layout" in " ".join(ran.text.split())


def test_cancel_stops_the_rounds_and_resume_finishes_them(trial, tmp_path):
    ran = trial.start(*TRIAL, f"engine.gate={tmp_path / 'gate'}", "max_runs=2")
    wait_for(lambda: events(ran.out / "0", "phase"))
    assert "Another command is tuning" in trial("resume", ran.out).text
    assert trial("cancel", ran.out).code == 0
    assert (ran.code, ran.statuses, outcome(ran)) == (1, ["cancelled"], None)

    (tmp_path / "gate").touch()
    assert trial("resume", ran.out).code == 0
    assert ran.statuses == ["ok", "ok"]


def test_runs_that_all_crash_end_it_with_no_winner(trial):
    ran = trial(*TRIAL, "engine.fault=raise", "runs_a_round=3")
    assert (ran.code, ran.statuses) == (1, ["crashed"] * 3)
    assert (outcome(ran)["stop"], outcome(ran)["winner"]) == ("failures", None)
    assert not (ran.out / "calibration.json").exists()


def test_out_of_memory_runs_do_not_go_on_for_ever(trial):
    ran = trial(*TRIAL, "engine.fault=refuse", "max_runs=3")
    assert (ran.code, set(ran.statuses), outcome(ran)["winner"]) == (1, {"oom"}, None)


def test_a_budget_of_gpu_hours_limits_a_round(in_process, tmp_path):
    words = (
        "tune",
        "engine=megatron",
        "arch=llama3-8b",
        "hardware=h100-80gb",
        "gpus=8",
        "dry_run=true",
        "runs_a_round=5",
    )
    # With a minute to start and a minute of timing, a run on 8 GPUs takes at least 0.27 GPU-hours.
    assert in_process(*words, "global_batch=8", "max_gpu_hours=0.7", "out=some")[0] == 0
    assert len(json.loads((tmp_path / "some" / "sweep.json").read_text())["points"]) == 2
    code, text = in_process(*words, "max_gpu_hours=0.1", "out=none")
    assert code == 2
    assert "does not cover one run" in text


def test_a_layout_that_the_engine_refuses_costs_no_run(in_process, tmp_path):
    work = ("engine=vllm", "arch=llama3-8b", "hardware=h100-80gb", "gpus=1", "engine.args.max_num_seqs=16")
    assert in_process("tune", *work, "dry_run=true", "out=tuned")[0] == 0
    (point,) = json.loads((tmp_path / "tuned" / "sweep.json").read_text())["points"]
    assert (point["status"], point["spec"]["batch"]) == (None, 16)


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("engine=estimator", "measures nothing"),
        ("arch=llama sp=1,2", "several values"),
        ("arch=llama repeats=2", "is for a sweep"),
        ("arch=llama margin=2", "margin=2 is not valid"),
        ("arch=llama max_runs=0", "max_runs=0 is not valid"),
        ("arch=llama top=3", "means nothing to `tune`"),
        ("arch=llama gpus=2 tp=2", "tp=2"),
        ("arch=moe gpus=2", "does not implement moe blocks"),
        ("arch=llama device=cpu hardware=h100-80gb", "say nothing of hardware=h100-80gb"),
        ("arch=llama3-405b hardware=a100-40gb gpus=1", "predicted to fit"),
        ("engine=vllm arch=llama workload=serve rate=3", "would fix the load"),
    ],
)
def test_bad_input_is_told_before_anything_is_written(in_process, tmp_path, words, told):
    code, text = in_process("tune", *words.split(), "out=tuned")
    assert code == 2
    assert told in text
    assert not (tmp_path / "tuned").exists()


def test_on_a_cluster_each_resume_submits_the_next_round(on_slurm):
    ran = on_slurm(*TRIAL, "launcher=slurm", "launcher.wait=false", "runs_a_round=1", "max_runs=2")
    assert (ran.code, outcome(ran)) == (0, None), ran.text
    wait_for(lambda: on_slurm("resume", ran.out, "--no-wait").code == 0 and outcome(ran))
    assert ran.statuses == ["ok", "ok"]


def test_autosp_is_tuned_through_slurm(on_slurm):
    work = ("arch=llama", "gpus=2", "seq_len=64", "global_batch=2", "iters=2", "warmup=1")
    ran = on_slurm("tune", *work, "launcher=slurm", "device=cpu", "max_runs=2", "runs_a_round=1")
    assert (ran.code, ran.statuses) == (0, ["ok", "ok"]), ran.text
    winner = ran.results[outcome(ran)["winner"]]
    assert winner["environment"]["slurm_job"]
    assert winner["metrics"]["step_time_s"] == min(one["metrics"]["step_time_s"] for one in ran.results)
    assert ran.results[0]["metrics"]["loss"] == pytest.approx(ran.results[1]["metrics"]["loss"], rel=1e-4)
    config = json.loads((ran.out / "winner" / "ds_config.json").read_text())
    assert config["zero_optimization"]["stage"] == winner["spec"]["zero"]
    assert config["train_micro_batch_size_per_gpu"] * config["gradient_accumulation_steps"] * winner["spec"]["dp"] == 2
