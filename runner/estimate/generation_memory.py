"""The memory of a server's fullest rank, and how much of it is left for the KV cache, by the server's own account."""

from functools import cached_property

from runner.estimate.block import RankWork
from runner.estimate.layouts import Layouts
from runner.estimate.paging import paging
from runner.estimate.pipeline import partition
from runner.estimate.served_weights import weights_bytes
from runner.estimate.server_limits import attention_ranks, limits
from runner.estimate.server_step import ServerStep
from runner.estimate.setting import Setting
from runner.estimate.step_memory import context_bytes
from runner.estimate.values import GIB, Values, any_, ceil, floor, maximum, minimum, where

MIB = 2.0**20
LEAST_STATIC_SHARE = 0.75
"""SGLang's rule leaves less only beside huge chunks, for which people give the share themselves."""
LATENT_CONTEXT_TOKENS = 65536.0
"""Latent attention widens so many cached tokens at once, at most (vllm/model_executor/layers/attention)."""


def server_context_bytes(setting: Setting, tp: Values, pp: Values, ep: Values) -> Values:
    """A model with experts has a group for them, even of the ranks of `tp` (initialize_model_parallel, in vLLM)."""
    return context_bytes(setting, 1.0 * (tp > 1) + (pp > 1) + (setting.shape.experts > 0) * (maximum(tp, ep) > 1))


class GenerationMemory:
    def __init__(self, setting: Setting, layouts: Layouts, prompt: RankWork | None = None) -> None:
        """`prompt` is the prefill of one request, for a caller that has it already."""
        device, constants, framework = setting.device, setting.constants, setting.framework
        prompt = prompt or ServerStep(setting, layouts).work(1.0, layouts.input_len)
        self._setting, self._layouts, self._gpu = setting, layouts, 1 - device.cpu
        self._limits, self._as_needed = limits(setting, layouts), framework.cache_sizing == "as_needed"
        self._capacity_bytes = device.capacity_bytes / where(device.cpu, layouts.gpus, 1.0)
        self._length = layouts.input_len + layouts.output_len
        self._longest = where(setting.arguments.max_model_len, setting.arguments.max_model_len, self._length)
        # No step can hold more than all its sequences at their longest.
        self._step_tokens = minimum(self._limits.max_batched_tokens, self._limits.max_seqs * self._longest)

        expert_ranks = layouts.ep * prompt.shard.expert_tp
        model = partition(setting.shape, layouts.tp, layouts.pp, expert_ranks)
        self.weights_bytes = weights_bytes(setting, model, prompt.shard.expert_tp)
        self.paging = paging(setting, layouts.tp, model.stages)
        self.cache_bytes = self._held(self._length) * self.paging.block_bytes
        """Of one finished request."""

        self._token_bytes, self._pass_bytes, experts_bytes = self._forward(prompt)
        kept = framework.keeps_workspace * self._gpu
        self._token_bytes = self._token_bytes + (1 - kept) * experts_bytes
        self._fragmentation = self._gpu * constants.fragmentation
        graphs_bytes = self._graphs_bytes()
        self._buffers_bytes = self._gpu * constants.workspace_gib * GIB + kept * experts_bytes * self._step_tokens
        self._buffers_bytes = self._buffers_bytes + framework.profiles_graphs * graphs_bytes
        self._communicators_bytes = server_context_bytes(setting, layouts.tp, layouts.pp, expert_ranks)
        self._context_bytes = self._communicators_bytes + (1 - framework.profiles_graphs) * graphs_bytes

    def _held(self, length: Values) -> Values:
        """A request's last token is never fed back."""
        return self.paging.reserved(maximum(length - 1, 1.0))

    def _forward(self, prompt: RankWork) -> tuple[Values, Values, Values]:
        """Bytes at a forward pass's peak: for each token, whatever the tokens, and in the experts' workspace."""
        setting = self._setting
        token_values = widened_values = experts_values = tower_values = patches = 0.0
        for layer in setting.shape.kinds:
            present = layer.count > 0
            for cost in layer.blocks:
                patches = maximum(patches, present * cost.patches_a_token)
            if layer.place == "decoder":
                token_values = maximum(token_values, present * sum(c.prefill_values(prompt) for c in layer.blocks))
                for cost in layer.blocks:
                    experts_values = maximum(experts_values, present * cost.workspace_values(prompt))
                    widened_values = maximum(widened_values, present * cost.widened_values(prompt))
            elif layer.on_images and not layer.end:
                tower_values = maximum(tower_values, present * sum(c.prefill_values(prompt) for c in layer.blocks))
        # The tower is profiled on a step's worth of visual tokens, and is done before the decoder starts.
        token_values = maximum(token_values, patches * (1 - setting.arguments.language_model_only) * tower_values)
        context = minimum(maximum(8 * self._longest, 64 * self._limits.max_seqs), LATENT_CONTEXT_TOKENS)
        pass_values = where(self._as_needed, 0.0, context * widened_values)
        # Any rank's tokens may all choose this one's experts.
        experts_values, value_bytes = (
            experts_values * attention_ranks(setting, self._layouts),
            setting.device.value_bytes,
        )
        return token_values * value_bytes, pass_values * value_bytes, experts_values * value_bytes

    def _graphs_bytes(self) -> Values:
        """vLLM captures 1, 2 and 4 tokens, then by 8 up to 256 and by 16 up to 512: in pieces, and whole to decode."""
        setting, seqs = self._setting, self._limits.max_seqs
        if not any_(captures := self._gpu * (1 - setting.framework.eager)):
            return 0.0
        graphs = 0.0
        framework = setting.framework
        for tokens in (
            minimum(minimum(2 * seqs, framework.piecewise_tokens), 512),
            minimum(seqs, framework.graph_requests),
        ):
            graphs = (
                graphs + 3 * (tokens > 0) + floor(minimum(tokens, 256.0) / 8) + floor(maximum(tokens - 256, 0.0) / 16)
            )
        layers = ceil(setting.shape.layers / self._layouts.pp)
        return captures * graphs * layers * setting.constants.graph_layer_mib * MIB

    def _working(self, requests: Values) -> tuple[Values, Values]:
        """The bytes of activations and logits. A server that profiles itself sets aside its largest step's."""
        framework, as_needed = self._setting.framework, self._as_needed
        prompts = minimum(requests * self._layouts.input_len, self._limits.max_batched_tokens)
        activations_bytes = where(as_needed, prompts, self._step_tokens) * self._token_bytes + self._pass_bytes
        logits = where(as_needed, requests, maximum(requests, self._limits.max_seqs)) * self._setting.shape.vocab
        # The sampler runs once the forward pass has freed its tensors.
        sampler_bytes = maximum(logits * framework.sampler_bytes - where(as_needed, 0.0, activations_bytes), 0.0)
        return activations_bytes, sampler_bytes + logits * framework.penalty_bytes

    def parts(self, requests: Values, length: Values = None) -> dict[str, Values]:
        """Bytes by part, with so many requests at once on a rank, each finished or of so many tokens."""
        activations_bytes, logits_bytes = self._working(requests)
        each_bytes = self.cache_bytes if length is None else self._held(length) * self.paging.block_bytes
        return {
            "weights": self.weights_bytes,
            "kv_cache": requests * each_bytes,
            "activations": activations_bytes,
            "logits": logits_bytes,
            "buffers": self._buffers_bytes,
            "reserve": self._fragmentation * activations_bytes,
            "context": self._context_bytes,
        }

    def least_bytes(self) -> dict[str, Values]:
        """The parts that no smaller limits or `engine.eager` would spare, with one request."""
        buffers_bytes = self._gpu * self._setting.constants.workspace_gib * GIB
        lasting = {"weights": self.weights_bytes, "buffers": buffers_bytes, "context": self._communicators_bytes}
        return lasting | {"kv_cache": self.cache_bytes, "reserve": 0.0}

    def pool_bytes(self, requests: Values = 1.0) -> Values:
        """What the server gives its cache, beside the working memory of so many requests. It may be negative."""
        setting, capacity_bytes = self._setting, self._capacity_bytes
        framework, args, share = setting.framework, setting.arguments, self.share
        activations_bytes, logits_bytes = self._working(requests)
        tensors_bytes = self.weights_bytes + self._buffers_bytes + activations_bytes + logits_bytes
        free_bytes = capacity_bytes - tensors_bytes - self._fragmentation * activations_bytes - self._context_bytes
        # vLLM measures from a moment when the driver's context exists. NCCL connects later, at its first large call.
        outside_bytes = context_bytes(setting, 0.0) * self._gpu
        sized_bytes = share * capacity_bytes - tensors_bytes - (self._communicators_bytes - outside_bytes)
        if any_(static := framework.cache_sizing == "static"):
            static_bytes = share * (capacity_bytes - self._communicators_bytes) - self.weights_bytes
            sized_bytes, free_bytes = (where(static, static_bytes, other) for other in (sized_bytes, free_bytes))
        sized_bytes = where(framework.cache_sizing == "free", share * free_bytes, sized_bytes)
        sized_bytes = minimum(sized_bytes, free_bytes)
        blocks_bytes = args.num_gpu_blocks_override * self.paging.block_bytes
        if not any_(given_bytes := where(blocks_bytes, blocks_bytes, args.kv_cache_memory_bytes)):
            return sized_bytes
        # A cache of a given size that the device cannot hold is no smaller cache: the server does not start.
        return where(given_bytes, where(given_bytes > free_bytes, free_bytes - given_bytes, given_bytes), sized_bytes)

    @cached_property
    def share(self) -> Values:
        """As given, or else SGLang's own mem_fraction_static (_handle_gpu_memory_settings, in its server_args.py)."""
        share, layouts, gib = self._setting.framework.memory_share, self._layouts, self._capacity_bytes / GIB
        if not any_(share == 0):
            return share
        ranks = attention_ranks(self._setting, layouts)
        wide = layouts.tp * ranks >= 4
        graphs = where(gib < 35, where(wide, 160, 48), where(wide, 160, 32))
        graphs = where(gib < 20, 8, where(gib < 60, graphs, where(wide | (gib >= 160), 512, 256)))
        reserve_mib = 512 + 1.5 * maximum(self._limits.max_batched_tokens * ranks, 2048) + 2 * graphs
        reserve_mib = (
            reserve_mib
            + 128 * layouts.tp * ranks * layouts.pp
            + (ranks > 1) * graphs * ranks * (3 + 1.5 * (graphs > 300))
        )
        return where(
            share, share, maximum(1 - maximum(reserve_mib / 1024, 10.0 * (gib > 60)) / gib, LEAST_STATIC_SHARE)
        )

    def _blocks(self, requests: Values) -> Values:
        """vLLM keeps one block of its pool empty."""
        return maximum(floor(self.pool_bytes(requests) / self.paging.block_bytes + 1e-9) - 1, 0.0)

    @cached_property
    def blocks(self) -> Values:
        """Those that requests can hold, in the pool of one data-parallel rank."""
        blocks, longest = self._blocks(1.0), self._setting.arguments.max_model_len
        # vLLM does not start unless one request of max_model_len has room.
        return blocks * ((longest == 0) | (blocks >= self._most_blocks(longest))) if any_(longest) else blocks

    def _most_blocks(self, length: Values) -> Values:
        """A window has to keep the tokens of the steps in flight too, of which a GPU has one more than stages."""
        in_flight = self._step_tokens * (self._layouts.pp + self._gpu)
        return self.paging.reserved(length, in_flight)

    @cached_property
    def cached_tokens(self) -> Values:
        """As vLLM logs its "KV cache size": the longest request, times how many such the pool holds."""
        given, block_tokens = self._setting.arguments.max_model_len, self.paging.block_tokens
        longest = where(given, given, ceil(self._length / block_tokens) * block_tokens)
        return floor((self.blocks > 0) * (self.blocks + 1) / self._most_blocks(longest) * longest + 1e-6)

    def load(self, requests: Values) -> Values:
        """What so many finished requests need of the server's share, over that share. They fit up to 1."""
        needed_bytes = self._needed_blocks(requests) * self.paging.block_bytes
        return 1 + (needed_bytes + self.paging.block_bytes - self.pool_bytes(requests)) / self._capacity_bytes

    def _needed_blocks(self, requests: Values) -> Values:
        """One of them may be in the middle of its prompt, with a whole chunk in its windows."""
        each = self._held(self._length)
        if not any_(self.paging.windowed):
            return requests * each
        return (requests - 1) * each + maximum(self.paging.reserved(self._layouts.input_len, self._step_tokens), each)

    def largest_batch(self) -> Values:
        """The most finished requests that one rank has room for."""
        each, first = self._held(self._length), self._needed_blocks(1.0)
        most = maximum(floor((self.blocks - first) / maximum(each, 1e-9)) + 1, 0.0)
        # Past `max_seqs`, or with no profiling run, more requests take more working memory and so leave less.
        if not any_(shrinks := (most > 1) & (self._as_needed | (most > self._limits.max_seqs))):
            return most
        fewest = where(shrinks, maximum(floor((self._blocks(most) - first) / maximum(each, 1e-9)) + 1, 1.0), most)
        while any_(fewest < most):
            middle = ceil((fewest + most) / 2)
            fits = self._needed_blocks(middle) <= self._blocks(middle)
            fewest, most = where(fits, middle, fewest), where(fits, most, maximum(middle - 1, fewest))
        return fewest
