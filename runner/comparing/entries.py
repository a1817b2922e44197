"""The row of every table, chart and comparison: one point, with its repeats taken together."""

import functools
from collections.abc import Mapping
from typing import Any

from runner.core.errors import BadInput
from runner.engines.base import Engine, load_engine


def engine_of(spec: Mapping[str, Any]) -> Engine:
    """A result outlives its engine: one that is not installed here counts as a plain one."""
    engine = spec.get("engine")
    return _engine_named(str(engine.get("name")) if isinstance(engine, dict) else "")


@functools.cache
def _engine_named(name: str) -> Engine:
    try:
        return load_engine(name)
    except BadInput:
        return Engine()
