"""Slurm's own commands, and what their answers mean."""

import contextlib
import os
import re
import subprocess
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

# These would filter or reformat an answer. The last are left by an allocation that the caller may be inside.
_MEDDLING = ("SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_", "SLURM_", "SLURMD_", "SRUN_")
_NEEDED = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
# sbatch lets a variable win over a line of the script.
_SBATCH_VARIABLES = {"time": "TIMELIMIT", "array": "ARRAY_INX", "mem": "MEM_PER_NODE"}
DEFAULT_ARRAY_LIMIT = 1000
_MOST_NAMES = 2000  # Linux takes 128 KiB in one argument
_IN_SERVICE = re.compile(r"up (idle|allocated|mixed|completing|planned)[+-]?")


class SlurmError(OSError):
    """A command failed. The message is what it said."""


@dataclass(frozen=True)
class Job:
    id: str
    state: str
    reason: str = ""
    nodes: str = ""


@dataclass(frozen=True)
class NodeKind:
    partition: str
    is_default: bool
    gpus: Mapping[str, int]
    """By type, which is empty where Slurm has none."""
    cpus: int
    memory_mib: int
    features: Sequence[str]
    names: str
    in_service: bool

    @property
    def gpu_count(self) -> int:
        return sum(self.gpus.values())


def meddling_variables(script: str = "") -> list[str]:
    """Those of this process that one of Slurm's commands must not see, given the batch script that it reads."""
    stated = {
        _SBATCH_VARIABLES.get(key, key).upper().replace("-", "_") for key in re.findall(r"#SBATCH --([\w-]+)", script)
    }
    hidden = {f"SBATCH_{name}" for name in (*stated, "GRES", "GPUS", "GPUS_PER_NODE", "WAIT", "ERROR")}
    return [name for name in os.environ if name not in _NEEDED and (name.startswith(_MEDDLING) or name in hidden)]


def complaint(command: str, standard_error: str) -> str:
    return "; ".join(
        filter(None, (re.sub(rf"^({command}: )?(error: )?", "", line) for line in standard_error.splitlines()))
    )


def ask(*argv: str, script: str = "") -> str:
    hidden = meddling_variables(script)
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    try:
        ran = subprocess.run(argv, input=script, env=env, capture_output=True, text=True, errors="replace", timeout=300)
    except FileNotFoundError:
        raise SlurmError(f"{argv[0]} is not on the PATH") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"Unable to contact Slurm: {argv[0]} gave no answer in five minutes") from None
    if ran.returncode:
        raise SlurmError(complaint(argv[0], ran.stderr) or f"{argv[0]} exited with code {ran.returncode}")
    return ran.stdout


def _rows(text: str) -> Iterator[list[str]]:
    return ([cell.strip() for cell in line.split("|")] for line in text.splitlines() if "|" in line)


def queue(names: Collection[str]) -> dict[tuple[str, int], Job]:
    """By array name and index. Ended jobs stay in the answer for MinJobAge, five minutes by default."""
    asked = [f"--name={','.join(names)}"] if len(names) <= _MOST_NAMES else []
    answer = ask("squeue", "--all", "--noheader", "--array", "--states=all", *asked, "--format=%j|%K|%i|%T|%N|%r")
    ours = set(names)
    return {
        (name, int(index)): Job(job_id, state, " ".join(reason), nodes)
        for name, index, job_id, state, nodes, *reason in _rows(
            answer.replace("|N/A|", "|0|")
        )  # a job that is no array
        if name in ours and index.isdigit()
    }


def accounted(array_ids: Collection[str]) -> dict[tuple[str, int], Job]:
    """As `queue`, from the accounts; nothing on a cluster that keeps none."""
    try:
        answer = ask(
            "sacct",
            "--allocations",
            "--noheader",
            "--parsable2",
            f"--jobs={','.join(array_ids)}",
            "--format=JobName,JobID,State,NodeList",
        )
    except SlurmError:
        return {}
    return {
        (name, int(index)): Job(job_id, state.split()[0], nodes=nodes)
        for name, job_id, state, nodes in _rows(answer)
        if (index := job_id.partition("_")[2] or "0").isdigit()
    }


def node_kinds() -> list[NodeKind]:
    kinds = []
    answer = ask("sinfo", "--all", "--noheader", "--exact", "--format=%P|%G|%c|%m|%f|%N|%a %T")
    for partition, gres, cpus, memory, features, names, state in _rows(answer):
        # Such as gpu:h100:8(S:0-1),shard:64
        gpus = {kind: int(count) for kind, count in re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?([1-9]\d*)(?=[,(]|$)", gres)}
        kinds.append(
            NodeKind(
                partition=partition.rstrip("*"),
                is_default=partition.endswith("*"),
                gpus=gpus,
                cpus=int(cpus.rstrip("+")),
                memory_mib=int(memory.rstrip("+")),
                features=[] if features == "(null)" else features.split(","),
                names=names,
                in_service=bool(_IN_SERVICE.fullmatch(state)),
            )
        )
    return kinds


def memory_limits(partitions: Collection[str]) -> dict[str, int]:
    """The lowest MaxMemPerNode and MaxMemPerCPU of these partitions, in MiB. sbatch takes a job that passes them."""
    limits: list[tuple[str, str]] = []
    with contextlib.suppress(SlurmError):
        for line in ask("scontrol", "--all", "--oneliner", "show", "partition").splitlines():
            if line.partition(" ")[0].removeprefix("PartitionName=") in partitions:
                limits += re.findall(r" (MaxMemPer(?:Node|CPU))=([1-9]\d*)", line)
    return {name: min(int(mib) for other, mib in limits if other == name) for name, _ in limits}


def array_limit() -> int:
    """MaxArraySize bounds the indices, which start at 0, and max_array_tasks their count."""
    try:
        limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", ask("scontrol", "show", "config"))
    except SlurmError:
        limits = []
    return max(min(map(int, limits), default=DEFAULT_ARRAY_LIMIT), 1)
