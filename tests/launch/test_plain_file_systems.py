"""A file system with no flock and no hard links, as some Lustre and FUSE mounts are. The C library says so here."""

import errno
import os
import signal
import subprocess
import sys

import pytest
from commands import TRIAL_PLUGIN, Meshrunner, events, wait_for

from runner.core import locks

QUICK = ("engine=trial", "iters=3", "warmup=1")
REFUSALS = """
#include <errno.h>
#include <stdlib.h>
int flock() { errno = atoi(getenv("FLOCK_ERRNO")); return -1; }
int link() { errno = EPERM; return -1; }
int linkat() { errno = EPERM; return -1; }
"""


@pytest.fixture(scope="module")
def refusing(tmp_path_factory):
    library = tmp_path_factory.mktemp("refusals") / "refusals.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=REFUSALS.encode(), check=True)
    return {"LD_PRELOAD": str(library), "FLOCK_ERRNO": str(errno.ENOSYS)}


@pytest.fixture
def plain(tmp_path, refusing):
    with Meshrunner(tmp_path, env=TRIAL_PLUGIN | refusing) as command:
        yield command


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_an_estimate_works(plain, number):
    ran = plain("engine=estimator", "arch=llama", env={"FLOCK_ERRNO": str(number)})
    assert (ran.code, ran.result["status"], "Warning" in ran.text) == (0, "estimated", False), ran.text


@pytest.mark.engine
def test_cancel_keeps_results_and_resumes_that_race_run_each_point_once(plain):
    gate, ledger = plain.folder / "gate", plain.folder / "ledger"
    words = ("seed=1,2,3", f"engine.gate=/,{gate},/", "paired=[seed,engine.gate]", f"engine.ledger={ledger}")
    ran = plain.start("-m", *QUICK, *words, "tracking=wandb")
    wait_for(lambda: events(ran.out / "1", "phase"))
    assert "1 ok, 1 running, 1 queued" in plain("status", ran.out).text
    assert plain("cancel", ran.out).code == 0
    assert (ran.code, ran.statuses) == (1, ["ok", "cancelled", "cancelled"])
    assert list(ran.out.rglob("*.wandb")), ran.text
    gate.touch()
    assert [one.code for one in [plain.start("resume", ran.out) for _ in range(2)]] == [0, 0]
    assert ledger.read_text().split() == ["1", "2", "3"]


@pytest.mark.engine
def test_a_killed_command_leaves_no_lock_behind(plain):
    gate = plain.folder / "gate"
    ran = plain.start("-m", *QUICK, "seed=1,2", f"engine.gate={gate}")
    wait_for(lambda: events(ran.out / "0", "phase"))
    os.killpg(ran.process.pid, signal.SIGKILL)
    ran.process.wait()
    gate.touch()
    assert (plain("resume", ran.out).code, ran.statuses) == (0, ["ok", "ok"])


def test_a_holder_on_another_machine_is_waited_for_while_it_lives(tmp_path, refusing, monkeypatch):
    """It has a host name and sockets of its own."""
    hold = "import sys, pathlib, runner.core.locks as locks\nlocks.LEASE_S = 2.0\n"
    hold += "with locks.locked(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    elsewhere = ["unshare", "--uts", "--net", "sh", "-c", 'hostname elsewhere && exec "$@"', "-", sys.executable, "-c"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    def no_flock(*_):
        raise OSError(errno.ENOSYS, "no flock")

    monkeypatch.setattr(locks.fcntl, "flock", no_flock)
    monkeypatch.setattr(locks, "LEASE_S", 2.0)
    with subprocess.Popen([*elsewhere, hold, tmp_path / "a.lock"], env=os.environ | refusing, **pipes) as holder:
        assert holder.stdout.readline()
        with pytest.raises(BlockingIOError), locks.locked(tmp_path / "a.lock", wait=False):
            pass
        holder.kill()
    with locks.locked(tmp_path / "a.lock", wait=False) as descriptor:
        assert descriptor > 2
