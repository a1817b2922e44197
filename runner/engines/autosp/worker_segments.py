"""Attention within each of a sequence's segments, such as its images or their windows, in few kernel calls."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

MOST_VARLEN_SEGMENTS = 65_535
"""FlashAttention lays its segments along an axis of the launch grid, which CUDA limits to this."""


class Segments:
    """The consecutive segments of which each of a batch's sequences is made.

    Segments of different lengths take one variable-length call, as in a real job. Where no such kernel exists, those
    of each length go through the plain kernel together, as a batch. Neither way computes on padding.
    """

    def __init__(self, lengths: Sequence[int], batch: int, causal: bool, device: torch.device) -> None:
        self.length, self._causal = sum(lengths), causal
        self._counts = dict(sorted(Counter(lengths).items()))
        if len(self._counts) > 1:
            self._edges = torch.tensor([0, *accumulate([*lengths] * batch)], dtype=torch.int32).to(device)
            by_length = torch.tensor(lengths).repeat_interleave(torch.tensor(lengths)).argsort(stable=True)
            self._by_length, self._in_order = by_length.to(device), by_length.argsort().to(device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """All are [batch, length, heads, width]."""
        if len(self._counts) == 1:
            return self._of_one_length(query, key, value, max(self._counts), scale)
        if len(self._edges) - 1 <= MOST_VARLEN_SEGMENTS and has_varlen_kernel(query, key, value):
            return self._in_one_call(query, key, value, scale)
        sizes = [length * count for length, count in self._counts.items()]
        queries, keys, values = (part.index_select(1, self._by_length).split(sizes, 1) for part in (query, key, value))
        groups = zip(queries, keys, values, self._counts, strict=True)
        return torch.cat([self._of_one_length(*group, scale) for group in groups], 1).index_select(1, self._in_order)

    def _in_one_call(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        longest = max(self._counts)
        output = varlen_attn(
            *(part.flatten(0, 1) for part in (query, key, value)),
            cu_seq_q=self._edges,
            cu_seq_k=self._edges,
            max_q=longest,
            max_k=longest,
            scale=scale,
            window_size=(-1, 0 if self._causal else -1),
            enable_gqa=key.shape[2] < query.shape[2],
        )
        return output.unflatten(0, query.shape[:2])

    def _of_one_length(self, query: Tensor, key: Tensor, value: Tensor, length: int, scale: float | None) -> Tensor:
        queries, keys, values = (
            part.reshape(-1, length, *part.shape[2:]).transpose(1, 2) for part in (query, key, value)
        )
        output = functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=self._causal, scale=scale, enable_gqa=key.shape[2] < query.shape[2]
        )
        return output.transpose(1, 2).reshape(query.shape)


def has_varlen_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """It is FlashAttention's. Plain attention pads a head's width to a multiple of 8 for it, but this call does not."""
    if not query.is_cuda or query.shape[3] % 8:
        return False
    heads_first = (part.transpose(1, 2) for part in (query, key, value))
    return bool(can_use_flash_attention(SDPAParams(*heads_first, None, 0.0, False, key.shape[2] < query.shape[2])))
