"""What a batch script asks of Slurm, and the variables that its job then has."""

import re
from collections.abc import Mapping, Sequence

_SHORT = {"-N": "nodes", "-n": "ntasks", "-c": "cpus-per-task", "-G": "gpus", "-C": "constraint"}
_VARIABLES = {
    "nodes": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "ntasks": ("SLURM_NTASKS", "SLURM_NPROCS"),
    "ntasks-per-node": ("SLURM_NTASKS_PER_NODE",),
    "cpus-per-task": ("SLURM_CPUS_PER_TASK",),
    "gpus-per-node": ("SLURM_GPUS_PER_NODE",),
    "gpus-on-node": ("SLURM_GPUS_ON_NODE",),
    "gpus": ("SLURM_GPUS",),
}


def directives(text: str) -> list[str]:
    """The words of its #SBATCH lines. As for sbatch, they end at the first command."""
    words = []
    for line in text.splitlines():
        if line.strip() and not line.lstrip().startswith("#"):
            break
        words += line[len("#SBATCH") :].partition(" #")[0].split() if line.startswith("#SBATCH") else []
    return words


def options(words: Sequence[str]) -> dict[str, str]:
    """Of sbatch or srun, by their long names. A later one wins."""
    found = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            found["ntasks-per-node" if name == "tasks-per-node" else name] = value if equals else following
        elif word[:2] in _SHORT:
            found[_SHORT[word[:2]]] = word[2:].lstrip("=") or following
    return found


def tasks(asked: Mapping[str, str]) -> str | None:
    """In all, where the options say."""
    if "ntasks" in asked or "ntasks-per-node" not in asked:
        return asked.get("ntasks")
    nodes, each = asked.get("nodes", "1"), asked["ntasks-per-node"]
    return str(int(nodes) * int(each)) if (nodes + each).isdecimal() and len(nodes + each) < 18 else f"{nodes}*{each}"


def job_variables(asked: Mapping[str, str]) -> dict[str, str]:
    """Those that follow from the options alone. A range of nodes decides nothing."""
    gpus = re.fullmatch(r"(?:gpu:)?(?:[\w.-]+:)?(\d+)", asked.get("gpus-per-node") or asked.get("gres") or "")
    counts = {**asked, "ntasks": tasks(asked) or "", "gpus-on-node": gpus[1] if gpus else ""}
    return {name: counts[key] for key, names in _VARIABLES.items() for name in names if counts.get(key, "").isdecimal()}
