"""What a training or serving framework fuses, overlaps and keeps. Each framework is an entry in a TOML file."""

import json
import math
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

from runner.core.errors import suggest
from runner.estimate.framework_entries import UNKNOWN, FrameworkEntry, all_entries, entry_for, lineage


@dataclass(frozen=True)
class Framework:
    """The defaults are those of a competent framework of today, and stand for one that we have never seen."""

    known: bool = True
    state_known: str = "open"
    """How well its bytes for each parameter are known: `traced`, where the formulas are held to a trace of it;
    `fixed` by its source; `open` to options that a run does not state; or `unknown`."""
    layers_known: str = "open"
    """The same of what its layers and its loss keep; or `at_least`, where that is fixed and more may stay cached."""
    builds_on_host: bool = False
    """Whether the weights are made or loaded on the host, before they go to the device."""

    transformers_modules: bool = False
    """Whether its layers are those of transformers."""
    flash_attention: bool = True
    attention_kernel: str = "fa3_or_cudnn"
    """`fa1` (FlashAttention 1 and its Triton port), `fa2`, or `fa3_or_cudnn`, which are written for the chip."""
    expands_kv: bool = False
    """Whether keys and values are copied for each query head before fused attention, and kept so."""
    eager_ring: bool = False
    """Whether its ring is eager code that merges outputs and sends gradients in fp32, as ring-flash-attention's and
    torch's own are."""
    fused_softmax: bool = True
    """Whether plain attention masks its scores inside the softmax's kernel, or in a pass of its own."""
    fused_norm: bool = True
    """Whether an RMS norm is one kernel. A layer norm always is."""
    norms_in_gemms: bool = False
    """Whether a norm is part of the GEMM that follows it, as Transformer Engine's LayerNormLinear. It is then no module
    that selective recompute could cover."""
    fused_activation: bool = True
    fused_rope: bool = True
    fused_residual: bool = True
    """Whether a bias, dropout and the residual sum are one kernel, as in Megatron's fused_bias_dropout.py."""
    grouped_experts: bool = True
    """Whether a rank's experts are one grouped GEMM, or run one after another, as in Megatron's SequentialMLP."""
    fused_permutation: bool = True
    """Whether experts' outputs are summed as they are read, or by a scatter_add, as in Megatron's `unpermute`."""
    fused_accumulation: bool = True
    """Whether the GEMM that gives a weight's gradient also adds it to the sum over micro-batches."""
    fused_cast: bool = False
    """Whether a server's norms and activations write their output narrow, so that a dense GEMM needs no cast."""
    dropout: bool = False
    """Whether models of GPT's kind, which have a plain MLP and no RoPE, train with dropout."""
    dispatches: float = 1.0
    """Work of the host for each operator, where 1 is that of PyTorch modules with custom autograd functions."""
    compile: bool = False
    """Whether its facts are those of layers under torch.compile."""
    layer_graphs: bool = False
    """Whether a layer's passes are replayed from CUDA graphs, but for the blocks whose shapes vary."""
    recompute_stops_early: bool = False
    """Whether full recompute leaves out the last GEMM, whose output nothing needs, as PyTorch's own does."""
    tiled_mlp: bool = False
    joins_projections: bool = False
    """Whether the queries, keys and values come from one GEMM, and a gated MLP's two inputs too, with one adapter."""
    shards_scales: bool = False
    """Whether ZeRO 3 shards the scales of 4-bit weights too. bitsandbytes keeps them outside the parameter."""
    adapters_copy_inputs: bool = False
    """Whether each LoRA adapter keeps a cast copy of its input, as peft's do while their weights are in fp32."""
    loss_traffic_bytes: float = 52
    """Read and written for each logit, forward and backward."""
    loss_peak_bytes: float = 6
    """Alive at once for each logit."""
    loss_tile: float = 0
    """Tokens whose logits exist at once; 0 for all of a micro-batch's."""
    tiles_keep_logits: bool = False
    """Whether only the widening is tiled, so that all the 16-bit logits still exist at once."""

    gradient_bytes: float = 4
    """Kept for each parameter."""
    reduce_bytes: float = 4
    """Sent for each parameter's gradient."""
    sharded_gradient_bytes: float = 0
    """If not 0, it takes the place of both from ZeRO 2 on, and the optimizer's step widens the gradients."""
    optimizer: str = "adam"
    step_bytes: float = 0
    """Made during the optimizer's step, for each parameter that the rank updates."""
    foreach_step: bool = False
    """Whether Adam is torch's foreach one, which makes a copy of a moment, and not its fused one."""
    optimizer_traffic_bytes: float = 50
    """For each parameter updated: Adam's 28, and the passes for the norm, clipping, casting and zeroing."""
    reducer: str = "in_place"
    """Whose code reduces the gradients: `deepspeed`'s, `megatron`'s, `torch`'s, or any that does so `in_place`."""
    defers_reduction: bool = False
    """Whether FSDP keeps whole gradients until a step's last micro-batch, as it does under `no_sync`."""
    holds_frozen_inputs: bool = False
    """Whether FSDP's hook on a frozen, recomputed layer keeps its input and that one's gradient until the pass ends."""
    bucket_values: float = 0
    """In the buffers of fixed size for reducing gradients and gathering weights."""
    frees_outputs: bool = False
    """Whether a stage drops what it has sent to the next, as under Megatron's deallocate_pipeline_outputs."""
    global_buffer: bool = False
    """Whether gathered inputs and plain attention's scores have buffers that last: Megatron's GlobalMemoryBuffer."""
    kernel_libraries: bool = True
    """Whether it has others than torch's, which take workspace of their own."""
    fp8_recipe: str = "delayed"
    fp8_params: bool = False
    """Whether fp8 training keeps no 16-bit copy of a block's weights."""
    fsdp: bool = False
    """Only the master weights last between uses, and ZeRO 2 gathers them for each micro-batch."""
    optimizer_offload: bool = False
    param_offload: bool = False
    activation_offload: bool = False
    offloads_by_tensor: bool = False
    """Whether each offloaded tensor comes back when it is needed, and not with its whole layer."""
    tp_overlap: bool = False
    """Whether sequence-parallel collectives overlap their own GEMM, in chunks."""
    tp_backward_overlap: bool = True
    """Whether an input's gradient is reduced while the weight's is computed."""
    dp_overlap: bool = True
    pp_overlap: bool = True
    """Whether an interleaved pipeline sends while it computes."""
    sums_whole_gradients: bool = False
    """Whether ZeRO 1 and 2 all-reduce the gradients and then drop what is not theirs, as DeepSpeed's do."""
    reduce_bucket_values: float = 4e7
    """Gradients that are reduced at once, but at least a million for each rank, as in Megatron's `bucket_size`."""
    dispatcher: str = "alltoall"
    """With `deepep`, a token crosses the network once for each node that holds its experts."""
    even_routing: bool = False
    """Whether each expert gets exactly its share of the tokens, as in a trace."""
    splits_experts_from: float = math.inf
    """The width from which tensor parallelism splits each expert even where ep > 1."""

    timed_as: str = ""
    """The server whose kernel timings are its own. With none, those of all servers together stand in."""
    eager: bool = False
    """Whether each kernel of a decoding step is launched from the host, with no captured graph."""
    graph_requests: float = 512
    """The most requests for which a decoding step has a graph."""
    piecewise_tokens: float = 0
    """The most tokens for which a step with prompts replays graphs of all that lies between two attentions."""
    scheduler: str = "overlapped"
    """Between two steps the device waits for `python`, which builds the batch anew and detokenises; for Python that
    updates a `persistent` batch; or for `native` code. An `overlapped` one is persistent, and works during the step."""
    api_server: bool = True
    """Whether a request passes through a process that reads HTTP and tokenises it."""
    chunks_prompts: bool = True
    """Whether a prompt that a step has no room for is cut, or waits whole."""
    prompts_first: bool = False
    """Whether a step that has any prompt holds no decoding request."""
    admission: str = "prompt"
    """A request is let in when the KV cache has room for its `prompt`; for that, its output and a `share` of the
    others' outputs; or for the `whole` of every request, so that none is ever preempted."""
    caches_prefixes: bool = True
    """Whether blocks that were computed before are used again."""
    dependent_launches: bool = False
    """Whether, from Hopper on, a kernel starts while the one before it ends: CUDA's programmatic dependent launch."""
    shared_experts_beside: bool = False
    """Whether a replayed step runs the shared experts on a stream of their own, beside the routed ones."""
    mxfp4_kernels: bool = True
    """Whether a chip with no fp4 has kernels for MXFP4 experts, or runs them as it runs int4 ones."""
    fused_all_reduce: bool = False
    """Whether a small all-reduce also does the residual sum and the norm that follow it."""
    dp_attention: bool = False
    """Whether all replicas share one copy of the experts, whatever `ep` is."""
    all_to_all: bool = False
    """Whether replicas that share experts send each token to its own, or gather all, as vLLM does by default."""
    custom_all_reduce: bool = True
    """Whether small all-reduces inside a node are one kernel over shared buffers."""
    grouped_decode: bool = True
    """Whether decoding reads a KV head once for all its query heads, and splits long contexts over the chip."""
    prefill_tokens: float = 8192
    """The most tokens of different prompts in one forward pass."""
    memory_share: float = 0.9
    """The share that `cache_sizing` speaks of; 0 for SGLang's own rule."""
    max_seqs: float = 256
    usual_limits: str = "fixed"
    """Whether `max_seqs` and `prefill_tokens` are `fixed`, or follow the GPU as in `vllm` or in `sglang`."""
    cache_sizing: str = "share"
    """The KV cache gets what the weights and a profiling run leave of a `share` of the device; what the weights leave
    of a `static` share; a share of what is `free` after a profiling run; or it grows `as_needed`."""
    block_tokens: float = 16
    """In a block of the KV cache."""
    sampler_bytes: float = 8
    """For each logit, at the sampler's peak: logits and probabilities, in fp32."""
    penalty_bytes: float = 0
    """Kept for each logit of each sequence, to count its tokens."""
    keeps_workspace: bool = False
    """Whether the experts' workspace lasts from step to step."""
    profiles_graphs: bool = False
    """Whether its CUDA graphs come out of its share."""


FACTS = {field.name: field.type for field in fields(Framework) if field.name != "known"}
"""What an entry may state, with its type."""
COMPILED = dict.fromkeys(("fused_norm", "fused_activation", "fused_rope", "fused_residual"), True) | {"dispatches": 0.4}
UNCOMPILED = dict.fromkeys(("fused_activation", "fused_rope", "fused_residual"), False) | {"dispatches": 0.6}
"""With COMPILED, the facts that `engine.compile` changes. Without it, layers are torch's eager modules."""
FUSED_KERNELS = ("fused_norm", "fused_activation", "fused_rope")
"""Those that `engine.fused_kernels` sets."""
_NOT_FACTS = ("names", "like", "when", "before", "rules", "lacks", "untried")


@cache
def framework_for(
    framework: str | None,
    year: int | None,
    precision: str,
    vendor: str,
    *,
    transformer_engine: bool = True,
    fused_kernels: bool = False,
) -> Framework:
    """A framework as it was in a year (today's, unless given). One that is not listed gets the defaults."""
    conditions = {"precision": precision, "vendor": vendor, "transformer_engine": transformer_engine}
    conditions["fused_kernels"] = fused_kernels
    facts: dict[str, Any] = {}
    for entry in lineage(entry_for(framework)):
        for case in (entry.keys, *entry.keys.get("when", ())):
            stated = {key: value for key, value in case.items() if key not in (*conditions, *_NOT_FACTS)}
            _check(entry, stated)
            in_time = (year or 9999) < case.get("before", 10_000)
            if in_time and all(case.get(key, value) == value for key, value in conditions.items()):
                facts |= stated
    return Framework(known=is_listed(framework), **facts)


def frameworks() -> list[str]:
    return [name for name in all_entries() if name != UNKNOWN]


def is_listed(framework: str | None) -> bool:
    return entry_for(framework).name != UNKNOWN


def _check(entry: FrameworkEntry, facts: dict[str, Any]) -> None:
    for key, value in facts.items():
        if key not in FACTS:
            raise entry.fault(f"has {key}, which is no fact of a framework. {suggest(key, FACTS)}")
        if type(value) is not FACTS[key] and not (FACTS[key] is float and type(value) in (int, bool)):
            raise entry.fault(f"has {key} = {value!r}. Give a value like {json.dumps(getattr(Framework, key))}.")
