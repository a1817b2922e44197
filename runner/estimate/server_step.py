"""The time of one step of an inference server: a forward pass over chunks of prompts and decoding requests."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from runner.core.block import attended_pairs
from runner.estimate.block import NO_COLLECTIVES, BlockCost, Passes, RankWork
from runner.estimate.layouts import Layouts
from runner.estimate.operators import Attention, CachedAttention, Fused, Linear, LocalBatch, Operator
from runner.estimate.setting import Setting
from runner.estimate.step import busiest_load
from runner.estimate.values import Values, added, any_, ceil, maximum, minimum, smooth_maximum, where

Times = dict[str, Values]


class Batch(NamedTuple):
    """What one scheduler puts in a step."""

    prompts: Values = 0.0
    """Chunks of prompts."""
    prompt_tokens: Values = 0.0
    """New tokens, of all the chunks together."""
    cached: Values = 0.0
    """Tokens of its own prompt that lie before a chunk."""
    decodes: Values = 0.0
    """Requests that each add one token."""
    context: Values = 0.0
    """Tokens before that one, as a mean over those requests."""
    mean_tokens: Values = None
    """Replicas that share experts step together. Where this is the fullest of them, the mean of their `tokens`."""

    @property
    def tokens(self) -> Values:
        return self.prompt_tokens + self.decodes

    @property
    def requests(self) -> Values:
        return self.prompts + self.decodes


class StepHost(NamedTuple):
    """The host's seconds in a step."""

    launch_s: Values
    """To launch the kernels, while the device runs the earlier ones."""
    overlapped_s: Values
    """To schedule the next step and hand out the last one's tokens, while the device runs this one."""
    serial_s: Values
    """For which the device waits in any case."""

    def waited_s(self, device_s: Values) -> Values:
        """How long the device idles, in a step that keeps it busy for so long."""
        return smooth_maximum(device_s, self.launch_s + self.overlapped_s) - device_s + self.serial_s


class ServerStepTime(NamedTuple):
    """Of one batch through all the stages of a pipeline."""

    device_s: Times
    """By part: compute, tp, ep and pp."""
    prompt_attention_s: Values
    decode_attention_s: Values
    """With `prompt_attention_s`, the part of compute that depends on lengths. A recurrence's scan counts too."""
    host: StepHost
    replayed: Values
    """Whether the whole step is one captured graph."""

    @property
    def parts_s(self) -> Times:
        return self.device_s | {"host": self.host.waited_s(sum(self.device_s.values()))}

    @property
    def total_s(self) -> Values:
        return sum(self.parts_s.values())


def served_expert_tp(setting: Setting, layouts: Layouts) -> Values:
    """Ranks that split each expert, as in flatten_tp_across_dp_and_pcp of vLLM's fused_moe/config.py."""
    replicas = where(setting.framework.dp_attention * (setting.shape.experts > 0), layouts.dp, 1.0)
    return maximum(layouts.tp * replicas / layouts.ep, 1.0)


def _mixes_tokens(operator: Operator) -> bool:
    """Whether it works on each request apart, and so has one kernel for prompts and another for decoding."""
    return isinstance(operator, Attention | CachedAttention | Fused)


class ServerStep:
    def __init__(self, setting: Setting, layouts: Layouts) -> None:
        self.setting, self.layouts, self.shape, self.framework = setting, layouts, setting.shape, setting.framework
        self.kernels = setting.kernels(setting.device, setting.framework, setting.constants, layouts.gpus)
        self.network = setting.network(setting.device, setting.constants)
        self.stage_share = ceil(self.shape.layers / layouts.pp) / self.shape.layers
        """Of a step's time, that for which the fullest stage of a pipeline is busy."""
        self._tp_group = self.network.group(layouts.tp)
        self._expert_tp = served_expert_tp(setting, layouts)
        self.sharers = layouts.ep * self._expert_tp / layouts.tp
        """Replicas that share one copy of the experts, and so take each step together."""
        self._expert_load = busiest_load(setting, layouts.ep)

    def time(self, batch: Batch) -> ServerStepTime:
        shape, layouts, network, device = self.shape, self.layouts, self.network, self.setting.device
        work = self.work(maximum(batch.requests, 1.0), maximum(batch.tokens, 1.0))
        if batch.mean_tokens is not None:
            work = work._replace(expert_load=work.expert_load * batch.mean_tokens / work.shard.tokens)
        passes, exposed, mixers = Passes(network, self.kernels), [NO_COLLECTIVES], []
        compute_s = beside_s = kernels = reductions = 0.0
        for cost, count in shape.served_blocks:
            operators = cost.operators(work)
            shared = [operator for operator in operators if not _mixes_tokens(operator)]
            times = self.kernels.run(shared, backward=False)
            beside_s = beside_s + count * self._beside_s(shared)
            compute_s, kernels = compute_s + count * times.forward_s, kernels + count * times.kernels
            reductions = reductions + count * cost.all_reduces(work)
            mixers += [(cost, count)] * (len(shared) < len(operators))
            if (own := cost.collectives(work, passes, times)) is not NO_COLLECTIVES:
                exposed.append(type(own)(*(count * value for value in own)))
        prompts_s, prompt_kernels = self._mixing(mixers, batch.prompts, self._prompts(batch))
        decodes_s, decode_kernels = self._mixing(mixers, batch.decodes, self._decodes(batch))

        shard, others = work.shard, added(exposed)
        state_bytes, reductions = shard.tokens * (shape.hidden * device.value_bytes), reductions * (shard.tp > 1)
        one_kernel = self.framework.custom_all_reduce * (1 - device.pcie)
        tp_s = others.tp + reductions * network.all_reduce(self._tp_group, state_bytes, one_kernel)
        tp_s = tp_s + network.all_gather(self._tp_group, shard.sequences * shape.vocab * device.value_bytes)
        pp_s = (layouts.pp - 1) * network.send(network.group(layouts.pp, layouts.tp), state_bytes / shard.tp)

        graphs = 1 - maximum(self.framework.eager, device.cpu)
        replayed = graphs * (batch.prompts == 0) * (batch.decodes <= self.framework.graph_requests)
        early_s = self.framework.dependent_launches * device.dependent_launches * self.setting.constants.early_start_s
        compute_s = compute_s - replayed * minimum(beside_s + early_s * (kernels + decode_kernels), compute_s / 2)
        device_s = {"compute": compute_s + prompts_s + decodes_s, "tp": tp_s, "ep": others.ep, "pp": pp_s}
        # Between two attentions, a piecewise graph is one launch.
        piecewise = graphs * (batch.tokens <= self.framework.piecewise_tokens)
        between = where(piecewise, sum(count for _, count in mixers), kernels + reductions + others.dispatches)
        host = self._host(batch.requests, (1 - replayed) * (between + prompt_kernels + decode_kernels))
        return ServerStepTime(device_s, prompts_s, decodes_s, host, replayed)

    def _beside_s(self, operators: Iterable[Operator]) -> Values:
        """What a second stream hides of the shared experts: all but the reading of their weights."""
        if not any_(beside := self.framework.shared_experts_beside):
            return 0.0
        shared = [operator for operator in operators if operator.name.startswith("shared_")]
        weights = sum(op.inputs * op.outputs * op.kernels for op in shared if isinstance(op, Linear))
        device = self.setting.device
        reading_s = weights * device.dense_weight_bytes / device.memory_bytes_s
        return beside * maximum(self.kernels.run(shared, backward=False).forward_s - reading_s, 0.0)

    def _mixing(
        self, blocks: Iterable[tuple[BlockCost[Any], Values]], requests: Values, work: RankWork
    ) -> tuple[Values, Values]:
        """The seconds and the kernels of attention and scans, for the requests of one kind."""
        seconds, kernels, present = 0.0, 0.0, minimum(requests, 1.0)
        for cost, count in blocks if any_(present) else ():
            times = self.kernels.run(filter(_mixes_tokens, cost.operators(work)), backward=False)
            seconds, kernels = seconds + count * times.forward_s, kernels + count * times.kernels
        return present * seconds, present * kernels

    def work(self, sequences: Values, tokens: Values) -> RankWork:
        """So many tokens, in so many whole prompts."""
        length, layouts = tokens / sequences, self.layouts
        return RankWork(
            shard=LocalBatch(sequences, tokens, tokens, layouts.tp, 1.0, layouts.ep, self._expert_tp),
            device=self.setting.device,
            framework=self.framework,
            length=length,
            pairs=attended_pairs(self.shape.masks, length),
            square=length * length,
            vocab=self.shape.vocab,
            expert_load=self._expert_load,
            serving=True,
            routing_skew=(1 - self.framework.even_routing) * self.setting.constants.routing_skew,
        )

    def _prompts(self, batch: Batch) -> RankWork:
        work, masks = self.work(maximum(batch.prompts, 1.0), maximum(batch.prompt_tokens, 1.0)), self.shape.masks
        end = batch.cached + work.length
        return work._replace(
            pairs=attended_pairs(masks, end) - attended_pairs(masks, batch.cached),
            square=work.length * end,
            before=batch.cached,
        )

    def _decodes(self, batch: Batch) -> RankWork:
        requests, masks, context = maximum(batch.decodes, 1.0), self.shape.masks, maximum(batch.context, 1.0)
        keys = attended_pairs(masks, context + 1) - attended_pairs(masks, context)
        return self.work(requests, requests)._replace(cached_keys=keys, context=context)

    def _host(self, requests: Values, launches: Values) -> StepHost:
        constants, device, scheduler = self.setting.constants, self.setting.device, self.framework.scheduler
        native = scheduler == "native"
        scheduler_s = constants.persistent_step_s + requests * constants.persistent_request_s
        if any_(anew := scheduler == "python"):
            scheduler_s = where(
                anew, constants.scheduler_step_s + requests * constants.scheduler_request_s, scheduler_s
            )
        if any_(native):
            scheduler_s = where(native, constants.native_step_s + requests * constants.native_request_s, scheduler_s)
        each_s = where(native, constants.native_dispatch_s, constants.inference_dispatch_s) * self.framework.dispatches
        # The stages of a pipeline each launch their own kernels, and the scheduler serves all their batches in turn.
        scheduler_s, launch_s = scheduler_s / device.host_speed, launches * (each_s / device.host_speed)
        # A CPU's kernels run on the thread that launches them, and vLLM does not overlap scheduling there.
        apart = 1 - device.cpu
        overlapped = apart * (scheduler == "overlapped") * (1 - constants.exposed_scheduler_share)
        gaps_s = where(apart, minimum(launches * constants.launch_gap_s, launch_s), launch_s)
        serial_s = (1 - overlapped) * scheduler_s + gaps_s
        return StepHost(launch_s - gaps_s, overlapped * scheduler_s * self.layouts.pp, serial_s)
