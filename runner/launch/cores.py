"""Which cores a run gets when it shares the machine with others."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from runner.launch.machine import Gpu, cpu_list

CPUS = Path("/sys/devices/system/cpu")


def core_shares(gpus: Sequence[Gpu], usable: Sequence[int]) -> dict[str, list[int]]:
    """For each GPU's key, as many CPUs as every other gets: whole cores, with all their threads, near that GPU."""
    cores = {cpu: [sibling for sibling in _siblings(cpu) if sibling in usable] for cpu in usable}
    threads = max(map(len, cores.values()))
    whole = sorted((cpu for cpu in usable if len(cores[cpu]) == threads), key=lambda cpu: (cores[cpu], cpu))
    neighbours: dict[frozenset[int], list[Gpu]] = {}
    for gpu in gpus:
        neighbours.setdefault(gpu.near_cpus, []).append(gpu)
    if not all(neighbours) or sum(map(len, neighbours)) > len(
        frozenset().union(*neighbours)
    ):  # unknown, or overlapping
        neighbours = {frozenset(usable): list(gpus)}
    near = {cpus: [cpu for cpu in whole if cpu in cpus] for cpus in neighbours}
    share = min((len(near[cpus]) // len(group) for cpus, group in neighbours.items()), default=0) // threads * threads
    return {
        gpu.key: near[cpus][index * share : (index + 1) * share]
        for cpus, group in neighbours.items()
        for index, gpu in enumerate(group)
    }


def _siblings(cpu: int) -> list[int]:
    """The threads of its core. Linux usually numbers a core's second thread after all first ones."""
    with contextlib.suppress(OSError):
        return sorted(cpu_list((CPUS / f"cpu{cpu}" / "topology" / "thread_siblings_list").read_text()))
    return [cpu]
