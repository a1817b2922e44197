"""One more step under torch.profiler, off the clock."""

import contextlib
import functools
import gzip
import json
import re
import statistics
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, record_function

from runner.engines.kineto.timeline import MARK, STEP, WORK, Timeline
from runner.engines.worker_device import TorchClock
from runner.engines.worker_protocol import TRACE_FOLDER, Worker

_COLLECTIVE = re.compile(
    r"_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|send|recv|barrier|end_coalescing)"
)


def marked(part: str, call: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, whose time in a trace is that part's."""

    def annotated(*args: Any, **named: Any) -> Any:
        with record_function(MARK + part):
            return call(*args, **named)

    return annotated


def profile_step(
    worker: Worker,
    device: torch.device,
    step: Callable[[], object],
    name_of: Callable[[Any], str],
    kept: Collection[int],
) -> None:
    """Every rank reports its parts. Those in `kept`, and the busiest, leave their traces.

    `name_of` gives the name of a process group.
    """
    worker.phase("profiling")
    clock, on_gpu = TorchClock(device), device.type == "cuda"
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    with torch.profiler.profile(activities=activities) as profiler:
        clock.start()
        with _named_collectives(name_of), record_function(MARK + STEP):
            step()
            if on_gpu:
                torch.cuda.synchronize()
        _, step_s = clock.stop()
    with tempfile.TemporaryDirectory() as scratch:
        profiler.export_chrome_trace(str(path := Path(scratch, "trace.json")))
        written = path.read_bytes()
    timeline = Timeline(json.loads(written))
    parts_s, waits_s = timeline.parts_s(), timeline.waits_s("pp")
    work_s, name = sum(parts_s.get(part, 0.0) for part in WORK), None
    if clock.slowest(work_s) == work_s or worker.rank in kept:
        (worker.folder / TRACE_FOLDER).mkdir(exist_ok=True)
        name = f"{TRACE_FOLDER}/rank{worker.rank}.json.gz"
        (worker.folder / name).write_bytes(gzip.compress(written, compresslevel=3))
    # In the steady state the busiest stage finds each transfer ready, so longer waits are the bubble.
    usual_s = statistics.median_low(waits_s or [0.0])
    sends_s = sum(min(wait_s, usual_s) for wait_s in waits_s)
    worker.report(rank={"gpu_use": timeline.gpu_use()} if timeline.on_gpu else {})
    worker.emit("profiled", step_s=step_s, parts_s=parts_s, sends_s=sends_s, trace=name)


@contextlib.contextmanager
def _named_collectives(name_of: Callable[[Any], str]) -> Iterator[None]:
    """A backend's own events do not all name their group, and none shows who waits for it."""
    groups_of_works: dict[int, str] = {}

    def naming(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def collective(group: Any, *args: Any, **named: Any) -> Any:
            work = marked(name := name_of(group) if group.size() > 1 else "host", method)(group, *args, **named)
            groups_of_works[id(work)] = name  # holding the work itself would keep its tensors
            return work

        return collective

    def wait(work: Any, *args: Any, plain: Any = dist.Work.wait, **named: Any) -> Any:
        name = groups_of_works.get(id(work))
        return (marked(name, plain) if name else plain)(work, *args, **named)

    with contextlib.ExitStack() as patches:
        for name in filter(_COLLECTIVE.match, dir(dist.ProcessGroup)):
            patches.enter_context(patch.object(dist.ProcessGroup, name, naming(getattr(dist.ProcessGroup, name))))
        patches.enter_context(patch.object(dist.Work, "wait", wait))
        yield
