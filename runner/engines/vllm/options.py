"""The keys under `engine.` for vLLM."""

from typing import Any, Literal

from pydantic import Field, model_validator

from runner.core.record import Count, Record
from runner.core.software import Part, Precision, Share, WeightBits
from runner.engines.base import EngineOptions


class RateSearch(Record):
    """What `tune` asks of a load: to go on to further rates, as `core.rate_search` chooses them."""

    verdicts: tuple[tuple[float, bool], ...] = ()
    """Of the rates that earlier runs measured."""
    margin: float
    loads: Count
    seconds: float
    """With `loads`, the most that it may take."""


class VllmOptions(EngineOptions):
    weights: Literal["dummy", "real"] = "dummy"
    """`real` loads the checkpoint of `arch.source`."""
    eager: bool | None = None
    """True also turns compilation off. Unless given, false on a GPU and true on a CPU."""
    kv_precision: Precision | None = None
    fp8_recipe: Literal["blockwise", "mxfp8"] | None = None
    """Unless given, the checkpoint's, as are the next five. Dummy weights take this one and the next two."""
    weight_only: bool | None = None
    weight_bits: WeightBits | None = None
    dequantize: bool | None = None
    unquantized_share: Part | None = None
    unquantized_experts_share: Part | None = None
    balanced_routing: bool | None = None
    """Unless given, true for dummy weights; real weights keep their router."""
    memory_share: Share | None = None
    """It is vLLM's gpu_memory_utilization, and 0.92 unless given."""
    chunked_prefill: bool = True
    """Whether prompts may be split over steps. If not, a fixed batch is prefilled in one step."""
    n: Count = 1
    """Sequences generated for each prompt; with `beam_search`, the beam's width."""
    beam_search: bool = False
    """For fixed batches only. It has a latency, and no token times."""
    detokenize: bool = False
    """Also turn the tokens into text, on the clock."""
    api_server: Literal[False] = False
    """Requests are given to the engine as tokens, so no API server's time is measured."""
    profile: bool = False
    """Save a trace of one more, untimed batch."""
    rate_search: RateSearch | None = Field(None, exclude_if=lambda search: search is None)
    """Set by `tune` alone."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Any other of vLLM's engine arguments."""

    @model_validator(mode="before")
    @classmethod
    def _read_args(cls, values: Any) -> Any:
        """Spells them as in Python, and gives the share of memory its own key, which the estimator reads."""
        if not isinstance(values, dict) or not isinstance(values.get("args"), dict):
            return values
        args = {str(name).replace("-", "_"): value for name, value in values["args"].items() if value is not None}
        share = args.pop("gpu_memory_utilization", given := values.get("memory_share"))
        if given not in (None, share):
            raise ValueError(
                f"engine.args.gpu_memory_utilization={share} contradicts engine.memory_share={given}. Give one."
            )
        return values | {"args": args, "memory_share": share}
