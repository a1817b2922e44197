"""Attention over a sharded sequence: DeepSpeed's Ulysses, behind transformers' attention registry.

Ulysses trades a share of the tokens with all heads for all tokens with a share of the heads, and back.
"""

from collections.abc import Sequence
from typing import Any

import torch
from deepspeed.sequence.layer import DistributedAttention
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend
from transformers import AttentionInterface

from runner.engines.autosp.worker_ranks import Place
from runner.engines.autosp.worker_segments import Scores, Segments

# With "flash" in the name, Qwen's towers hand over all their patches at once and do not cut them into images first.
# transformers builds no mask for a name that it does not know.
IMPLEMENTATION = "ulysses_flash"


def deal_heads(heads: int, kv_heads: int, sp: int) -> list[tuple[range, range]]:
    """Each rank's query heads, and the KV heads that they read.

    Even cuts keep a KV head's queries together where that is possible: 28 heads and 4 KV heads on 8 ranks give
    4, 3, 4, 3, ... query heads and one KV head each. With fewer heads than ranks, some heads are dealt twice.
    """
    per_kv_head = heads // kv_heads
    dealt = []
    for rank in range(sp):
        first = min(-(-rank * heads // sp), heads - 1)
        last = max(-(-(rank + 1) * heads // sp) - 1, first)
        dealt.append((range(first, last + 1), range(first // per_kv_head, last // per_kv_head + 1)))
    return dealt


def _seats(shares: Sequence[range]) -> list[int]:
    """The head in each seat of the all-to-all, which gives all ranks as many. A spare seat repeats a head."""
    width = max(map(len, shares))
    return [min(share.start + seat, share[-1]) for share in shares for seat in range(width)]


class Ulysses:
    """Attention within each of a sequence's `segments`, of which every rank holds `rows` rows."""

    def __init__(self, place: Place, heads: int, kv_heads: int, rows: int, segments: Segments) -> None:
        self._rows, self._length, self._segments = rows, segments.length, segments
        self._exchanged = DistributedAttention(self._attend, place.group, 2, 1) if place.sp > 1 else None

        def picker(picks: list[int], available: int) -> Tensor | None:
            return None if picks == list(range(available)) else torch.tensor(picks, device=place.device)

        query_shares, kv_shares = zip(*deal_heads(heads, kv_heads, place.sp), strict=True)
        query_seats = _seats(query_shares)
        self._seat_queries = picker(query_seats, heads)
        self._seat_kv = picker(_seats(kv_shares), kv_heads)
        self._unseat = picker([query_seats.index(head) for head in range(heads)], len(query_seats))

        local_heads, local_kv_heads = query_shares[place.sp_rank], kv_shares[place.sp_rank]
        self._heads, self._kv_heads = len(local_heads), len(local_kv_heads)
        reads = [head // (heads // kv_heads) - local_kv_heads.start for head in local_heads]
        self._evenly_grouped = reads == [
            kv for kv in range(len(local_kv_heads)) for _ in range(len(local_heads) // len(local_kv_heads))
        ]
        self._kv_of_each_query = picker(reads, len(local_kv_heads))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        """Takes [batch, heads, rows, width], or the batch's rows end to end. Gives [batch, rows, heads, width]."""
        query, key, value = (
            part.transpose(1, 2).reshape(-1, self._rows, part.shape[1], part.shape[3]) for part in (query, key, value)
        )
        if self._exchanged is None:
            return self._attend(query, key, value, scores)
        seated = _pick(query, self._seat_queries), _pick(key, self._seat_kv), _pick(value, self._seat_kv)
        return _pick(self._exchanged(*seated, batch_dim_idx=0, scores=scores), self._unseat)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        """All [batch, all rows, seats, width]. Padded rows and spare seats cost no compute, and come back as zeros."""
        _, rows, seats, _ = query.shape
        query = query[:, : self._length, : self._heads]
        key, value = (part[:, : self._length, : self._kv_heads] for part in (key, value))
        if not (self._evenly_grouped and _fused_kernel_groups_heads(query)):
            key, value = _pick(key, self._kv_of_each_query), _pick(value, self._kv_of_each_query)
        output = self._segments.attend(query, key, value, scores)
        padding = (0, 0, 0, seats - self._heads, 0, rows - self._length)
        return functional.pad(output, padding) if any(padding) else output


def _pick(heads: Tensor, picks: Tensor | None) -> Tensor:
    return heads if picks is None else heads.index_select(2, picks)


def _fused_kernel_groups_heads(query: Tensor) -> bool:
    """On a GPU, cuDNN's attention and FlashAttention do, and both need 16 bits and Ampere or later.

    Without them, grouped heads would get the kernel that stores every score.
    """
    if not query.is_cuda:
        return True
    return bool(query.dtype != torch.float32 and torch.cuda.get_device_capability(query.device) >= (8, 0))


def causal_kernel(device: torch.device, precision: str, length: int, head_dim: int) -> str:
    """The backend of SDPA that torch picks here for plain causal attention, such as `cudnn_attention`."""
    dtype = {"fp32": torch.float32, "fp16": torch.float16}.get(precision, torch.bfloat16)
    heads = torch.empty(1, 1, length, head_dim, device=device, dtype=dtype, requires_grad=True)
    return str(SDPBackend(torch._fused_sdp_choice(heads, heads, heads, is_causal=True)).name).lower()


class AttentionLayers:
    """All attention under a module."""

    def __init__(self, blocks: nn.Module) -> None:
        self._layers = [module for module in blocks.modules() if hasattr(module, "is_causal")]
        for layer in self._layers:
            layer.config._attn_implementation = IMPLEMENTATION

    def send_through(self, ulysses: Ulysses) -> None:
        """Until the next call, and so in a backward pass that recomputes too."""
        for layer in self._layers:
            layer.ulysses = ulysses


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_mask: Any, **named: Any
) -> tuple[Tensor, None]:
    """Dropout is left out, since its draws would differ between layouts."""
    scores = Scores(*map(named.get, ("scaling", "sliding_window", "softcap")))
    return module.ulysses(query, key, value, scores), None


AttentionInterface.register(IMPLEMENTATION, _attention)
