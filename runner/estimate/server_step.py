"""The time of one step of an inference server: a forward pass over chunks of prompts and decoding requests."""

from typing import NamedTuple

from runner.core.block import attended_pairs
from runner.estimate.block import NO_COLLECTIVES, Passes, RankWork
from runner.estimate.layouts import Layouts
from runner.estimate.operators import Attention, CachedAttention, Fused, LocalBatch, Operator
from runner.estimate.setting import Setting
from runner.estimate.step import busiest_load
from runner.estimate.values import Values, any_, ceil, maximum, minimum, smooth_maximum, where

Times = dict[str, Values]


class Batch(NamedTuple):
    """What one scheduler puts in a step. Under data-parallel attention, each rank has as much."""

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

    @property
    def tokens(self) -> Values:
        return self.prompt_tokens + self.decodes

    @property
    def requests(self) -> Values:
        return self.prompts + self.decodes


class Host(NamedTuple):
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


class StepTime(NamedTuple):
    """Of one batch through all the stages of a pipeline."""

    device_s: Times
    """By part: compute, tp, ep and pp."""
    prompt_attention_s: Values
    decode_attention_s: Values
    """With `prompt_attention_s`, the part of compute that depends on lengths. A recurrence's scan counts too."""
    host: Host
    replayed: Values
    """Whether the whole step is one captured graph."""

    @property
    def parts_s(self) -> Times:
        return self.device_s | {"host": self.host.waited_s(sum(self.device_s.values()))}

    @property
    def total_s(self) -> Values:
        return sum(self.parts_s.values())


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
        self._expert_tp = maximum(layouts.tp / layouts.ep, 1.0)
        self._expert_load = busiest_load(setting, layouts.ep)

    def time(self, batch: Batch) -> StepTime:
        shape, layouts, network, device = self.shape, self.layouts, self.network, self.setting.device
        work = self.work(maximum(batch.requests, 1.0), maximum(batch.tokens, 1.0))
        apart = [
            (minimum(batch.prompts, 1.0), self._prompts(batch)),
            (minimum(batch.decodes, 1.0), self._decodes(batch)),
        ]
        passes, compute_s, kernels, tp_s, ep_s, reductions = Passes(network, self.kernels), 0.0, 0.0, 0.0, 0.0, 0.0
        attention_s: list[Values] = [0.0, 0.0]
        for cost, count in shape.served_blocks:
            operators = cost.operators(work)
            shared = [operator for operator in operators if not _mixes_tokens(operator)]
            times = self.kernels.run(shared, backward=False)
            compute_s, kernels = compute_s + count * times.forward_s, kernels + count * times.kernels
            for phase, (present, own) in enumerate(apart if len(shared) < len(operators) else ()):
                if any_(present):
                    own_times = self.kernels.run(filter(_mixes_tokens, cost.operators(own)), backward=False)
                    attention_s[phase] = attention_s[phase] + count * present * own_times.forward_s
                    kernels = kernels + count * present * own_times.kernels
            reductions = reductions + count * cost.all_reduces(work)
            if (exposed := cost.collectives(work, passes, times)) is not NO_COLLECTIVES:
                tp_s, ep_s = tp_s + count * exposed.tp, ep_s + count * exposed.ep
        shard = work.shard
        state_bytes, reductions = shard.tokens * (shape.hidden * device.value_bytes), reductions * (shard.tp > 1)
        one_kernel = self.framework.custom_all_reduce * (1 - device.pcie)
        tp_s = tp_s + reductions * network.all_reduce(self._tp_group, state_bytes, one_kernel)
        tp_s = tp_s + network.all_gather(self._tp_group, shard.sequences * shape.vocab * device.value_bytes)
        pp_s = (layouts.pp - 1) * network.send(network.group(layouts.pp, layouts.tp), state_bytes / shard.tp)
        replayed = (batch.prompts == 0) * (1 - maximum(self.framework.eager, device.cpu))
        device_s = {"compute": compute_s + sum(attention_s), "tp": tp_s, "ep": ep_s, "pp": pp_s}
        return StepTime(device_s, *attention_s, self._host(batch, kernels + reductions, replayed), replayed)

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
        )

    def _prompts(self, batch: Batch) -> RankWork:
        work, masks = self.work(maximum(batch.prompts, 1.0), maximum(batch.prompt_tokens, 1.0)), self.shape.masks
        end = batch.cached + work.length
        return work._replace(
            pairs=attended_pairs(masks, end) - attended_pairs(masks, batch.cached), square=work.length * end
        )

    def _decodes(self, batch: Batch) -> RankWork:
        requests, masks, context = maximum(batch.decodes, 1.0), self.shape.masks, maximum(batch.context, 1.0)
        keys = attended_pairs(masks, context + 1) - attended_pairs(masks, context)
        return self.work(requests, requests)._replace(cached_keys=keys, context=context)

    def _host(self, batch: Batch, kernels: Values, replayed: Values) -> Host:
        constants, framework, speed = self.setting.constants, self.framework, self.setting.device.host_speed
        native, launched = framework.scheduler == "native", (1 - replayed) * kernels
        each_s = where(native, constants.native_dispatch_s, constants.inference_dispatch_s)
        native_s = constants.native_step_s + batch.requests * constants.native_request_s
        python_s = constants.scheduler_step_s + batch.requests * constants.scheduler_request_s
        python_s = python_s * where(framework.scheduler == "overlapped", constants.overlapped_scheduler_share, 1.0)
        serial_s = where(native, native_s, python_s) / speed + launched * constants.launch_gap_s
        return Host(launched * each_s * framework.dispatches / speed, 0.0, serial_s)
