"""The time that one micro-batch spends in one layer of each kind, and in each end of the model."""

from typing import Any, NamedTuple

from runner.estimate.block import BlockCost, Exposed, Passes, RankWork
from runner.estimate.collectives import Network
from runner.estimate.kernels import Kernels, Pass
from runner.estimate.shape import Layer
from runner.estimate.step import ShardedStep
from runner.estimate.values import Values, added, any_, maximum, where

ALTERNATE_SHARE = 0.4
"""Of a layer's GEMMs, the share of the work in every second one: keys, attention's output and the up projection."""


class LayerTime(NamedTuple):
    """Seconds that one micro-batch spends in a layer, forward and backward."""

    compute: Values = 0.0
    tp: Values = 0.0
    sp: Values = 0.0
    cp: Values = 0.0
    ep: Values = 0.0
    dispatch: Values = 0.0
    """On the host, which runs ahead of the device where it can."""

    @property
    def device_s(self) -> Values:
        return self.compute + self.tp + self.sp + self.cp + self.ep


class _TimedBlock(NamedTuple):
    times: Pass
    exposed: Exposed
    all_reduces: Values
    last_gemm_s: Values
    """Forward, where recompute may leave it out."""


class BlockTime:
    def __init__(self, step: ShardedStep) -> None:
        setting = step.setting
        self.step, self.layouts, self.framework, self.device = step, step.layouts, setting.framework, setting.device
        self.kernels: Kernels = setting.kernels(setting.device, setting.framework, setting.constants, step.gpus)
        self.network: Network = setting.network(setting.device, setting.constants)
        # Ranks are numbered tp first, then sp, cp, dp and pp, as in Megatron.
        self.tp_group = self.network.group(step.layouts.tp)
        self._has_tp = any_(step.layouts.tp > 1)
        self._all_reduces_s: dict[bool, Values] = {}

    def by_kind(self) -> list[LayerTime]:
        """For one layer of each of the shape's kinds."""
        step, kinds = self.step, []
        timed: dict[BlockCost[Any], _TimedBlock] = {}
        for layer in step.setting.shape.kinds:
            if (work := step.work(layer, dropout=step.training)) is None:
                kinds.append(LayerTime())
                continue
            backward = step.training and layer.backward
            forward = 1 + step.full_recompute if backward and not layer.end else 1.0
            passes = Passes(self.network, self.kernels, forward, backward)
            for cost in layer.blocks:
                if cost not in timed:
                    timed[cost] = self._block(cost, work, passes)
            blocks = [timed[cost] for cost in layer.blocks]
            time = self._end(layer, work, passes, *blocks) if layer.end else self._layer(layer, work, passes, blocks)
            kinds.append(step.where_busy(layer, time))
        return kinds

    def _block(self, cost: BlockCost[Any], work: RankWork, passes: Passes) -> _TimedBlock:
        operators, last_gemm_s = cost.listed(work), 0.0
        if cost.ends_in_gemm and any_(self.framework.recompute_stops_early):
            last = self.kernels.run(operators[-1:], backward=passes.backward)
            times = added([self.kernels.run(operators[:-1], backward=passes.backward), last])
            last_gemm_s = last.linear_s
        else:
            times = self.kernels.run(operators, backward=passes.backward)
        return _TimedBlock(times, cost.collectives(work, passes, times), cost.all_reduces(work), last_gemm_s)

    def _layer(self, layer: Layer, work: RankWork, passes: Passes, blocks: list[_TimedBlock]) -> LayerTime:
        times, exposed = added([block.times for block in blocks]), added([block.exposed for block in blocks])
        all_reduces = sum(block.all_reduces for block in blocks)
        compute_s = times.forward_s
        if passes.backward:
            compute_s = compute_s + times.backward_s + self._recompute_s(times, compute_s, blocks[-1].last_gemm_s)
        tp_s = exposed.tp
        if self._has_tp:
            gemms_s = times.linear_s / maximum(all_reduces, 1.0)
            tp_s = tp_s + all_reduces * self._tensor_parallel(layer, work, passes, gemms_s)
        # An operator's backward pass costs the host twice as much as its forward pass.
        dispatches = (times.kernels + 2 * all_reduces * (work.shard.tp > 1)) * (passes.total + passes.backward)
        dispatch_s = (dispatches + exposed.dispatches * passes.total) * self.kernels.dispatch_s
        return LayerTime(compute_s, tp_s, exposed.sp, exposed.cp, exposed.ep, dispatch_s)

    def _recompute_s(self, times: Pass, forward_s: Values, last_gemm_s: Values) -> Values:
        step, framework, policy = self.step, self.framework, self.framework.selective
        redone_s = step.full_recompute * (forward_s - framework.recompute_stops_early * last_gemm_s)
        if any_(step.selective_recompute):
            drops_scores = maximum(policy == "attention", 1 - framework.flash_attention)
            alternate_s = times.pointwise_s + ALTERNATE_SHARE * times.linear_s
            others_s = where(policy == "alternate", alternate_s, times.pointwise_s / 2)
            redone_s = redone_s + step.selective_recompute * where(drops_scores, times.attention_s, others_s)
        return redone_s

    def _all_reduce_s(self, layer: Layer, work: RankWork) -> Values:
        """Of the residual stream: a reduce-scatter and an all-gather, which sequence parallelism runs apart."""
        if layer.on_images not in self._all_reduces_s:
            state_bytes = work.shard.tokens * (layer.hidden * self.device.value_bytes)
            half_s = self.network.all_gather(self.tp_group, state_bytes, halved=1 - self.layouts.sequence_parallel)
            self._all_reduces_s[layer.on_images] = 2 * half_s
        return self._all_reduces_s[layer.on_images]

    def _tensor_parallel(self, layer: Layer, work: RankWork, passes: Passes, gemms_s: Values) -> Values:
        """For one pair of column- and row-parallel GEMMs (Korthikanti et al. 2022, section 4.2.2)."""
        framework, network, sharded = self.framework, self.network, self.layouts.sequence_parallel
        all_reduce_s = self._all_reduce_s(layer, work)
        hidden_s = framework.tp_overlap * sharded * (all_reduce_s - network.exposed(all_reduce_s, gemms_s))
        forward_s = all_reduce_s - hidden_s
        if not passes.backward:
            return forward_s
        # Backward, a sharded input is gathered again, and that and the reduction run beside the GEMMs.
        beside_s = network.exposed(all_reduce_s, framework.tp_backward_overlap * (1 + sharded) / 2 * gemms_s)
        return (passes.forward + sharded / 2) * forward_s + beside_s

    def _end(self, layer: Layer, work: RankWork, passes: Passes, block: _TimedBlock) -> LayerTime:
        """Its all-reduce is in one direction only, and nothing hides it."""
        times, exposed, tp_s = block.times, block.exposed, block.exposed.tp
        if any_(block.all_reduces) and self._has_tp:
            tp_s = tp_s + block.all_reduces * self._all_reduce_s(layer, work)
        dispatches = times.kernels * (1 + 2 * passes.backward) + exposed.dispatches * passes.total
        dispatch_s = dispatches * self.kernels.ends_dispatch_s
        return LayerTime(times.forward_s + times.backward_s, tp_s, exposed.sp, exposed.cp, exposed.ep, dispatch_s)
