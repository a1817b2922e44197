"""Operator times from a profile. The analytic model gives the shape, and the timings give the level."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from runner.estimate.constants import Constants, shipped
from runner.estimate.device import Device
from runner.estimate.frameworks import Framework
from runner.estimate.kernels import Kernels
from runner.estimate.measured.ratios import Ratios, Sample, rank_weights
from runner.estimate.measured.shapes import ADAM, ADAM_BYTES, KINDS, STREAM, Variants, can_time, features, operator_of
from runner.estimate.measured.store import Profile
from runner.estimate.operators import GemmOperator, Linear, Operator, Pointwise
from runner.estimate.values import Values, maximum, where

STEP_LAYERS = 2
"""Once a step, the ends of the model and the step itself cost the host as much as so many layers."""
Tables = Mapping[tuple[str, str | None, str], Ratios]
"""By kind, variant and pass."""

_END_OF = {"embedding": "embedding", "head": "head", "loss": "head"}


class Host(NamedTuple):
    """An engine's seconds on the host."""

    dispatch_s: float
    """For an operator of a block, in one pass."""
    ends_dispatch_s: float
    """The same for embedding and head, which also bear what the engine does around each micro-batch."""
    step_s: float
    """For each layer, once a step."""


class EngineTraffic(NamedTuple):
    """What an engine spends besides its GEMMs, over what the model's count of bytes would take."""

    block: Values = 1.0
    embedding: Values = 1.0
    head: Values = 1.0
    optimizer: Values = 1.0
    gemms: Values = 1.0
    """Under 1 where its whole block is quicker than the operators were by themselves."""


@dataclass(frozen=True, eq=False)
class Measured:
    """All that a profile says of one device, precision and framework. Call it to get its Kernels."""

    variants: Variants
    tables: Tables
    host: Host | None = None
    traffic: Mapping[int, EngineTraffic] = field(default_factory=lambda: {1: EngineTraffic()})
    """By the ranks that shared the device, in rising order."""
    nudge: float = 0.0
    """The share by which every time inside the sampled range is raised."""

    def __call__(self, device: Device, framework: Framework, constants: Constants, gpus: Values) -> Kernels:
        return ProfiledKernels(self, device, framework, constants, gpus)


def operator_tables(profile: Profile, variants: Variants, device: Device, framework: Framework) -> Tables:
    samples: dict[tuple[str, str | None, str], list[Sample]] = {}
    for timing in profile.timings.values():
        kind, shape, ranks = timing.kind, timing.shape, timing.shape.get("ranks", 1)
        if kind not in (*KINDS.values(), STREAM, ADAM) or timing.variant not in (*variants, ADAM):
            continue
        analytic = Kernels(device, framework, shipped().values, ranks)
        for name, seconds in timing.seconds.items():
            if kind in (STREAM, ADAM):
                size = shape["bytes" if kind == STREAM else "parameters"]
                place, analytic_s = (size,), analytic.stream(size * (ADAM_BYTES if kind == ADAM else 1), 1.0)
            else:
                quantised = timing.variant == variants.blocks
                op = operator_of(kind, shape, quantised=quantised, only_experts=variants.only_experts)
                place, analytic_s = features(op), analytic.gemms(op, backward=name == "backward")
            samples.setdefault((kind, timing.variant, name), []).append(Sample(place, seconds / analytic_s, ranks))
    return {key: Ratios(timed) for key, timed in samples.items()}


class ProfiledKernels(Kernels):
    """What was timed goes by the shipped constants, so that a calibration made without it does not count twice."""

    def __init__(
        self, measured: Measured, device: Device, framework: Framework, constants: Constants, gpus: Values
    ) -> None:
        super().__init__(device, framework, constants, gpus)
        self._measured, self._shape = measured, Kernels(device, framework, shipped().values, gpus)
        self._ranks = where(device.cpu, gpus, 1.0)
        weights = rank_weights(list(measured.traffic), self._ranks)
        by_part = zip(*measured.traffic.values(), strict=True)
        self._traffic = EngineTraffic(
            *(sum(w * factor for w, factor in zip(weights, part, strict=True)) for part in by_part)
        )
        # Python's share of a rank needs one core, and waits only where ranks outnumber them.
        self._host_scale = (1 + measured.nudge) * maximum(self._ranks / device.compute_units, 1.0)
        if measured.host:
            self.dispatch_s = measured.host.dispatch_s * self._host_scale
            self.ends_dispatch_s = measured.host.ends_dispatch_s * self._host_scale

    def forward(self, operator: Operator) -> Values:
        return super().forward(operator) * (self._engine_factor(operator) if isinstance(operator, Pointwise) else 1.0)

    def backward(self, operator: Operator) -> Values:
        return super().backward(operator) * (self._engine_factor(operator) if isinstance(operator, Pointwise) else 1.0)

    def gemms(self, op: GemmOperator, *, backward: bool) -> Values:
        variant = self._measured.variants.of_operator(op)
        table = self._measured.tables.get((KINDS[type(op)], variant, "backward" if backward else "forward"))
        analytic_s = super().gemms(op, backward=backward)
        if table is None or variant is None:
            return analytic_s
        measured_s = self._shape.gemms(op, backward=backward) * self._ratio(table, features(op))
        return where(
            can_time(op, variant), measured_s * (1.0 if op.name in _END_OF else self._traffic.gemms), analytic_s
        )

    def stream(self, moved_bytes: Values, kernels: Values = 0.0) -> Values:
        if (table := self._measured.tables.get((STREAM, self._measured.variants.values, "forward"))) is None:
            return super().stream(moved_bytes, kernels)
        return self._shape.stream(moved_bytes, kernels) * self._ratio(table, [moved_bytes / maximum(kernels, 1.0)])

    def update(self, parameters: Values) -> Values:
        if (table := self._measured.tables.get((ADAM, ADAM, "forward"))) is None:
            return super().update(parameters) * self._traffic.optimizer
        # Past the largest size that is timed, no cache helps, and nothing more changes.
        ratio = table.at([parameters], self._ranks)[0] * (1 + self._measured.nudge)
        return self._shape.update(parameters) * ratio * self._traffic.optimizer

    def step_host_s(self, layers: Values) -> Values:
        host = self._measured.host
        return host.step_s * (layers + STEP_LAYERS) * self._host_scale if host else super().step_host_s(layers)

    def pace(self, device_s: Values, host_s: Values) -> Values:
        """A CPU is its own host, and does one thing after the other."""
        return where(self.device.cpu, device_s + host_s, super().pace(device_s, host_s))

    def _ratio(self, table: Ratios, place: tuple[Values, ...] | list[Values]) -> Values:
        ratio, near = table.at(place, self._ranks)
        return ratio * (1 + self._measured.nudge * near)

    def _cast(self, moved_bytes: Values, kernels: Values) -> Values:
        if (STREAM, self._measured.variants.values, "forward") in self._measured.tables:
            return self.stream(moved_bytes, kernels)
        return super()._cast(moved_bytes, kernels)

    def _beside_gemms(self, op: Linear, *, backward: bool) -> Values:
        return super()._beside_gemms(op, backward=backward) * self._engine_factor(op)

    def _engine_factor(self, operator: Operator) -> Values:
        return getattr(self._traffic, _END_OF.get(operator.name, "block"))
