"""Runs the command in a fork of a process that has imported the package, which saves `make quick` most of its time."""

import multiprocessing
import os
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *(f"runner.cli.{name}" for name in ("main", "run", "verbs.plan", "verbs.report", "verbs.predict")),
        *("runner.engines.estimator.adapter", "runner.estimate.predict", "runner.estimate.workloads.train"),
        *("runner.reporting.report.of_plan", "runner.reporting.report.page", "runner.reporting.summarize", "forked"),
    ]
)


def _run(argv, folder, env, log):
    from runner.cli.main import main

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.argv = ["meshrunner", *argv]
    sys.exit(main())


class Forked(_CONTEXT.Process):
    """With as much of Popen as a test of a finished command uses."""

    def __init__(self, argv, folder, env, log):
        super().__init__(target=_run, args=(argv, folder, dict(env), log))
        self.start()

    def wait(self, timeout=None):
        self.join(timeout)
        assert self.exitcode is not None, "it did not end in time"
        return self.exitcode
