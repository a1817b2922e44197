"""Says how a run ended, and which rank is to blame."""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.core.point import LAUNCH_LOG
from runner.core.result import INFEASIBLE
from runner.core.secrets import scrub
from runner.core.spec import RunSpec
from runner.core.workloads import WORKLOADS
from runner.engines.collect import Events
from runner.engines.worker_protocol import RunFailed, log_path, read_events, status_of
from runner.engines.worker_timing import FEWEST_WHEN_SLOW

LAST_LINES = 12
# What a rank says when it is only reacting to the death of another.
_ECHO = re.compile(r"connection (closed|reset)|broken pipe|remote process exited|ncclRemoteError", re.IGNORECASE)
# How torchrun, accelerate, deepspeed, mpirun and srun report a rank's death, many lines below the rank's own words.
_LAUNCHERS_REPORT = re.compile(
    r"ChildFailedError|CalledProcessError|exits with return code|(mpirun|mpiexec|prterun) (detected|noticed)"
    r"|BAD TERMINATION|srun: error"
)
_ERROR = re.compile(r"(Error|Exception)(:|$)|std::bad_alloc")
_AFTERMATH = re.compile(r"SignalException|DistBackendError|DistNetworkError|DistStoreError")
_BY_A_SIGNAL = re.compile(r"failed \(exitcode: -(\d+)\)|return code = -(\d+)|exited on signal (\d+)")
_SEARCHED_BYTES = 2**20


@dataclass(frozen=True)
class RankFailure:
    rank: int
    host: str
    at: float
    status: str
    what: str
    priority: int
    """0: it failed by itself; 1: it lost a peer; 2: it was told to stop."""
    shows_log: bool = True


def _end_of(path: Path, size_bytes: int) -> list[str]:
    try:
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - size_bytes, 0))
            return [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    except OSError:
        return []


def last_lines(path: Path, count: int = LAST_LINES) -> str:
    return "\n".join(f"  {scrub(line)[:300]}" for line in _end_of(path, 16384)[-count:])


def with_log(text: str, path: Path, *, quote: bool = True) -> str:
    tail = last_lines(path) if quote else ""
    return f"{text}\nIts last lines:\n{tail}\nLog: {path}" if tail else f"{text}\nLog: {path}"


def memory_advice(spec: RunSpec) -> str:
    if spec.micro_batch is None:
        return "Try a smaller batch, shorter requests or a larger tp."
    ways = [
        "a smaller micro_batch" * (spec.micro_batch > 1),
        "recompute=full" * (WORKLOADS[spec.workload].has("backward") and spec.recompute != "full"),
        "a higher zero stage" * (spec.zero < 3 and spec.gpus > 1),
    ]
    return f"Try {''.join(f'{way}, ' for way in ways if way)}a shorter seq_len or more GPUs."


def root_cause(spec: RunSpec, events: Events, logs: Path) -> RunFailed:
    """The failure of the rank that failed first. `logs` is the folder of the run that started the process."""
    failures = [failure for rank, history in events.items() if (failure := _rank_failure(rank, history, logs))]
    if not failures:
        return RunFailed("crashed", with_log("The ranks did not start.", logs / LAUNCH_LOG))
    first = min(failures, key=lambda failure: (failure.priority, failure.at))
    advice = f" {memory_advice(spec)}" if first.status == "oom" and first.shows_log else ""
    text = f"Rank {first.rank} on {first.host} failed first: {first.what.rstrip('.')}.{advice}"
    if any(event.get("lost") for event in events[first.rank]):
        steps = sum(event.get("kind") in ("warmup", "timed") for event in read_events(logs).get(first.rank, ()))
        expected = f"{spec.warmup + spec.iters}" if spec.iters else f"at least {spec.warmup + FEWEST_WHEN_SLOW}"
        text += f" {steps} steps were seen, and {expected} were expected." * (steps > 0)
    if first.status in INFEASIBLE and not first.shows_log:  # a worker's own refusal is about the run, not the rank
        text = first.what
    return RunFailed(first.status, with_log(text, log_path(logs, first.rank), quote=first.shows_log))


def _rank_failure(rank: int, events: Sequence[Mapping[str, Any]], logs: Path) -> RankFailure | None:
    # A rank that is killed as it writes leaves half a line too, and then its death is the cause.
    died = any(event["event"] == "exit" and event["code"] for event in events)
    last = {event["event"]: event for event in events if not (died and event.get("lost"))}
    host = last.get("start", {}).get("host", "its node")
    if failure := last.get("failure"):
        message = failure["message"]
        echo = int(bool(_ECHO.search(message)))
        return RankFailure(
            rank, host, failure["at"], failure["status"], message[:600], echo, not failure.get("expected")
        )
    if "start" not in last:
        return None
    ended = last.get("exit", {"code": -signal.SIGKILL, "at": events[-1]["at"], "stopped": False})
    if not ended["code"]:
        return None
    tail = last_lines(log_path(logs, rank))
    if ended["code"] == -signal.SIGKILL and ended.get("oom_kill"):
        return RankFailure(rank, host, 0, "oom", "the kernel killed it because the host ran out of memory", 0)
    what = f"it exited with code {ended['code']}"
    if ended["code"] < 0:
        what = f"it was killed by {signal.Signals(-ended['code']).name}"
    told_to_stop = ended["stopped"] and abs(ended["code"]) % 128 == signal.SIGTERM
    priority = 2 if told_to_stop else int(ended["code"] > 0 and bool(_ECHO.search(tail)))
    status = status_of(tail)
    if ended["code"] > 0 and (cause := _under_a_launcher(log_path(logs, rank), ended.get("oom_kill", False))):
        status, what = cause[0], f"{what} after {cause[1]}"
    return RankFailure(rank, host, ended["at"], status, what, priority)


def _under_a_launcher(log: Path, oom_kill: bool) -> tuple[str, str] | None:
    """The status and the cause, where the command started ranks of its own and one of those died."""
    lines = _end_of(log, _SEARCHED_BYTES)
    if not any(map(_LAUNCHERS_REPORT.search, lines)):
        return None
    if signalled := next(filter(None, map(_BY_A_SIGNAL.search, reversed(lines))), None):
        number = int(signalled[signalled.lastindex or 0])
        if number == signal.SIGKILL and oom_kill:
            return "oom", "the kernel killed one of its processes because the host ran out of memory"
        if number != signal.SIGABRT:  # which is how an error of C++ ends a process
            return None
    # The last error, since a script may have caught and printed earlier ones.
    for line in filter(_ERROR.search, reversed(lines)):
        if status_of(line) == "oom" or not any(mark.search(line) for mark in (_LAUNCHERS_REPORT, _AFTERMATH, _ECHO)):
            return status_of(line), scrub(line).strip()[:300]
    return None


def overdue(spec: RunSpec, events: Events, logs: Path) -> RunFailed:
    """The ending of a run that reached its time limit."""
    text = f"The run did not end within time_limit_s={spec.time_limit_s:g}."
    advice = "If it was only slow, raise time_limit_s."
    alive = {
        rank: history for rank, history in events.items() if not any(event["event"] == "exit" for event in history)
    }
    if not alive:
        return RunFailed("timeout", with_log(f"{text} No rank was running. {advice}", logs / LAUNCH_LOG))
    steps = {rank: sum(event["event"] == "step" for event in history) for rank, history in alive.items()}
    # The others wait for the one that hangs, so it is the one whose stack is not in a collective.
    waiting = {
        rank: "torch/distributed" in last_lines(log_path(logs, rank), 60).rpartition("most recent call first")[2][:400]
        for rank in alive
    }
    rank = min(alive, key=lambda rank: (steps[rank], waiting[rank]))
    behind = f"Rank {rank} was furthest behind, after {steps[rank]} steps."
    stack = last_lines(log_path(logs, rank), 200).rpartition("(most recent call first):\n")
    if stack[1]:
        where = "\n".join(stack[2].splitlines()[:LAST_LINES])
        return RunFailed("timeout", f"{text} {behind} {advice}\nIt was in:\n{where}\nLog: {log_path(logs, rank)}")
    return RunFailed("timeout", with_log(f"{text} {behind} {advice}", log_path(logs, rank)))
