"""Why a job ended without writing a result: from its state where Slurm still knows it, and from its log."""

import re
from pathlib import Path

from runner.core.result import Status
from runner.launch.failures import last_lines, with_log
from runner.launch.slurm.commands import Job
from runner.launch.slurm.setup_lines import SETUP_FAILED

ENDINGS: dict[str, tuple[Status, str]] = {
    "OUT_OF_MEMORY": ("oom", "Slurm killed {job} for using more host memory than it had. Raise launcher.memory_gib."),
    "TIMEOUT": ("timeout", "Slurm ended {job} at its time limit. Raise time_limit_s, from which that follows."),
    "DEADLINE": ("timeout", "Slurm ended {job} at its deadline."),
    "PREEMPTED": ("cancelled", "Slurm preempted {job}, and did not queue it again."),
    "NODE_FAIL": ("crashed", "A node of {job} failed."),
    "BOOT_FAIL": ("crashed", "A node of {job} failed to boot."),
    "CANCELLED": ("cancelled", "Someone cancelled {job}."),
    "FAILED": ("crashed", "Slurm's {job} failed before the run could record a result."),
    "COMPLETED": ("crashed", "Slurm's {job} ended and left no result. Do the nodes share this folder?"),
}
"""By the states in which a job stays."""

# What slurmstepd writes into a job's log.
_LOGGED = {
    "OUT_OF_MEMORY": r"oom[-_]kill event|[Ee]xceeded (job |step )?memory limit",
    "TIMEOUT": r"CANCELLED AT \S+ DUE TO TIME LIMIT",
    "PREEMPTED": r"CANCELLED AT \S+ DUE TO PREEMPTION",
    "NODE_FAIL": r"DUE TO NODE FAILURE|Node failure on",
    "CANCELLED": r"JOB \d+ ON \S+ CANCELLED AT \S+ (DUE to SIGNAL \w+ )?\*\*\*",
}
BEGINNING = "Meshrunner: attempt"
"""A job logs this first, which sets what follows apart from what ended an attempt that was requeued."""


def ending(job: Job | None, job_id: str, log: Path) -> tuple[Status, str]:
    said = last_lines(log, 100).rpartition(BEGINNING)[2]
    logged = next((state for state, pattern in _LOGGED.items() if re.search(pattern, said)), None)
    state = job.state if job and job.state in ENDINGS else logged
    if logged == "OUT_OF_MEMORY":  # a step that is killed for memory leaves its job FAILED or CANCELLED
        state = logged
    name = f"job {job_id}{f' on {job.nodes}' if job and job.nodes else ''}"
    if failed := re.search(rf"{SETUP_FAILED} (\d+) at: (.*)", said):
        text = f"The setup line `{failed[2]}` failed with code {failed[1]} in {name}, so nothing was run."
        return "crashed", with_log(text, log)
    if not log.exists():
        status, text = ENDINGS[state or "CANCELLED"]
        if state == "FAILED":
            return status, f"Slurm's {name} failed and wrote no log. The nodes must be able to write to {log.parent}."
        return status, text.format(job=name)
    status, text = ENDINGS[state or "FAILED"]
    return status, with_log(text.format(job=name), log, quote=status == "crashed")
