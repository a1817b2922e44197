"""How a worker gets its job and tells what happened: JSON in, lines of JSON out. Standard library only.

A run's folder holds `job.json` and, for each rank, `ranks/N.jsonl` with its events and `ranks/N.log` with its output.
"""

import contextlib
import faulthandler
import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from runner.core.secrets import scrub

FOLDER_VARIABLE = "MESHRUNNER_FOLDER"
ADDRESS_VARIABLE = "MESHRUNNER_ADDRESS"
"""The IP address at which the run's other nodes reach this one."""
JOB_FILE = "job.json"
TRACE_FOLDER = "trace"
SHARED_DISK_LAG_S = 90.0
"""NFS may show another node's writes a minute late."""
PEER_PATIENCE_S = 7 * 24 * 3600
"""How far past the run's time limit a rank waits in a collective. That limit leaves out time under suspension."""
OUT_OF_MEMORY_SIGNS = (
    *("out of memory", "outofmemoryerror", "can't allocate memory", "memoryerror", "std::bad_alloc"),
    "_status_alloc_failed",  # cuBLAS, cuDNN and hipBLAS take some memory past torch's allocator
)


class RunFailed(Exception):
    """An ending that has a name, such as `diverged`."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def host_name() -> str:
    """Slurm's name for this node where it has one, as that is the name by which users ask for it or exclude it."""
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def events_path(folder: Path, rank: int) -> Path:
    return folder / "ranks" / f"{rank}.jsonl"


def log_path(folder: Path, rank: int) -> Path:
    return events_path(folder, rank).with_suffix(".log")


def emit(folder: Path, rank: int, event: str, /, **facts: Any) -> None:
    with events_path(folder, rank).open("a", encoding="utf-8") as file:
        file.write(scrub(json.dumps({"event": event, "at": time.time(), **facts})) + "\n")


class EventReader:
    """Follows a rank's events, giving each once."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def new_events(self) -> list[dict[str, Any]]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                *lines, unfinished = file.read().split(b"\n")
                self._offset = file.tell() - len(unfinished)
        except FileNotFoundError:
            return []
        return [event for line in lines if line for event in _events_of(line)]


def _events_of(line: bytes) -> list[dict[str, Any]]:
    """A line that a full disk cut short is a failure. The next event that could be written is at its end."""
    with contextlib.suppress(ValueError):
        return [json.loads(line)]
    whole = []
    with contextlib.suppress(ValueError):
        whole.append(json.loads(line[line.rindex(b'{"event": ') :]))
    message = "some of what it recorded is lost, as when a disk is full"
    at = whole[0]["at"] if whole else time.time()
    return [{"event": "failure", "at": at, "status": "crashed", "message": message, "lost": True}, *whole]


def read_events(folder: Path) -> dict[int, list[dict[str, Any]]]:
    """Each rank's events so far."""
    paths = sorted((folder / "ranks").glob("*.jsonl"), key=lambda path: int(path.stem))
    return {int(path.stem): EventReader(path).new_events() for path in paths}


def status_of(message: str) -> str:
    """The status of a run that failed with this message."""
    return "oom" if any(sign in message.lower() for sign in OUT_OF_MEMORY_SIGNS) else "crashed"


class Worker:
    """One rank's view of its run."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or Path(os.environ[FOLDER_VARIABLE])
        self.rank = int(os.environ.get("RANK", 0))
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.world_size = int(os.environ.get("WORLD_SIZE", 1))
        stored = json.loads((self.folder / JOB_FILE).read_bytes())
        self.spec: dict[str, Any] = stored["spec"]
        self.job: dict[str, Any] = stored["job"]
        self.deadline: float = stored.get("deadline", time.time() + self.spec["time_limit_s"])
        self._cases: list[str] = stored.get("cases", [str(self.folder)])

    def cases(self) -> list["Worker"]:
        """The runs that share this process, this one first. Run each, in order, inside its `case()`."""
        return [Worker(Path(folder)) for folder in self._cases]

    @contextlib.contextmanager
    def case(self) -> Iterator[None]:
        """RunFailed ends this case alone. Any other error ends the process, and later cases get a new one."""
        self.emit("begin")
        if str(self.folder) != self._cases[0]:  # a later case's time limit counts from its own start
            faulthandler.dump_traceback_later(self.spec["time_limit_s"])
        self.introduce()
        try:
            yield
        except RunFailed as error:
            self.fail(error)
        except BaseException as error:
            self.fail(error)
            raise
        self.emit("done")

    def introduce(self) -> None:
        self.report(rank={"host": host_name()}, environment={"python": sys.version.split()[0]})

    def fail(self, error: BaseException) -> None:
        if isinstance(error, RunFailed):
            self.emit("failure", status=error.status, message=str(error), expected=True)
        else:
            message = "".join(traceback.format_exception_only(error)).strip()
            self.emit("failure", status=status_of(message), message=message[:2000])

    def emit(self, event: str, **facts: Any) -> None:
        emit(self.folder, self.rank, event, **facts)

    def phase(self, text: str) -> None:
        """What the terminal shows while this rank is not stepping."""
        self.emit("phase", text=text)

    def report(self, **sections: dict[str, Any]) -> None:
        """Adds to the result: `rank` is about this rank; `metrics`, `method`, `model` and `environment`, the run."""
        self.emit("report", **sections)


def run_worker(main: Callable[[Worker], None]) -> NoReturn:
    """Runs a worker's main function, and records how and when it failed."""
    faulthandler.enable()
    # As activating the environment would: engines call its `ninja` and `python3` by those names.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    worker = Worker()
    faulthandler.dump_traceback_later(max(worker.deadline - time.time(), 0.01))  # to show where a rank hangs
    worker.introduce()
    code = 1
    try:
        main(worker)
        code = 0
    except BaseException as error:
        traceback.print_exc()
        worker.fail(error)
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)  # an orderly exit takes seconds, and can hang on a collective whose peer has died
