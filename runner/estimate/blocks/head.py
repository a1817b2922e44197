"""The projection to logits, split over the vocabulary, and the loss or the sampler that reads them."""

from runner.core.blocks.head import HeadBlock
from runner.estimate.block import BlockCost, RankWork, SplitWeights, Tensors
from runner.estimate.operators import Linear, Operator, Pointwise
from runner.estimate.values import Values, ceil

SAMPLER_BYTES = 24.0
"""Moved for each logit: widening, the temperature, the softmax and the draw."""


def head_operators(hidden: Values, work: RankWork) -> list[Operator]:
    """A server needs the logits of each sequence's last token only. It gathers them, and samples from all."""
    rows, vocab = work.shard.sequences if work.serving else work.shard.tokens, ceil(work.vocab / work.shard.tp)
    row_bytes = work.vocab * SAMPLER_BYTES if work.serving else vocab * (work.framework.loss_traffic_bytes / 2)
    moved_bytes = rows * row_bytes
    return [Linear("head", rows, hidden, vocab, quantised=False), Pointwise("loss", moved_bytes, moved_bytes, 8.0)]


class HeadCost(BlockCost[HeadBlock]):
    def operators(self, work: RankWork) -> list[Operator]:
        return head_operators(self.block.hidden, work)

    def saved(self, work: RankWork) -> Tensors:
        """The logits are freed before the next micro-batch, so the step's memory counts them apart."""
        return Tensors()

    def all_reduces(self, work: RankWork) -> Values:
        """That of its input's gradient. A server gathers the logits instead."""
        return 0.0 if work.serving else 1.0

    def held(self, weights: SplitWeights, tp: Values, vocab: Values) -> Values:
        """A reward model has one output in place of the vocabulary."""
        return weights.on_rank(tp) * (vocab / self.block.vocab)
