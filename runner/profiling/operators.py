"""The operators' shapes that are worth timing, the most useful first. The cost model itself tells which it asks for."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from runner.core.block import LAYER_SLOTS
from runner.core.spec import RunSpec
from runner.core.workloads import WORKLOADS
from runner.estimate.constants import Constants
from runner.estimate.cost import estimate
from runner.estimate.device import Device
from runner.estimate.frameworks import Framework
from runner.estimate.kernels import Kernels
from runner.estimate.layouts import Layouts
from runner.estimate.measured.shapes import ADAM, KINDS, STREAM, Variants, can_time, features, operator_of, shape_of
from runner.estimate.measured.store import Timing
from runner.estimate.operators import GemmOperator
from runner.estimate.setting import Setting
from runner.estimate.values import Values

LONGEST_S = {"cpu": (2.0, 0.02), "cuda": (2.0, 0.5)}
"""The longest predicted forward pass that is timed: of a layout's own operator, and of a neighbour."""
STREAM_BYTES = {"cpu": range(10, 27, 2), "cuda": range(12, 33, 2)}
ADAM_PARAMETERS = {"cpu": range(14, 25, 2), "cuda": range(20, 29, 2)}
"""Powers of two."""
ALIKE = math.log(1.3)
"""A neighbour is left out if all its dimensions are this near to those of a shape that is wanted already."""
_LENGTHS, _WIDTHS = ("rows", "length", "keys"), ("inputs", "outputs", "qk_dim", "v_dim", "dim")
_NEIGHBOURS = (
    *((_LENGTHS, factor) for factor in (2, 1 / 2)),
    *((_WIDTHS, factor) for factor in (2, 1 / 2)),
    *((_LENGTHS, factor) for factor in (4, 1 / 4)),
    *((("sequences",), factor) for factor in (4, 1 / 4)),
)


class _Recorder(Kernels):
    def __init__(
        self,
        asked: list[tuple[GemmOperator, float]],
        device: Device,
        framework: Framework,
        constants: Constants,
        gpus: Values,
    ) -> None:
        super().__init__(device, framework, constants, gpus)
        self._asked = asked

    def gemms(self, op: GemmOperator, *, backward: bool) -> Values:
        seconds = super().gemms(op, backward=backward)
        if op.kernels and not backward:
            self._asked.append((op, seconds))
        return seconds


def wanted_operators(specs: Sequence[RunSpec]) -> list[Timing]:
    """Those of these layouts, the first of which matters most; pointwise work; then shapes around the first ones."""
    first = specs[0]
    assert first.hardware and first.device
    trains = WORKLOADS[first.workload].has("backward")
    setting, passes = Setting.of(first), ["forward", *["backward"] * trains]
    analytic = Kernels(setting.device, setting.framework, setting.constants, 1.0)
    values = Variants.of(first.hardware, first.precision, setting.device, setting.framework).values

    def op_of(timing: Timing) -> GemmOperator:
        return operator_of(timing.kind, timing.shape, quantised=timing.variant != values)

    def within(timing: Timing, longest_s: float) -> bool:
        return bool(analytic.gemms(op_of(timing), backward=False) <= longest_s)

    needed_s, neighbour_s = LONGEST_S[first.device]
    needed = [timing for timing in _by_share(specs) if within(timing, needed_s)]
    gemms, places = list(needed), [(timing.kind, timing.variant, features(op_of(timing))) for timing in needed]
    for timing in _neighbours(needed):
        place = timing.kind, timing.variant, features(op_of(timing))
        if within(timing, neighbour_s) and not any(_alike(place, other) for other in places):
            gemms.append(timing)
            places.append(place)
    gemms = [timing.asking(passes if timing.kind != "decode" else passes[:1]) for timing in gemms]
    pointwise = [Timing(kind=STREAM, variant=values, shape={"bytes": 2**n}) for n in STREAM_BYTES[first.device]]
    if trains:
        pointwise += [
            Timing(kind=ADAM, variant=ADAM, shape={"parameters": 2**n}) for n in ADAM_PARAMETERS[first.device]
        ]
    return [*gemms[: len(needed)], *(timing.asking(["forward"]) for timing in pointwise), *gemms[len(needed) :]]


def _by_share(specs: Sequence[RunSpec]) -> list[Timing]:
    """By the share of a layout's GEMMs that each takes, where later layouts count for less."""
    timings: dict[str, Timing] = {}
    shares: dict[str, float] = {}
    for place, spec in enumerate(specs, 1):
        assert spec.hardware
        asked: list[tuple[GemmOperator, float]] = []
        setting = Setting.of(spec)
        estimate(replace(setting, kernels=partial(_Recorder, asked)), Layouts.of(spec))
        variants = Variants.of(spec.hardware, spec.precision, setting.device, setting.framework)
        in_layers = {w.name for block, _ in spec.arch.blocks if block.slot in LAYER_SLOTS for w in block.weights}
        once = {w.name for block, _ in spec.arch.blocks for w in block.weights if w.copies == 1} - in_layers
        times_s = [seconds * (1 if op.name in once else spec.arch.layers) for op, seconds in asked]
        for (op, _), seconds in zip(asked, times_s, strict=True):
            if (variant := variants.of_operator(op)) and can_time(op, variant):
                timing = Timing(kind=KINDS[type(op)], variant=variant, shape=shape_of(op))
                timings[timing.key] = timing
                shares[timing.key] = shares.get(timing.key, 0.0) + seconds / sum(times_s) / place**2
    return [timings[key] for key in sorted(shares, key=lambda key: -shares[key])]


def _neighbours(timings: Sequence[Timing]) -> Iterator[Timing]:
    for names, factor in _NEIGHBOURS:
        for timing in timings:
            shape = {
                name: max(round(size * factor), 1) if name in names else size for name, size in timing.shape.items()
            }
            if max(shape.get(name, 0) for name in ("qk_dim", "dim")) <= 256:  # the widest head of fused kernels
                yield timing.model_copy(update={"shape": shape})


def _alike(first: tuple[str, str, Sequence[float]], other: tuple[str, str, Sequence[float]]) -> bool:
    return first[:2] == other[:2] and all(abs(math.log(a / b)) < ALIKE for a, b in zip(first[2], other[2], strict=True))
