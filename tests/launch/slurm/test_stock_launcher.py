"""`hydra/launcher=submitit_slurm`, on a real cluster that keeps no accounts."""

import pytest
from commands import events, wait_for

STOCK = ("engine=trial", "iters=3", "hydra/launcher=submitit_slurm")


def test_its_settings_reach_slurm_and_the_commands_controls_hold(on_slurm, slurm_cluster):
    settings = ("name=nightly", "partition=urgent", "cpus_per_task=2", "timeout_min=7", "setup=['export NOTE=set']")
    ledger = on_slurm.folder / "ledger"
    words = ("-m", *STOCK, "seed=1,1", "tp=1,3", "repeats=2", f"engine.ledger={ledger}")
    ran = on_slurm(*words, *(f"hydra.launcher.{setting}" for setting in settings))
    assert (ran.code, ran.statuses) == (0, ["ok", "invalid", "ok"]), ran.text
    assert slurm_cluster.jobs("%P", "%C", "%l", "%T", name="nightly") == [("urgent", "2", "7:00", "COMPLETED")] * 2
    assert ran.results[0]["ranks"][0]["sees"]["NOTE"] == "set"
    assert ledger.read_text().split() == ["1", "1"]
    assert len(list(ran.out.glob(".submitit/*/*_submitted.pkl"))) == 2  # that launcher did submit them


def test_one_run_is_submitted_too_and_may_span_nodes(on_slurm):
    ran = on_slurm(*STOCK, "engine.torchrun=true", "dp=2", "hydra.launcher.nodes=2")
    assert (ran.code, ran.result["environment"]["hosts"]) == (0, ["node1", "node2"]), ran.text


def test_a_job_gets_the_gpus_that_were_asked_for_and_a_point_that_needs_more_is_invalid(on_slurm):
    ran = on_slurm("-m", *STOCK, "dp=1,4", "hydra.launcher.gres=gpu:a100_40gb:2")
    first, second = ran.results
    assert (first["spec"]["hardware"]["name"], first["ranks"][0]["sees"]["CUDA_VISIBLE_DEVICES"]) == (
        "a100-40gb",
        "0,1",
    )
    assert (second["status"], "hydra.launcher.nodes=1" in second["reason"]) == ("invalid", True)


def test_a_dry_run_submits_nothing_and_what_cannot_fit_is_pruned(on_slurm, slurm_cluster):
    before = slurm_cluster.jobs("%i")
    words = ("arch=llama,llama3-70b", "hydra.launcher.gpus_per_node=1", "hydra.launcher.partition=urgent")
    ran = on_slurm("-m", *STOCK, *words, "dry_run=true")
    assert (ran.code, "pruned arch=llama3-70b" in ran.text, ran.results) == (0, True, []), ran.text
    assert set(slurm_cluster.jobs("%i")) <= set(before)
    assert (on_slurm("resume", ran.out).code, ran.statuses) == (0, ["ok", "pruned"])
    assert slurm_cluster.jobs("%P")[-1] == ("urgent",)


def test_a_cancelled_job_and_a_failed_one_lose_no_other_result(on_slurm, slurm_cluster):
    ran = on_slurm.start("-m", *STOCK, "engine.fault=hang,raise,none", "hydra.launcher.name=mixed")
    wait_for(lambda: events(ran.out / "0", "step"))
    slurm_cluster.run("scancel", slurm_cluster.jobs("%F", name="mixed")[0][0] + "_0")
    assert (ran.code, ran.statuses) == (1, ["cancelled", "crashed", "ok"]), ran.text
    assert slurm_cluster.jobs("%T", name="mixed") == [("CANCELLED",), ("FAILED",), ("COMPLETED",)]


def test_each_node_and_a_failed_setup_line_work_as_under_our_launcher(on_slurm):
    ran = on_slurm(*STOCK, "each_node=true", """hydra.launcher.setup=['[ "$SLURMD_NODENAME" = node1 ]']""")
    assert ran.statuses == ["ok", "crashed"], ran.text
    assert "failed with code 1" in ran.results[1]["reason"]


@pytest.mark.parametrize(
    ("word", "told"),
    [
        ("hydra.launcher.tasks_per_node=8", "hydra.launcher.tasks_per_node must be 1"),
        ("launcher=slurm", "both say where runs go"),
        ("device=cuda", "hydra.launcher.gpus_per_node"),
        ("hydra.launcher.qos=a\\b", "backslash"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_submitted(on_slurm, word, told):
    ran = on_slurm(*STOCK, word)
    assert (ran.code, ran.out.exists(), told in ran.text) == (2, False, True), ran.text
