"""Starts a node's ranks with torchrun's variables, without its import of torch. It runs in the worker's interpreter."""

import contextlib
import os
import signal
import socket
import subprocess
import sys


def _variables(local_rank: int, ranks_here: int) -> dict[str, str]:
    """Those that the docs of torch.distributed.run promise. This process has its node's place as its rank."""
    node, nodes = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    rank, ranks = node * ranks_here + local_rank, nodes * ranks_here
    place: dict[str, object] = {"RANK": rank, "WORLD_SIZE": ranks, "ROLE_RANK": rank, "ROLE_WORLD_SIZE": ranks}
    place |= {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": ranks_here, "GROUP_RANK": node, "GROUP_WORLD_SIZE": nodes}
    place |= {"ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": "none"}
    place |= {"TORCHELASTIC_RESTART_COUNT": 0, "TORCHELASTIC_MAX_RESTARTS": 0}
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    return defaults | dict(os.environ) | {name: str(value) for name, value in place.items()}


def main(ranks_here: int) -> int:
    """When a rank fails, the others are told to stop."""
    running: dict[int, subprocess.Popen[bytes]] = {}
    failed = False

    def stop(*_: object) -> None:
        nonlocal failed
        failed = True
        for pid in list(running):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    with socket.socket() as held:
        # Rank 0 can still listen on the port, and until it does the kernel gives it to no other program.
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with contextlib.suppress(OSError):  # on another node it may be anyone's
            held.bind(("", int(os.environ["MASTER_PORT"])))
        for local_rank in range(ranks_here):
            argv = [sys.executable, "-m", "runner.launch.rank"]
            rank = subprocess.Popen(argv, env=_variables(local_rank, ranks_here), start_new_session=True)
            running[rank.pid] = rank
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, stop)
        while running:
            pid, status = os.wait()
            running.pop(pid).returncode = os.waitstatus_to_exitcode(status)
            if status and not failed:
                stop()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
