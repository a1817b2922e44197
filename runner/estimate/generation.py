"""The time of generation: prefill, then decoding over a growing KV cache."""

from typing import NamedTuple

from runner.estimate.generation_memory import GenerationMemory
from runner.estimate.layouts import Layouts
from runner.estimate.server_step import Batch, ServerStep, Times
from runner.estimate.setting import Setting
from runner.estimate.values import Values, ceil, floor, maximum, minimum, where


class Generated(NamedTuple):
    breakdown_s: Times
    memory_bytes: dict[str, Values]
    ttft_s: Values
    tpot_s: Values
    largest_batch: Values
    """Requests whose caches fit at once, over all replicas."""
    cached_tokens: Values
    """That one replica has room for."""
    least_bytes: Values
    """The weights and a single request's cache."""


class Generation:
    def __init__(self, setting: Setting, layouts: Layouts) -> None:
        self.setting, self.layouts, self.step = setting, layouts, ServerStep(setting, layouts)

    def estimate(self) -> Generated:
        layouts = self.layouts
        requests = ceil(layouts.batch / layouts.dp)
        memory = GenerationMemory(self.setting, layouts, self.step.work(1.0, layouts.input_len))
        room, most = memory.largest_batch(), self.setting.arguments.max_num_seqs
        room = minimum(room, where(most, most, room))
        # Requests whose caches do not fit wait for a later wave. If none fits, times are as if every one did.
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
        return Generated(
            breakdown, memory.parts(at_once), ttft_s, tpot_s, room * layouts.dp, memory.cached_tokens, least_bytes
        )

    def _prefill(self, requests: Values) -> Times:
        length, pp = self.layouts.input_len, self.layouts.pp
        given = self.setting.arguments.max_num_batched_tokens
        tokens = where(given, given, self.setting.framework.prefill_tokens)
        prompts = maximum(minimum(floor(tokens / length), requests / pp), 1.0)
        # A usual budget is so large that cutting a prompt to it costs nothing. A given one may be small.
        chunks = where(given, ceil(length / tokens), 1.0)
        batch = Batch(prompts, prompts * length / chunks, cached=(length - length / chunks) / 2)
        return self._pipelined(batch, requests / prompts * chunks, pp - 1)

    def _decode(self, requests: Values) -> Times:
        """One step, at the mean length of the cache."""
        layouts = self.layouts
        sequences = maximum(requests / layouts.pp, 1.0)
        batch = Batch(decodes=sequences, context=layouts.input_len + layouts.output_len / 2)
        # Steps follow one another with no drain, so the stages idle only where there are fewer requests than stages.
        return self._pipelined(batch, requests / sequences, layouts.pp - requests / sequences)

    def _pipelined(self, batch: Batch, micro_batches: Values, idle_stages: Values) -> Times:
        """Each stage takes every micro-batch, and waits while the first crosses so many other stages."""
        times, share = self.step.time(batch).parts_s, self.step.stage_share
        busy = {name: seconds * micro_batches * share for name, seconds in times.items()}
        return busy | {"bubble": sum(times.values()) * (1 - share) * idle_stages / maximum(self.layouts.pp - 1, 1.0)}
