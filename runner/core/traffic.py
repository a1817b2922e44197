"""The requests of a served load. The simulation and a real engine get the very same ones from a spec and its seed."""

from __future__ import annotations

import base64
import functools
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]
Times = NDArray[np.float64]
_TICKS = 10**9
"""A recorded gap is stored in whole parts of the mean gap, of which there are so many."""


class DrawnLoad(NamedTuple):
    input_lens: Counts
    output_lens: Counts
    due: Times
    """When each arrives at one request a second, from zero."""


@dataclass(frozen=True)
class Traffic:
    """Its fields are those of a spec."""

    input_len: int
    output_len: int
    length_spread: float | None = None
    prefix_len: int | None = None
    arrivals: str | None = None
    seed: int = 0
    sample: str | None = None
    """Of the spec's `recorded`."""

    @classmethod
    def of(cls, spec: Mapping[str, Any]) -> Traffic:
        """Of a spec as a mapping, dumped or not."""
        values = {**spec, "sample": dict(spec.get("recorded") or {}).get("sample")}
        return cls(**{field.name: values.get(field.name, field.default) for field in fields(cls)})

    @functools.cached_property
    def length_ranges(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The shortest and the longest prompt, and the same of the outputs. The shared prefix is not spread."""
        if self.sample:
            inputs, outputs, _ = _decoded(self.sample)
            return (int(inputs.min()), int(inputs.max())), (int(outputs.min()), int(outputs.max()))
        own_len, spread = self.input_len - (self.prefix_len or 0), self.length_spread or 0
        in_reach, out_reach = int(own_len * spread), int(self.output_len * spread)
        prompts = self.input_len - in_reach, self.input_len + in_reach
        return prompts, (self.output_len - out_reach, self.output_len + out_reach)

    @functools.cached_property
    def longest(self) -> int:
        """Of a request, prompt and output together."""
        if self.sample:
            return int(_decoded(self.sample)[:2].sum(axis=0).max())
        return sum(most for _, most in self.length_ranges)

    def requests(self, count: int, every: int = 1) -> DrawnLoad:
        """The first so many. One replica of `every` gets its turns of a recording, which repeats at its end."""
        if self.sample:
            recorded = _decoded(self.sample)
            inputs, outputs, gaps = recorded[:, np.arange(count * every) % recorded.shape[1]]
            inputs, outputs = inputs[::every], outputs[::every]
        else:
            draws, _ = np.random.default_rng([self.seed, 0]).spawn(2)
            least, most = zip(*self.length_ranges, strict=True)
            inputs, outputs = draws.integers(least, most, size=(count, 2), endpoint=True).T
        if self.arrivals == "recorded":
            return DrawnLoad(inputs, outputs, (gaps.cumsum() - gaps[0])[::every] / (_TICKS * every))
        if self.arrivals == "even":
            return DrawnLoad(inputs, outputs, np.arange(count, dtype=float))
        # A Poisson process, scaled so that its mean gap is exactly that of the rate.
        due = np.concatenate([[0.0], np.random.default_rng([self.seed, 2]).exponential(size=count - 1).cumsum()])
        return DrawnLoad(inputs, outputs, due * ((count - 1) / (due[-1] or 1)))


def encode(input_lens: Counts, output_lens: Counts, arrivals_s: Times | None) -> str:
    """Times rise. Only their pattern is kept, since a run's `rate` gives their scale."""
    ticks = np.arange(len(input_lens), dtype=float) if arrivals_s is None else arrivals_s - arrivals_s[0]
    ticks = np.round(ticks * ((len(ticks) - 1) * _TICKS / (ticks[-1] or 1)))
    table = np.array([input_lens, output_lens, np.diff(ticks, prepend=-_TICKS)], "<i8")
    return base64.b64encode(zlib.compress(table.tobytes())).decode()


@functools.lru_cache(maxsize=16)
def _decoded(sample: str) -> Counts:
    return np.frombuffer(zlib.decompress(base64.b64decode(sample)), "<i8").reshape(3, -1)
