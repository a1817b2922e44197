"""The table of tokens, and that of positions where they are learned."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from runner.core.block import ONCE, Block, Place, Weight
from runner.core.model import Model


@dataclass(frozen=True, kw_only=True)
class EmbeddingBlock(Block):
    slot = "embedding"

    vocab: int
    positions: int

    @classmethod
    def of(cls, model: Model) -> Iterator[tuple[Self, Place]]:
        positions = (model.context or 0) if model.positions == "learned" else 0
        yield cls(hidden=model.hidden, vocab=model.vocab, positions=positions), ONCE

    def declare_weights(self) -> Iterator[Weight]:
        yield Weight("embedding", (self.vocab + self.positions, self.hidden), gemms=0)
