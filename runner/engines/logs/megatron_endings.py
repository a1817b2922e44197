"""What ended a job, from the lines that Python, torch, NCCL, the launcher and the scheduler print as it dies."""

import re
from typing import NamedTuple

from runner.engines.worker_protocol import status_of

MARKS = (
    *("Error", " error", "Exception", "Traceback (", "KeyboardInterrupt", "ignal", "exitcode", "out of memory"),
    *("illed", "erminate", "atchdog ", " fault", "core dumped", "Aborted", "bad_alloc", "TERM_", "CANCELLED"),
)
"""A line with none of these tells of no death. Each costs a pass over the log, so some stand for several words."""
_LONGEST = 4096
# How much a line tells. Of those after the last step, the first that tells the most counts.
_UNNAMED, _EFFECT, _CAUSE, _FINDING = range(4)
_FATAL = [
    (re.compile(pattern), status, weight)
    for pattern, status, weight in (
        # Slurm's words, and those of the kernel, Kubernetes, PBS and LSF.
        (r"oom[-_]kill event|tasks? [\d,-]+: Out Of Memory|Exceeded (job|step) memory limit", "oom", _FINDING),
        (r"Out of memory: Kill|OOMKilled|job killed: v?mem|TERM_MEMLIMIT", "oom", _FINDING),
        (r"DUE TO TIME LIMIT|job killed: walltime|TERM_RUNLIMIT", "timeout", _CAUSE),
        (r"DUE TO NODE FAILURE|error: Node failure on", "crashed", _CAUSE),
        (r"\*\*\* JOB \d+ ON \S+ CANCELLED|DUE TO (PREEMPTION|JOB REQUEUE)|TERM_(OWNER|PREEMPT)", "cancelled", _CAUSE),
        (r"Watchdog caught collective operation timeout|watchdog (got stuck|thread terminated)", "crashed", _CAUSE),
        (r"Fatal Python error|Segmentation fault|Bus error|Memory access fault by GPU", "crashed", _CAUSE),
        # srun also cancels a step when one of its tasks has failed, and torchrun stops the ranks that are left.
        (r"\*\*\* STEP \S+ ON \S+ CANCELLED|SignalException|death signal|KeyboardInterrupt", "cancelled", _EFFECT),
        (r"(^|: |\d )Terminated\s*($|\s\s)", "cancelled", _EFFECT),
        (r"exitcode *: -?[1-9]|Signal \d+ \(SIG\w+\) received|(exited on|exiting with) signal", "crashed", _EFFECT),
        (r"srun: error: \S+ tasks? [\d,-]+: |terminate called|core dumped", "crashed", _EFFECT),
        (r"(^|: |\d )(Killed|Aborted)\s*($|\s\s)", "crashed", _EFFECT),
        (r"ChildFailedError", "crashed", _UNNAMED),
    )
]
# The last line of a traceback, after whatever a launcher puts before each line.
_RAISED = re.compile(r"(?:^|[\]:)|]) {0,8}([\w.]{0,200}(?:Error|Exception)(?:: .*|\s*$))")
_NO_MEMORY = re.compile(r"(CUDA|HIP)( error:)? out of memory|failure( \d+)? 'out of memory'|std::bad_alloc", re.I)
_TRACEBACK = re.compile(r"Traceback \(most recent call last\)")
_DIVERGED = re.compile(r"found (nan|inf)|is nan|loss scale already at minimum|Unexpected result (nan|inf)", re.I)
_WARNING = re.compile(r"warn|\[W ?\d|\bW\d{4} ", re.I)
_SURVIVED = re.compile(r"Exception ignored|--- Logging error ---")


class Ending(NamedTuple):
    status: str
    text: str
    weight: int
    fatal: bool
    """Whether no job outlives it. A script may catch an exception, and go on."""


class Endings:
    """Takes the lines in order, and keeps the one that best tells why the job died."""

    def __init__(self) -> None:
        self.best: Ending | None = None
        self._fatal = False
        self._survived = 0

    def take(self, line: str) -> None:
        line = line[:_LONGEST]
        if _SURVIVED.search(line):  # Python prints these tracebacks, and goes on
            self._survived += 1
        elif not (ending := _ending(line)):
            return
        elif self._survived and not ending.fatal:
            self._survived -= ending.weight > _UNNAMED
        else:
            self._fatal |= ending.fatal
            if self.best is None or ending.weight > self.best.weight:
                self.best = ending

    def step(self) -> None:
        """A later step shows that the job went on, but for the one that was under way as it was being killed."""
        self.best = self.best if self._fatal else None
        self._fatal, self._survived = False, 0


def _ending(line: str) -> Ending | None:
    for pattern, status, weight in _FATAL:
        if pattern.search(line):
            text = line.strip()[:300]
            if status != "oom" and status_of(line) == "oom":  # as `what():` or the watchdog may quote it
                status, weight = "oom", _FINDING
            elif status == "oom":
                text = f"a sign that the host ran out of memory: {text}"
            return Ending(status, text, weight, fatal=True)
    match = _RAISED.search(line) or _NO_MEMORY.search(line) or _TRACEBACK.search(line)
    if match is None or _WARNING.search(line, 0, match.start()):
        return None
    if match.re is _TRACEBACK:
        return Ending("crashed", "a traceback", _UNNAMED, fatal=False)
    text = (match[1] if match.re is _RAISED else line).strip()
    status = "diverged" if _DIVERGED.search(text) else status_of(text)
    return Ending(status, text[:300], _CAUSE if status == "crashed" else _FINDING, fatal=False)
