"""What Slurm itself does to a job, on clusters with and without accounting."""

import pytest
from commands import TRIAL_PLUGIN, Meshrunner, events, wait_for
from slurm_cluster import Cluster

pytestmark = pytest.mark.engine

QUICK = ("engine=trial", "iters=3", "launcher=slurm", "device=cpu")


def job_of(ran):
    (record,) = ran.out.glob("slurm/*.json")
    return record.read_text().rpartition('"job_id": "')[2].partition('"')[0]


def held(command, *words):
    """A submitted run that waits in its first step."""
    ran = command(*QUICK, f"engine.gate={command.folder}/gate", "launcher.wait=false", *words)
    wait_for(lambda: events(ran.out, "phase"))
    return ran


def forget_ended_jobs(cluster):
    """As MinJobAge does after five minutes."""
    settings = cluster.home / "slurm.conf"
    settings.write_text(settings.read_text() + "MinJobAge=2\n")
    cluster.run("scontrol", "reconfigure")
    wait_for(lambda: not cluster.jobs("%i"), 150)


def test_each_ending_is_told_by_squeue_by_sacct_and_by_the_log_alone(tmp_path):
    """Three copies of each job are looked at in three ways. They run together, since Slurm is slow to act."""
    with (
        Cluster(accounting=True) as cluster,
        Meshrunner(tmp_path, cluster.prefix, cluster.env | TRIAL_PLUGIN) as command,
    ):
        runs = {}

        def three(status, *words):
            runs[status, words] = [held(command, *words) for _ in range(3)]
            return runs[status, words]

        for ran in three("timeout", "launcher.nodelist=node1"):
            cluster.run("scontrol", "update", f"JobId={job_of(ran)}", "EndTime=now+2")
        for ran in three("cancelled", "launcher.nodelist=node2"):
            cluster.run("scancel", job_of(ran))
        growing = ("engine.fault=grow", "launcher.sbatch.mem=400M", "launcher.wait=false", "launcher.nodelist=node2")
        runs["oom", growing] = [command(*QUICK, *growing) for _ in range(3)]
        runs["cancelled", ()] = [command(*QUICK, "launcher.sbatch.hold=true", "launcher.wait=false") for _ in range(3)]
        for ran in runs["cancelled", ()]:
            cluster.run("scancel", job_of(ran))
        wait_for(lambda: not cluster.jobs("%i", states="running,pending,completing"))
        three("crashed", "launcher.nodelist=node2", "launcher.requeue=false")
        cluster.kill_node("node2")
        wait_for(lambda: not cluster.jobs("%i", states="running,completing"))

        def statuses(copy, **options):
            for copies in runs.values():
                command("status", copies[copy].out, **options)
            return [copies[copy].result["status"] for copies in runs.values()]

        expected = [status for status, _ in runs]
        assert statuses(0) == expected
        forget_ended_jobs(cluster)
        assert statuses(1) == expected
        assert "A node of job" in list(runs.values())[-1][1].result["reason"]
        (tmp_path / "only").mkdir()
        (tmp_path / "only" / "squeue").symlink_to("/usr/bin/squeue")
        command.prefix[0] = "/usr/bin/nsenter"
        assert statuses(2, env={"PATH": str(tmp_path / "only")}) == expected


def start_at_once(cluster, ran):
    """A requeued job would wait two minutes. In the second of its end, a node would refuse it as revoked."""
    wait_for(lambda: cluster.jobs("%F", states="pending") == [(job_of(ran),)])
    cluster.run("scontrol", "update", f"JobId={job_of(ran)}", "StartTime=now+3")


@pytest.mark.parametrize("requeue", ["true", "false"])
def test_a_preempted_job_is_requeued_and_finishes(on_slurm, slurm_cluster, requeue):
    ran = held(on_slurm, f"launcher.requeue={requeue}")
    slurm_cluster.run("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")
    if requeue == "false":
        wait_for(lambda: on_slurm("status", ran.out) and (ran.out / "result.json").exists())
        assert ran.result["status"] == "cancelled"
        assert "preempted" in ran.result["reason"]
        return
    assert "1 queued" in on_slurm("status", ran.out).text
    (on_slurm.folder / "gate").touch()
    start_at_once(slurm_cluster, ran)
    assert on_slurm("resume", ran.out).code == 0
    assert ran.result["ranks"][0]["sees"]["SLURM_RESTART_COUNT"] == "1"


def test_a_job_whose_node_dies_finishes_on_another(on_slurm, slurm_cluster):
    ran = held(on_slurm)
    dead = events(ran.out, "start")[0]["host"]
    slurm_cluster.kill_node(dead)
    (on_slurm.folder / "gate").touch()
    start_at_once(slurm_cluster, ran)
    assert on_slurm("resume", ran.out).code == 0
    assert ran.result["environment"]["hosts"] != [dead]


def test_cancel_ends_running_and_queued_jobs_and_resume_runs_them(on_slurm, slurm_cluster):
    gate = on_slurm.folder / "gate"
    ran = on_slurm(
        "-m", *QUICK, "seed=range(5)", "launcher.max_running=2", f"engine.gate={gate}", "launcher.wait=false"
    )
    wait_for(lambda: events(ran.out / "0", "phase"))
    assert on_slurm("cancel", ran.out).code == 0
    assert ran.statuses == ["cancelled"] * 5
    assert not slurm_cluster.jobs("%i", states="running,pending")
    gate.touch()
    assert (on_slurm("resume", ran.out).code, ran.statuses) == (0, ["ok"] * 5)


def test_a_job_that_cannot_start_meshrunner_shows_its_log(on_slurm):
    ran = on_slurm(*QUICK, "launcher.python=/nowhere/python")
    assert (ran.code, ran.result["status"]) == (1, "crashed")
    assert "/nowhere/python" in ran.result["reason"]
