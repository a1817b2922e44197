"""The time of one kernel: a roofline (Williams et al. 2009) with tiles, waves, ramps and latency.

Each class holds a family's rates on one device, in seconds. rates.py says what they mean.
"""

from typing import NamedTuple, TypeVar

from numpy import ndarray

from runner.estimate.operators import Attention, CachedAttention
from runner.estimate.rates import USUAL_WIDTH, AttentionRates, DecodeRates, GemmRates
from runner.estimate.values import Values, ceil, maximum, minimum, where

TILE_ROWS, TILE_COLUMNS = 128, 256
"""Of the outputs that one compute unit works on at a time."""
QUERY_BLOCK = 128
HEAD_STEP = 32
"""Attention's kernels pad a head's width to a multiple of this."""


def _ridge(math_s: Values, memory_s: Values, ridge: Values) -> Values:
    math_s, memory_s = math_s * math_s, memory_s * memory_s
    return (maximum(math_s, memory_s) + ridge * minimum(math_s, memory_s)) ** 0.5


class Gemm(NamedTuple):
    product_s: Values
    """For one multiplication and its addition."""
    weight_byte_s: Values
    activation_byte_s: Values
    cast_byte_s: Values
    wave: Values
    """Outputs that the whole chip works on at a time."""
    tail: Values
    """Outputs lost to the last wave, for each root of those in it."""
    ramp_depth: Values
    padding: Values
    ridge: Values
    latency_s: Values
    chain_s: Values

    @classmethod
    def of(cls, rates: GemmRates, flops_s: Values, bytes_s: Values, units: Values) -> "Gemm":
        byte_s, wave = 1 / (bytes_s * rates.memory_share), TILE_ROWS * TILE_COLUMNS * units
        return cls(
            *(2 / (flops_s * rates.speed), byte_s, byte_s * rates.activation_cost, 1 / (bytes_s * rates.cast_share)),
            *(wave, rates.tail_waves * wave**0.5, rates.ramp_depth, rates.padding),
            *(rates.ridge, rates.latency_s, rates.chain_s),
        )

    def padded(self, rows: Values, *, uneven: bool) -> Values:
        """Rows that are paid for. Where `rows` is the mean of uneven groups, a last tile is half empty on average."""
        empty = maximum(TILE_ROWS - rows, TILE_ROWS / 2) if uneven else -rows % TILE_ROWS
        return rows + self.padding * empty

    def seconds(self, outputs: Values, depth: Values, memory_s: Values) -> Values:
        # Under one wave, libraries turn to smaller tiles or split the depth, which wins some of it back.
        outputs = outputs + self.tail * minimum(outputs, self.wave) ** 0.5
        math_s = outputs * ((depth + self.ramp_depth) * self.product_s)
        return _ridge(math_s, memory_s, self.ridge) + (self.latency_s + self.chain_s * depth**0.5)


class Flash(NamedTuple):
    flop_s: Values
    """On long sequences, with heads 128 wide."""
    softmax_width: Values
    ramp_keys: Values
    tail_waves: Values
    least_waves: Values
    least_queries: Values
    latency_s: Values
    query_value_s: Values
    cache_value_s: Values

    @classmethod
    def of(cls, rates: AttentionRates, flops_s: Values, values_s: Values) -> "Flash":
        return cls(
            *(1 / flops_s, rates.softmax_width, rates.ramp_keys, rates.tail_waves, rates.least_waves),
            *(rates.least_queries, rates.latency_s, rates.query_passes / values_s, rates.cache_passes / values_s),
        )

    def work_s(self, op: Attention, units: Values, cpu: Values) -> Values:
        """Of the forward pass, but for its latency."""
        heads, queries = op.sequences * op.heads, maximum(op.queries, self.least_queries)
        width = HEAD_STEP * (ceil(op.qk_dim / HEAD_STEP) + ceil(op.v_dim / HEAD_STEP))
        pair_s = (width + self.softmax_width) * (2 * USUAL_WIDTH * self.flop_s / (USUAL_WIDTH + self.softmax_width))
        ramp_keys = where(cpu, minimum(self.ramp_keys, queries), self.ramp_keys)  # a CPU has no pipeline to fill
        rows = heads * queries
        tail = self.tail_waves / maximum(rows / (QUERY_BLOCK * units), self.least_waves)
        token_s = op.heads * (width * self.query_value_s) + op.cache_width * self.cache_value_s
        return rows * (op.pairs / op.queries + ramp_keys) * (1 + tail) * pair_s + op.sequences * op.queries * token_s


def decode_s(rates: DecodeRates, op: CachedAttention, memory_s: Values, flops_s: Values, units: Values) -> Values:
    """Of a kernel that reads a KV head once for all its query heads. `memory_s` is at the full bandwidth."""
    value_s = rates.value_s / units + 2 * op.heads / op.kv_heads / (flops_s * rates.speed)
    math_s = op.sequences * op.keys * (op.cache_width * value_s)
    heads_s = op.sequences * (op.cache_width / USUAL_WIDTH * rates.head_s / units)
    fixed_s = rates.latency_s + rates.chain_s * op.keys**0.5
    return _ridge(math_s + heads_s, memory_s / rates.memory_share, rates.ridge) + fixed_s


R = TypeVar("R", Gemm, Flash)


def blend(share: Values, first: R, second: R) -> R:
    """The first for that share of the work, and the second for the rest. A flag chooses between them."""
    if type(share) is not ndarray and share in (0, 1):
        return first if share else second
    return type(first)(*(share * a + (1 - share) * b for a, b in zip(first, second, strict=True)))
