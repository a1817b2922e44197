"""The last norm, and the projection to logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from runner.core.block import ONCE, Block, Example, Place, Weight, linear, norm
from runner.core.model import Model


@dataclass(frozen=True, kw_only=True)
class HeadBlock(Block):
    slot = "head"

    vocab: int
    tied: bool
    rms_norm: bool

    @classmethod
    def of(cls, model: Model) -> Iterator[tuple[Self, Place]]:
        rms_norm = model.norm == "rms"
        yield cls(hidden=model.hidden, vocab=model.vocab, tied=model.tied_embeddings, rms_norm=rms_norm), ONCE

    def declare_weights(self) -> Iterator[Weight]:
        yield norm("norm", self.hidden, rms=self.rms_norm)
        yield from linear("head", self.hidden, self.vocab, tied=self.tied)

    def rows(self, weight: Weight, example: Example) -> int:
        return example.logits
