"""A run's result, from what its ranks left and from how its watch ended."""

import contextlib
import os
import re
from itertools import takewhile
from pathlib import Path
from typing import cast

from runner.core.errors import BadInput
from runner.core.point import Point, read_point
from runner.core.processor import processor_name
from runner.core.result import Measurement, Rehearsal, Result, Status
from runner.core.software import KERNELS_OFF, own_engine
from runner.engines.base import load_engine, unmodelled_settings, why_unpredicted
from runner.engines.collect import Events, ran_on_its_hardware, reported, with_unmodelled
from runner.engines.rehearsal.verdict import judged, shortfall
from runner.engines.worker_protocol import RunFailed, log_path, read_events
from runner.launch.failures import memory_advice, root_cause, with_log
from runner.launch.startup import Startup

_ITS_RANK = re.compile(r"^Rank 0 on .+? failed first: ")


def result_of(folder: Path, lead: Path, failure: RunFailed | None) -> Result:
    """`lead` is the folder of the run that started the process."""
    point, events = read_point(folder), read_events(folder)
    spec = point.run_spec()
    engine, unmodelled = load_engine(spec.engine.name), unmodelled_settings(spec)
    # The process's own failure is written in its first case's folder, perhaps long after that case was done.
    during = {rank: takewhile(lambda event: event["event"] != "done", written) for rank, written in events.items()}
    failed = {rank: [event for event in written if event["event"] == "failure"] for rank, written in during.items()}
    if failure is None and any(failed.values()):
        failure = root_cause(spec, failed, lead)
    if point.rehearsal:
        return _of_rehearsal(point, point.rehearsal, events, failure, log_path(lead, 0))
    if failure is None:
        try:
            measured = engine.collect(spec, folder)
        except RunFailed as error:
            failure = RunFailed(error.status, with_log(str(error), log_path(lead, max(events, default=0))))
        else:
            measured.environment["processor"] = processor_name()
            if job := os.environ.get("SLURM_JOB_ID"):
                measured.environment["slurm_job"] = job
            return measured_result(point, measured)
    seen = with_unmodelled(reported(events).model_copy(update={"metrics": {}}), unmodelled)
    return _as_it_ran(point, seen).ended(cast(Status, failure.status), str(failure), seen)


def measured_result(point: Point, measured: Measurement) -> Result:
    spec = point.run_spec()
    own_flops = load_engine(spec.engine.name).counts_own_flops(spec)
    measured = with_unmodelled(measured, unmodelled_settings(spec), own_flops=own_flops)
    measured.environment.setdefault("device", spec.device)
    result = _as_it_ran(point, measured).ended("ok", None, measured)
    if ran_on_its_hardware(spec, measured) or (spec.profile and spec.hardware and spec.hardware.vendor == "cpu"):
        result.prediction_error.update(result.errors_of_prediction())
    return result


def _of_rehearsal(point: Point, rehearsal: Rehearsal, events: Events, failure: RunFailed | None, log: Path) -> Result:
    """Only the trace can say `oom`. The process runs out of this machine's memory alone, as its tensors are fake."""
    spec = point.run_spec()
    seen = with_unmodelled(reported(events).model_copy(update={"metrics": {}, "ranks": []}), unmodelled_settings(spec))
    if failure:
        said = _ITS_RANK.sub("The engine failed: ", str(failure))  # the one process stands for every rank
        if failure.status != "oom":
            return point.ended(cast(Status, failure.status), said, seen)
        said = said.replace(f" {memory_advice(Startup(point).spec)}", "")
        return point.ended("crashed", f"The rehearsal itself ran out of this machine's memory. {said}", seen)
    if not (traced := next((event["traced"] for event in reversed(events.get(0, ())) if "traced" in event), None)):
        return point.ended("crashed", with_log("The rehearsal ended with no trace.", log), seen)
    rehearsal = judged(rehearsal, traced, modelled=not why_unpredicted(spec))
    reason = f"{shortfall(rehearsal)} {memory_advice(spec)}" if rehearsal.fit == "no" else None
    result = point.rehearsed(rehearsal).ended("oom" if reason else "traced", reason, seen)
    return result.model_copy(update={"traced": traced})


def _as_it_ran(point: Point, seen: Measurement) -> Point:
    """Where the job chose other kernels than were expected, its spec and its prediction are for those."""
    if point.predicted and why_unpredicted(point.run_spec()):
        point = point.model_copy(update={"predicted": {}})  # Meshrunner 0.1 queued it, and predicted more kinds of run
    off = seen.method.get(KERNELS_OFF)
    if off is None or off == own_engine(point.spec).get(KERNELS_OFF):
        return point
    ran = point.model_copy(update={"predicted": {}}, deep=True)
    own_engine(ran.spec)[KERNELS_OFF] = off
    if point.predicted:
        from runner.estimate.predict import predict  # late: most runs end as they were predicted

        with contextlib.suppress(BadInput):  # the job may not see the calibration or the profile
            return ran.model_copy(update={"predicted": predict(ran.run_spec())})
    return ran
