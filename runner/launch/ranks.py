"""Starts one node's share of a run's ranks."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.core.paths import PACKAGE
from runner.core.point import LAUNCH_LOG, read_point
from runner.core.store import write_atomically
from runner.engines.base import interpreter
from runner.engines.worker_protocol import ADDRESS_VARIABLE, FOLDER_VARIABLE, JOB_FILE
from runner.launch.machine import usable_cores
from runner.launch.network import interface_of, own_address
from runner.launch.placement import RankPlacement
from runner.launch.processes import MARK_VARIABLE, descendants, end_all, new_mark
from runner.launch.rank import adopt_orphans, die_with_parent
from runner.launch.startup import Startup

_QUIET = {"PYTHONUNBUFFERED": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Meeting:
    """Where a run's ranks meet: on node 0."""

    address: str
    port: int


def write_jobs(folders: Sequence[Path]) -> None:
    """Tells the workers of these runs, which share one process, what to do."""
    for folder in folders:
        startup = Startup(read_point(folder))
        (folder / "ranks").mkdir(exist_ok=True)
        spec, command = startup.run, startup.command(folder)
        job = {"spec": spec.model_dump(mode="json"), "job": dict(command.job), "env": dict(command.env)}
        started: dict[str, object] = {
            "argv": list(command.argv),
            "cwd": str(command.cwd or folder),
            "cases": list(map(str, folders)),
        }
        started["deadline"] = time.time() + spec.time_limit_s
        write_atomically(folder / JOB_FILE, json.dumps(job | started))


def rank_count(startup: Startup, placement: RankPlacement) -> int:
    resources = startup.resources
    return resources.gpus if resources.torchrun else placement.nodes


@contextlib.contextmanager
def started(
    startup: Startup, folder: Path, placement: RankPlacement, meeting: Meeting
) -> Iterator[subprocess.Popen[bytes]]:
    """The process above this node's ranks. When the block ends, none of them is left."""
    mark = os.environ.get(MARK_VARIABLE, "") + new_mark()
    with tempfile.TemporaryDirectory(prefix="meshrunner-") as library, (folder / LAUNCH_LOG).open("ab") as log:
        # The worker's interpreter sees this package, and nothing else that is installed beside it.
        Path(library, PACKAGE.name).symlink_to(PACKAGE)
        env = _environment(startup, folder, placement, meeting) | {MARK_VARIABLE: mark}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [library, env.get("PYTHONPATH")]))
        env["SPT_NOENV"] = "1"  # or setproctitle, which vLLM uses, would wipe the mark
        adopt_orphans()
        others = set(descendants(os.getpid()))
        process = subprocess.Popen(
            _starter(startup, placement),
            cwd=library,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            preexec_fn=die_with_parent,
        )
        try:
            yield process
        finally:
            end_all(mark, set(descendants(os.getpid())) - others)
            process.kill()
            process.wait()


def _starter(startup: Startup, placement: RankPlacement) -> list[str]:
    python, resources = interpreter(startup.run), startup.resources
    if not resources.torchrun or placement.local_rank is not None:
        return [python, "-m", "runner.launch.rank"]
    return [python, "-m", "runner.launch.node", str(resources.gpus // placement.nodes)]


def _environment(startup: Startup, folder: Path, placement: RankPlacement, meeting: Meeting) -> dict[str, str]:
    spec, resources = startup.spec, startup.resources
    devices_here = resources.gpus // placement.nodes * placement.ranks_here
    cores = min(len(usable_cores()), int(os.environ.get("SLURM_CPUS_PER_TASK", 2**20)))
    address = own_address([meeting.address])
    defaults = _QUIET | {ADDRESS_VARIABLE: address}
    if not resources.own_threads:
        defaults["OMP_NUM_THREADS"] = str(max(cores // devices_here, 1))
    if interface := interface_of(address):  # gloo would listen at the address of the host's own name
        defaults["GLOO_SOCKET_IFNAME"] = interface
    # node.py replaces these; a command that is started without it goes by them.
    place: dict[str, object] = {"RANK": placement.node, "WORLD_SIZE": placement.nodes}
    place |= {"LOCAL_RANK": placement.local_rank or 0, "LOCAL_WORLD_SIZE": placement.ranks_here}
    place |= {"MASTER_ADDR": meeting.address, "MASTER_PORT": meeting.port, FOLDER_VARIABLE: folder}
    # An outer torchrun's would have the ranks look for its store on our port.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")}
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"} if spec.device == "cpu" else {}
    engines: dict[str, str] = json.loads((folder / JOB_FILE).read_bytes())["env"]
    place |= hidden if startup.rehearses else {}  # the run's own choice of GPUs is for the real job
    return defaults | inherited | hidden | engines | spec.env | {name: str(value) for name, value in place.items()}
