"""Against a real Slurm. The faults are those of the stock submitit launcher."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from commands import events, wait_for

from runner.core.point import read_point

CPU = ("launcher=slurm", "device=cpu")
QUICK = ("engine=trial", "iters=3", "warmup=1", *CPU)


def arrays(ran):
    return sorted(ran.out.glob("slurm/*.sbatch"))


def jobs(cluster, ran, *fields):
    return cluster.jobs(*fields, name=arrays(ran)[0].stem.rpartition("-")[0])


def test_autosp_points_each_get_their_own_size_and_one_spans_both_nodes(on_slurm, slurm_cluster):
    ran = on_slurm("-m", "arch=qwen2vl", "sp=1,2,4", "iters=2", "warmup=1", *CPU, out="é 'a' %j $HOME")
    assert (ran.code, ran.statuses) == (0, ["ok"] * 3), ran.text
    assert jobs(slurm_cluster, ran, "%D", "%C", "%T") == [
        ("1", "1", "COMPLETED"),
        ("1", "2", "COMPLETED"),
        ("2", "4", "COMPLETED"),
    ]
    assert ran.results[2]["environment"]["hosts"] == ["node1", "node2"]
    losses = [result["metrics"]["loss"] for result in ran.results]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-4)


def test_gpus_are_asked_for_and_a_job_never_falls_back_to_the_cpu(on_slurm):
    ran = on_slurm("-m", "engine=trial", "iters=3", "launcher=slurm", "dp=1,2", "launcher.gres=gpu:a100_40gb")
    assert [len(result["ranks"][0]["sees"]["CUDA_VISIBLE_DEVICES"].split(",")) for result in ran.results] == [1, 2]
    assert ran.results[0]["spec"]["hardware"]["name"] == "a100-40gb"  # from sinfo, not from the login node
    real = on_slurm("engine=trial", "engine.torchrun=true", "launcher=slurm")
    assert (real.code, real.result["status"]) == (1, "crashed")
    assert "sees 0 GPUs" in real.result["reason"]


def test_a_failure_on_the_second_node_alone_fails_the_job_and_the_command(on_slurm, slurm_cluster):
    ran = on_slurm(
        *QUICK, "engine.torchrun=true", "dp=2", "launcher.gpus_per_node=1", "engine.fault=raise", "engine.fault_rank=1"
    )
    assert (ran.code, ran.result["status"]) == (1, "crashed")
    assert ran.result["reason"].startswith("Rank 1 on node2 failed first: ValueError")
    assert jobs(slurm_cluster, ran, "%T") == [("FAILED",)]


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGHUP])
def test_jobs_outlive_the_command_and_resume_adopts_them(on_slurm, slurm_cluster, sent):
    gate, ledger = on_slurm.folder / "gate", on_slurm.folder / "ledger"
    ran = on_slurm.start("-m", *QUICK, "seed=1,2", f"engine.gate={gate}", f"engine.ledger={ledger}")
    wait_for(lambda: "running" in ran.text)
    os.killpg(ran.process.pid, sent)
    assert ran.code == 1
    assert f"resume {ran.out}" in ran.text
    together = [on_slurm.start("resume", ran.out) for _ in range(2)]
    wait_for(lambda: all("running" in one.text for one in together))
    gate.touch()
    assert [one.code for one in together] == [0, 0]
    assert sorted(ledger.read_text().split()) == ["1", "2"]
    assert len(arrays(ran)) == 1
    assert [row["status"] for row in ran.rows] == ["ok", "ok"]


def test_a_command_that_is_killed_while_sbatch_is_slow_leaves_one_job(on_slurm, slurm_cluster):
    begun, sbatch = on_slurm.folder / "begun", on_slurm.folder / "sbatch"
    sbatch.write_text(f'#!/bin/sh\n[ $1 = --test-only ] || {{ touch {begun}; sleep 3; }}\nexec /usr/bin/sbatch "$@"\n')
    sbatch.chmod(0o755)
    ran = on_slurm.start(*QUICK, env={"PATH": f"{on_slurm.folder}:{os.environ['PATH']}"})
    wait_for(begun.exists)
    ran.process.kill()
    assert (on_slurm("resume", ran.out).code, len(arrays(ran)), len(jobs(slurm_cluster, ran, "%i"))) == (0, 1, 1)


def test_a_yaml_file_edited_while_jobs_wait_changes_nothing(on_slurm, slurm_cluster):
    own = on_slurm.folder / "conf" / "parallelism" / "mine.yaml"
    own.parent.mkdir(parents=True)
    own.write_text("# @package _global_\nseq_len: 300\n")
    ran = on_slurm(
        *QUICK, "--config-dir", "conf", "parallelism=mine", "launcher.wait=false", "launcher.sbatch.hold=true"
    )
    assert ran.code == 0
    assert "1 queued" in on_slurm("status", ran.out).text
    own.write_text("# @package _global_\nseq_len: 999\n")
    slurm_cluster.run("scontrol", "release", jobs(slurm_cluster, ran, "%F")[0][0])
    assert on_slurm("resume", ran.out).code == 0
    assert ran.result["spec"]["seq_len"] == 300
    assert ran.result["environment"]["hosts"] in (["node1"], ["node2"])  # without -m too, never the login node


def test_every_failure_is_shown_and_a_cancelled_job_loses_no_other_result(on_slurm, slurm_cluster):
    ran = on_slurm.start("-m", *QUICK, "engine.fault=hang,raise,none,diverge")
    wait_for(lambda: events(ran.out / "0", "step"))
    slurm_cluster.run("scancel", jobs(slurm_cluster, ran, "%F")[0][0] + "_0")
    assert (ran.code, ran.statuses) == (1, ["cancelled", "crashed", "ok", "diverged"])
    assert "the planted error" in ran.text
    assert "loss is nan" in ran.text


def test_a_refusal_is_quoted_in_plain_words(on_slurm):
    ran = on_slurm(*QUICK, "launcher.constraint=gold", "launcher.gpus_per_node=2")
    assert (ran.code, ran.out.exists()) == (2, False)
    assert "Invalid feature specification" in ran.text
    assert len(ran.text.splitlines()) == 1
    assert "Did you mean urgent?" in on_slurm(*QUICK, "launcher.partition=urgnt").text
    sweep = on_slurm("-m", *QUICK, "dp=1,64")
    assert (sweep.code, sweep.statuses) == (0, ["ok", "invalid"])


def test_launchers_cannot_be_swept(on_slurm):
    ran = on_slurm("-m", "engine=trial", "launcher=local,slurm")
    assert (ran.code, ran.out.exists()) == (2, False)
    assert "launcher=local,slurm cannot be swept" in ran.text


def test_arrays_split_at_the_clusters_limit_keep_to_the_cap_and_cost_one_call_a_round(on_slurm):
    calls, wrappers = on_slurm.folder / "calls", on_slurm.folder / "bin"
    wrappers.mkdir()
    for name in ("squeue", "sacct", "scontrol", "sinfo"):
        (wrappers / name).write_text(
            f'#!/bin/sh\necho {name} $(date +%s.%N) >>{calls}\nexec {shutil.which(name)} "$@"\n'
        )
        (wrappers / name).chmod(0o755)
    env = {"PATH": f"{wrappers}:{os.environ['PATH']}", "SQUEUE_PARTITION": "urgent", "SBATCH_TIMELIMIT": "1"}
    ran = on_slurm("-m", *QUICK, "seed=range(6)", "launcher.max_running=2", "engine.step_s=0.2", env=env)
    assert ran.statuses == ["ok"] * 6
    assert [re.search(r"--array=(.*)", path.read_text())[1] for path in arrays(ran)] == ["0-3%2", "0-1%2"]
    spans = [(events(ran.out / str(n), "start")[0]["at"], events(ran.out / str(n), "done")[0]["at"]) for n in range(6)]
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) <= 2
    names, times = zip(*map(str.split, calls.read_text().splitlines()), strict=True)
    assert names[:2] == ("sinfo", "scontrol")
    assert set(names[2:]) == {"squeue"}
    assert len(names[2:]) <= float(times[-1]) - float(times[2]) + 1  # rounds are a second apart at least


def test_jobs_over_several_nodes_share_them_without_colliding(on_slurm):
    gate = on_slurm.folder / "gate"
    ran = on_slurm.start(
        "-m", *QUICK, "engine.torchrun=true", "dp=2", "launcher.gpus_per_node=1", "seed=1,2", f"engine.gate={gate}"
    )
    wait_for(lambda: all(events(ran.out / point, "phase") for point in "01"))
    gate.touch()
    assert (ran.code, ran.statuses) == (0, ["ok", "ok"])


def test_set_up_lines_and_srun_arguments_reach_the_job_and_other_text_stays_text(on_slurm, slurm_cluster):
    comment = "a $(touch pwned) `b`; c"
    ran = on_slurm(
        *QUICK,
        "launcher.setup=['export NOTE=$(echo set)']",
        "launcher.srun_args=[--label]",
        f"launcher.sbatch.comment='{comment}'",
    )
    assert ran.result["ranks"][0]["sees"]["NOTE"] == "set"
    assert next(ran.out.glob("slurm/*.log")).read_text().startswith("0: ")
    assert jobs(slurm_cluster, ran, "%k") == [(comment,)]
    assert not (on_slurm.folder / "pwned").exists()


def test_the_prediction_is_for_the_nodes_as_the_job_fills_them(meshrunner):
    words = ("arch=llama3.2-1b", "gpus=12", "launcher=slurm", "hardware=h100-80gb", "dry_run=true")
    ran = meshrunner(*words, env={"PATH": "/nowhere"})
    assert "--gpus-per-node=6" in arrays(ran)[0].read_text()
    assert read_point(ran.out).spec["hardware"]["gpus_per_node"] == 6


def test_a_dry_run_of_a_pruned_point_says_why(meshrunner):
    words = ("arch=llama3-70b", "gpus=2", "hardware=a100-40gb", "launcher=slurm", "dry_run=true")
    ran = meshrunner(*words, env={"PATH": "/nowhere"})
    assert (ran.code, "90% interval" in ran.text, "No point would run" in ran.text) == (0, True, True), ran.text


def test_a_dry_run_needs_no_slurm_and_writes_the_scripts(meshrunner):
    cluster = (
        "partition=gpu",
        "account=lab",
        "qos=long",
        "constraint=ib",
        "gpu_type=h100",
        "memory_gib=900",
        "setup=['module load cuda']",
    )
    words = (
        "-m",
        "arch=qwen2vl-7b,qwen2vl-72b",
        "sp=8",
        "dp=2",
        "zero=3,0",
        "seq_len=8192",
        "time_limit_s=1080",
        "dry_run=true",
        "hardware=h100-80gb",
    )
    ran = meshrunner(*words, "launcher=slurm", *(f"launcher.{word}" for word in cluster), env={"PATH": "/nowhere"})
    assert ran.code == 0, ran.text
    assert "GPU-hours predicted" in ran.text
    assert "pruned arch=qwen2vl-72b zero=0" in ran.text
    (script,) = arrays(ran)
    text = (
        script.read_text()
        .replace(script.stem, "NAME")
        .replace(sys.executable, "PYTHON")
        .replace(str(meshrunner.folder), "/HERE")
    )
    assert re.sub(r"0-\d%\d", "INDICES", text) == Path(__file__).with_name("two_nodes.sbatch").read_text()


def test_a_gpu_type_reaches_a_job_that_asks_with_gres(meshrunner):
    job = ("arch=llama3-8b", "gpus=8", "zero=3", "hardware=h100-80gb", "launcher=slurm", "launcher.gpu_type=h100")
    ran, refused = (
        meshrunner(*job, f"launcher.gres={gres}", "dry_run=true", env={"PATH": "/nowhere"})
        for gres in ("gpu", "gpu:a100")
    )
    (script,) = arrays(ran)
    assert "#SBATCH --gres=gpu:h100:8\n" in script.read_text()
    assert (refused.code, "disagree" in refused.text) == (2, True)
