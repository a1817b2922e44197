"""Runs points on the machines of a hostfile, one at a time on each."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from pydantic import Field

from runner.core.errors import BadInput, Malformed
from runner.core.hardware import Hardware
from runner.core.record import Count, PluginConfig
from runner.core.spec import RunSpec
from runner.core.sweep import Sweep
from runner.launch.base import Allocation, LauncherOptions, Node, ranks_per_node
from runner.launch.gpu_pool import Lease
from runner.launch.hostfile import read_hostfile
from runner.launch.local import Local, supervisor_command
from runner.launch.placement import RankPlacement
from runner.launch.processes import new_mark

MOST_AT_ONCE = 64


class SshOptions(LauncherOptions):
    hostfile: str | None = None
    """Lines such as `node1 slots=8`."""
    hosts: list[str] = Field(default_factory=list)
    """In place of a hostfile, with `gpus_per_node`."""
    gpus_per_node: Count | None = None
    """By default the fewest slots of any host."""
    command: list[str] = Field(default_factory=lambda: ["ssh", "-o", "BatchMode=yes"])
    """What the host and the remote command are added to."""


def _slots(given: SshOptions) -> dict[str, int]:
    """`hosts` win over a hostfile, which a config file may have set. That then gives only their slots."""
    listed = read_hostfile(Path(given.hostfile).expanduser()) if given.hostfile else {}
    slots = {host: listed.get(host, 1) for host in given.hosts} or listed
    if not slots or any(host.startswith("-") for host in slots):
        raise Malformed("launcher=ssh needs its machines. Give launcher.hostfile=FILE.")
    return slots


class Ssh(Local):
    Options = SshOptions

    def diagnose(self) -> str:
        return "starts the ranks on the machines of launcher.hostfile"

    def hardware(self, options: PluginConfig, device: str | None) -> Hardware | None:
        return None  # this machine need not be one of them

    def gpus(self, spec: RunSpec) -> int | None:
        return None

    def complete(self, options: PluginConfig, hardware: Hardware | None, device: str | None) -> PluginConfig:
        given = SshOptions.of(options)
        slots = _slots(given)
        decided = {"hosts": list(slots), "gpus_per_node": given.gpus_per_node or min(slots.values())}
        return PluginConfig(**(given.model_dump() | decided))

    def nodes(self, options: PluginConfig) -> list[Node]:
        given = SshOptions.of(options)
        return [
            Node({"hostfile": None, "hosts": [host], "gpus_per_node": given.gpus_per_node or slots})
            for host, slots in _slots(given).items()
        ]

    def check(self, spec: RunSpec, *, dry_run: bool) -> None:
        options, nodes = SshOptions.of(spec.launcher), self.allocation(spec).nodes
        if nodes > len(options.hosts):
            have = f"{len(options.hosts)} with {options.gpus_per_node} slots each"
            raise BadInput(f"gpus={spec.gpus} needs {nodes} hosts to spread evenly, and the hostfile has {have}.")

    def allocation(self, spec: RunSpec) -> Allocation:
        ranks = ranks_per_node(spec)
        return Allocation(spec.gpus // ranks, ranks if spec.device == "cuda" else 0, ranks, spec.time_limit_s)

    def _must_wait(self, sweep: Sweep, spec: RunSpec, alone: bool) -> bool:
        busy = {host for child in self._children for host in sweep.points[child.task[0]].spec["launcher"]["hosts"]}
        return len(self._children) >= MOST_AT_ONCE or not busy.isdisjoint(dict(spec.launcher)["hosts"])

    def _lease(self, spec: RunSpec) -> Lease | None:
        return Lease()

    def _supervisors(self, spec: RunSpec, folders: Sequence[Path]) -> list[list[str]]:
        options, nodes, attempt = SshOptions.of(spec.launcher), self.allocation(spec).nodes, new_mark()
        peers = [host.rpartition("@")[2] for host in options.hosts[1:nodes]] or RankPlacement.peers
        commands = []
        for node, host in enumerate(options.hosts[:nodes]):
            placement = json.dumps(asdict(RankPlacement(node, nodes, peers if node == 0 else (), attempt)))
            commands.append(
                [*options.command, host, shlex.join([*supervisor_command(folders), f"--placement={placement}"])]
            )
        return commands
