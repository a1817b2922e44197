"""How a server cuts its KV cache into blocks, and how many of them a sequence holds."""

from functools import reduce
from typing import NamedTuple

from runner.estimate.setting import Setting
from runner.estimate.stages import Stage
from runner.estimate.values import Values, any_, ceil, dot, maximum, minimum, where

_ENDLESS = 2.0**40
"""More tokens than any window or chunk spans."""
_ALIKE_COUNTS = 1.5
"""Kinds of layer whose counts are within this ratio are padded to the larger count."""


class Paging(NamedTuple):
    """All kinds of layer draw on one pool. Where they are alike, a block holds its tokens for every layer."""

    block_tokens: Values
    block_bytes: Values
    """On the fullest rank."""
    growing: Values
    """Blocks for each `block_tokens` of a sequence, in the layers that keep all of it."""
    windowed: Values
    """The same in the layers that keep only a window or a chunk."""
    window_blocks: Values
    """The most runs of `block_tokens` that a window touches while its sequence decodes."""
    states: Values
    """Blocks for a sequence's recurrent states, whatever its length."""

    def held(self, tokens: Values) -> Values:
        """By a decoding sequence that has cached so many tokens."""
        runs = ceil(tokens / self.block_tokens)
        in_windows = self.windowed * minimum(runs, self.window_blocks) if any_(self.windowed) else 0.0
        return self.growing * runs + in_windows + self.states

    def reserved(self, tokens: Values, in_flight: Values = 1.0) -> Values:
        """The most that vLLM counts on, where a window also keeps the tokens `in_flight` and may straddle a block."""
        runs = ceil(tokens / self.block_tokens)
        if not any_(self.windowed):
            return self.growing * runs + self.states
        in_window = minimum(runs + 1, self.window_blocks + ceil((in_flight - 1) / self.block_tokens))
        return self.growing * runs + self.windowed * in_window + self.states


class _Layers(NamedTuple):
    """Those that cache alike."""

    count: Values = 0.0
    total_bytes: Values = 0.0
    """For a token, or for a state."""

    def plus(self, count: Values, each_bytes: Values) -> "_Layers":
        return _Layers(self.count + count * (each_bytes > 0), self.total_bytes + count * each_bytes)

    @property
    def each_bytes(self) -> Values:
        return self.total_bytes / maximum(self.count, 1e-9)


def paging(setting: Setting, tp: Values, stages: list[Stage]) -> Paging:
    shape, kv_bytes = setting.shape, setting.device.kv_bytes
    masked = sum(share for _, share in shape.masks)
    span = sum((share > 0) * (_ENDLESS - mask.evicted_tokens(_ENDLESS)) for mask, share in shape.masks)
    full = narrow = states = _Layers()
    keyed, recurrent = [0.0] * len(shape.kinds), [0.0] * len(shape.kinds)
    for place, layer in enumerate(shape.kinds):
        for block in (cost.block for cost in layer.blocks if layer.place == "decoder"):
            if any_(each_bytes := block.cache_bytes(0.0, tp, kv_bytes)):
                states = states.plus(layer.count, each_bytes)
                recurrent[place] = recurrent[place] + (each_bytes > 0)
            elif any_(each_bytes := block.cache_bytes(1.0, tp, kv_bytes)):
                share = masked * block.attends
                full = full.plus(layer.count * (1 - share), each_bytes)
                narrow = narrow.plus(layer.count * share, each_bytes) if any_(share) else narrow
                keyed[place] = keyed[place] + (each_bytes > 0)
    # A block must have room for a page of either kind of layer, on the stage that has the most of that kind.
    stage_share = reduce(
        maximum,
        (
            (stage.copies > 0) * dot(stage.counts, each) / maximum(count, 1.0)
            for stage in stages
            for each, count in ((keyed, full.count + narrow.count), (recurrent, states.count))
        ),
    )

    tokens = where(setting.arguments.block_size, setting.arguments.block_size, setting.framework.block_tokens)
    token_bytes = full.total_bytes + narrow.total_bytes
    block_bytes = where(token_bytes > 0, tokens * token_bytes, maximum(states.total_bytes, 1.0))
    plain = [tokens, block_bytes, tokens * full.total_bytes, tokens * narrow.total_bytes, states.total_bytes]
    if any_(pads := (setting.framework.cache_sizing == "share") & (narrow.count + states.count > 0)):
        plain = [where(pads, *pair) for pair in zip(_padded(tokens, full, narrow, states), plain, strict=True)]
    tokens, block_bytes, *held_bytes = plain
    growing, windowed, state_blocks = (_rounded(part / block_bytes) for part in held_bytes)
    window_blocks = ceil(span / tokens) + 1
    return Paging(tokens, maximum(block_bytes * stage_share, 1.0), growing, windowed, window_blocks, state_blocks)


def _padded(tokens: Values, full: _Layers, narrow: _Layers, states: _Layers) -> list[Values]:
    """A block's tokens and bytes, and the bytes of each kind of layer, where all pages have one size as in vLLM.

    A page of keys grows until it is as large as a state (_align_hybrid_block_size, in vllm/platforms/interface.py).
    """
    token_bytes = maximum(full.each_bytes, narrow.each_bytes)
    tokens = tokens * where(
        token_bytes > 0, maximum(ceil(states.each_bytes / maximum(tokens * token_bytes, 1)), 1.0), 1
    )
    page_bytes, size = maximum(tokens * token_bytes, maximum(states.each_bytes, 1.0)), _group_size(full, narrow, states)
    counts = [size * ceil(_rounded(kind.count / size)) for kind in (full, narrow, states)]
    each_bytes = tokens * full.each_bytes, tokens * narrow.each_bytes, page_bytes
    return [tokens, size * page_bytes, *(count * each for count, each in zip(counts, each_bytes, strict=True))]


def _group_size(*kinds: _Layers) -> Values:
    """_get_kv_cache_groups_uniform_page_size, in vllm/v1/core/kv_cache_utils.py: a block serves so many layers."""
    most = reduce(maximum, (kind.count for kind in kinds))
    fewest = reduce(minimum, (where(kind.count > 0.5, kind.count, most) for kind in kinds))
    return maximum(where(most < _ALIKE_COUNTS * fewest, most, fewest), 1.0)


def _rounded(blocks: Values) -> Values:
    """Shares of layers are floats, and a whole count of blocks has to stay whole."""
    return ceil(blocks * 2**20 - 0.5) / 2**20
