"""Under `hydra/launcher=submitit_slurm`: it submits the jobs, and Meshrunner follows them as it does its own."""

import functools
import re
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import submitit
from omegaconf import DictConfig

from runner.cli.stock.carrier import Carrier
from runner.core.errors import BadInput, Malformed
from runner.core.hardware import Hardware
from runner.core.record import PluginConfig
from runner.core.spec import RunSpec
from runner.core.sweep import Sweep
from runner.launch.base import Allocation, Task
from runner.launch.slurm import job
from runner.launch.slurm.arrays import Submission
from runner.launch.slurm.executor import submitting
from runner.launch.slurm.launcher import Slurm
from runner.launch.slurm.options import SlurmOptions
from runner.launch.slurm.script import with_array
from runner.launch.slurm.setup_lines import checked

_SAME_NAME = ("partition", "account", "qos", "constraint", "exclude", "nodelist", "setup", "srun_args")
_ASK_FOR_GPUS = ("gres", "gpus_per_node", "gpus_per_task", "gpus")
_OF_THE_SIZE = ("nodes", "cpus_per_task", "cpus_per_gpu", "timeout_min", "mem_gb", *_ASK_FOR_GPUS)
_OF_SUBMITIT = ("submitit_folder", "stderr_to_stdout", "signal_delay_s", "additional_parameters", "array_parallelism")
_FIXED = {
    "tasks_per_node": (1, "each job starts its own ranks"),
    "max_num_timeout": (0, "a measurement cannot go on from a checkpoint"),
}


class StockSlurm(Slurm):
    def __init__(self, carrier: Carrier) -> None:
        super().__init__()
        self._carrier = carrier
        more = {key.replace("-", "_"): value for key, value in carrier.params["additional_parameters"].items()}
        self._asked = {key: value for key, value in {**carrier.params, **more}.items() if value is not None}
        for key, (value, why) in _FIXED.items():
            if self._asked[key] != value:
                raise Malformed(f"hydra.launcher.{key} must be {value}: {why}.")
        self.job_name = str(self._asked["name"])
        if not re.fullmatch(r"\w[\w.+-]{0,63}", self.job_name):
            raise Malformed(f"hydra.launcher.name={self.job_name[:80]} also names files. Use letters, digits and _.+-")
        self._gpu_type, self._gpus_per_node = self._gpu_request()

    def _gpu_request(self) -> tuple[str | None, int]:
        for key in _ASK_FOR_GPUS:
            text = str(self._asked.get(key, ""))
            pattern = (
                r"(?:^|,)gpu(?::([^:,]*[^\d:,][^:,]*))?(?::(\d+))?(?:,|$)" if key == "gres" else r"^(?:(.+):)?(\d+)$"
            )
            if match := re.search(pattern, text):
                return match[1], int(match[2] or 1) // (int(self._asked["nodes"]) if key == "gpus" else 1)
        return None, 0

    def options(self, memory_gib: float | None) -> dict[str, Any]:
        """The same wishes as keys of `launcher=slurm`. They are frozen with each point, for `resume`."""
        asked = self._asked
        options = {key: asked[key] for key in _SAME_NAME if key in asked}
        known = {*_SAME_NAME, *_OF_THE_SIZE, *_OF_SUBMITIT, *_FIXED, "name"}
        options["sbatch"] = {key: value for key, value in asked.items() if key not in known}
        options["sbatch"] |= {"mem": f"{asked['mem_gb']}G"} if "mem_gb" in asked else {}
        options |= {"name": "slurm", "max_running": asked["array_parallelism"], "memory_gib": memory_gib}
        if self._gpus_per_node:
            gres = ":".join(filter(None, ["gpu", self._gpu_type]))
            options |= {"gres": gres} if "gpu" in str(asked.get("gres")) else {"gpu_type": self._gpu_type}
            options["gpus_per_node"] = self._gpus_per_node
        try:
            return SlurmOptions.parse(options, "hydra.launcher.").model_dump(mode="json")
        except BadInput as error:
            raise Malformed(str(error).replace("launcher.sbatch.", "hydra.launcher.additional_parameters.")) from None

    def complete(self, options: PluginConfig, hardware: Hardware | None, device: str | None) -> PluginConfig:
        if device == "cpu" and int(self._asked["nodes"]) > 1:  # a rank for each CPU of a node
            options = options.model_copy(update={"gpus_per_node": int(self._asked.get("cpus_per_task", 1))})
        return super().complete(options, hardware, device)

    def gpus(self, spec: RunSpec) -> int | None:
        return None if self._gpus_per_node else 0

    def allocation(self, spec: RunSpec) -> Allocation:
        """Each node as the user sized it, but no more nodes than the run uses."""
        asked = self._asked
        cpus = asked.get("cpus_per_task") or int(asked.get("cpus_per_gpu", 0)) * self._gpus_per_node or 1
        size = super().allocation(spec)
        return replace(
            size, gpus_per_node=self._gpus_per_node, cpus_per_node=int(cpus), time_s=60 * asked["timeout_min"]
        )

    def check(self, spec: RunSpec, *, dry_run: bool) -> None:
        counted = any(kind.gpus for kind in self._cluster.candidates(SlurmOptions.of(spec.launcher)))
        if spec.device == "cuda" and not self._gpus_per_node and (counted or self._cluster.unreachable):
            raise BadInput(
                f"arch={spec.arch.name} needs GPUs, and hydra/launcher={self._carrier.name} asks for none. "
                "Give hydra.launcher.gpus_per_node=N, or launcher=slurm, which sizes each job."
            )
        if (nodes := self.allocation(spec).nodes) > int(self._asked["nodes"]):
            raise BadInput(
                f"gpus={spec.gpus} takes {nodes} such nodes, and hydra.launcher.nodes={self._asked['nodes']}. "
                "Raise that or hydra.launcher.gpus_per_node, or give launcher=slurm, which sizes each job."
            )
        super().check(spec, dry_run=dry_run)

    def dry_run(self, sweep: Sweep, tasks: Sequence[Task]) -> None:
        """That launcher writes a script only as it submits."""

    def _submit(self, sweep: Sweep, batch: Submission, after: str | None, lock: int) -> str:
        array, params = batch.array, self._carrier.params
        log = array.logs(sweep, "%a" if len(array.tasks) > 1 else "0")  # submitit makes no array of one job
        placed = {"output": log, "error": log, "nodes": str(batch.size.nodes), "nodelist": batch.options.nodelist or ""}
        srun_args = [f"--output={log}", f"--error={log}", "--open-mode=append", "--kill-on-bad-exit=1"]
        srun_args += [f"--cpus-per-task={params['cpus_per_task']}"] * bool(params["cpus_per_task"])
        directives = placed | ({"dependency": f"afterany:{after}"} if after else {})
        task = functools.partial(_run_task, array.job_arguments(sweep))
        # Its `launch` ends by waiting for each job's pickled result: for ever, for a killed job and with no sacct.
        with submitting(lock), mock.patch.object(submitit.SlurmJob, "results", lambda submitted: [submitted]):
            jobs = self._carrier.launch(
                sweep,
                array.tasks,
                task,
                name=array.name,
                array_parallelism=batch.at_once,
                setup=checked(tuple(batch.options.setup)) or None,
                srun_args=[*srun_args, *batch.options.srun_args],
                additional_parameters=with_array(params["additional_parameters"], directives),
            )
        return str(jobs[0].job_id).partition("_")[0]


def _run_task(arguments: list[str], _: DictConfig) -> None:
    """The launcher's task function. The config that Hydra composes for it is not used: the points are frozen."""
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # submitit's warning of the time limit, which the ranks get too
    if code := job.main(arguments):
        sys.exit(code)
