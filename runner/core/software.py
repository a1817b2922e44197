"""The software that runs a job. Each switch has one name and one meaning in every engine that has it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from runner.core.knobs import Knob
from runner.core.record import LengthOrZero, Record

Precision = Literal["fp32", "fp16", "bf16", "fp8", "int8", "int4"]
Share = Annotated[float, Field(strict=True, gt=0, le=1)]


class Fusions(Record):
    """A switch for each fused kernel."""

    masked_softmax: bool | None = None
    bias_activation: bool | None = None
    bias_dropout: bool | None = None
    rotary: bool | None = None
    gradient_accumulation: Annotated[bool | None, Knob("software", "backward")] = None
    cross_entropy: bool | None = None
    grouped_experts: bool | None = None
    expert_permutation: bool | None = None


class Software(Record):
    """The switches under `engine.`. Null is the framework's choice. An engine takes one by an option of its name."""

    framework: str | None = None
    """The framework to predict for. By default the engine's own, or else megatron-core, or vllm for generation."""
    year: Annotated[int, Field(strict=True, ge=1990, le=2200)] | None = None
    """Of the framework's release; today's unless given."""
    transformer_engine: Annotated[bool | None, Knob("software", "passes")] = None
    """False is Megatron's own layers, as `engine=megatron` runs them where Transformer Engine is absent."""
    flash_attention: Annotated[bool | None, Knob("software")] = None
    """Fused attention, or scores that go through memory."""
    fusions: Annotated[Fusions, Knob("software", "passes")] = Fusions()
    """A switch for each of Megatron's fused kernels, such as `engine.fusions.rotary=false`."""
    overlap: Annotated[bool | None, Knob("software", "backward")] = None
    """Whether the data-parallel collectives at a step's end overlap compute."""
    tp_overlap: Annotated[bool | None, Knob("software", "passes")] = None
    """Whether sequence-parallel collectives overlap their own product."""
    optimizer_offload: Annotated[
        bool | None,
        Knob(
            "software",
            "backward",
            tries=lambda _: (False, True),
            applies=lambda s: (s.zero > 0) & (s.device != "cpu"),
            saves_memory=True,
        ),
    ] = None
    """Whether the optimizer's state and step are on the host."""
    loss_tile: Annotated[LengthOrZero | None, Knob("software", "passes")] = None
    """Tokens whose logits exist at once; 0 for all of a micro-batch's."""
    kv_precision: Annotated[Precision | None, Knob("software", "decoding", columns=("kv_cache_dtype",))] = None
    """Of the KV cache; that of the activations unless given."""
    eager: Annotated[bool | None, Knob("software", "decoding", columns=("enforce_eager",))] = None
    """Whether decoding runs with no captured graphs."""
    memory_share: Annotated[Share | None, Knob("software", "decoding", columns=("gpu_memory_utilization",))] = None
    """The share of a GPU that a server takes for its weights, activations and KV cache."""
    balanced_routing: Annotated[bool | None, Knob("software")] = None
    """Whether tokens go about evenly to the experts. Only then is there a prediction."""


FUSIONS = tuple(Fusions.model_fields)
KERNELS_OFF = "kernels_off"
"""The key under `engine.` in which an engine names the switches and fusions that its run goes without."""
STANDS_FOR = "run"
"""The key under `engine.` in which a stand-in, such as one rank alone, has the keys in which the real run differs."""


def stands_for(spec: Mapping[str, Any]) -> dict[str, Any] | None:
    """The run that a dumped spec stands in for, if any. Its engine need not be installed."""
    differences = spec["engine"].get(STANDS_FOR)
    return {**spec, **differences} if isinstance(differences, Mapping) and "engine" in differences else None


def own_engine(spec: Mapping[str, Any]) -> dict[str, Any]:
    """The `engine` group of a dumped spec, or of the run that it stands in for."""
    engine: dict[str, Any] = (stands_for(spec) or spec)["engine"]
    return engine


def lacks_transformer_engine(engine: Mapping[str, Any]) -> bool:
    return engine.get("transformer_engine") is False or "transformer_engine" in (engine.get(KERNELS_OFF) or ())
