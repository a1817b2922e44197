"""What a real cluster withholds: nodes, room in the queue, cores, memory and time."""

import json
import os
import re
import shutil
import sys
import time
from pathlib import Path

import pytest
from commands import TRIAL_PLUGIN, Meshrunner, events, wait_for
from slurm_cluster import Cluster

from runner.core.result import Result
from runner.launch.suspension import after_suspensions

QUICK = ("engine=trial", "iters=3", "warmup=1", "launcher=slurm", "device=cpu")


def in_queue(cluster):
    return cluster.jobs("%i", states="running,pending,suspended")


def test_a_job_waits_for_a_drained_node_and_one_that_no_node_suits_does_not(on_slurm, slurm_cluster):
    slurm_cluster.run("scontrol", "update", "NodeName=node2", "State=DRAIN", "Reason=repair")
    ran = on_slurm.start("-m", *QUICK, "launcher.gpus_per_node=1", "dp=2,3")
    wait_for(lambda: in_queue(slurm_cluster) or ran.process.poll() is not None)
    assert "1 queued, 1 invalid" in on_slurm("status", ran.out).text
    slurm_cluster.run("scontrol", "update", "NodeName=node2", "State=RESUME")
    assert (ran.code, ran.statuses) == (0, ["ok", "invalid"])


@pytest.fixture(scope="module")
def strict_cluster():
    """Two jobs a user, a flat 1 GB a job, and a core and some memory of each node kept for the system."""
    edits = {"DefMemPerCPU=2000": "DefMemPerNode=1024", "CPUs=4": "CPUs=7 CoreSpecCount=1 MemSpecLimit=1808"}
    edits["PriorityTier=2"] = "PriorityTier=2 MaxMemPerNode=3000"
    with Cluster(accounting=True, edits=edits) as cluster:
        cluster.run("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxSubmitJobsPerUser=2")
        wait_for(lambda: not cluster.run("sh", "-c", "sbatch --test-only -a 0-2 --wrap true && echo", check=False))
        yield cluster


@pytest.fixture
def strict(tmp_path, strict_cluster):
    with Meshrunner(tmp_path, strict_cluster.prefix, strict_cluster.env | TRIAL_PLUGIN) as command:
        yield command
    strict_cluster.reset()


def test_a_sweep_is_submitted_as_the_limit_on_jobs_allows(strict):
    ledger = strict.folder / "ledger"
    ran = strict("-m", *QUICK, "seed=range(5)", f"engine.ledger={ledger}")
    assert (ran.code, ran.statuses) == (0, ["ok"] * 5), ran.text
    assert sorted(ledger.read_text().split()) == list("01234")
    assert "sbatch: error" not in ran.text


def test_points_that_were_held_back_are_told_of_and_cancelled_and_resumed(strict, strict_cluster):
    gate = strict.folder / "gate"
    ran = strict("-m", *QUICK, "seed=range(3)", f"engine.gate={gate}", "launcher.wait=false")
    assert "1 of the points are not yet submitted" in ran.text
    assert "QOSMaxSubmitJobPerUserLimit" in "".join(strict("status", ran.out).text.split())
    waiting = strict.start("resume", ran.out)
    wait_for(lambda: "held back" in waiting.text)
    strict("cancel", ran.out)
    assert (waiting.code, ran.statuses, in_queue(strict_cluster)) == (1, ["cancelled"] * 3, [])
    gate.touch()
    assert (strict("resume", ran.out).code, ran.statuses) == (0, ["ok"] * 3)


def test_a_job_gets_its_gpus_share_of_the_cores_and_memory_that_jobs_may_have(strict, strict_cluster):
    ran = strict("-m", "engine=trial", "iters=3", "launcher=slurm", "dp=1,2")
    assert ran.statuses == ["ok", "ok"], ran.text
    assert strict_cluster.jobs("%C", "%m")[-2:] == [("3", "4G"), ("6", "8G")]


@pytest.mark.parametrize(
    ("word", "asked"),
    [
        ("launcher.sbatch.mem-per-cpu=100M", []),
        ("launcher.memory_gib=2", ["2048M"]),
        ("launcher.partition=urgent", ["1500M"]),
    ],
)
def test_the_share_of_memory_yields_to_the_user_and_to_the_partitions_limit(strict, word, asked):
    ran = strict("engine=trial", "launcher=slurm", "dry_run=true", word)
    assert re.findall(r"--mem=(.*)", next(ran.out.glob("slurm/*.sbatch")).read_text()) == asked


def test_no_memory_is_asked_for_where_the_site_forbids_it(on_slurm):
    (wrapper := on_slurm.folder / "sbatch").write_text(
        '#!/bin/sh\nscript=$(cat)\ncase $script in *--mem=*) echo "error: no --mem here" >&2; exit 1;; esac\n'
        f'echo "$script" | {shutil.which("sbatch")} "$@"\n'
    )
    wrapper.chmod(0o755)
    path = {"PATH": f"{on_slurm.folder}:{os.environ['PATH']}"}
    ran = on_slurm("engine=trial", "launcher=slurm", "dry_run=true", env=path)
    assert (ran.code, "--mem" in next(ran.out.glob("slurm/*.sbatch")).read_text()) == (0, False)


def test_resume_beside_running_jobs_keeps_to_the_cap(on_slurm, slurm_cluster):
    gate = on_slurm.folder / "gate"
    words = ("-m", *QUICK, "seed=range(4)", "launcher.max_running=2", f"engine.gate={gate}", "launcher.wait=false")
    ran = on_slurm(*words)
    wait_for(lambda: all(events(ran.out / point, "phase") for point in "01"))
    slurm_cluster.run("scancel", "--state=pending", "--user=root")
    assert "2 of the points are not yet submitted" in on_slurm("resume", ran.out, "--no-wait").text
    assert len(in_queue(slurm_cluster)) == 2
    gate.touch()
    assert (on_slurm("resume", ran.out).code, ran.statuses) == (0, ["ok"] * 4)


def test_time_under_suspend_is_not_the_runs(on_slurm, slurm_cluster):
    gate = on_slurm.folder / "gate"
    ran = on_slurm.start(*QUICK, "time_limit_s=10", f"engine.gate={gate}")
    wait_for(lambda: events(ran.out, "phase"))
    ((job,),) = slurm_cluster.jobs("%A", states="running")
    slurm_cluster.run("scontrol", "suspend", job)
    time.sleep(13)
    slurm_cluster.run("scontrol", "resume", job)
    time.sleep(1)
    gate.touch()
    assert (ran.code, ran.result["status"]) == (0, "ok"), ran.text
    assert "was suspended for" in ran.result["method"]["note"]


@pytest.mark.parametrize(
    ("workload", "samples", "status"),
    [
        ("train", [1, 61, 1], "ok"),
        ("train", [1, 61], "cancelled"),
        ("train", [1], "ok"),
        ("serve", [1] * 9, "cancelled"),
    ],
)
def test_a_suspension_never_stays_in_a_figure(workload, samples, status):
    series = {"step_time_s": samples, "latency_s": samples}
    result = Result(status="ok", spec={"workload": workload}, samples=series, metrics={"step_time_s": 1.0})
    after = after_suspensions(result, [60.0])
    assert (after.status, bool(after.metrics)) == (status, status == "ok")


def test_a_copy_of_a_queued_sweep_owns_none_of_its_jobs(on_slurm, slurm_cluster):
    copy, link = on_slurm.folder / "copy", on_slurm.folder / "link"
    ran = on_slurm("-m", *QUICK, "seed=1,2", "launcher.sbatch.hold=true", "launcher.wait=false")
    shutil.copytree(ran.out, copy)
    assert "Nothing is queued or running" in on_slurm("cancel", copy).text
    on_slurm("resume", copy, "--no-wait")
    assert len(in_queue(slurm_cluster)) == 4
    link.symlink_to(copy.rename(on_slurm.folder / "moved"))
    assert "Cancelled" in on_slurm("cancel", link).text
    left = in_queue(slurm_cluster)
    assert len(left) == 2
    slurm_cluster.run("scontrol", "release", ",".join(job for (job,) in left))
    assert (on_slurm("resume", ran.out).code, ran.statuses) == (0, ["ok", "ok"])
    assert not list(ran.out.glob("*/attempts"))


def test_a_sweep_that_the_first_release_queued_finishes_and_resumes(on_slurm, slurm_cluster):
    """The stored sample, with its point made small and its batch script as that release wrote them."""
    folder = shutil.copytree(Path(__file__).parents[2] / "stored" / "format-1" / "queued", on_slurm.folder / "queued")
    for name in ("sweep.json", "point.json"):
        stored = json.loads((folder / name).read_text())
        spec = stored.get("points", [stored])[0]["spec"]
        spec |= {"engine": {"name": "trial", "torchrun": False, "shared": False}, "device": "cpu", "iters": 3}
        spec["engine"] |= {"fault": "none", "fault_rank": 0, "gate": None, "ledger": None, "step_s": 0.01}
        spec["launcher"] |= {"chdir": str(folder), "cpus_per_gpu": 1}
        (folder / name).write_text(json.dumps(stored))
    (record,) = folder.glob("slurm/*.json")
    record.with_suffix(".sbatch").write_text(
        f"#!/bin/bash\n#SBATCH --array=0-0%1\n#SBATCH --job-name={record.stem}\n"
        f"#SBATCH --output={record.with_suffix('')}_%a.log\n"
        "\n# command\nexport SUBMITIT_EXECUTOR=slurm\n"
        f"srun {sys.executable} -P -m runner.launch.slurm.job {record} --single\n"
    )

    def queue():
        export = f"--export=ALL,PYTHONPATH={TRIAL_PLUGIN['PYTHONPATH']}"
        return slurm_cluster.run("sbatch", "--hold", "--parsable", export, record.with_suffix(".sbatch")).strip()

    job = queue()
    copy = shutil.copytree(folder, on_slurm.folder / "copy")
    assert "Nothing is queued" in on_slurm("cancel", copy).text
    assert "1 queued" in on_slurm("status", folder).text
    slurm_cluster.run("scontrol", "release", job)
    adopted = on_slurm("resume", folder)
    assert (adopted.code, adopted.result["environment"]["slurm_job"]) == (0, job), adopted.text
    assert on_slurm("resume", copy).result["status"] == "ok"
