"""The software that runs a job. Each switch has one name and one meaning in every engine that has it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from runner.core.knobs import UNSET, Knob
from runner.core.record import Count, Length, LengthOrZero, Record
from runner.core.workloads import Trait

Precision = Literal["fp32", "fp16", "bf16", "fp8", "fp4", "int8", "int4"]
FULL_PRECISIONS = ("fp32", "fp16", "bf16")
"""Those that activations have too. The others apply to the layers' matrix products."""
Share = Annotated[float, Field(strict=True, gt=0, le=1)]
Part = Annotated[float, Field(strict=True, ge=0, le=1)]
WeightBits = Annotated[float, Field(strict=True, ge=4, lt=16)]
Optimizer = Literal["adam", "adam_bf16", "adam_8bit", "muon"]
Dispatcher = Literal["alltoall", "deepep"]
Fp8Recipe = Literal["delayed", "tensorwise", "blockwise", "mxfp8"]


def _tried_on(needs: Trait, applies: Callable[[Any], Any], *columns: str, saves_memory: bool = False) -> Knob:
    """A switch for GPUs that a search leaves to the framework, or turns on."""
    return Knob(
        "software",
        needs,
        tries=lambda _: (UNSET, True),
        applies=lambda s: applies(s) & (s.device != "cpu"),
        saves_memory=saves_memory,
        columns=columns,
        placed=False,
        blank=UNSET,
    )


_saver = partial(_tried_on, "backward", saves_memory=True)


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


class ServerArgs(Record):
    """Those of vLLM's engine arguments that decide a server's capacity."""

    max_num_seqs: Count | None = None
    """The most requests in a step."""
    max_num_batched_tokens: Length | None = None
    """The most tokens in a step, and so in the profiling run."""
    max_model_len: Length | None = None
    """The longest request. The server does not start unless its cache has room for one."""
    kv_cache_memory_bytes: Annotated[int, Field(strict=True, ge=1, le=2**60)] | None = None
    """The KV cache of each GPU, in place of what `memory_share` leaves."""
    num_gpu_blocks_override: Annotated[int, Field(strict=True, ge=1, le=2**40)] | None = None
    """The same in blocks."""
    block_size: Count | None = None
    """Tokens in a block of the KV cache."""
    language_model_only: bool | None = None
    """A vision tower is neither loaded nor profiled."""
    enable_prefix_caching: Annotated[bool | None, Knob("software", "load")] = None
    """Whether blocks that were computed before are used again."""


class Software(Record):
    """The switches under `engine.`. Null is the framework's choice. An engine takes one by an option of its name."""

    framework: str | None = None
    """The framework to predict for. By default the engine's own, or else megatron-core; autosp for peft=qlora, and vllm
    for generation."""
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
    tp_overlap: Annotated[
        bool | None,
        _tried_on(
            "passes", lambda s: s.sequence_parallel & (s.tp > 1) & (s.tp <= s.hardware.domain), "tp_comm_overlap"
        ),
    ] = None
    """Whether sequence-parallel collectives overlap their own product."""
    dispatcher: Annotated[
        Dispatcher | None,
        Knob(
            "software",
            "passes",
            tries=lambda s: ("", "deepep") if s.arch.experts else ("",),
            applies=lambda s: (s.ep > 1) & (s.device != "cpu"),
            columns=("moe_token_dispatcher_type",),
            placed=False,
            blank="",
        ),
    ] = None
    """How tokens reach their experts. `alltoall` sends a copy for each expert, and `deepep` one for each node."""
    ends_as_layers: Annotated[bool | None, Knob("software", "passes")] = None
    """The embedding and the loss each take a layer's place in the pipeline."""
    compile: Annotated[bool | None, Knob("software", "passes", columns=("torch_compile",))] = None
    """Whether each layer goes through torch.compile, which fuses its pointwise operators."""
    fused_kernels: Annotated[bool | None, Knob("software", "passes", columns=("use_liger_kernel",))] = None
    """Whether the norms, RoPE and the MLP's activation are each one kernel, like Liger's. The loss has `loss_tile`."""
    tiled_mlp: Annotated[bool | None, _saver(lambda _: True)] = None
    """Whether a dense MLP runs in tiles of `hidden` tokens, each of which is computed again in the backward pass."""
    optimizer: Annotated[Optimizer | None, Knob("software", "backward")] = None
    """`adam` has fp32 moments and master weights, and `adam_bf16` 16-bit moments and no master. `adam_8bit` has 8-bit
    moments and a master. `muon` has a master and one moment for the layers' matrices, and is `adam` for the rest."""
    fp8_recipe: Annotated[Fp8Recipe | None, Knob("software")] = None
    """How precision=fp8 scales: a tensor by its earlier values (`delayed`) or by its own (`tensorwise`), or blocks of
    128 values (`blockwise`) or of 32 (`mxfp8`, on Blackwell)."""
    fp8_params: Annotated[
        bool | None,
        _tried_on("backward", lambda s: (s.zero > 0) & (s.precision == "fp8"), "fp8_param_gather", "fp8_param"),
    ] = None
    """Whether precision=fp8 keeps and gathers the layers' weights in fp8, with no 16-bit copy."""
    bf16_gradients: Annotated[bool | None, Knob("software", "backward", columns=("grad_reduce_in_bf16",))] = None
    """Whether Megatron sums and reduces gradients in bf16, as NVIDIA's recipes do, and not in fp32."""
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
    param_offload: Annotated[bool | None, _saver(lambda s: s.zero == 3, "offload_param")] = None
    """Whether a rank's shard of the weights waits on the host. It needs zero=3."""
    activation_offload: Annotated[bool | None, _saver(lambda _: True, "activation_offloading")] = None
    """Whether what the layers keep for the backward pass, after any recompute, waits on the host."""
    loss_tile: Annotated[LengthOrZero | None, Knob("software", "passes")] = None
    """Tokens whose logits exist at once; 0 for all of a micro-batch's."""
    kv_precision: Annotated[Precision | None, Knob("software", "decoding", columns=("kv_cache_dtype",))] = None
    """Of the KV cache; that of the activations unless given."""
    weight_only: Annotated[bool | None, Knob("software", "latency")] = None
    """Whether inputs keep 16 bits though the chip could multiply narrow ones, as in W8A16. With int4 they always do."""
    weight_bits: Annotated[WeightBits | None, Knob("software", "latency")] = None
    """Of a quantised weight, with its share of the scales and zero points: 4.25 for MXFP4. Unless given, NVFP4's 4.5
    for fp4, and 4.16 for int4, which is AWQ in groups of 128."""
    dequantize: Annotated[bool | None, Knob("software", "latency")] = None
    """Whether a kernel of its own widens each matrix before its GEMM, as in bitsandbytes."""
    unquantized_share: Annotated[Part | None, Knob("software", "latency")] = None
    """Of the layers' linear weights but for routed experts, those that keep 16 bits. Under quantized=experts all do."""
    unquantized_experts_share: Annotated[Part | None, Knob("software", "latency")] = None
    """The same of the routed experts."""
    args: Annotated[ServerArgs, Knob("software", "latency")] = ServerArgs()
    """vLLM's arguments for its capacity, such as `engine.args.kv_cache_memory_bytes`."""
    eager: Annotated[bool | None, Knob("software", columns=("enforce_eager",))] = None
    """Whether kernels are launched one by one. False replays CUDA graphs: of a decoding step, or of a layer's pass."""
    memory_share: Annotated[Share | None, Knob("software", "decoding", columns=("gpu_memory_utilization",))] = None
    """The share of a GPU that a server takes for its weights, activations and KV cache."""
    dp_attention: Annotated[
        bool | None, Knob("software", "decoding", columns=("enable_dp_attention", "enable_attention_dp"))
    ] = None
    """Whether all `dp` replicas of a server share one copy of the experts, each of which is split over the ranks that
    `ep` leaves. Otherwise only those replicas share them that `ep` spans."""
    all_to_all: Annotated[bool | None, Knob("software", "decoding")] = None
    """Whether replicas that share whole experts send each token to its own, as DeepEP does, or gather all tokens."""
    api_server: Annotated[bool | None, Knob("software", "load")] = None
    """Whether requests come as text over HTTP, as they do unless given, or as tokens from the server's own process."""
    balanced_routing: Annotated[bool | None, Knob("software")] = None
    """Whether tokens go about evenly to the experts. Only then is there a prediction."""


FUSIONS = tuple(Fusions.model_fields)
SERVER_ARGS = tuple(ServerArgs.model_fields)
WEIGHT_FORMAT = ("weight_only", "weight_bits", "dequantize", "unquantized_share", "unquantized_experts_share")
"""The switches that say how a server's quantised weights are kept. A checkpoint gives them their defaults."""
KERNELS_OFF = "kernels_off"
"""The key under `engine.` in which an engine names the switches and fusions that its run goes without."""
ROUTER = "router"
"""Among those of a trace, whose experts get exactly equal shares of the tokens."""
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


def switch(s: Any, name: str) -> Any:
    """Of a spec's engine; None where it has no such option. A record is slow to say so through getattr."""
    extra = getattr(s.engine, "__pydantic_extra__", None)
    return getattr(s.engine, name, None) if extra is None else extra.get(name)


def lacks_transformer_engine(engine: Mapping[str, Any]) -> bool:
    return engine.get("transformer_engine") is False or "transformer_engine" in (engine.get(KERNELS_OFF) or ())
