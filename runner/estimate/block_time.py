"""The time that one micro-batch spends in one layer of each kind, and in each end of the model."""

from collections.abc import Callable
from functools import partial, reduce
from operator import attrgetter, or_
from typing import Any, NamedTuple

from runner.core.recompute import ALTERNATE
from runner.estimate.activations import saved_by_kind
from runner.estimate.block import BlockCost, Exposed, Passes, RankWork, Redone
from runner.estimate.collectives import Network
from runner.estimate.kernels import Kernels, Pass
from runner.estimate.shape import Layer
from runner.estimate.step import ShardedStep
from runner.estimate.values import Values, added, any_, maximum, where

ALTERNATE_SHARE = 0.4
"""Of a layer's GEMMs, the share of the work in every second one: keys, attention's output and the up projection."""
GRAPH_DISPATCHES = 3.0
"""What a CUDA graph leaves the host of a layer's pass: its autograd function, a copy of its input, and the replay."""


class LayerTime(NamedTuple):
    """Seconds that one micro-batch spends in a layer, forward and backward."""

    compute: Values = 0.0
    tp: Values = 0.0
    sp: Values = 0.0
    cp: Values = 0.0
    ep: Values = 0.0
    offload: Values = 0.0
    dispatch: Values = 0.0
    """On the host, which runs ahead of the device where it can."""

    @property
    def device_s(self) -> Values:
        return self.compute + self.tp + self.sp + self.cp + self.ep + self.offload


class _TimedBlock(NamedTuple):
    times: Pass
    exposed: Exposed
    all_reduces: Values
    last_gemm_s: Values
    """Forward, where recompute may leave it out."""
    redone_s: Values = 0.0
    """By selective recompute or in tiles, as are the next two."""
    redone_kernels: Values = 0.0
    redone_all_reduces: Values = 0.0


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
        if step.training and any_(self.framework.activation_offload):
            layers = zip(step.setting.shape.kinds, kinds, saved_by_kind(step), strict=True)
            return [time if layer.end else self._offloading(time, saved.kept_bytes) for layer, time, saved in layers]
        return kinds

    def _offloading(self, time: LayerTime, kept_bytes: Values) -> LayerTime:
        """What a layer keeps goes to the host beside the next one's forward pass, and returns beside its backward."""
        one_way_s = self.framework.activation_offload * kept_bytes / self.network.host_bytes_s
        forward_s = time.device_s / (3 - self.step.setting.shape.adapted + self.step.full_recompute)
        waits_s = (self.network.exposed(one_way_s, cover_s) for cover_s in (forward_s, time.device_s - forward_s))
        return time._replace(offload=sum(waits_s))

    def _block(self, cost: BlockCost[Any], work: RankWork, passes: Passes) -> _TimedBlock:
        operators, last_gemm_s = cost.listed(work), 0.0
        if cost.ends_in_gemm and any_(self.framework.recompute_stops_early):
            last = self.kernels.run(operators[-1:], backward=passes.backward)
            times = added([self.kernels.run(operators[:-1], backward=passes.backward), last])
            last_gemm_s = last.linear_s
        else:
            times = self.kernels.run(operators, backward=passes.backward)
        all_reduces = cost.all_reduces(work)
        modules = [(cost.modules[name], rows) for name, rows in self.step.recomputed.items() if name in cost.modules]
        redone_s = redone_kernels = 0.0
        if passes.backward and any_(repeats := cost.repeats_forward(work)):
            redone_s, redone_kernels = repeats * times.forward_s, repeats * times.kernels
            last_gemm_s = last_gemm_s * (1 - repeats)
        if not (modules and passes.backward):
            exposed = cost.collectives(work, passes, times)
            return _TimedBlock(times, exposed, all_reduces, last_gemm_s, redone_s, redone_kernels)

        def redoes(does: Callable[[Redone], bool]) -> Values:
            return 1.0 * reduce(or_, [rows for module, rows in modules if does(module)], False)

        for operator in operators:
            if any_(again := redoes(partial(Redone.covers, name=operator.name))):
                redone_s = redone_s + again * self.kernels.forward(operator)
                redone_kernels = redone_kernels + again * operator.kernels
        passes = passes._replace(forward=passes.forward + redoes(attrgetter("collectives")))
        redone = redone_s, redone_kernels, all_reduces * redoes(attrgetter("all_reduces"))
        return _TimedBlock(times, cost.collectives(work, passes, times), all_reduces, last_gemm_s, *redone)

    def _layer(self, layer: Layer, work: RankWork, passes: Passes, blocks: list[_TimedBlock]) -> LayerTime:
        times, exposed = added([block.times for block in blocks]), added([block.exposed for block in blocks])
        all_reduces = sum(block.all_reduces for block in blocks)
        compute_s = forward_s = times.forward_s
        if passes.backward:
            compute_s = forward_s + times.backward_s + self._recompute_s(times, forward_s, blocks)
        tp_s = exposed.tp
        if self._has_tp:
            gemms_s, redone = (
                times.linear_s / maximum(all_reduces, 1.0),
                sum(block.redone_all_reduces for block in blocks),
            )
            tp_s = tp_s + self._tensor_parallel(layer, work, passes, gemms_s, all_reduces, redone)
        dispatches = self._dispatches(work, passes, times.kernels, all_reduces, exposed)
        dispatches = dispatches + sum(block.redone_kernels for block in blocks)
        if any_(self.framework.layer_graphs):
            replayed = GRAPH_DISPATCHES * passes.total
            for cost, block in zip(layer.blocks, blocks, strict=True):
                if not cost.static_shapes:
                    replayed = replayed + self._dispatches(
                        work, passes, block.times.kernels, block.all_reduces, block.exposed
                    )
            dispatches = where(self.framework.layer_graphs, replayed, dispatches)
        host_s = dispatches * self.kernels.dispatch_s + self._fetch_hooks_s(layer, work) * passes.total
        return LayerTime(compute_s, tp_s, exposed.sp, exposed.cp, exposed.ep, 0.0, host_s)

    def _fetch_hooks_s(self, layer: Layer, work: RankWork) -> Values:
        """DeepSpeed's ZeRO 3 fetches and frees each module's weights from Python, in every pass.

        Its hooks are in runtime/zero/parameter_offload.py. Experts that run one after another are modules of their own.
        """
        if not any_(hooked := (self.framework.reducer == "deepspeed") * self.step.zero.shards_weights):
            return 0.0
        experts = where(self.framework.grouped_experts, 1.0, self.step.setting.shape.experts / work.shard.ep)
        modules = sum(cost.weights.modules + experts * cost.weights.expert_modules for cost in layer.blocks)
        return hooked * modules * self.step.setting.constants.zero3_hook_s / self.device.host_speed

    def _dispatches(
        self, work: RankWork, passes: Passes, kernels: Values, all_reduces: Values, exposed: Exposed
    ) -> Values:
        """An operator's backward pass costs the host twice as much as its forward pass."""
        dispatches = (kernels + 2 * all_reduces * (work.shard.tp > 1)) * (passes.total + passes.backward)
        return dispatches + exposed.dispatches * passes.total

    def _recompute_s(self, times: Pass, forward_s: Values, blocks: list[_TimedBlock]) -> Values:
        step = self.step
        redone_s = step.full_recompute * (forward_s - self.framework.recompute_stops_early * blocks[-1].last_gemm_s)
        if ALTERNATE in step.recomputed:
            redone_s = redone_s + step.recomputed[ALTERNATE] * (times.pointwise_s + ALTERNATE_SHARE * times.linear_s)
        return redone_s + sum(block.redone_s for block in blocks)

    def _all_reduce_s(self, layer: Layer, work: RankWork) -> Values:
        """Of the residual stream: a reduce-scatter and an all-gather, which sequence parallelism runs apart."""
        if layer.on_images not in self._all_reduces_s:
            state_bytes = work.shard.tokens * (layer.hidden * self.device.value_bytes)
            network, apart, seconds = self.network, self.layouts.sequence_parallel, 0.0
            if any_(1 - apart):
                seconds = network.all_reduce(self.tp_group, state_bytes)
            if any_(apart):
                seconds = where(apart, 2 * network.all_gather(self.tp_group, state_bytes), seconds)
            self._all_reduces_s[layer.on_images] = seconds
        return self._all_reduces_s[layer.on_images]

    def _tensor_parallel(
        self, layer: Layer, work: RankWork, passes: Passes, gemms_s: Values, pairs: Values, redone: Values
    ) -> Values:
        """For so many pairs of column- and row-parallel GEMMs (Korthikanti et al. 2022, section 4.2.2)."""
        framework, network, sharded = self.framework, self.network, self.layouts.sequence_parallel
        all_reduce_s = self._all_reduce_s(layer, work)
        # Userbuffers and async TP copy through memory that the ranks map into one another, so only over the fast link.
        overlaps = framework.tp_overlap * sharded * (self.layouts.tp <= network.device.domain)
        hidden_s = overlaps * (all_reduce_s - network.exposed(all_reduce_s, gemms_s))
        forward_s = all_reduce_s - hidden_s
        if not passes.backward:
            return pairs * forward_s
        # Backward, a sharded input is gathered again, and that and the reduction run beside the GEMMs.
        beside_s = network.exposed(all_reduce_s, framework.tp_backward_overlap * (1 + sharded) / 2 * gemms_s)
        return (pairs * (passes.forward + sharded / 2) + redone) * forward_s + pairs * beside_s

    def _end(self, layer: Layer, work: RankWork, passes: Passes, block: _TimedBlock) -> LayerTime:
        """Its all-reduce is in one direction only, and nothing hides it."""
        times, exposed, tp_s = block.times, block.exposed, block.exposed.tp
        if any_(block.all_reduces) and self._has_tp:
            tp_s = tp_s + block.all_reduces * self._all_reduce_s(layer, work)
        dispatches = times.kernels * (1 + 2 * passes.backward) + exposed.dispatches * passes.total
        dispatch_s = dispatches * self.kernels.ends_dispatch_s
        return LayerTime(times.forward_s + times.backward_s, tp_s, exposed.sp, exposed.cp, exposed.ep, 0.0, dispatch_s)
