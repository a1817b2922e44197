"""Which profile a run's prediction gets. It is fixed when the run is resolved, so later timings do not change it."""

import functools
import os
import sys

from runner.core.errors import BadInput
from runner.core.spec import RunSpec
from runner.engines.base import default_interpreter, engines_by_preference, interpreter, load_engine
from runner.engines.probe import probe
from runner.estimate.constants import load_calibration
from runner.estimate.measured import location

_snapshots: dict[tuple[object, ...], str | None] = {}


def profile_snapshot(spec: RunSpec) -> str | None:
    """All of one command's points get the same answer, until `forget_snapshots`."""
    root = location.store_folder(None)
    if spec.hardware is None or (spec.profile is None and not os.path.isdir(root)):  # noqa: PTH112 (never raises)
        return None
    if spec.profile is None and spec.calibration and not _goes_with_a_profile(spec.calibration):
        return None
    measures = load_engine(spec.engine.name).measures
    python = interpreter(spec) if measures else _usual_interpreter(spec.workload)
    key = root, spec.profile, spec.hardware.model_dump_json(), python, _threads(spec), measures
    if key not in _snapshots:
        _snapshots[key] = location.find(
            spec.profile, spec.hardware, lambda: software_of(spec, python), any_torch=not measures
        )
    return _snapshots[key]


def forget_snapshots() -> None:
    _snapshots.clear()


def software_of(spec: RunSpec, python: str) -> str:
    """The name under which timings are kept that this interpreter makes for such a run."""
    try:
        version = probe(python, spec.engine.name, ("torch",)).packages["torch"]
    except BadInput:
        version = "absent"
    return location.software_name(version, _threads(spec))


def _goes_with_a_profile(calibration: str) -> bool:
    """One that was fitted without would correct the same errors a second time."""
    try:
        return load_calibration(calibration).profiled
    except BadInput:  # the estimate tells why
        return False


@functools.cache
def _usual_interpreter(workload: str) -> str:
    """That of the engine which would measure this workload."""
    for name, engine in engines_by_preference().items():
        if engine.measures and engine.framework and workload in engine.workloads:
            return default_interpreter(name)
    return sys.executable


def _threads(spec: RunSpec) -> str | None:
    if spec.hardware is None or spec.hardware.vendor != "cpu":
        return None
    threads = spec.env.get("OMP_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS")
    return str(threads or getattr(spec.launcher, "cpus_per_gpu", None) or "") or None
