"""The time of generation: prefill, then decoding over a growing KV cache."""

from typing import NamedTuple

from runner.estimate import operators
from runner.estimate.generation_memory import GenerationMemory
from runner.estimate.layouts import Layouts
from runner.estimate.operators import CachedAttention, LocalBatch, Operator
from runner.estimate.setting import Setting
from runner.estimate.step import busiest_load
from runner.estimate.values import Values, any_, ceil, floor, maximum, minimum, smooth_maximum, where

ROUTING_KERNELS = 5.0
SAMPLER_BYTES = 24.0
"""Moved for each logit: widening, the temperature, the softmax and the draw."""
Times = dict[str, Values]


class Generated(NamedTuple):
    breakdown_s: Times
    memory_bytes: dict[str, Values]
    ttft_s: Values
    tpot_s: Values
    largest_batch: Values
    """Requests whose caches fit at once, over all replicas."""
    least_bytes: Values
    """The weights and a single request's cache."""


class Generation:
    def __init__(self, setting: Setting, layouts: Layouts) -> None:
        self.setting, self.layouts, self.shape, self.framework = setting, layouts, setting.shape, setting.framework
        self.kernels = setting.kernels(setting.device, setting.framework, setting.constants, layouts.gpus)
        self.network = setting.network(setting.device, setting.constants)
        self.tp_group = self.network.group(layouts.tp)
        self.expert_tp = maximum(layouts.tp / layouts.ep, 1.0)

    def estimate(self) -> Generated:
        layouts = self.layouts
        requests = ceil(layouts.batch / layouts.dp)
        memory = GenerationMemory(self.setting, layouts, self.expert_tp)
        room = memory.largest_batch()
        # Requests whose caches do not fit wait for a later wave. If none fits, all is told as if every one did.
        at_once = minimum(requests, where(room, room, requests))
        waves = ceil(requests / at_once)
        running = requests / waves
        prefill, decode = self._prefill(running), self._decode(running)
        steps = layouts.output_len - 1
        breakdown = {"prefill": waves * prefill.pop("compute"), "decode": waves * steps * decode["compute"]}
        breakdown |= {name: waves * (seconds + steps * decode[name]) for name, seconds in prefill.items()}
        tpot_s = sum(decode.values())
        ttft_s = sum(breakdown.values()) - steps * tpot_s
        least_bytes = memory.weights_bytes + memory.cache_bytes
        return Generated(breakdown, memory.parts(at_once), ttft_s, tpot_s, room * layouts.dp, least_bytes)

    def _prefill(self, requests: Values) -> Times:
        length = self.layouts.input_len
        prompts = maximum(minimum(floor(self.framework.prefill_tokens / length), requests / self.layouts.pp), 1.0)
        shard = self._shard(prompts, prompts * length)
        core = operators.attention(
            self.shape, shard, length, operators.causal_pairs(self.shape, length), length**2, 0.0
        )
        return self._pipelined(self._pass(shard, core, 1.0), requests / prompts, requests)

    def _decode(self, requests: Values) -> Times:
        """One step, at the mean length of the cache."""
        layouts, shape, framework = self.layouts, self.shape, self.framework
        sequences = maximum(requests / layouts.pp, 1.0)
        first, last = layouts.input_len, layouts.input_len + layouts.output_len
        # The mean over the steps of the smaller of length and window.
        beyond = maximum(last - shape.window, 0.0) ** 2 - maximum(first - shape.window, 0.0) ** 2
        keys = (first + last) / 2 - shape.window_share * beyond / (2 * layouts.output_len)
        heads, kv_heads = operators.local_heads(shape, layouts.tp)
        # All heads share latent attention's cache, and use it twice: as keys and as values.
        kv_heads = where(shape.kv_lora_rank, 0.5, kv_heads)
        core = CachedAttention("decode", sequences, keys, heads, kv_heads, operators.cache_width(shape, layouts.tp))
        times = self._pass(self._shard(sequences, sequences), core, maximum(framework.eager, self.setting.device.cpu))
        # Steps follow one another with no drain, so the stages idle only where there are fewer requests than stages.
        step = self._pipelined(times, requests / sequences, requests)
        return step | {"bubble": step["bubble"] * (layouts.pp - requests / sequences) / maximum(layouts.pp - 1, 1.0)}

    def _shard(self, sequences: Values, tokens: Values) -> LocalBatch:
        return LocalBatch(sequences, tokens, tokens, self.layouts.tp, 1.0, self.layouts.ep, self.expert_tp)

    def _pass(self, shard: LocalBatch, core: Operator, launched: Values) -> Times:
        """One micro-batch through the whole model. `launched` is 0 where a captured graph is replayed."""
        setting, shape, framework, device, network = (
            self.setting,
            self.shape,
            self.framework,
            self.setting.device,
            self.network,
        )
        layouts, state_bytes = self.layouts, shard.tokens * (shape.hidden * device.value_bytes)
        pieces = [
            (shape.layers, [*operators.around_attention(shape, shard, device, framework, 0.0), core]),
            (shape.layers - shape.moe_layers, operators.dense_mlp(shape, shard, device, framework)),
            (1.0, operators.head(shape, shard.sequences, shard.tp, SAMPLER_BYTES, 0.0)),
        ]
        ep_s = 0.0
        if any_(shape.moe_layers):
            load = busiest_load(setting, shard.ep)
            pieces.append((shape.moe_layers, operators.mixture(shape, shard, device, framework, load, ROUTING_KERNELS)))
            # Inside a tensor-parallel group every rank has every token already.
            sent_bytes = state_bytes * shape.top_k * load / shard.tp
            ep_s = (
                shape.moe_layers * (shard.ep > shard.tp) * 2 * network.all_to_all(network.group(shard.ep), sent_bytes)
            )
        compute_s = kernels = 0.0
        for count, listed in pieces:
            work = self.kernels.run(listed, backward=False)
            compute_s, kernels = compute_s + count * work.forward_s, kernels + count * work.kernels
        reductions = 2 * shape.layers * (shard.tp > 1)
        tp_s = reductions * network.all_reduce(
            self.tp_group, state_bytes, framework.custom_all_reduce * (1 - device.pcie)
        )
        tp_s = tp_s + network.all_gather(self.tp_group, shard.sequences * shape.vocab * device.value_bytes)
        pp_s = (layouts.pp - 1) * network.send(network.group(layouts.pp, layouts.tp), state_bytes / shard.tp)
        host_s = self._launching(compute_s + tp_s + ep_s + pp_s, kernels + reductions, launched)
        return {"compute": compute_s, "tp": tp_s, "ep": ep_s, "pp": pp_s, "host": host_s}

    def _launching(self, device_s: Values, kernels: Values, launched: Values) -> Values:
        """Time that the device idles between kernels, or waits for a host that has fallen behind."""
        constants, framework = self.setting.constants, self.framework
        gaps_s = kernels * where(framework.slow_replay, constants.slow_replay_gap_s, launched * constants.launch_gap_s)
        each_s = where(framework.scheduler == "native", constants.native_dispatch_s, constants.inference_dispatch_s)
        host_s = launched * kernels * each_s * framework.dispatches / self.setting.device.host_speed
        return maximum(smooth_maximum(device_s + gaps_s, host_s) - device_s, 0.0)

    def _pipelined(self, times: Times, micro_batches: Values, requests: Values) -> Times:
        """Each stage takes every micro-batch, and the first must cross the other stages too."""
        constants, scheduler, pp = self.setting.constants, self.framework.scheduler, self.layouts.pp
        stage_share = ceil(self.shape.layers / pp) / self.shape.layers
        busy = {name: seconds * micro_batches * stage_share for name, seconds in times.items()}
        native_s = constants.native_step_s + requests * constants.native_request_s
        python_s = constants.scheduler_step_s + requests * constants.scheduler_request_s
        python_s = python_s * where(scheduler == "overlapped", constants.overlapped_scheduler_share, 1.0)
        busy["host"] = busy["host"] + where(scheduler == "native", native_s, python_s) / self.setting.device.host_speed
        return busy | {"bubble": sum(times.values()) * (1 - stage_share)}
