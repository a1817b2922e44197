"""What the costs of Mamba and the delta net share. Their tensors are those of the fused kernels that real jobs use."""

from typing import TypeVar

from runner.core.recurrence import Recurrence
from runner.estimate.block import NO_COLLECTIVES, BlockCost, Exposed, Passes, RankWork, Tensors
from runner.estimate.kernels import Pass
from runner.estimate.operators import Fused, Linear, Operator
from runner.estimate.values import Values, any_

R = TypeVar("R", bound=Recurrence)

BACKWARD_TRAFFIC = 3.0
"""Times the forward's: the states are made again, and each kernel's gradient moves twice its bytes."""
DECODING_KERNELS = 3.0
"""The convolution, the state's update, and the gate."""


class RecurrenceCost(BlockCost[R]):
    """The methods that take `ranks` answer for one token, on each of so many ranks that share the heads out."""

    checked = False
    ends_in_gemm = True
    input_readers = ("scan_in",)
    scan_kernels: float
    slowdown = 1.0

    def moved_bytes(self, ranks: Values, value_bytes: Values) -> Values:
        """By the kernels between the two projections."""
        raise NotImplementedError

    def kept_values(self, ranks: Values) -> Values:
        """For the backward pass, besides the input of the last projection."""
        raise NotImplementedError

    def chunk_state_bytes(self, ranks: Values, value_bytes: Values) -> Values:
        """A token's share of the states between chunks, which exist while the scan runs."""
        return 0.0

    def projections(self, work: RankWork) -> list[Operator]:
        return [Linear("scan_in", work.shard.tokens, self.block.hidden, self.block.projected(work.shard.tp))]

    def operators(self, work: RankWork) -> list[Operator]:
        block, shard = self.block, work.shard
        if work.cached_keys is None:
            tokens, ranks = _scanned(work)
            moved_bytes, flops = (
                tokens * self.moved_bytes(ranks, work.device.value_bytes),
                tokens * block.token_flops(ranks),
            )
            scan = Fused("scan", moved_bytes, BACKWARD_TRAFFIC * moved_bytes, flops, self.scan_kernels, self.slowdown)
            scan = scan._replace(family="scan", steps=work.length)
        else:  # each sequence's state is read and written
            moved_bytes = 2 * shard.sequences * block.cache_bytes(1.0, shard.tp, work.device.value_bytes)
            flops = shard.sequences * block.token_flops(shard.tp)
            scan = Fused("scan", moved_bytes, 0.0, flops, DECODING_KERNELS, family="scan_step")
        return [*self.projections(work), scan, Linear("scan_out", shard.tokens, block.width / shard.tp, block.hidden)]

    def saved(self, work: RankWork) -> Tensors:
        (tokens, ranks), value_bytes = _scanned(work), work.device.value_bytes
        projected_bytes = tokens * self.block.projected(ranks) * value_bytes
        return Tensors(
            kept_bytes=tokens * self.kept_values(ranks) * value_bytes,
            cheap_bytes=tokens * self.block.width / ranks * work.gemm_input_bytes * self.keeps_input("scan_out", work),
            alternate_bytes=projected_bytes,
            forward_bytes=projected_bytes,
        )

    def widest_bytes(self, work: RankWork, saved: Tensors) -> Values:
        """The projection's gradient, beside the states and their gradients."""
        (tokens, ranks), value_bytes = _scanned(work), work.device.value_bytes
        return tokens * (self.block.projected(ranks) * value_bytes + 2 * self.chunk_state_bytes(ranks, value_bytes))

    def collectives(self, work: RankWork, passes: Passes, times: Pass) -> Exposed:
        """Context ranks trade tokens for heads before the scan, and back after it, as in Megatron's mixers."""
        shard, network, size = work.shard, passes.network, work.cp * work.shard.sp
        if not any_(size > 1):
            return NO_COLLECTIVES
        tokens, ranks = _scanned(work)
        sent_bytes = (size > 1) * tokens * (self.block.projected(ranks) + self.block.width / ranks)
        sent_bytes = sent_bytes * work.device.value_bytes
        each_s = 2 * network.all_to_all(network.group(size, shard.tp), sent_bytes / 2)
        exposed_s, by_cp = passes.total * (each_s + passes.kernels.stream(4 * sent_bytes)), work.cp > 1
        return Exposed(sp=exposed_s * (1 - by_cp), cp=exposed_s * by_cp, dispatches=6.0 * (size > 1))

    def prefill_values(self, work: RankWork) -> Values:
        tp, value_bytes = work.shard.tp, work.device.value_bytes
        return self.kept_values(tp) + self.chunk_state_bytes(tp, value_bytes) / value_bytes

    @property
    def has_dropout(self) -> bool:
        return False


def _scanned(work: RankWork) -> tuple[Values, Values]:
    """The tokens that a rank scans, which are whole sequences, and the ranks that share the heads out."""
    return work.shard.sequences * work.length, work.shard.tp * work.cp * work.shard.sp
