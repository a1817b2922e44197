"""What a run keeps of its dataset: numbers alone, and all that it needs to run with the file gone."""

import math
from typing import Any, NamedTuple

from runner.core.batches import Batches
from runner.core.record import Count, CountOrZero, Record


class Examples(Record):
    rows: Count
    """In the file."""
    counted: Count
    """Those whose tokens were counted. Where they are fewer, the totals below are estimates."""
    tokens: int
    """Of all rows, before any is cut."""
    longest: Count
    """The tokens of the longest row."""
    cut_rows: CountOrZero
    """Those that are longer than `seq_len`."""
    cut_tokens: int
    """What they lose."""
    sample: str
    """Lengths that stand for all rows, which `core.batches` reads."""


class RecordedRequests(Record):
    """Of a served load's dataset."""

    rows: Count
    """In the file."""
    kept: Count
    """Of those, the first so many where they have times of arrival, or else a seeded sample."""
    longest: Count
    """Tokens in the longest kept request, prompt and output together."""
    timed: bool
    sample: str
    """Their lengths and times, which `core.traffic` reads."""


class Epoch(NamedTuple):
    """One pass over a dataset. Its last step is as short as its sequences make it."""

    sequences: float
    tokens: float
    """Those that are trained on: neither padding nor cut off."""
    cut_share: float
    price_per_gpu_hour: float
    """NaN where none was given."""

    @classmethod
    def of(cls, spec: Any) -> "Epoch | None":
        """Of a resolved spec, dumped or not."""
        if (batches := Batches.of(spec)) is None:
            return None
        values = dict(spec)
        tokens, cut = map(dict(values["examples"]).__getitem__, ("tokens", "cut_tokens"))
        return cls(batches.epoch_sequences, tokens - cut, cut / tokens, values.get("price_per_gpu_hour") or math.nan)

    def figures(self, step_s: Any, global_batch: Any, gpus: Any) -> dict[str, Any]:
        """From the mean step's time, predicted or measured. For arrays too."""
        hours, price = step_s * self.sequences / global_batch / 3600, self.price_per_gpu_hour
        figures = {"tokens_per_s": self.tokens / hours / 3600, "cut_share": self.cut_share}
        figures |= {"epoch_hours": hours, "epoch_gpu_hours": hours * gpus}
        return figures if type(price) is float and math.isnan(price) else figures | {"epoch_cost": hours * gpus * price}
