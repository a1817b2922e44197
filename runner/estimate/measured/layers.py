"""What an engine's own layers cost beyond their operators, from runs of a few of them.

Layers of next to no width show the host's time. In those of the model's width, what is then left over after the
GEMMs is the engine's pointwise work. On a GPU one rank runs alone. On a CPU all the ranks run, and so also show what
they cost one another.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from runner.core.hardware import Hardware
from runner.core.model import LABELS
from runner.core.spec import LAYOUT_KEYS, WORK_KEYS, RunSpec
from runner.core.workloads import WORKLOADS
from runner.estimate.collectives import Group, Network
from runner.estimate.constants import shipped
from runner.estimate.framework_entries import all_entries
from runner.estimate.layouts import Layouts
from runner.estimate.measured.kernels import STEP_LAYERS, EngineTraffic, Host, Measured
from runner.estimate.measured.network import MeasuredLinks
from runner.estimate.measured.store import Timing
from runner.estimate.setting import Setting, software
from runner.estimate.shape import Shape
from runner.estimate.step import shard_step
from runner.estimate.step_time import StepTime
from runner.estimate.values import Values, dot

LAYERS = "layers"
NARROW_HIDDEN = 32
"""The width of the layers that show the host's time."""
PIECES = ("block", "embedding", "head", "optimizer")
FACTOR_RANGE = (0.2, 50.0)
HOST_BOUND_SHARE = 0.8
"""Past this share of a GPU layer's time on the host, the layer says nothing of the device."""
_OUR_ENGINES = Path(__file__).parents[2] / "engines"
_RUN_KEYS = {"workload", "gpus", *WORK_KEYS, *LAYOUT_KEYS}


class Silent(Network):
    """Collectives that take no time."""

    def all_gather(self, group: Group, *_: Values, **__: Values) -> Values:
        return 0.0

    all_reduce = all_to_all = send = all_gather


class _Modelled(NamedTuple):
    """One piece of a run, as the cost model has it."""

    measured_s: float
    dispatches: float
    fixed_s: float
    """What no factor applies to, such as collectives and the head's GEMM."""
    pointwise_s: float
    gemms_s: float
    calls: float
    """Of collectives."""

    @property
    def device_s(self) -> float:
        return self.fixed_s + self.gemms_s + self.pointwise_s


Pieces = Mapping[str, _Modelled]


def layers_variant(framework: str, precision: str, workload: str) -> str:
    """A workload's usual framework is timed through the engine of ours that is `like` it, where there is one."""
    if framework == WORKLOADS[workload].framework:
        entries = (entry for entry in all_entries().values() if entry.path.is_relative_to(_OUR_ENGINES))
        framework = next((entry.name for entry in entries if entry.keys.get("like") == framework), framework)
    return f"{framework} {precision} {workload}"


def block_kind(shape: Shape) -> tuple[Any, ...]:
    """Layers of one kind run the same code. It is that of the model's last layer, which is the one that is timed."""
    last = max((layer for layer in shape.kinds if layer.place == "decoder"), key=lambda layer: layer.spans[-1])
    return tuple(cost.code_path for cost in last.blocks)


def layers_timing(spec: RunSpec, versions: Mapping[str, str]) -> Timing:
    """What a run of a few layers is to be stored as."""
    options = software(dict(spec.engine), spec.workload)
    run = spec.model_dump(mode="json", include=_RUN_KEYS, exclude_none=True) | {
        "engine": {"name": "estimator"} | options
    }
    run["arch"] = spec.arch.model_dump(mode="json", exclude=set(LABELS))
    variant = layers_variant(options["framework"], spec.precision, spec.workload)
    shape = {"ranks": spec.gpus} if spec.device == "cpu" else {}
    return Timing(kind=LAYERS, variant=variant, shape=shape, run=run, versions=dict(versions))


def with_layers(
    measured: Measured, links: MeasuredLinks, timings: Sequence[Timing], kind: tuple[Any, ...], hardware: Hardware
) -> tuple[Measured, MeasuredLinks]:
    """Layers of the same kind count where there are any, and otherwise all of the engine's newest version."""
    on_cpu = hardware.vendor == "cpu"
    specs = [(_spec(timing.run, hardware), timing) for timing in timings if timing.versions == timings[-1].versions]
    runs = [(Setting.of(spec, shipped()), spec, timing) for spec, timing in specs]
    narrow, exchanging, wide = list[Pieces](), list[tuple[int, Pieces]](), dict[int, list[Pieces]]()
    for setting, spec, timing in [run for run in runs if block_kind(run[0].shape) == kind] or runs:
        pieces = _pieces(measured, links if on_cpu else None, setting, spec, timing)
        if spec.arch.hidden <= NARROW_HIDDEN:
            narrow.append(pieces)
        elif on_cpu and spec.tp * spec.sp * spec.ep > 1:
            exchanging.append((spec.gpus, pieces))
        else:
            wide.setdefault(spec.gpus if on_cpu else 1, []).append(pieces)
    if not narrow:
        return measured, links
    for ranks, pieces in exchanging:  # with no plain layers to compare them with, they stand for those
        wide.setdefault(ranks, [pieces])
    # A GPU keeps up with narrow layers, so their time is all the host's. No wide layer can take less.
    bounds = [_host(pieces, with_device=True) for runs in wide.values() for pieces in runs]
    host = Host(*map(min, zip(_host(narrow[-1], with_device=not on_cpu), *bounds, strict=True)))
    traffic = {ranks: _traffic(wide[ranks], host, on_cpu=on_cpu) for ranks in sorted(wide)}
    calls_s = [
        _call_s(pieces["block"], host, traffic[ranks]) for ranks, pieces in exchanging if pieces["block"].calls > 0.5
    ]
    links = replace(links, call_s=max(statistics.median(calls_s or [0.0]), 0.0))
    return replace(measured, host=host, traffic=traffic or measured.traffic), links


def _spec(run: Mapping[str, Any], hardware: Hardware) -> RunSpec:
    return RunSpec.parse({**run, "hardware": hardware}, "A profile's run is damaged: ")


def _pieces(measured: Measured, links: MeasuredLinks | None, setting: Setting, spec: RunSpec, timing: Timing) -> Pieces:
    """`links` is None where the run's collectives were faked."""

    def modelled(factor: float = 0.0, gemms: float = 0.0, call_s: float = 0.0) -> list[tuple[float, float]]:
        """Each piece's seconds on the device, and its count of the host's units."""
        traffic = EngineTraffic(factor, factor, factor, factor, gemms)
        kernels = replace(measured, host=Host(1.0, 1.0, 1.0), traffic={1: traffic})
        network = replace(links, call_s=call_s) if links else Silent
        times = StepTime(shard_step(replace(setting, kernels=kernels, network=network), Layouts.of(spec).as_floats()))
        kinds, layers = times.timer.by_kind(), setting.shape.kinds
        pieces = []
        for place, among in (("decoder", setting.shape.layers), ("first", 1.0), ("last", 1.0)):
            counts = [layer.count / among * (layer.place == place) for layer in layers]
            pieces.append((dot(counts, [kind.device_s for kind in kinds]), dot(counts, [k.dispatch for k in kinds])))
        once_s = times.timer.kernels.update(times.trained.total) + sum(times.dp_once)
        return [*pieces, (once_s, spec.arch.layers + STEP_LAYERS)]

    # The model is linear in each of the three, so a unit of one shows its part.
    columns = zip(PIECES, modelled(), modelled(factor=1.0), modelled(gemms=1.0), modelled(call_s=1.0), strict=True)
    return {
        name: _Modelled(
            timing.seconds[name], dispatches, fixed_s, *(max(seconds - fixed_s, 0.0) for seconds, _ in grown)
        )
        for name, (fixed_s, dispatches), *grown in columns
        if name in timing.seconds
    }


def _call_s(block: _Modelled, host: Host, traffic: EngineTraffic) -> float:
    compute_s: float = traffic.gemms * block.gemms_s + traffic.block * block.pointwise_s
    return (block.measured_s - block.fixed_s - compute_s - host.dispatch_s * block.dispatches) / block.calls


def _host(pieces: Pieces, *, with_device: bool) -> Host:
    def each_s(*names: str) -> float:
        timed = [pieces[name] for name in names if name in pieces]
        host_s = sum(max(piece.measured_s - (not with_device) * piece.device_s, 0.0) for piece in timed)
        return host_s / sum(piece.dispatches for piece in timed) if timed else 0.0

    return Host(each_s("block"), each_s("embedding", "head"), each_s("optimizer"))


def _traffic(runs: Sequence[Pieces], host: Host, *, on_cpu: bool) -> EngineTraffic:
    factors: dict[str, list[float]] = {name: [] for name in EngineTraffic._fields}
    units_s = dict(zip(PIECES, (host.dispatch_s, host.ends_dispatch_s, host.ends_dispatch_s, host.step_s), strict=True))
    for name, piece in (item for pieces in runs for item in pieces.items()):
        host_s = units_s[name] * piece.dispatches
        if on_cpu or name == "optimizer":
            excess_s = piece.measured_s - host_s - piece.device_s
        elif host_s < HOST_BOUND_SHARE * piece.measured_s:
            excess_s = math.pow(piece.measured_s**8 - host_s**8, 1 / 8) - piece.device_s  # undoes Kernels.pace
        else:
            continue
        # Time to spare comes off the GEMMs, since the pointwise work is too small a part to have saved it.
        saved = excess_s < 0 < piece.gemms_s
        factors[name].append(1.0 if saved else 1 + excess_s / piece.pointwise_s)
        if piece.gemms_s:
            factors["gemms"].append(1 + excess_s / piece.gemms_s if saved else 1.0)
    least, most = FACTOR_RANGE
    return EngineTraffic(*(min(max(statistics.median(samples or [1.0]), least), most) for samples in factors.values()))
