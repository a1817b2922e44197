"""What data parallelism sends under each stage of ZeRO, and which pass of a micro-batch can hide it."""

from collections.abc import Callable
from operator import sub
from typing import NamedTuple

from runner.estimate.collectives import Network
from runner.estimate.gradient_buffers import LIVE_VALUES
from runner.estimate.pipeline import StageParameters
from runner.estimate.step import ShardedStep
from runner.estimate.values import Values, any_, ceil, dot, maximum, minimum, where


class ReplicaTraffic(NamedTuple):
    """Seconds before any overlap, by what they may run beside."""

    forward_s: Values = 0.0
    backward_s: Values = 0.0
    alone_s: Values = 0.0

    def waits(self, network: Network, forward_s: Values, backward_s: Values) -> tuple[Values, Values, Values]:
        """What is left exposed beside passes of this length, and how much of each is left to hide anything else."""
        exposed_s = self.alone_s
        if any_(self.forward_s):
            exposed_s = exposed_s + network.exposed(self.forward_s, forward_s)
            forward_s = maximum(forward_s - self.forward_s, 0.0)
        if any_(self.backward_s):
            exposed_s = exposed_s + network.exposed(self.backward_s, backward_s)
            backward_s = maximum(backward_s - self.backward_s, 0.0)
        return exposed_s, forward_s, backward_s


class DataParallel:
    """For a stage of so many `layers`, whose ranks hold `held` and train `trained`."""

    def __init__(
        self, step: ShardedStep, network: Network, layers: Values, held: StageParameters, trained: StageParameters
    ) -> None:
        self._step, self._network, self._layers, self._held, self._trained = step, network, layers, held, trained
        self._group = network.group(step.shards, step.layouts.tp)

    def traffic(self) -> tuple[ReplicaTraffic, ReplicaTraffic]:
        """For each micro-batch, and once a step. Only what trains is reduced and updated."""
        step, network, held, trained = self._step, self._network, self._held, self._trained
        zero, framework = step.zero, step.setting.framework
        calls = self._calls(held)
        gather_s = self._sweep_s(network.all_gather, self._gathered_bytes(held), calls)
        if not step.training:
            return ReplicaTraffic(forward_s=zero.shards_weights * gather_s), ReplicaTraffic()
        updated_s = gather_s
        if trained is not held:
            calls = self._calls(trained)
            updated_s = self._sweep_s(network.all_gather, self._gathered_bytes(trained), calls)
        gradients_bytes = _scaled(trained, maximum(step.reduce_bytes, step.setting.device.value_bytes))
        each_s, once_s = self._reductions_s(gradients_bytes, calls)

        overlaps = maximum(1.0 * framework.dp_overlap, zero.by_layer)
        # The last gradients are ready only when the pass ends, so nothing hides their bucket.
        early = (1 - zero.waits_for_gradients) * (1 - 1 / calls)
        each_hidden_s, once_hidden_s = overlaps * early * each_s, framework.dp_overlap * early * once_s
        forward_s = minimum(zero.micro_batch_gathers, 1.0) * gather_s
        # DeepSpeed keeps the last weights of the forward pass, which the backward pass needs again soon enough.
        kept = (framework.reducer == "deepspeed") * minimum(LIVE_VALUES / held.total, 1.0)
        backward_s = (zero.micro_batch_gathers * gather_s - forward_s) * (1 - kept) + each_hidden_s
        updated_s = zero.step_gathers * updated_s
        prefetched_s = framework.dp_overlap * (1 - zero.waits_for_weights) * updated_s
        return (
            ReplicaTraffic(forward_s, backward_s, each_s - each_hidden_s),
            ReplicaTraffic(prefetched_s, once_hidden_s, updated_s - prefetched_s + once_s - once_hidden_s),
        )

    def _reductions_s(self, gradients_bytes: StageParameters, calls: Values) -> tuple[Values, Values]:
        step, network, zero = self._step, self._network, self._step.zero
        each_s = once_s = 0.0
        for collective, each, once in (
            (network.all_gather, zero.micro_batch_scatters, zero.step_scatters),
            (network.all_reduce, zero.micro_batch_sums, zero.step_sums),
        ):
            if any_(each + once):
                seconds = self._sweep_s(collective, gradients_bytes, calls)
                each_s, once_s = each_s + each * seconds, once_s + once * seconds
        if any_(defers := step.setting.framework.defers_reduction):
            deferred_s = defers * (step.schedule.micro_batches > 1) * each_s
            each_s, once_s = each_s - deferred_s, once_s + deferred_s
        if step.shards is not step.replicas:  # each rank sums its shard with the same shard of every other group
            copies = network.group(step.replicas / step.shards, step.layouts.tp * step.shards)
            once_s = once_s + network.all_reduce(copies, step.share_of(gradients_bytes))
        return each_s, once_s

    def _gathered_bytes(self, weights: StageParameters) -> StageParameters:
        """Weights in MXFP8 travel in 16 bits, since their blocks' scales do not follow the shards."""
        framework, device = self._step.setting.framework, self._step.setting.device
        whole = _scaled(weights, device.value_bytes)
        if not any_(narrow := device.quantises_inputs * framework.fp8_params * (framework.fp8_recipe != "mxfp8")):
            return whole
        spared = _scaled(self._step.quantised(weights), narrow * (device.value_bytes - 1))
        return StageParameters(*map(sub, whole, spared))

    def _calls(self, parameters: StageParameters) -> Values:
        step = self._step
        bucket = maximum(step.setting.framework.reduce_bucket_values, 1e6 * step.replicas)
        buckets = minimum(self._layers, ceil(parameters.total / bucket))
        return maximum(where(step.zero.by_layer, self._layers, buckets), 1.0)

    def _sweep_s(self, collective: Callable[..., Values], sent_bytes: StageParameters, calls: Values) -> Values:
        """Over all of these, within a shard group."""
        step = self._step
        seconds = collective(self._group, sent_bytes.blocks + sent_bytes.ends, calls=calls)
        if any_(sent_bytes.experts):
            group = self._network.group(step.expert_shards, step.layouts.ep * step.shard.expert_tp)
            seconds = seconds + collective(group, sent_bytes.experts, calls=calls * (sent_bytes.experts > 0))
        return seconds


def _scaled(parameters: StageParameters, factor: Values) -> StageParameters:
    return StageParameters(*(dot([count], [factor]) for count in parameters))
