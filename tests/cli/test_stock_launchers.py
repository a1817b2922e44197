"""Hydra's launchers that run their jobs on this machine."""

import os
import signal

import pytest
from commands import events, processes_of, wait_for

QUICK = ("engine=trial", "iters=3")
LAUNCHERS = ["hydra/launcher=basic", "hydra/launcher=submitit_local"]


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("sweeper", ["hydra/sweeper=meshrunner", "hydra/sweeper=basic"])
def test_a_dry_run_starts_nothing(trial, sweeper, launcher):
    ran = trial("-m", *QUICK, "seed=1,2", sweeper, launcher, "dry_run=true")
    assert (ran.code, "2 of 2 points would run" in ran.text) == (0, True), ran.text
    assert not [*ran.out.glob(".submitit"), *ran.out.glob("*/ranks")]


def test_jobs_that_start_together_take_turns_on_the_cpu_and_repeats_hold(trial):
    ran = trial(*QUICK, "engine.step_s=0.1", "repeats=2", "hydra/launcher=submitit_local")
    assert (ran.code, [result["repeat"] for result in ran.results]) == (0, [0, 1]), ran.text
    first, second = sorted((events(ran.out / n, "start")[0]["at"], events(ran.out / n, "exit")[0]["at"]) for n in "01")
    assert first[1] < second[0]


@pytest.mark.parametrize(
    "words", [("launcher=ours", "hydra/sweeper=basic"), ("hydra.job.env_copy=[HF_TOKEN]", LAUNCHERS[1])]
)
def test_a_secret_is_refused_before_hydra_writes_the_config_down(trial, words):
    secret = "hf_" + "aB3" * 11
    (own := trial.folder / "conf" / "launcher" / "ours.yaml").parent.mkdir(parents=True)
    own.write_text(f"{{defaults: [slurm, _self_], setup: [export HF_TOKEN={secret}]}}")
    ran = trial(
        "-m", *QUICK, "--config-dir", "conf", *words, env={"HF_TOKEN": secret} if "env_copy" in words[0] else {}
    )
    assert (ran.code, ran.out.exists(), secret in ran.text) == (2, False, False), ran.text


def test_out_wins_over_the_folder_that_a_file_names(meshrunner):
    (own := meshrunner.folder / "conf" / "experiment" / "ours.yaml").parent.mkdir(parents=True)
    own.write_text("# @package _global_\nhydra: {sweep: {dir: elsewhere}}\n")
    ran = meshrunner("-m", "engine=estimator", "arch=llama", "--config-dir", "conf", "+experiment=ours")
    assert (ran.statuses, (meshrunner.folder / "elsewhere").exists()) == (["estimated"], False)


def test_one_run_goes_through_the_launcher_too(trial):
    (trial.folder / "conf").mkdir(exist_ok=True)
    (trial.folder / "conf" / "job.yaml").write_text("{defaults: [config, _self_], seed: 7}")
    ran = trial(*QUICK, "hydra/launcher=submitit_local", "--config-dir", "conf", "--config-name", "job")
    assert (ran.code, ran.result["status"], (ran.out / ".submitit").exists()) == (0, "ok", True)
    assert ran.result["spec"]["seed"] == 7


@pytest.mark.parametrize(("launcher", "how"), [(LAUNCHERS[0], signal.SIGINT), (LAUNCHERS[1], "cancel")])
def test_a_sweep_is_stopped_and_resumed(trial, launcher, how):
    gate = trial.folder / "gate"
    ran = trial.start("-m", *QUICK, "seed=1,2", f"engine.gate={gate}", launcher)
    wait_for(lambda: any(events(ran.out / point, "phase") for point in "01"))
    trial("cancel", ran.out) if how == "cancel" else os.killpg(ran.process.pid, how)
    assert (ran.code, ran.statuses, "Traceback" in ran.text) == (1, ["cancelled"] * 2, False), ran.text
    gate.touch()
    assert (trial("resume", ran.out).code, ran.statuses) == (0, ["ok", "ok"])


def test_jobs_do_not_outlive_a_killed_command(trial):
    ran = trial.start("-m", *QUICK, "seed=1,2", f"engine.gate={trial.folder}/gate", "hydra/launcher=submitit_local")
    wait_for(lambda: any(events(ran.out / point, "phase") for point in "01"))
    ran.process.kill()
    wait_for(lambda: not processes_of(ran.out))
    assert ran.statuses == ["cancelled"]
