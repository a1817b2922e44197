"""What a rank's own process sees to: its output, its record, and all that it started."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from commands import Meshrunner, events, processes_of, wait_for

from runner.engines.collect import collect_steps
from runner.engines.worker_protocol import RunFailed, emit, events_path, log_path, read_events
from runner.launch.failures import root_cause
from runner.launch.processes import MARK_VARIABLE, end_all, new_mark
from runner.resolve.spec import resolve

SCRIPT = ("engine=command", "engine.per=node", "device=cpu")
ARCH = {"name": "tiny", "family": "llama", "layers": 2, "hidden": 64, "heads": 8, "vocab": 100}


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "ranks").mkdir()
    return resolve({"arch": ARCH, "engine": {"name": "autosp"}, "iters": 4, "warmup": 0})


@pytest.mark.engine
def test_a_process_in_a_session_of_its_own_ends_when_the_command_and_the_supervisor_are_killed(meshrunner, tmp_path):
    (tmp_path / "run.sh").write_text("(setsid sh -c 'sleep 60 & echo $! > pid; wait' &)\nsleep 60\n")
    ran = meshrunner.start(*SCRIPT, "engine.argv=[sh,run.sh]")
    stray = psutil.Process(int(wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())))
    (supervisor,) = (one for one in processes_of(ran.out) if "runner.launch.supervisor" in one.cmdline())
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that neither sees the other go
        os.kill(ran.process.pid, number)
        supervisor.send_signal(number)
    wait_for(lambda: not stray.is_running() and not processes_of(ran.out), 10)


def test_ending_a_run_waits_until_its_processes_are_gone():
    mark, slow_to_free = new_mark(), "import time; held = b'x' * 2**29; print(flush=True); time.sleep(60)"
    with subprocess.Popen(
        [sys.executable, "-c", slow_to_free], env={MARK_VARIABLE: mark}, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        end_all(mark)
        assert process.poll() == -signal.SIGKILL


@pytest.mark.system
def test_output_that_a_full_disk_lost_gives_no_time(tmp_path):
    (tmp_path / "train.py").write_text("""
import contextlib, os, time
def steps(count):
    for _ in range(count):
        print('{"step_time_s": 1}', "." * 5000)
    time.sleep(0.5)
steps(7)
with contextlib.suppress(OSError), open("disk/filler", "wb") as file:
    file.write(bytes(2**22))
steps(5)
os.remove("disk/filler")
steps(1)
""")
    (tmp_path / "disk").mkdir()
    small_disk = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=2m small disk && exec "$@"', "sh"]
    with Meshrunner(tmp_path, small_disk) as command:
        ran = command(*SCRIPT, "engine.argv={python} train.py", out="disk/out")
    assert ran.code == 1
    assert "9 steps were seen, and 13 were expected" in " ".join(ran.text.split())


def test_an_event_that_was_cut_short_fails_the_run_and_the_next_is_kept(spec, tmp_path):
    emit(tmp_path, 0, "step", kind="timed", seconds=1, values={})
    with events_path(tmp_path, 0).open("a") as file:
        file.write('{"event": "step", "at": 1.5, "ki')
    emit(tmp_path, 0, "step", kind="timed", seconds=2, values={})
    assert [step["seconds"] for step in events(tmp_path, "step")] == [1, 2]
    assert "2 steps were seen, and 4 were expected" in str(root_cause(spec, {0: events(tmp_path, "failure")}, tmp_path))
    with pytest.raises(RunFailed, match="after 2 timed steps, and 4 were expected"):
        collect_steps(spec, tmp_path)


@pytest.mark.engine
def test_a_rank_that_runs_out_of_memory_under_the_users_torchrun_is_oom(meshrunner, tmp_path):
    (tmp_path / "train.py").write_text("""
import os, time
if os.environ["RANK"] == "1":
    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
time.sleep(60)
""")
    torchrun = "{python} -m torch.distributed.run --nproc-per-node {gpus_per_node} --master-port {master_port}"
    result = meshrunner(*SCRIPT, f"engine.argv={torchrun} train.py", "gpus=2").result
    assert result["status"] == "oom"
    assert "Tried to allocate 2.00 GiB" in result["reason"].splitlines()[0]


OOM = "[rank3]: torch.OutOfMemoryError: CUDA out of memory."


@pytest.mark.parametrize(
    ("lines", "oom_kill", "status"),
    [
        ([OOM, "[rank0]: RuntimeError: Connection closed by peer", "failed (exitcode: 1)"], False, "oom"),
        ([OOM, "Trying a smaller batch", "KeyError: 'labels'", "failed (exitcode: 1)"], False, "crashed"),
        ([OOM, "Trying a smaller batch", "failed (exitcode: -11)"], False, "crashed"),
        (["failed (exitcode: -9)"], True, "oom"),
        (["failed (exitcode: -9)"], False, "crashed"),
    ],
)
def test_under_a_launcher_the_error_that_ended_the_run_decides(spec, tmp_path, lines, oom_kill, status):
    log_path(tmp_path, 0).write_text("\n".join([*lines, "errors.ChildFailedError:", *["  rank : 0"] * 50]))
    emit(tmp_path, 0, "start", host="a")
    emit(tmp_path, 0, "exit", code=1, stopped=False, oom_kill=oom_kill)
    assert root_cause(spec, read_events(tmp_path), tmp_path).status == status
