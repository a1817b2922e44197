"""Whatever happens to a run, it ends as one result with the right status, and no process stays."""

import os
import signal

import pytest
from commands import events, processes_of, wait_for

from runner.core.spec import RunSpec
from runner.engines.worker_protocol import log_path
from runner.launch.failures import root_cause

pytestmark = pytest.mark.engine

RANKS = ("engine=trial", "engine.torchrun=true", "dp=2", "iters=5", "engine.fault_rank=1")


def test_a_step_takes_as_long_as_its_slowest_rank_and_warm_up_is_left_out(trial):
    ran = trial(*RANKS, "warmup=2", "engine.step_s=0.05", "env.NOTE=a b")
    result = ran.result
    assert (ran.code, result["status"], result["reason"], result["format"]) == (0, "ok", None, 1)
    assert len(result["samples"]["step_time_s"]) == 5
    assert min(result["samples"]["step_time_s"]) >= 0.1  # rank 1 sleeps twice as long
    assert result["metrics"]["loss"] == 1 / 7
    assert "mfu" not in result["metrics"]
    assert (result["environment"]["device"], result["environment"]["backend"]) == ("cpu", "gloo")
    assert [rank["sees"]["NOTE"] for rank in result["ranks"]] == ["a b", "a b"]
    assert "CPU" in ran.text.splitlines()[0]


@pytest.mark.parametrize(
    ("fault", "status", "told"),
    [
        ("raise", "crashed", "ValueError: the planted error"),
        ("segfault", "crashed", "SIGSEGV"),
        ("exit", "crashed", "exited with code 3"),
        ("allocate", "oom", "can't allocate memory"),
        ("device_oom", "oom", "recompute=full"),
        ("diverge", "diverged", "loss is nan"),
    ],
)
def test_the_rank_that_failed_first_is_named(trial, fault, status, told):
    ran = trial(*RANKS, f"engine.fault={fault}")
    assert (ran.code, ran.result["status"], ran.result["metrics"]) == (1, status, {})
    assert ran.result["reason"].startswith("Rank 1 on ")
    assert told in ran.result["reason"]
    assert str(ran.out / "ranks" / "1.log") in ran.result["reason"]
    assert not processes_of(ran.out)


def test_a_hang_ends_at_the_time_limit_and_says_where(trial):
    ran = trial(*RANKS, "engine.fault=hang", "time_limit_s=15")
    assert (ran.code, ran.result["status"]) == (1, "timeout")
    assert "Rank 1" in ran.result["reason"]
    assert "hang_here" in ran.result["reason"]
    assert not processes_of(ran.out)


def test_host_memory_over_the_limit_is_oom(trial):
    ran = trial("engine=trial", "engine.fault=grow", "launcher.memory_gib=0.3")
    assert (ran.code, ran.result["status"]) == (1, "oom")
    assert "launcher.memory_gib=0.3" in ran.result["reason"]


def test_sigkill_is_oom_only_where_the_kernel_killed_for_memory(tmp_path):
    spec = RunSpec.model_construct(micro_batch=1, workload="train", recompute="none", zero=0, gpus=2)
    log_path(tmp_path, 0).parent.mkdir()
    started = {"event": "start", "at": 0, "host": "a"}
    lost_peer = {"event": "failure", "at": 1, "status": "crashed", "message": "Connection closed by peer"}
    seen = {0: [started, lost_peer], 1: [started, {"event": "exit", "at": 2, "code": -9, "stopped": False}]}
    by_hand = root_cause(spec, seen, tmp_path)
    seen[1][1]["oom_kill"] = True
    assert root_cause(spec, seen, tmp_path).status == "oom"
    assert by_hand.status == "crashed"
    assert str(by_hand).startswith("Rank 1 on a failed first: it was killed by SIGKILL")


def waiting(trial, *words):
    ran = trial.start("engine=trial", f"engine.gate={trial.folder}/gate", *words)
    wait_for(lambda: any(events(folder, "phase") for folder in (ran.out, ran.out / "0")))
    return ran


def test_ctrl_c_cancels(trial):
    ran = waiting(trial, "engine.torchrun=true", "dp=2")
    os.killpg(ran.process.pid, signal.SIGINT)
    assert (ran.code, ran.result["status"]) == (1, "cancelled")
    assert "Traceback" not in ran.text
    assert not processes_of(ran.out)


def test_ctrl_c_gives_every_point_of_a_sweep_a_result(trial):
    ran = waiting(trial, "-m", "seed=1,2,3")
    os.killpg(ran.process.pid, signal.SIGINT)
    assert (ran.code, ran.statuses) == (1, ["cancelled"] * 3)


def test_a_killed_command_leaves_a_result_and_no_process(trial):
    ran = waiting(trial, "engine.torchrun=true", "dp=2")
    os.killpg(ran.process.pid, signal.SIGKILL)
    wait_for(lambda: not processes_of(ran.out))
    assert ran.result["status"] == "cancelled"


@pytest.mark.parametrize("command_too", [False, True])
def test_a_killed_supervisor_leaves_no_process(trial, command_too):
    ran = trial.start("engine=trial", "engine.fault=child")
    wait_for(lambda: any("-c" in one.cmdline() for one in processes_of(ran.out)))
    (supervisor,) = [one for one in processes_of(ran.out) if "runner.launch.supervisor" in one.cmdline()]
    if command_too:
        supervisor.suspend()
        ran.process.kill()
    supervisor.kill()
    wait_for(lambda: not processes_of(ran.out))
    assert command_too or (ran.code, ran.result["status"]) == (1, "crashed")


def test_a_process_that_left_its_session_is_ended_too(trial):
    ran = trial("engine=trial", "engine.fault=daemon", "iters=3")
    assert ran.result["status"] == "ok"
    assert not processes_of(ran.out)


def test_a_secret_reaches_no_file(trial):
    ran = trial("engine=trial", "engine.fault=leak", env={"HF_TOKEN": "hf_0123456789abcdef"})
    assert "refused [secret]" in ran.result["reason"]
    assert not [path for path in trial.folder.rglob("*") if path.is_file() and b"hf_0123" in path.read_bytes()]


def test_two_runs_share_a_machine(trial):
    both = [waiting(trial, "engine.torchrun=true", "dp=2", "iters=3") for _ in range(2)]
    (trial.folder / "gate").touch()
    assert [ran.code for ran in both] == [0, 0]
    assert len({ran.result["ranks"][0]["sees"]["MASTER_PORT"] for ran in both}) == 2
