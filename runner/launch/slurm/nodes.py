"""Single nodes: their names, what they keep back from jobs, and which of them cannot take one."""

import contextlib
import re

from runner.launch.slurm.commands import SlurmError, ask

# sinfo's long states. A * marks a node that does not answer, and a $ one that is reserved for maintenance.
_OUT_OF_SERVICE = re.compile(r"^(down|drain|fail|future|inval|unknown)|\*$")


def host_names(hostlist: str) -> list[str]:
    """Spells out a list such as gpu[01-16],login."""
    return list(dict.fromkeys(ask("scontrol", "show", "hostnames", "--", hostlist).split())) if hostlist else []


def kept_back(hostlist: str) -> tuple[int, int]:
    """The most CPUs and MiB that any of these nodes keeps for the system. sinfo counts them, and no job gets them."""
    cpus = memory_mib = 0
    with contextlib.suppress(SlurmError):  # a cluster may keep its nodes' details private
        for line in ask("scontrol", "--oneliner", "show", "node", hostlist).splitlines() if hostlist else ():
            node = {key: int(value) for key, value in re.findall(r" (\w+)=(\d+)(?= )", line)}
            by_cores = node.get("CoreSpecCount", 0) * node.get("ThreadsPerCore", 1)
            cpus = max(cpus, node["CPUTot"] - node["CPUEfctv"] if "CPUEfctv" in node else by_cores)  # since 22.05
            memory_mib = max(memory_mib, node.get("MemSpecLimit", 0))
    return cpus, memory_mib


def troubles(*, with_reservation: bool = False) -> dict[str, str]:
    """For each node on which a job would wait until an administrator acts, a sentence that says why."""
    reasons = {}
    for line in ask("sinfo", "--all", "--noheader", "--Node", "--format=%N|%T|%E").splitlines():
        name, state, reason = [*line.split("|", 2), "", ""][:3]
        reserved = state.startswith(("reserved", "maint")) or state.endswith("$")
        if not with_reservation if reserved else _OUT_OF_SERVICE.search(state):
            label = state.rstrip("*$~#%!@^-") + " and does not answer" * state.endswith("*")
            reasons[name] = f"The node is {label}{'' if reason in ('', 'none') else f': {reason}'}."
    return reasons
