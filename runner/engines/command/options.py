"""The keys under `engine.` for a user's command."""

import os
import re
from typing import Literal, Self

from pydantic import Field, model_validator

from runner.core.errors import either
from runner.engines.argv import AbsolutePath, Words
from runner.engines.base import EngineOptions
from runner.engines.command.worker import PLACEHOLDER
from runner.engines.logs.custom import METRIC_NAME, TIME_UNITS_S

DEFAULT_ITERS = 10


class ScriptOptions(EngineOptions):
    argv: Words = Field(default_factory=list)
    """The command, with placeholders such as {tp}."""
    per: Literal["rank", "node"] = "rank"
    """Whether it starts once for each rank, as under torchrun, or once a node and makes its own ranks."""
    cwd: AbsolutePath = Field(default_factory=os.getcwd)
    """Where the command starts; by default the folder that you are in."""
    patterns: dict[str, str] = Field(default_factory=dict)
    """For each metric, a regular expression whose first group is its number."""
    json_keys: dict[str, str] = Field(default_factory=dict)
    """For each metric, its key in the script's lines of JSON, where that differs."""
    runs_arch: bool = False
    """The script runs the model, work and layout that the keys describe. Only then are FLOPs and predictions given."""
    framework: str = "unknown"
    """What the estimator takes the script for."""

    @property
    def placeholders(self) -> set[str]:
        return {match[2] for word in self.argv for match in PLACEHOLDER.finditer(word) if match[2]}

    @model_validator(mode="after")
    def _check_metrics(self) -> Self:
        for name in (*self.patterns, *self.json_keys):
            if not METRIC_NAME.fullmatch(name):
                raise ValueError(f"{name[:80]} cannot name a metric. Use small letters, digits and underscores.")
        for name, pattern in self.patterns.items():
            try:
                groups = re.compile(pattern).groups
            except (re.error, RecursionError, OverflowError) as error:
                raise ValueError(f"engine.patterns.{name}={pattern[:80]} is not a pattern: {error}.") from None
            if not groups:
                raise ValueError(f"engine.patterns.{name}={pattern[:80]} has no group. Put its number in brackets.")
        if self.patterns and len(self.patterns.keys() & TIME_UNITS_S.keys()) != 1:
            raise ValueError(f"engine.patterns needs one pattern for the time: {either(TIME_UNITS_S)}.")
        if self.patterns and self.json_keys:
            raise ValueError("engine.patterns and engine.json_keys are two ways to read the output. Give one.")
        return self
