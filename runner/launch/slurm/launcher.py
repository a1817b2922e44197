"""The Slurm launcher."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from runner.core.errors import BadInput, Malformed
from runner.core.hardware import Hardware
from runner.core.record import PluginConfig
from runner.core.spec import RunSpec
from runner.core.store import write_atomically
from runner.core.sweep import Sweep
from runner.launch.base import Activity, Allocation, Launcher, LauncherOptions, Node, Task
from runner.launch.slurm import commands
from runner.launch.slurm.arrays import Array, Submission, batches, own_arrays
from runner.launch.slurm.backlog import Feeder, read_backlog
from runner.launch.slurm.cluster import QUEUE_IS_FULL, SlurmCluster, refused
from runner.launch.slurm.commands import Job, SlurmError
from runner.launch.slurm.endings import ENDINGS, ending
from runner.launch.slurm.nodes import troubles
from runner.launch.slurm.options import SlurmOptions
from runner.launch.slurm.script import allocation, on_each_node, parameters
from runner.launch.slurm.setup_lines import checked

PATIENCE_S = 600
"""How long a command that is waiting puts up with a controller that does not answer."""
Jobs = Mapping[tuple[str, int], Job]


class Slurm(Launcher):
    Options: ClassVar[type[LauncherOptions]] = SlurmOptions
    detached = True
    job_name = "mesh"
    """How the names of its jobs begin."""

    def __init__(self) -> None:
        self._cluster = SlurmCluster()
        self._refusals: dict[tuple[str, Allocation], str | None] = {}
        self._answer: tuple[float, dict[int, Activity]] | None = None
        self._changed_at = time.monotonic()
        self._in_queue: list[Job] | None = []
        """The sweep's jobs at the last poll; None if Slurm did not answer it."""
        self._feeder = Feeder()

    def diagnose(self) -> str:
        try:
            kinds = commands.node_kinds()
        except SlurmError as error:
            raise BadInput(
                f"{error}. Use a cluster's login node; dry_run=true with hardware=NAME works anywhere."
            ) from None
        partitions = ", ".join(dict.fromkeys(kind.partition for kind in kinds))
        return f"{commands.ask('sinfo', '--version').strip()}; partitions: {partitions}"

    def hardware(self, options: PluginConfig, device: str | None) -> Hardware | None:
        return self._cluster.hardware(_with_environment(options)) if device != "cpu" else None

    def complete(self, options: PluginConfig, hardware: Hardware | None, device: str | None) -> PluginConfig:
        given = _with_environment(options)
        if given.gpu_type and (given.gres or "").partition(":")[2] not in ("", given.gpu_type):
            raise Malformed(f"launcher.gres={given.gres} and launcher.gpu_type={given.gpu_type} disagree. Give one.")
        checked(tuple(given.setup))
        given = self._cluster.with_shares(given, device)
        per_node = given.gpus_per_node or (hardware.gpus_per_node if hardware else None)
        decided = {"gpus_per_node": per_node, "chdir": given.chdir or str(Path.cwd())}
        return PluginConfig(**SlurmOptions.parse(given.model_dump() | decided, "launcher.").model_dump(mode="json"))

    def nodes(self, options: PluginConfig) -> list[Node]:
        return self._cluster.nodes(_with_environment(options))

    def check(self, spec: RunSpec, *, dry_run: bool) -> None:
        options = SlurmOptions.of(spec.launcher)
        if self._cluster.unreachable and not (dry_run and options.gpus_per_node):
            raise Malformed(
                f"launcher=slurm cannot reach Slurm: {self._cluster.unreachable}. "
                "Use a cluster's login node, or see its jobs here with dry_run=true and hardware=NAME."
            )
        if not options.gpus_per_node:
            raise Malformed(
                "sinfo shows no GPU on the nodes that were asked for. Choose others with launcher.partition=, "
                "give launcher.gpus_per_node=, or run on their CPUs with device=cpu."
            )
        key = (spec.launcher.model_dump_json(), size := self.allocation(spec))
        if key not in self._refusals:
            self._refusals[key] = self._cluster.refusal(options, size)
        if refusal := self._refusals[key]:
            raise BadInput(refusal)

    def allocation(self, spec: RunSpec) -> Allocation:
        return allocation(spec)

    def dry_run(self, sweep: Sweep, tasks: Sequence[Task]) -> None:
        for batch in batches(sweep, tasks, commands.array_limit(), self.job_name):
            _write_script(sweep, batch, None)
            batch.array.write(sweep)

    def start(self, sweep: Sweep, tasks: Sequence[Task], lock: int) -> None:
        self._feeder.add(sweep, tasks)
        self.top_up(sweep, lock)

    def top_up(self, sweep: Sweep, lock: int) -> None:
        if self._in_queue is not None:
            self._feeder.feed(sweep, len(self._in_queue), lambda tasks: self._send(sweep, tasks, lock))

    def held_back(self, sweep: Sweep) -> str | None:
        backlog = read_backlog(sweep)
        if not (count := sum(map(len, backlog.tasks))):
            return None
        return f"{count} of the points are not yet submitted, held back by {backlog.why}. `resume` submits them."

    def _send(self, sweep: Sweep, tasks: Sequence[Task], lock: int) -> tuple[list[Task], str | None]:
        last_in_lane: dict[int, str] = {}
        every = batches(sweep, tasks, commands.array_limit(), self.job_name)
        for index, batch in enumerate(every):
            batch.array.write(sweep)
            try:
                last_in_lane[batch.lane] = self._submit(sweep, batch, last_in_lane.get(batch.lane), lock)
            except SlurmError as error:
                if QUEUE_IS_FULL.search(str(error)):
                    batch.array.remove(sweep)
                    return [task for later in every[index:] for task in later.array.tasks], str(error)
                script = batch.array.path(sweep, ".sbatch")
                reason = refused(batch.size, error) + f"\nScript: {script}" * script.exists()
                for number in (number for task in batch.array.tasks for number in task):
                    sweep.settle(number, "crashed", reason)  # an accident, since it passed the trial
            else:
                batch.array.model_copy(update={"job_id": last_in_lane[batch.lane]}).write(sweep)
        return [], None

    def _submit(self, sweep: Sweep, batch: Submission, after: str | None, lock: int) -> str:
        from runner.launch.slurm.executor import submit  # late: `status` needs no submitit

        return submit(*_write_script(sweep, batch, after), lock)

    def poll(self, sweep: Sweep) -> dict[int, Activity]:
        arrays = own_arrays(sweep)
        try:
            jobs = commands.queue([array.name for array in arrays]) if arrays else {}
        except SlurmError as error:
            self._in_queue = None
            return self._without_an_answer(sweep, arrays, error)
        self._in_queue = [job for job in jobs.values() if job.state not in ENDINGS]
        active: dict[int, Activity] = {}
        latest: dict[int, tuple[Array, int]] = {}
        for array in arrays:
            for index, task in enumerate(array.tasks):
                latest |= dict.fromkeys(task, (array, index))
                if (job := jobs.get((array.name, index))) and job.state not in ENDINGS:
                    active |= dict.fromkeys(task, _activity(sweep, task, job))
        self._feeder.refresh(sweep, active)
        held_back = Activity("queued", f"held back by {self._feeder.backlog.why}")
        active |= {number: held_back for task in self._feeder.backlog.tasks for number in task}
        _give_up_on_lost_nodes(sweep, arrays, jobs)
        _settle(sweep, {number: place for number, place in latest.items() if number not in active}, jobs)
        if not self._answer or self._answer[1] != active:
            self._changed_at = time.monotonic()
        self._answer = time.monotonic(), active
        return active

    def _without_an_answer(self, sweep: Sweep, arrays: Sequence[Array], error: SlurmError) -> dict[int, Activity]:
        if all(sweep.result(number) for number in range(len(sweep.points))):
            return {}  # a finished sweep can be looked at anywhere
        if not any(array.job_id for array in arrays) and "PATH" in str(error):
            self._in_queue = []
            return {}  # and so can a dry run
        if self._answer and self._answer[1] and time.monotonic() - self._answer[0] < PATIENCE_S:
            return self._answer[1]
        raise SlurmError(f"squeue failed: {error}") from None

    def pause(self, sweep: Sweep) -> None:
        """The longer nothing has changed, the less often the scheduler is asked."""
        longest_s = sweep.points[0].spec["launcher"].get("poll_s", 10)
        time.sleep(min(max((time.monotonic() - self._changed_at) / 5, 1), longest_s))

    def cancel(self, sweep: Sweep) -> None:
        for number in (number for task in self._feeder.backlog.tasks for number in task):
            sweep.settle(number, "cancelled", "It was cancelled with `cancel`. It had not been submitted.")
        # The newest first, or the end of one array would let the next in its lane start.
        ids = {job.id.partition("_")[0] for job in self._in_queue or () if job.state != "COMPLETING"}
        if ids:
            commands.ask("scancel", *sorted(ids, key=int, reverse=True))


def _with_environment(options: PluginConfig) -> SlurmOptions:
    given = SlurmOptions.of(options)
    inherited = {key: os.environ.get(f"SBATCH_{key.upper()}") for key in ("partition", "constraint")}
    return given.model_copy(update={key: getattr(given, key) or value for key, value in inherited.items()})


def _write_script(sweep: Sweep, batch: Submission, after: str | None) -> tuple[dict[str, Any], list[str]]:
    """Keeps the script for people to read, and gives the parameters and command that make it."""
    from runner.launch.slurm.executor import batch_script  # late: `status` needs no submitit

    array = batch.array
    of_array = {
        "job_name": array.name,
        "array": f"0-{len(array.tasks) - 1}%{batch.at_once}",
        "output": array.logs(sweep),
    }
    arguments = ["-m", "runner.launch.slurm.job", *array.job_arguments(sweep)]
    asked = parameters(batch.options, batch.size, of_array | ({"dependency": f"afterany:{after}"} if after else {}))
    command = on_each_node(batch.options, batch.size, arguments)
    array.path(sweep, "").parent.mkdir(exist_ok=True)
    write_atomically(array.path(sweep, ".sbatch"), batch_script(asked, command))
    return asked, command


def _settle(sweep: Sweep, places: Mapping[int, tuple[Array, int]], jobs: Jobs) -> None:
    """Ends the points whose jobs, at these places in their arrays, have ended without a result."""
    ended = {number: place for number, place in places.items() if not sweep.result(number)}
    forgotten = {array.job_id for array, index in ended.values() if array.job_id and (array.name, index) not in jobs}
    jobs = {**(commands.accounted(forgotten) if forgotten else {}), **jobs}
    for number, (array, index) in ended.items():
        job, log = jobs.get((array.name, index)), array.path(sweep, f"_{index}.log")
        if array.job_id or job or log.exists():  # or else it never reached Slurm, and is still to be started
            sweep.settle(number, *ending(job, job.id if job else f"{array.job_id or array.name}_{index}", log))


def _give_up_on_lost_nodes(sweep: Sweep, arrays: Sequence[Array], jobs: Jobs) -> None:
    waiting = [
        (job, task, options)
        for array in arrays
        for index, task in enumerate(array.tasks)
        if not (options := sweep.points[task[0]].spec["launcher"]).get("wait_for_nodes", True)
        and (job := jobs.get((array.name, index)))
        and job.state == "PENDING"
    ]
    if waiting:
        with contextlib.suppress(SlurmError):  # the next poll tries again
            out = troubles(with_reservation="reservation" in waiting[0][2]["sbatch"])
            for job, task, options in waiting:
                if trouble := out.get(options["nodelist"]):
                    commands.ask("scancel", job.id)
                    for number in task:
                        sweep.settle(number, "cancelled", f"{trouble} `resume` tries it again.")


def _activity(sweep: Sweep, task: Task, job: Job) -> Activity:
    if job.state == "PENDING" or job.state.startswith("REQUEUE"):
        return Activity("queued", f"job {job.id}{'' if job.reason == 'None' else f', {job.reason}'}")
    ends = job.state == "COMPLETING" or all(sweep.result(number, fresh=True) for number in task)
    return Activity("running", f"job {job.id} on {job.nodes}{', suspended' * (job.state == 'SUSPENDED')}", ending=ends)
