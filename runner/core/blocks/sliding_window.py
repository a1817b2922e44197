"""A sliding window (Beltagy et al. 2020): a query sees only the keys just before it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from runner.core.block import Mask, Place, causal_pairs, excess
from runner.core.model import Model


@dataclass(frozen=True, kw_only=True)
class SlidingWindow(Mask):
    window: int

    @classmethod
    def of(cls, model: Model) -> Iterator[tuple[Self, Place]]:
        if model.window:
            yield cls(hidden=model.hidden, window=model.window), range(model.window_layers)

    def hidden_pairs(self, tokens: Any) -> Any:
        return causal_pairs(self.evicted_tokens(tokens))

    def evicted_tokens(self, tokens: Any) -> Any:
        return excess(tokens, self.window)
