"""Seeded kills and a full disk. After `resume`, every point is done once, and no finished result has changed.

`make faults` runs fifty seeds under each launcher.
"""

import contextlib
import json
import os
import random
import signal
import subprocess
import time

import psutil
import pytest
from commands import TRIAL_PLUGIN, Meshrunner, events, processes_of, wait_for

pytestmark = pytest.mark.engine

SEEDS = int(os.environ.get("FAULT_SEEDS", 3))
POINTS = 4


def sweep_words(folder, *more):
    return (
        "-m",
        "engine=trial",
        "iters=4",
        "engine.step_s=0.04",
        f"seed=range({POINTS})",
        "device=cpu",
        f"engine.ledger={folder}/ledger",
        *more,
    )


def finished(out):
    """Fails on a result that is not whole."""
    stored = {path: path.read_bytes() for path in out.glob("[0-9]*/result.json")}
    return {path: text for path, text in stored.items() if json.loads(text)["status"] == "ok"}


def check(command, out, before):
    assert {path: path.read_bytes() for path in before} == before
    assert len(finished(out)) == POINTS
    ledger = (command.folder / "ledger").read_text().split()
    for point in range(POINTS):
        folder = out / str(point)
        earlier = list(folder.glob("attempts/*"))
        assert not [
            path for path in folder.glob("attempts/*/result.json") if json.loads(path.read_text())["status"] == "ok"
        ]
        # Work is done again only for an attempt that was killed between its last step and its result.
        assert 1 <= ledger.count(str(point)) <= 1 + len(earlier)
        assert len(events(folder, "start")) == 1
        if folder / "result.json" in before:
            assert all(attempt.stat().st_mtime <= (folder / "result.json").stat().st_mtime for attempt in earlier)


def kill_one(out, word, rng):
    """Whether there was such a process to kill."""
    with contextlib.suppress(psutil.Error, IndexError):
        rng.choice(
            [process for process in processes_of(out) if word in process.cmdline() and "srun" not in process.name()]
        ).kill()
        return True
    return False


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("launcher", ["local", "slurm"])
def test_resume_after_a_kill(request, launcher, seed):
    command = request.getfixturevalue("trial" if launcher == "local" else "on_slurm")
    rng, victim = random.Random(seed), ("driver", "rank", "job")[seed % 3]
    ran = command.start(
        *sweep_words(command.folder, f"launcher={launcher}", *["launcher.max_running=2"] * (launcher == "slurm"))
    )
    wait_for(lambda: (ran.out / "sweep.json").exists())
    if (point := rng.randrange(-(victim == "driver"), POINTS - 1)) >= 0:  # -1: while it is still submitting
        wait_for(lambda: events(ran.out / str(point), "start"))
    time.sleep(rng.uniform(0, 0.4 if point >= 0 else 0.1))
    if victim == "driver":
        os.killpg(ran.process.pid, signal.SIGKILL)
    else:
        word = (
            "trial.worker"
            if victim == "rank"
            else "runner.launch." + ("supervisor" if launcher == "local" else "slurm.job")
        )
        wait_for(lambda: kill_one(ran.out, word, rng) or ran.process.poll() is not None)
    ran.process.wait(120)
    before = finished(ran.out)
    resumed = command("resume", ran.out)
    assert resumed.code == 0, resumed.text
    check(command, ran.out, before)
    assert not processes_of(ran.out)


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 2 MiB, in a mount namespace of its own; `.path` is where this process sees it."""
    (tmp_path / "disk").mkdir()
    mount = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        "mount -t tmpfs -o size=2m small $0 && echo && exec cat",
        tmp_path / "disk",
    ]
    with subprocess.Popen(mount, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        with Meshrunner(
            tmp_path, ["nsenter", f"--target={holder.pid}", "--mount", f"--wd={tmp_path}"], TRIAL_PLUGIN
        ) as command:
            yield command, type(tmp_path)(f"/proc/{holder.pid}/root{tmp_path}/disk")


@pytest.mark.parametrize("seed", range(max(SEEDS // 5, 2)))
def test_resume_after_a_full_disk(small_disk, seed):
    (command, disk), rng = small_disk, random.Random(seed)
    ran = command.start(*sweep_words(command.folder), out="disk/out")
    point = str(rng.randrange(POINTS - 1))
    wait_for(lambda: events(disk / "out" / point, "start"))
    time.sleep(rng.uniform(0, 0.5))
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(2**22))
    assert ran.code == 1
    assert "No space left" in ran.text
    assert "Traceback" not in ran.text
    before = finished(disk / "out")
    (disk / "filler").unlink()
    assert command("resume", ran.out).code == 0
    check(command, disk / "out", before)
    assert not processes_of(ran.out)
