"""Takes frozen points from start to result.json: `python -m runner.launch.supervisor FOLDER...`.

It is a process of its own under every launcher, so it outlives a killed command for long enough to end the ranks.
"""

import argparse
import contextlib
import json
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import cast

from runner.core.errors import BadInput
from runner.core.point import read_point
from runner.core.result import RETRYABLE, SUCCESSES, Status
from runner.core.secrets import scrub
from runner.core.store import RESULT_FILE, read_result, write_atomically, write_result
from runner.core.sweep import shelve_attempt
from runner.engines.probe import probe_for
from runner.engines.worker_protocol import SHARED_DISK_LAG_S, RunFailed, read_events
from runner.launch.machine import busy_gpus
from runner.launch.network import own_address
from runner.launch.outcome import result_of
from runner.launch.placement import RankPlacement
from runner.launch.ranks import Meeting, rank_count, started, write_jobs
from runner.launch.startup import Startup
from runner.launch.suspension import RunningClock, after_suspensions
from runner.launch.watch import TICK_S, Stopped, Watch

RENDEZVOUS_FILE = "rendezvous.json"
StopReason = Callable[[], str | None]


def supervise(folders: Sequence[Path], placement: RankPlacement, stop_reason: StopReason) -> bool:
    """Runs the points that have no result yet, and says whether all succeeded. Stopped leaves the rest so."""
    if placement.node > 0:
        return _follow(folders[0], placement, stop_reason)
    together = True
    while pending := [folder for folder in folders if not (folder / RESULT_FILE).exists()]:
        batch = pending if together else pending[:1]
        try:
            together &= _lead(batch, placement, stop_reason)
        except Stopped:
            raise
        except Exception as error:
            traceback.print_exc()
            reason = str(error) if isinstance(error, BadInput) else f"The run could not be supervised: {error!r}"
            if left := [folder for folder in batch if not (folder / RESULT_FILE).exists()]:
                write_result(left[0], read_point(left[0]).ended("crashed", scrub(reason)))
    return all(read_result(folder).status in SUCCESSES for folder in folders)


def _lead(folders: Sequence[Path], placement: RankPlacement, stop_reason: StopReason) -> bool:
    """One start of the engine. False if it failed before its first case, which says nothing about any one point."""
    lead, shared = folders[0], len(folders) > 1
    startup = Startup(read_point(lead))
    probe_for(startup.run)
    for folder in folders:
        shelve_attempt(folder)
    write_jobs(folders)
    meeting = Meeting(own_address(placement.peers), _free_port())
    crowded = startup.spec.device == "cuda" and bool(busy_gpus())
    if placement.nodes > 1:
        write_atomically(lead / RENDEZVOUS_FILE, json.dumps({"attempt": placement.attempt, **asdict(meeting)}))
    with started(startup, lead, placement, meeting) as process:
        watch = Watch(
            process, lead, rank_count(startup, placement), all_here=placement.nodes == 1, stop_reason=stop_reason
        )
        for folder in folders:
            failure = None
            try:
                watch.until_done(Startup(read_point(folder)).spec, folder, shared=shared)
            except RunFailed as error:
                failure = error
                if shared and not any(event["event"] == "begin" for event in read_events(lead).get(0, ())):
                    return False
            result = after_suspensions(result_of(folder, lead, failure), watch.suspensions_s)
            if crowded and placement.local_rank is None:
                result.method["note"] = f"Another program was using this run's GPUs. {result.method.get('note', '')}"
            write_result(folder, result)
            if not watch.alive:
                break
    return True


def _follow(folder: Path, placement: RankPlacement, stop_reason: StopReason) -> bool:
    """The other nodes run their ranks, and stay until node 0 has written the result: a failed task ends a whole job."""
    startup = Startup(read_point(folder))
    clock, deadline_s = RunningClock(), startup.spec.time_limit_s + SHARED_DISK_LAG_S

    def waiting() -> bool:
        if reason := stop_reason():
            raise Stopped(reason)
        time.sleep(TICK_S)
        return clock.elapsed_s() < deadline_s

    def unfinished() -> bool:
        return not (folder / RESULT_FILE).exists()

    # An accident's result is that of an earlier attempt, which node 0 is about to shelve.
    while not (meeting := _meeting(folder, placement)) and (had_accident(folder) or unfinished()) and waiting():
        pass
    if meeting:
        with started(startup, folder, placement, meeting) as process:
            while process.poll() is None and unfinished() and waiting():
                pass
    deadline_s = min(deadline_s, clock.elapsed_s() + 2 * SHARED_DISK_LAG_S)
    while unfinished() and waiting():
        pass
    return not unfinished() and read_result(folder).status == "ok"


def had_accident(folder: Path) -> bool:
    with contextlib.suppress(BadInput):
        return read_result(folder).status in RETRYABLE
    return False


def _meeting(folder: Path, placement: RankPlacement) -> Meeting | None:
    with contextlib.suppress(FileNotFoundError):
        announced = json.loads((folder / RENDEZVOUS_FILE).read_bytes())
        if announced.pop("attempt") == placement.attempt:
            return Meeting(**announced)
    return None


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("", 0))
        return int(listener.getsockname()[1])


def on_signals() -> StopReason:
    """From now on SIGTERM, SIGINT and SIGHUP only ask this process to stop."""
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: received.append(number))
    return lambda: f"The run was stopped by {signal.Signals(received[0]).name}." if received else None


def main() -> int:
    parser = argparse.ArgumentParser(description="Runs frozen points, and writes their results.")
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--placement", type=json.loads, default={}, help="this node's RankPlacement, as JSON")
    parser.add_argument(
        "--lifeline", action="store_true", help="stop when standard input ends, or says `STATUS REASON`"
    )
    given, signalled = parser.parse_args(), on_signals()
    placement, status = RankPlacement(**given.placement), "cancelled"

    def stop_reason() -> str | None:
        nonlocal status
        if given.lifeline and select.select([sys.stdin], [], [], 0)[0]:
            said = sys.stdin.readline() or "cancelled The command that started the run was killed."
            status, _, reason = said.strip().partition(" ")
            return reason
        return signalled()

    try:
        return 0 if supervise(given.folders, placement, stop_reason) else 1
    except Stopped as stop:
        for folder in given.folders if placement.node == 0 else ():
            if not (folder / RESULT_FILE).exists():
                reason = f"{stop}\nLogs: {given.folders[0] / 'ranks'}"
                write_result(folder, read_point(folder).ended(cast(Status, status), reason))
        return 1


if __name__ == "__main__":
    sys.exit(main())
