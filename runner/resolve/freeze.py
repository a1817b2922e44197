"""Decides everything about a sweep's points before any of them starts."""

import functools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from runner.core.errors import BadInput, Malformed
from runner.core.hardware import Hardware
from runner.core.paths import own_configs
from runner.core.point import Point
from runner.core.presets import merged
from runner.core.record import PluginConfig
from runner.core.result import Rehearsal
from runner.core.secrets import refuse_secrets
from runner.core.spec import RunSpec
from runner.engines.base import SweepPoint, load_engine, why_unpredicted
from runner.launch.base import Launcher, launcher_choice, load_launcher
from runner.launch.duration import time_limit_s
from runner.resolve.provenance import provenance
from runner.resolve.request import Request
from runner.resolve.spec import resolve
from runner.resolve.unheeded import refuse_unmodelled_variables


class Cluster:
    """Where points are to run. Its launcher is asked about the hardware only once."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self._points: dict[str, list[SweepPoint]] = {}
        self._decided: dict[str, dict[str, Any]] = {}

    @classmethod
    def of(cls, requests: Sequence[Request]) -> "Cluster":
        names = {str(request.values["launcher"].get("name")) for request in requests}
        if len(names) > 1:
            raise Malformed(f"launcher={','.join(sorted(names))} cannot be swept: a sweep has one. Run one for each.")
        return cls(load_launcher(names.pop()))

    def values(self, request: Request, device: str | None) -> dict[str, Any]:
        """The request's values with the launcher, device and hardware decided, ready for `resolve`."""
        key = json.dumps([request.values["launcher"], request.values["hardware"], device])
        if key not in self._decided:
            options = launcher_choice(json.dumps(request.values["launcher"]))
            hardware = self._describe(request.values["hardware"], options, device)
            options = self.launcher.complete(options, hardware, device)
            if hardware and (per_node := getattr(options, "gpus_per_node", None)):  # the prediction is for these nodes
                hardware = hardware.model_copy(update={"gpus_per_node": per_node})
            self._decided[key] = {"launcher": options, "hardware": hardware, "device": device}
        return {**request.values, **self._decided[key]}

    def check_sweep(self, points: Sequence[SweepPoint]) -> None:
        """Each engine is shown all its points so far: a sweeper that optimises may bring one at a time."""
        for point in points:
            self._points.setdefault(point.spec.engine.name, []).append(point)
        for name in dict.fromkeys(point.spec.engine.name for point in points):
            load_engine(name).check_sweep(self._points[name])

    def _describe(self, given: Mapping[str, Any], options: PluginConfig, device: str | None) -> Hardware | None:
        if given.get("name") != "detect":
            return Hardware.parse(given, "hardware.")
        detected, edits = self.launcher.hardware(options, device), {k: v for k, v in given.items() if k != "name"}
        if edits and detected is None:
            raise Malformed(f"hardware.{min(edits)} has nothing to change: no known GPU was found. Name a preset.")
        return Hardware.parse(merged(detected.model_dump(), edits), "hardware.") if detected and edits else detected


def freeze(
    requests: Sequence[Request],
    cluster: Cluster,
    *,
    prune: bool = True,
    dry_run: bool = False,
    may_leave_gpus: bool = True,
    rehearse: bool = False,
) -> list[Point]:
    """A point for each request. Raises Malformed for what no point should be run with."""
    for request in requests:
        refuse_secrets(request.values)
    asked = {str(request.values["device"]) for request in requests if request.values.get("device")}
    if len(asked) > 1:
        raise Malformed(
            f"device={','.join(sorted(asked))} cannot be swept: times from both do not compare. Run one sweep for each."
        )
    device = asked.pop() if asked else "cuda"
    specs = [
        (_untraceable(request) if rehearse else None) or _resolve(request, cluster, device) for request in requests
    ]
    cluster.check_sweep(
        [
            SweepPoint(request.values, spec)
            for request, spec in zip(requests, specs, strict=True)
            if isinstance(spec, RunSpec)
        ]
    )
    measured = {
        index: spec
        for index, spec in enumerate(specs)
        if isinstance(spec, RunSpec) and load_engine(spec.engine.name).measures
    }
    for_elsewhere = dry_run and any("hardware" in request.explicit_keys for request in requests)
    if rehearse:  # it needs no GPU, so one that is named is meant
        for_elsewhere = any(_names_a_gpu(requests[index], spec) for index, spec in measured.items())
    unasked = not any(request.values.get("device") for request in requests)
    if unasked and not for_elsewhere and _falls_back(measured.values(), cluster.launcher, may_leave_gpus):
        for index in (index for index, spec in measured.items() if spec.arch.small):
            specs[index] = _resolve(requests[index], cluster, "cpu")
    for index in measured:
        if _meant_for_absent_gpus(specs[index]):
            specs[index] = _resolve(requests[index], cluster, "cuda", hardware=None)
    points = []
    for request, spec in zip(requests, specs, strict=True):
        try:
            if isinstance(spec, BadInput):
                raise spec
            if rehearse:
                point = _rehearsal_point(request, spec, cluster.launcher)
            else:
                point = _point(request, spec, cluster.launcher, prune=prune, dry_run=dry_run)
        except Malformed:
            raise
        except BadInput as error:
            given = {key: value for key, value in request.values.items() if value is not None}
            point = Point(overrides=list(request.overrides), spec=given, status="invalid", reason=str(error))
            point = point.rehearsed(Rehearsal()) if rehearse else point
        points.append(point)
    return points


def spec_of(request: Request, cluster: Cluster) -> RunSpec:
    """On the device that it asks for, whether or not that is to be had here."""
    refuse_secrets(request.values)
    spec = _resolve(request, cluster, request.values.get("device") or "cuda")
    if _meant_for_absent_gpus(spec):
        spec = _resolve(request, cluster, "cuda", hardware=None)
    if isinstance(spec, BadInput):
        raise spec
    return spec


def _resolve(request: Request, cluster: Cluster, device: str, **instead: Any) -> RunSpec | BadInput:
    try:
        engine = request.values.get("engine") or {}
        measures = "name" not in engine or load_engine(engine["name"]).measures
        values = cluster.values(request, device) | instead
        return resolve(values if measures else values | {"device": request.values.get("device")}, request.explicit_keys)
    except Malformed:
        raise
    except BadInput as error:
        return error.with_traceback(None)


def _untraceable(request: Request) -> BadInput | None:
    """Also raises Malformed for an interpreter that is not here, which the later steps would ask about its GPUs."""
    from runner.engines.rehearsal.offer import refuse_untraceable  # late: no run needs it

    try:
        refuse_untraceable(request.values["engine"])
    except Malformed:
        raise
    except BadInput as error:
        return error.with_traceback(None)
    return None


def _names_a_gpu(request: Request, spec: RunSpec) -> bool:
    return request.values["hardware"].get("name") != "detect" and bool(spec.hardware and spec.hardware.vendor != "cpu")


def _meant_for_absent_gpus(spec: RunSpec | BadInput) -> bool:
    """The CPU that was detected in their place must not decide its precision, prediction or time limit."""
    return isinstance(spec, RunSpec) and spec.device == "cuda" and bool(spec.hardware and spec.hardware.vendor == "cpu")


def _falls_back(specs: Collection[RunSpec], launcher: Launcher, may_leave_gpus: bool) -> bool:
    """Small presets all move to the CPU when one lacks GPUs, unless a large model is there to use those that exist."""
    available = [launcher.gpus(spec) for spec in specs]
    short = any(gpus is not None and gpus < spec.gpus for spec, gpus in zip(specs, available, strict=True))
    return short and (not any(available) or (may_leave_gpus and all(spec.arch.small for spec in specs)))


def _point(request: Request, spec: RunSpec, launcher: Launcher, *, prune: bool, dry_run: bool) -> Point:
    engine = load_engine(spec.engine.name)
    measures = engine.measures
    if measures:
        spec = _spread(spec, launcher)
    else:
        refuse_unmodelled_variables(spec)
    predicted = _predict(spec, required=not measures) if not why_unpredicted(spec) else {}
    ending: dict[str, Any] = {} if measures else {"status": "estimated"}
    if measures and prune and predicted.get("would_prune") and spec.hardware and spec.hardware.vendor != "cpu":
        ending = {"status": "pruned", "reason": _why_pruned(spec.hardware, predicted)}
    elif measures:
        launcher.check(spec, dry_run=dry_run)
        if not dry_run:
            engine.check_installed(spec)
        spec = _timed(request, spec, predicted)
    return _frozen(request, spec, predicted, **ending)


def _rehearsal_point(request: Request, spec: RunSpec, launcher: Launcher) -> Point:
    """The real run's spec. It is never pruned, and the launcher is not asked whether it would take the run."""
    from runner.resolve.rehearsal import prepared  # late: no run needs it

    spec, predict = _spread(spec, launcher), functools.partial(_predict, required=False)
    rehearsal, predicted = prepared(spec, predict)
    spec = _timed(request, spec, {} if why_unpredicted(spec) else predict(spec))
    return _frozen(request, spec, predicted).rehearsed(rehearsal)


def _spread(spec: RunSpec, launcher: Launcher) -> RunSpec:
    """An even spread may leave each node part empty, and then other links are crossed."""
    if spec.hardware and getattr(spec.launcher, "gpus_per_node", None):
        nodes = launcher.allocation(spec).nodes
        if nodes > 1:
            filled = spec.hardware.model_copy(update={"gpus_per_node": spec.gpus // nodes})
            return spec.model_copy(update={"hardware": filled})
    return spec


def _timed(request: Request, spec: RunSpec, predicted: Mapping[str, Any]) -> RunSpec:
    if request.values.get("time_limit_s") is not None:
        return spec
    return spec.model_copy(update={"time_limit_s": time_limit_s(spec, predicted)})


def _frozen(request: Request, spec: RunSpec, predicted: dict[str, Any], **ending: Any) -> Point:
    return Point(
        overrides=list(request.overrides),
        spec=spec.model_dump(mode="json"),
        model=load_engine(spec.engine.name).describe(spec),
        predicted=predicted,
        environment=provenance() | ({"own_configs": folders} if (folders := own_configs()) else {}),
        **ending,
    )


def _predict(spec: RunSpec, *, required: bool) -> dict[str, Any]:
    """A measured run goes ahead without a prediction where the estimator has none for it."""
    from runner.estimate.predict import predict  # late: a refusal should not wait for numpy

    try:
        return predict(spec)
    except BadInput as error:
        if required or isinstance(error, Malformed):
            raise
        return {}


def _why_pruned(hardware: Hardware, predicted: Mapping[str, Any]) -> str:
    need_gib, low_gib, high_gib = (predicted[f"device_memory_gib{end}"] for end in ("", "_low", "_high"))
    waves = "Not even one request at a time would fit. " * ("largest_batch" in predicted)
    if predicted.get("host_fits", True) or (low_gib > hardware.memory_gib and predicted.get("largest_batch", 0) == 0):
        return (
            f"It is predicted to need {need_gib:.1f} GiB on a GPU (90% interval {low_gib:.1f} to {high_gib:.1f}), and "
            f"{hardware.name} has {hardware.memory_gib:.1f} GiB. {waves}"
            "`plan` finds layouts that fit; prune=false runs this one anyway."
        )
    return (
        f"It is predicted to need {predicted['host_memory_gib']:.1f} GiB of host memory on a node, which is well over "
        "what the launcher allows. Raise launcher.memory_gib, or offload less; prune=false runs this one anyway."
    )
