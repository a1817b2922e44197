"""The keys under `engine.` for vLLM."""

from typing import Any, Literal

from pydantic import Field, field_validator

from runner.core.record import Count
from runner.core.software import Precision
from runner.engines.base import EngineOptions


class VllmOptions(EngineOptions):
    weights: Literal["dummy", "real"] = "dummy"
    """`real` loads the checkpoint of `arch.source`."""
    eager: bool | None = None
    """No compilation and no CUDA graphs. Unless given, false on a GPU and true on a CPU."""
    kv_precision: Precision | None = None
    """Of the KV cache; that of the activations unless given."""
    balanced_routing: bool | None = None
    """Dummy weights send tokens evenly to a mixture's experts. Unless given, true; real weights keep their router."""
    chunked_prefill: bool = True
    """Whether prompts may be split over steps. If not, a fixed batch is prefilled in one step."""
    n: Count = 1
    """Sequences generated for each prompt; with `beam_search`, the beam's width."""
    beam_search: bool = False
    """For fixed batches only. It has a latency, and no token times."""
    detokenize: bool = False
    """Also turn the tokens into text, on the clock."""
    profile: bool = False
    """Save a trace of one more, untimed batch."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Any other of vLLM's engine arguments."""

    @field_validator("args")
    @classmethod
    def _spelled_as_in_python(cls, args: dict[str, Any]) -> dict[str, Any]:
        return {name.replace("-", "_"): value for name, value in args.items() if value is not None}
