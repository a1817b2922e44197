"""The command line as a whole: help, Hydra's own plugins and flags, and what gets imported."""

import os
import subprocess
import sys

import pytest

QUICK = ("-m", "engine=trial", "iters=3", "seed=1,2", "tp=1,3")


@pytest.mark.engine
def test_the_main_job(meshrunner):
    ran = meshrunner("arch=qwen2vl", "sp=2", "iters=6")
    result, metrics = ran.result, ran.result["metrics"]
    assert (ran.code, result["status"], result["memory_kind"], len(result["ranks"])) == (0, "ok", "allocated", 2)
    assert metrics["tokens_per_s"] == pytest.approx(result["spec"]["seq_len"] / metrics["step_time_s"])
    # Weights, and AdamW's two moments, in fp32.
    assert metrics["peak_memory_gib"] * 2**30 > 12 * result["model"]["parameters"]
    assert {"torch", "deepspeed", "transformers"} <= set(result["environment"]["versions"])
    assert result["predicted"]["step_time_s"] > 0
    assert "not a GPU measurement" in ran.text
    assert len(ran.text.splitlines()) < 25  # the engine's chatter is in the log


def test_help_shows_groups_keys_and_examples(in_process):
    code, text = in_process("--help")
    assert code == 0
    assert all(
        word in text for word in ("qwen2vl-7b", "slurm", "h100-80gb", "global_batch", "python -m runner", "doctor")
    )


def test_doctor_names_what_is_missing_and_exits_0(meshrunner):
    ran = meshrunner("doctor", env={"PATH": "/nowhere"})
    lines = {line.split()[0]: line for line in ran.text.splitlines()}
    assert ran.code == 0
    assert "deepspeed" in lines["engine=autosp"]
    assert "missing" in lines["launcher=slurm"]


@pytest.mark.parametrize(
    "words",
    [
        ("hydra/sweeper=basic",),
        ("hydra/sweeper=basic", "hydra.sweeper.max_batch_size=3"),
        ("hydra/launcher=basic",),
        ("hydra/sweeper=basic", "hydra/launcher=basic"),
        ("hydra/launcher=submitit_local",),
    ],
    ids=" ".join,
)
def test_hydras_own_sweeper_and_launchers_work(trial, words):
    ran = trial(*QUICK, *words)
    assert (ran.code, ran.statuses) == (0, ["ok", "invalid"] * 2), ran.text
    assert len(ran.rows) == 4


def test_a_rehearsal_for_absent_gpus_is_not_predicted_on_the_cpu(trial):
    ran = trial("engine=trial", "arch=llama3-8b", "dry_run=true", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (ran.code, "with no prediction" in ran.text, "hardware=h100-80gb" in ran.text) == (0, True, True), ran.text


def test_an_ascii_terminal_stops_nothing(meshrunner):
    ran = meshrunner("engine=estimator", "arch=llama", "arch.name=Zoë", env={"PYTHONIOENCODING": "ascii"})
    assert (ran.code, "Zo?" in ran.text) == (0, True), ran.text


@pytest.mark.parametrize("header", ["", "\ufeff# @package _global_\r\n"])
def test_ones_own_layout_needs_no_package_line_and_yields_to_typed_keys(meshrunner, tmp_path, header):
    (tmp_path / "parallelism").mkdir()
    (tmp_path / "parallelism" / "ours.yaml").write_text(f"{header}tp: 4\npp: 4\n", encoding="utf-8")
    spec = meshrunner("--config-dir", ".", "engine=estimator", "arch=llama", "parallelism=ours", "pp=2").result["spec"]
    assert (spec["tp"], spec["pp"]) == (4, 2)


def test_a_result_names_its_calibration_for_any_folder(meshrunner, tmp_path):
    (tmp_path / "ours.json").write_text('{"format": 1, "constants": {}}')
    ran = meshrunner("engine=estimator", "arch=llama", "calibration=ours.json")
    assert ran.result["spec"]["calibration"] == str(tmp_path / "ours.json")


def test_cfg_shows_the_composed_config(in_process):
    code, text = in_process("arch=llama", "sp=2", "--cfg", "job")
    assert (code, "\nsp: 2\n" in text, "name: llama" in text) == (0, True, True)


@pytest.mark.parametrize(
    "words",
    [
        ("--help",),
        ("engine=estimator", "arch=llama3-8b", "hardware=h100-80gb"),
        ("plan", "arch=llama3-8b", "hardware=h100-80gb", "gpus=8"),
    ],
    ids=lambda words: words[0],
)
def test_torch_and_wandb_are_not_imported(meshrunner, words):
    ran = meshrunner(*words, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in ran.text.splitlines() if line.startswith("import time")}
    assert ran.code == 0
    assert "runner.cli.main" in imported
    assert not imported & {"torch", "wandb", "transformers", "pandas", "scipy"}


def test_predict_gives_back_a_sweeps_predictions(meshrunner):
    ran = meshrunner(
        "-m", "engine=estimator", "arch=qwen2vl-7b,deepseek-v3", "hardware=h100-80gb", "gpus=64", "sp=1,4", "zero=3"
    )
    before = ran.rows
    assert meshrunner("predict", ran.out / "results.csv", "--out", ran.out / "results.csv").code == 0
    for column in ("predicted_step_time_s", "predicted_peak_memory_gib"):
        assert [float(row[column]) for row in ran.rows] == pytest.approx([float(row[column]) for row in before])


def test_a_plan_writes_its_report_though_nobody_reads_its_output(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    words = [sys.executable, "-m", "runner", "plan", "arch=llama3-8b", "hardware=h100-80gb", "gpus=8", "out=plan"]
    ran = subprocess.run(words, cwd=tmp_path, stdout=writing, stderr=subprocess.PIPE, text=True, check=False)
    os.close(writing)
    assert (ran.returncode, ran.stderr, (tmp_path / "plan" / "report.html").exists()) == (0, "", True)


def test_numpy_starts_no_threads_and_a_run_does_not_inherit_that():
    code = (
        "from runner.cli import one_blas_thread; one_blas_thread.when_numpy_loads(); import numpy, os;"
        "print(len(os.listdir('/proc/self/task')), one_blas_thread.VARIABLE in os.environ)"
    )
    env = {name: value for name, value in os.environ.items() if not name.endswith("NUM_THREADS")}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split() == ["1", "False"]
