"""How long an operator takes on a device."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from runner.estimate.constants import Constants
from runner.estimate.device import Device
from runner.estimate.frameworks import Framework
from runner.estimate.operators import Attention, CachedAttention, Fused, GemmOperator, Linear, Operator, Pointwise
from runner.estimate.optimizers import optimizer
from runner.estimate.rates import OTHER_ARCHITECTURE, FusedRates, GemmRates, portable_attention
from runner.estimate.rooflines import Flash, Gemm, blend, decode_s
from runner.estimate.values import Values, any_, ceil, maximum, minimum, smooth_maximum, where

AMPERE_MATMUL_FRACTION = 0.87
"""An A100's `matmul_fraction`: what Ampere's instructions reach of their own peak."""
BACKWARD_PRODUCTS = 2.5
"""Fused attention's backward pass has five GEMMs to the forward's two, as it makes the scores again (Dao 2023)."""
TIMED_DECODE_KERNELS = 2
"""In a timing of decoding's attention: the write to the cache, and attention itself."""


class Pass(NamedTuple):
    """Device seconds of some operators. The forward pass is told by kind, for recompute to choose from."""

    linear_s: Values = 0.0
    attention_s: Values = 0.0
    pointwise_s: Values = 0.0
    backward_s: Values = 0.0
    attention_backward_s: Values = 0.0
    """The part of `backward_s` that a ring's sends can hide behind."""
    kernels: Values = 0.0

    @property
    def forward_s(self) -> Values:
        return self.linear_s + self.attention_s + self.pointwise_s


def lasting_clock(watts_per_tflops: Values, constants: Constants) -> Values:
    """Under a lasting load of GEMMs, over that of a burst. Memory keeps its own clock, so only math is slowed."""
    return minimum(watts_per_tflops / constants.ample_watts_per_tflops, 1.0) ** constants.power_exponent


class Kernels:
    """Analytic operator times. Measured ones take their place in a subclass."""

    def __init__(self, device: Device, framework: Framework, constants: Constants, gpus: Values) -> None:
        self.device, self.framework, self.constants = device, framework, constants
        share = where(device.cpu, 1 / gpus, 1.0) if any_(device.cpu) else 1.0
        self._memory_bytes_s = share * device.memory_bytes_s
        self._pointwise_bytes_s = self._memory_bytes_s * constants.pointwise_efficiency
        self._burst = share * device.matmul_fraction
        self._clock = lasting_clock(device.watts_per_tflops, constants)
        self._plain = self._dense = self._block = self._gemm(device.gemm, device.peak_flops_s)
        if any_(device.weight_bytes < device.value_bytes) or any_(device.dense_weight_bytes < device.value_bytes):
            self._block = self._narrow_gemm(device.block_gemm)
            self._dense = blend(device.only_experts, self._plain, self._block)
        self._flash_kernel = self._attention_kernel(share)
        self._backward_products = BACKWARD_PRODUCTS / constants.attention_backward_efficiency
        self.dispatch_s = self.ends_dispatch_s = constants.dispatch_s * framework.dispatches / device.host_speed
        """Host time for an operator in one pass: in a block, and in the embedding or head."""
        self._summed_bytes = where(framework.fused_accumulation, 2 * framework.gradient_bytes, device.value_bytes)
        self._sums_apart, self._casts = any_(1 - framework.fused_accumulation), any_(device.quantises_inputs)
        self._partly_wide = any_(device.dequantises + device.wide_share + device.wide_experts_share)
        self._some_flash, self._some_unfused = any_(framework.flash_attention), any_(1 - framework.flash_attention)

    def _gemm(self, rates: GemmRates, peak_flops_s: Values) -> Gemm:
        flops_s = peak_flops_s * self._burst * self._clock * self.constants.matmul_efficiency
        return Gemm.of(rates, flops_s, self._memory_bytes_s * self.constants.memory_speed, self.device.compute_units)

    def _narrow_gemm(self, rates: GemmRates, speed: Values = 1.0) -> Gemm:
        speed = speed * where(self.device.quantises_inputs, self.constants.narrow_efficiency, 1.0)
        return self._gemm(rates, self.device.block_peak_flops_s * speed)

    @cached_property
    def _experts(self) -> Gemm:
        device = self.device
        speed = where(device.trains * (1 - device.cpu), self.constants.grouped_efficiency, 1.0)
        return blend(self.framework.grouped_experts, self._narrow_gemm(device.expert_gemm, speed), self._block)

    def _attention_kernel(self, share: Values) -> Flash:
        """The chip's own kernel, or one written for Ampere where the framework or the vendor has no other."""
        device, constants, kernel = self.device, self.constants, self.framework.attention_kernel
        age = where(kernel == "fa1", constants.first_flash_efficiency, 1.0)
        # Long attention was timed for long enough to meet the timed GPU's power limit, so only a lower one slows it.
        clock = minimum(self._clock / lasting_clock(device.timed_watts_per_tflops, constants), 1.0)
        speed = device.attention.speed * constants.attention_speed * self._burst * clock
        values_s = self._memory_bytes_s / device.value_bytes
        own = Flash.of(device.attention, device.peak_flops_s * speed * age, values_s)
        ported = where(device.portable_fraction < 1, kernel != "fa3_or_cudnn", device.borrowed == OTHER_ARCHITECTURE)
        if not any_(ported):
            return own
        # Kernels that cannot reach the chip's peak do not reach its power limit either.
        speed = minimum(share * device.portable_fraction * AMPERE_MATMUL_FRACTION, self._burst * self._clock)
        speed = speed * constants.portable_attention_efficiency
        return blend(ported, Flash.of(portable_attention(), device.peak_flops_s * speed * age, values_s), own)

    def run(self, operators: Iterable[Operator], *, backward: bool) -> Pass:
        linear_s = attention_s = pointwise_s = backward_s = attention_backward_s = kernels = 0.0
        for operator in operators:
            kind, forward_s = type(operator), self.forward(operator)
            reverse_s = self.backward(operator) if backward else 0.0
            backward_s, kernels = backward_s + reverse_s, kernels + operator.kernels
            if kind is Linear:
                linear_s = linear_s + forward_s
            elif kind is Pointwise or (isinstance(operator, Fused) and not operator.attends):
                pointwise_s = pointwise_s + forward_s
            else:
                attention_s, attention_backward_s = attention_s + forward_s, attention_backward_s + reverse_s
        return Pass(linear_s, attention_s, pointwise_s, backward_s, attention_backward_s, kernels)

    def forward(self, operator: Operator) -> Values:
        if isinstance(operator, Pointwise):
            return self.stream(*self._as_fused(operator.forward_bytes, operator.kernels, routed=operator.routed))
        if isinstance(operator, Linear):
            return self._linear(operator, backward=False)
        if isinstance(operator, Attention):
            return self._attention(operator, backward=False)
        if isinstance(operator, Fused):
            return self._fused(operator, backward=False)
        return self.gemms(operator, backward=False)

    def backward(self, operator: Operator) -> Values:
        if isinstance(operator, Pointwise):
            return self.stream(operator.backward_bytes, 2 * operator.kernels)
        if isinstance(operator, Linear):
            return self._linear(operator, backward=True)
        if isinstance(operator, Fused):
            return self._fused(operator, backward=True)
        assert isinstance(operator, Attention)
        return self._attention(operator, backward=True)

    def stream(self, moved_bytes: Values, kernels: Values = 0.0) -> Values:
        return moved_bytes / self._pointwise_bytes_s + kernels * self.constants.kernel_latency_s

    def _as_fused(self, moved_bytes: Values, kernels: Values, *, routed: bool) -> tuple[Values, Values]:
        rates = self.device.expert_gemm
        return (moved_bytes * rates.traffic, kernels * rates.launches) if routed else (moved_bytes, kernels)

    def gemms(self, op: GemmOperator, *, backward: bool) -> Values:
        """The kernels of a linear layer or of fused attention, without the casts and sums around them."""
        if isinstance(op, Linear):
            return self._linear_gemms(op, backward=backward)
        return self._flash(op, backward=backward) if isinstance(op, Attention) else self._cached_attention(op)

    def update(self, parameters: Values) -> Values:
        """The optimizer's step, on the device."""
        traffic_bytes = self.framework.optimizer_traffic_bytes * optimizer(self.framework.optimizer).traffic_share
        return self.stream(parameters * traffic_bytes, 20.0)

    def step_host_s(self, layers: Values) -> Values:
        """What the host adds to that step."""
        return 50 * self.dispatch_s

    def pace(self, device_s: Values, host_s: Values) -> Values:
        """The slower of host and device sets it; near a tie, each waits for the other in turn."""
        return smooth_maximum(device_s, host_s)

    def _linear_gemms(self, op: Linear, *, backward: bool) -> Values:
        device, value_bytes = self.device, self.device.value_bytes
        gemm, weight_bytes = self._plain, value_bytes
        if op.routed:
            gemm, weight_bytes = self._experts, device.weight_bytes
        elif op.quantised:
            gemm, weight_bytes = self._dense, device.dense_weight_bytes
        rows, weights = gemm.padded(op.rows, uneven=op.routed) * op.groups, op.inputs * op.outputs * op.groups
        activations_s = op.rows * (op.inputs + op.outputs) * (op.groups * value_bytes * gemm.activation_byte_s)
        memory_s = activations_s + weights * (weight_bytes * gemm.weight_byte_s)
        if not backward:
            return gemm.seconds(rows * op.outputs, op.inputs, memory_s)
        seconds = gemm.seconds(rows * op.inputs, op.outputs, memory_s)
        summed_s = weights * (self._summed_bytes * gemm.weight_byte_s)
        weight_gradient_s = gemm.seconds(weights, op.rows, activations_s + summed_s)
        return seconds + (weight_gradient_s if op.trainable == 1 else op.trainable * weight_gradient_s)

    def _linear(self, op: Linear, *, backward: bool) -> Values:
        seconds = self.gemms(op, backward=backward)
        if self._casts or (backward and self._sums_apart):
            seconds = seconds + self._beside_gemms(op, backward=backward)
        if self._partly_wide and op.quantised:
            seconds = self._as_stored(op, seconds)
        if op.routed and any_(passes := self.device.expert_gemm.foreign_passes):
            seconds = seconds + passes * op.foreign_rows * op.outputs * self.device.value_bytes / self._memory_bytes_s
        return seconds * op.kernels

    def _as_stored(self, op: Linear, narrow_s: Values) -> Values:
        """With the matrices that a checkpoint leaves in 16 bits, and any kernel that widens the others."""
        device, weights = self.device, op.inputs * op.outputs * op.groups
        if any_(dequantises := device.dequantises * (op.routed or 1 - device.only_experts)):
            # matmul_4bit, in bitsandbytes, has a kernel that reads packed weights only for a single row.
            reading_s = self.stream(weights * device.stored_bytes, 1.0)
            widened_s = reading_s + (op.routed or op.rows > 1) * (self.stream(weights * device.value_bytes) + narrow_s)
            narrow_s = where(dequantises, widened_s, narrow_s)
        wide_s = self.gemms(op._replace(quantised=False, routed=False), backward=False)
        return narrow_s + (device.wide_experts_share if op.routed else device.wide_share) * (wide_s - narrow_s)

    def _beside_gemms(self, op: Linear, *, backward: bool) -> Values:
        device, framework, value_bytes = self.device, self.framework, self.device.value_bytes
        seconds = 0.0
        if backward and self._sums_apart:
            unfused = op.trainable * (1 - framework.fused_accumulation)
            sum_bytes = value_bytes + 2 * minimum(framework.gradient_bytes, 4.0)
            seconds = seconds + self.stream(op.inputs * op.outputs * op.groups * (unfused * sum_bytes), unfused)
        if op.quantised and self._casts:
            inputs, outputs = op.rows * op.groups * op.inputs, op.rows * op.groups * op.outputs
            # Training writes each operand and its transpose: the input forward, the output's gradient backward.
            narrow_bytes = device.weight_bytes
            # A scale for a whole tensor takes a pass to find. A server reads fp4's from its checkpoint.
            finds_scale = maximum(framework.fp8_recipe == "tensorwise", device.trains * (narrow_bytes < 1))
            read_bytes = value_bytes * (1 + finds_scale)
            cast_bytes = (read_bytes + narrow_bytes) * inputs
            if backward:
                # The transposes are for the weight's gradient. Blackwell needs none of a tensor that has one scale.
                one_scale = (framework.fp8_recipe == "delayed") + (framework.fp8_recipe == "tensorwise")
                transposes = op.trainable * (1 - device.any_fp8_layout * one_scale * (narrow_bytes == 1))
                cast_bytes = (read_bytes + narrow_bytes) * outputs + transposes * narrow_bytes * (inputs + outputs)
            casts = device.quantises_inputs * (op.routed or (1 - device.only_experts) * (1 - framework.fused_cast))
            seconds = seconds + casts * self._cast(*self._as_fused(cast_bytes, 1.0 + finds_scale, routed=op.routed))
        return seconds

    def _cast(self, moved_bytes: Values, kernels: Values) -> Values:
        return moved_bytes * self._block.cast_byte_s + kernels * self.constants.kernel_latency_s

    def _attention(self, op: Attention, *, backward: bool) -> Values:
        if not self._some_unfused:
            return self.gemms(op, backward=backward) * op.kernels
        flash_s = self.gemms(op, backward=backward) if self._some_flash else 0.0
        return where(self.framework.flash_attention, flash_s, self._unfused(op, backward=backward)) * op.kernels

    def _flash(self, op: Attention, *, backward: bool) -> Values:
        device, kernel = self.device, self._flash_kernel
        work_s = kernel.work_s(op, device.compute_units, device.cpu)
        if backward:
            return work_s * self._backward_products + (kernel.latency_s + 2 * self.constants.kernel_latency_s)
        return work_s + kernel.latency_s

    def _fused(self, op: Fused, *, backward: bool) -> Values:
        """Backward it makes the forward's products again, as attention does."""
        rates = getattr(self.device, op.family) if op.family else FusedRates()
        products_s = op.flops * op.slowdown * rates.products * self._flash_kernel.flop_s + op.steps * rates.step_s
        kernels = op.kernels * rates.launches
        if not backward:
            return self.stream(op.forward_bytes * rates.traffic, kernels) + products_s
        return op.learns * (
            self.stream(op.backward_bytes * rates.traffic, 2 * kernels) + products_s * self._backward_products
        )

    def _unfused(self, op: Attention, *, backward: bool) -> Values:
        """Two batched GEMMs, and a softmax and dropout over scores that go through memory."""
        value_bytes, heads = self.device.value_bytes, op.sequences * op.heads
        scores, depth = heads * op.square, op.square / op.queries
        dim = 64 * ceil((op.qk_dim + op.v_dim) / 128)
        vectors = heads * op.queries * dim
        memory_s = (scores + 2 * vectors) * (value_bytes * self._plain.weight_byte_s)
        to_scores_s = self._plain.seconds(scores, dim, memory_s)
        from_scores_s = self._plain.seconds(vectors, depth, memory_s)
        # Dropout is a pass of its own, and so is a mask outside the softmax (Megatron's forward_torch_softmax).
        further_bytes = op.dropout * (2 * value_bytes + 1) + (1 - self.framework.fused_softmax) * 2 * value_bytes
        if backward:
            pointwise_bytes = scores * (3 * value_bytes + further_bytes) + 2 * vectors * value_bytes
            return to_scores_s + 3 * from_scores_s + self.stream(pointwise_bytes, 4.0)
        pointwise_bytes = scores * (2 * value_bytes + further_bytes) + 2 * vectors * value_bytes
        return to_scores_s + from_scores_s + self.stream(pointwise_bytes, 3.0)

    def _cached_attention(self, op: CachedAttention) -> Values:
        device, constants, units = self.device, self.constants, self.device.compute_units
        values = op.sequences * op.keys * op.cache_width
        memory_s = values * (device.kv_bytes / (self._memory_bytes_s * constants.cache_speed))
        rates = device.latent_decode if any_(op.kv_heads < 1) else device.decode
        seconds = decode_s(rates, op, memory_s, device.peak_flops_s * self._burst, units)
        if any_(by_head := 1 - self.framework.grouped_decode):
            # A kernel that gives each head of each sequence one block cannot fill the chip with few of them.
            busy_units = minimum(units, op.sequences * op.heads)
            math_s = values * op.heads / op.kv_heads / (busy_units * constants.cache_values_s)
            seconds = where(by_head, maximum(memory_s / rates.memory_share, math_s) + rates.latency_s, seconds)
        return seconds + (op.kernels - TIMED_DECODE_KERNELS) * constants.kernel_latency_s
