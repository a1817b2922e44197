"""What a Slurm job runs on each of its nodes: `python -m runner.launch.slurm.job ARRAY.json [--single]`."""

import os
import sys
from pathlib import Path

import submitit

from runner.core.sweep import shelve_attempt
from runner.launch.placement import RankPlacement
from runner.launch.slurm.arrays import read_array
from runner.launch.slurm.endings import BEGINNING
from runner.launch.supervisor import had_accident, on_signals, supervise
from runner.launch.watch import Stopped


def main(argv: list[str]) -> int:
    """Exits 1 unless every point is `ok`, so that Slurm shows a failed run as failed."""
    stop_reason, job, record = on_signals(), submitit.JobEnvironment(), Path(argv[0])
    task = read_array(record).tasks[int(job.array_task_id or 0)]
    folders = [record.parents[1] / ("" if "--single" in argv else str(number)) for number in task]
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if job.node == 0:
        print(f"{BEGINNING} {restarts + 1} of job {job.job_id}, on {', '.join(job.hostnames)}", flush=True)
        for folder in filter(had_accident, folders if restarts else ()):  # such as the loss of a node
            shelve_attempt(folder)
    placement = RankPlacement(
        job.node, job.num_nodes, job.hostnames[1:] or RankPlacement.peers, f"{job.job_id}.{restarts}"
    )
    try:
        return int(not supervise(folders, placement, stop_reason))
    except Stopped as stop:
        # Only Slurm knows whether this is a time limit, scancel or a requeue, so the result is left to who asks it.
        print(stop, flush=True)
        return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
