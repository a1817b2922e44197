"""The switches of kernels that Megatron and the estimator share. Engines import this, so it needs no numpy."""

from collections.abc import Mapping
from typing import Any

from runner.core.layout import Rule
from runner.core.record import Record


class Fusions(Record):
    """A switch for each fused kernel."""

    masked_softmax: bool | None = None
    bias_activation: bool | None = None
    bias_dropout: bool | None = None
    rotary: bool | None = None
    gradient_accumulation: bool | None = None
    cross_entropy: bool | None = None
    grouped_experts: bool | None = None
    expert_permutation: bool | None = None


FUSIONS = tuple(Fusions.model_fields)
KERNELS_OFF = "kernels_off"
"""The key under `engine.` in which an engine names the switches and fusions that its run goes without."""


def own_engine(spec: Mapping[str, Any]) -> dict[str, Any]:
    """The `engine` group of a dumped spec; for a run of `profile`, that of the run which it stands in for."""
    engine: dict[str, Any] = spec["engine"]
    return (engine.get("run") or spec)["engine"] if engine["name"] == "profile" else engine


def lacks_transformer_engine(engine: Mapping[str, Any]) -> bool:
    return engine.get("transformer_engine") is False or "transformer_engine" in (engine.get(KERNELS_OFF) or ())


RING_NEEDS_TRANSFORMER_ENGINE = Rule(
    "cp",
    "cp needs Transformer Engine",
    lambda s: (s.cp == 1) | (not lacks_transformer_engine(dict(s.engine))),
    "cp={s.cp} needs Transformer Engine, which is absent or switched off.",
)
