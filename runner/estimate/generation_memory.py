"""The memory of generation on the fullest rank, and how many requests it has room for."""

from runner.estimate.layouts import Layouts
from runner.estimate.operators import cache_width
from runner.estimate.pipeline import parts, stages
from runner.estimate.setting import Setting
from runner.estimate.step_memory import context_bytes
from runner.estimate.values import GIB, Values, ceil, floor, maximum, minimum, where

LOGIT_BYTES = 8
"""Logits and probabilities, in fp32."""


class GenerationMemory:
    def __init__(self, setting: Setting, layouts: Layouts, expert_tp: Values) -> None:
        shape, device, constants, tp = setting.shape, setting.device, setting.constants, layouts.tp
        self._setting, self._layouts = setting, layouts
        pieces = parts(shape, setting.tower, tp, layouts.ep * expert_tp)
        self.weights_bytes: Values = 0.0
        for stage in stages(shape, layouts.pp):
            held = pieces.held_by(stage)
            stage_bytes = (held.blocks + held.experts) * device.weight_bytes + held.ends * device.value_bytes
            self.weights_bytes = maximum(self.weights_bytes, (stage.copies > 0) * stage_bytes)

        length = layouts.input_len + layouts.output_len
        cached_tokens = length - shape.window_share * maximum(length - shape.window, 0.0)
        self.cache_bytes = cached_tokens * ceil(shape.layers / layouts.pp) * cache_width(shape, tp) * device.kv_bytes
        """Of one finished request."""

        inner = maximum(shape.ffn_hidden, shape.top_k * shape.expert_ffn_hidden) * (2 + shape.gated_mlp) / tp
        scores = (1 - setting.framework.flash_attention) * layouts.input_len * shape.heads / tp
        self._prompt_token_bytes = (4 * shape.hidden + inner + scores) * device.value_bytes
        self._fragmentation = (1 - device.cpu) * constants.fragmentation
        self._buffers_bytes = (1 - device.cpu) * constants.workspace_gib * GIB
        self._context_bytes = context_bytes(setting, 1.0 * (tp > 1) + (layouts.pp > 1) + (layouts.ep > tp))

    def parts(self, requests: Values) -> dict[str, Values]:
        """Bytes by part, with so many requests at once on a replica."""
        prompt_tokens = minimum(requests * self._layouts.input_len, self._setting.framework.prefill_tokens)
        activations_bytes = prompt_tokens * self._prompt_token_bytes
        return {
            "weights": self.weights_bytes,
            "kv_cache": requests * self.cache_bytes,
            "activations": activations_bytes,
            "logits": requests * self._setting.shape.vocab * LOGIT_BYTES,
            "buffers": self._buffers_bytes,
            "reserve": self._fragmentation * activations_bytes,
            "context": self._context_bytes,
        }

    def largest_batch(self) -> Values:
        """The most requests whose `parts` fit in the server's share of the device."""
        device, framework = self._setting.device, self._setting.framework
        share_bytes = framework.memory_share * device.capacity_bytes / where(device.cpu, self._layouts.gpus, 1.0)
        free_bytes = share_bytes - self.weights_bytes - self._buffers_bytes - self._context_bytes
        request_bytes = self.cache_bytes + self._setting.shape.vocab * LOGIT_BYTES
        token_bytes = self._prompt_token_bytes * (1 + self._fragmentation)
        all_prompts_at_once = free_bytes / (request_bytes + self._layouts.input_len * token_bytes)
        prompts_in_chunks = (free_bytes - framework.prefill_tokens * token_bytes) / request_bytes
        return floor(maximum(maximum(all_prompts_at_once, prompts_in_chunks), 0.0))
