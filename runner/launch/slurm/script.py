"""A job's size, and the parameters from which submitit writes its batch script."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from runner.core.spec import RunSpec
from runner.launch.base import Allocation, ranks_per_node
from runner.launch.slurm.options import SlurmOptions
from runner.launch.slurm.setup_lines import checked

GRACE_S = 120
"""Added to a run's time limit, so that the job has time to say where the run hung."""


def allocation(spec: RunSpec) -> Allocation:
    options, ranks = SlurmOptions.of(spec.launcher), ranks_per_node(spec)
    gpus = ranks if spec.device == "cuda" else 0
    return Allocation(spec.gpus // ranks, gpus, ranks * (options.cpus_per_gpu or 1), spec.time_limit_s + GRACE_S)


def parameters(options: SlurmOptions, size: Allocation, array: Mapping[str, str]) -> dict[str, Any]:
    """`array` has the sbatch options of this one array: its name, indices, log and dependency."""
    directives: dict[str, object] = {"requeue" if options.requeue else "no-requeue": True, "chdir": options.chdir}
    if size.gpus_per_node:
        resource, _, gres_type = (options.gres or "").partition(":")
        request = ":".join(filter(None, [resource, gres_type or options.gpu_type, str(size.gpus_per_node)]))
        directives["gres" if options.gres else "gpus-per-node"] = request
    if memory_gib := options.memory_gib or size.gpus_per_node * (options.memory_gib_per_gpu or 0):
        directives["mem"] = f"{math.ceil(memory_gib * 1024)}M"
    directives = with_array(directives | {key.replace("_", "-"): value for key, value in options.sbatch.items()}, array)
    return {
        "nodes": size.nodes,
        "ntasks_per_node": 1,
        "cpus_per_task": size.cpus_per_node,
        "time": math.ceil(size.time_s / 60),
        **{key: getattr(options, key) for key in ("partition", "account", "qos", "constraint", "nodelist", "exclude")},
        "setup": checked(tuple(options.setup)) or None,
        "wckey": None,
        "stderr_to_stdout": True,
        "use_srun": False,  # submitit's would send the output to logs of its own
        "additional_parameters": directives,
    }


def with_array(directives: Mapping[str, object], array: Mapping[str, str]) -> dict[str, object]:
    """A job waits both for what the user named and for the array before it in its lane."""
    after = ",".join(str(part["dependency"]) for part in (directives, array) if "dependency" in part)
    return {key: value for key, value in {**directives, **array, "dependency": after}.items() if value}


def on_each_node(options: SlurmOptions, size: Allocation, arguments: Sequence[str]) -> list[str]:
    """The job's command, which gives these arguments to Python."""
    # Slurm 22.05's srun does not inherit --cpus-per-task. Without --kill-on-bad-exit, surviving nodes hang.
    srun = ["srun", "--kill-on-bad-exit=1", "--export=ALL", f"--cpus-per-task={size.cpus_per_node}", *options.srun_args]
    return [*srun, options.python or sys.executable, "-P", *arguments]
