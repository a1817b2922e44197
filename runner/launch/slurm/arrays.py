"""Groups a sweep's tasks into job arrays, and keeps the record of each in the sweep's `slurm` folder."""

import contextlib
import hashlib
import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from runner.core.errors import BadInput
from runner.core.record import Record
from runner.core.store import read_versioned, write_atomically
from runner.core.sweep import Sweep
from runner.launch.base import Allocation, Task
from runner.launch.duration import TIME_LIMIT_MARGIN
from runner.launch.slurm.options import SlurmOptions, one_line
from runner.launch.slurm.script import allocation

FORMAT = 2


class Array(Record):
    """Written before sbatch is called. Jobs are found by name, so none is lost with a command that is killed."""

    format: int = FORMAT
    name: str
    tasks: list[list[int]]
    job_id: str | None = None
    folder: str | None = None
    """The sweep's, where its jobs read and write."""

    def path(self, sweep: Sweep, suffix: str) -> Path:
        return sweep.folder / "slurm" / f"{self.name}{suffix}"

    def job_arguments(self, sweep: Sweep) -> list[str]:
        """Those of `runner.launch.slurm.job`."""
        return [str(self.path(sweep, ".json")), *["--single"] * sweep.single]

    def logs(self, sweep: Sweep, index: str = "%a") -> str:
        """The pattern for sbatch's --output."""
        try:
            return one_line(str(self.path(sweep, "_")).replace("%", "%%")) + f"{index}.log"
        except ValueError as error:
            raise BadInput(f"out={error} Give another folder.") from None

    def write(self, sweep: Sweep) -> None:
        self.path(sweep, "").parent.mkdir(exist_ok=True)
        write_atomically(self.path(sweep, ".json"), json.dumps(self.model_dump()))

    def remove(self, sweep: Sweep) -> None:
        for suffix in (".json", ".sbatch"):
            self.path(sweep, suffix).unlink(missing_ok=True)


def read_array(path: Path) -> Array:
    stored = read_versioned(path, FORMAT)
    if stored["format"] == 1:  # its folder stands only in the command at the end of its script
        with contextlib.suppress(OSError, ValueError, IndexError):
            argv = shlex.split(path.with_suffix(".sbatch").read_text().rpartition("\n# command\n")[2])
            stored["folder"] = str(Path(argv[argv.index("runner.launch.slurm.job") + 1]).parents[1])
    return Array.parse(stored, f"{path} is damaged: ")


def _records(sweep: Sweep) -> list[Path]:
    """The oldest first: each name ends in its number."""
    return sorted(sweep.folder.glob("slurm/*.json"), key=lambda path: path.stem.rpartition("-")[2].zfill(12))


def own_arrays(sweep: Sweep) -> list[Array]:
    """A copy of a folder owns none of the original's jobs. A folder that was moved keeps its own."""

    def is_another(folder: str | None) -> bool:
        try:
            return folder is not None and not sweep.folder.samefile(folder)
        except OSError as error:
            return isinstance(error, PermissionError)  # someone else's

    return [array for array in map(read_array, _records(sweep)) if not is_another(array.folder)]


@dataclass(frozen=True)
class Submission:
    """An array that is still to be submitted. The arrays of a lane run one after another."""

    array: Array
    options: SlurmOptions
    size: Allocation
    lane: int
    at_once: int


def batches(sweep: Sweep, tasks: Sequence[Task], array_limit: int, job_name: str) -> list[Submission]:
    """Slurm caps only what runs within one array, so the sweep's cap is shared out among lanes."""
    alike: dict[tuple[str, Allocation], list[list[int]]] = {}
    for task in tasks:
        specs = [sweep.points[number].run_spec() for number in task]
        *others, longest = sorted(spec.time_limit_s for spec in specs)
        size = allocation(next(spec for spec in specs if spec.time_limit_s == longest))
        size = replace(size, time_s=size.time_s + sum(others) / TIME_LIMIT_MARGIN)  # at most one of them will hang
        alike.setdefault((specs[0].launcher.model_dump_json(), size), []).append(list(task))
    every = {options: SlurmOptions.model_validate_json(options) for options, _ in alike}
    cap = min(options.max_running for options in every.values())
    lanes = min(len(alike), cap)
    made: list[Submission] = []
    first = len(_records(sweep))
    tag = hashlib.sha256(sweep.identity.encode() + os.fsencode(sweep.folder)).hexdigest()[:8]  # not a copy's too
    for index, ((options, size), group) in enumerate(alike.items()):
        share = len(group) if len(tasks) <= cap else 1 + (cap - lanes) * len(group) // len(tasks)
        for start in range(0, len(group), array_limit):
            name = f"{job_name}-{tag}-{first + len(made)}"
            array = Array(name=name, tasks=group[start : start + array_limit], folder=str(sweep.folder))
            lane = len(made) if len(tasks) <= cap else index % lanes
            made.append(Submission(array, every[options], size, lane, min(share, len(array.tasks))))
    return made
