"""Runs `python -m runner` as a user does."""

import contextlib
import csv
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from forked import Forked

from runner.cli.verbs import VERBS
from runner.engines.worker_protocol import FOLDER_VARIABLE, read_events

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
TRIAL_PLUGIN = {"PYTHONPATH": str(ROOT / "tests" / "trial_plugin")}


def _as_on_a_terminal():
    for number in (signal.SIGINT, signal.SIGHUP):  # ignored, where the tests themselves run in the background
        signal.signal(number, signal.SIG_DFL)


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return found


def events(folder, kind, rank=0):
    """A running rank's events of one kind, so far."""
    return [event for event in read_events(folder).get(rank, []) if event["event"] == kind]


def processes_of(folder):
    """The live processes that work for a run or sweep in this folder."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if any(str(folder) in word for word in (*process.cmdline(), process.environ().get(FOLDER_VARIABLE, ""))):
                found.append(process)
    return found


@dataclass
class Ran:
    process: subprocess.Popen
    out: Path
    log: Path

    @property
    def code(self):
        return self.process.wait(timeout=500)

    @property
    def text(self):
        """All that it has printed."""
        return self.log.read_text()

    @property
    def result(self):
        assert (self.out / "result.json").exists(), self.text
        return json.loads((self.out / "result.json").read_text())

    @property
    def results(self):
        """A sweep's, in the order of its points."""
        paths = sorted(self.out.glob("[0-9]*/result.json"), key=lambda path: int(path.parent.name))
        return [json.loads(path.read_text()) for path in paths]

    @property
    def statuses(self):
        return [result["status"] for result in self.results]

    @property
    def rows(self):
        with (self.out / "results.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))


class Meshrunner:
    def __init__(self, folder, prefix=(), env=None, fork=False):
        self.folder, self.prefix, self.env, self._started = folder, list(prefix), dict(env or {}), []
        self._fork = fork

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for ran in self._started:
            ran.process.kill()
            ran.process.wait()

    def start(self, *argv, out=None, env=None):
        """A command that takes overrides gets an `out=` of its own, unless one is given."""
        argv, number = [str(word) for word in argv], len(self._started)
        if argv and argv[0] in VERBS and "OVERRIDES" not in VERBS[argv[0]].takes:
            out = out or self.folder / (argv[1] if len(argv) > 1 else "")
        else:
            out = self.folder / (out or f"out{number}")
            argv.append(f"out={out}")
        log = self.folder / f"command{number}.log"
        process = self._process(argv, self.env | (env or {}), log)
        self._started.append(Ran(process, Path(out), log))
        return self._started[-1]

    def _process(self, argv, env, log):
        if self._fork and not env:  # a variable may be one that only a new interpreter reads
            return Forked(argv, self.folder, os.environ, log)
        with log.open("w") as file:
            return subprocess.Popen(
                [*self.prefix, sys.executable, "-m", "runner", *argv],
                cwd=self.folder,
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
                preexec_fn=_as_on_a_terminal,
            )

    def __call__(self, *argv, **options):
        ran = self.start(*argv, **options)
        ran.process.wait(timeout=500)
        return ran
