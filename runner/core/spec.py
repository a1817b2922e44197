"""One run, fully decided."""

import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from pydantic import Field, create_model

from runner.core.call_graph import Graph
from runner.core.examples import Examples, RecordedRequests
from runner.core.hardware import Hardware
from runner.core.knobs import Knob, divisors, knobs_of
from runner.core.model import Model
from runner.core.rate_search import HIGHEST_RATE, LOWEST_RATE
from runner.core.recompute import Modules, modules_to_try
from runner.core.record import Amount, Count, CountOrZero, Length, LengthOrZero, PluginConfig, Positive, Record, Seconds
from runner.core.software import Precision, Share, Software
from runner.core.spelling import SWITCHES, Spelled
from runner.core.stages import BALANCED, Stack, rank_layers
from runner.core.training import LoraTargets, Peft
from runner.core.workloads import WORKLOADS

Recompute = Literal["none", "selective", "full"]
Device = Literal["cpu", "cuda"]
ProfileStore = Annotated[str, Spelled(lambda text: text if SWITCHES.get(text.lower(), True) else "none")]
"""`false` and `off` are other words for `none`."""

MOST_MICRO_BATCH_TOKENS = 2**17
"""A search tries no larger micro-batch."""
FEWEST_RANK_TOKENS = 128
"""Past eight ranks, a search does not cut a sequence finer than this."""
RECOMPUTED_LAYERS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)
REPLICA_BATCHES = (*range(1, 8), *(step << octave for octave in range(1, 8) for step in (4, 5, 6, 7)), 1024)
if TYPE_CHECKING:
    WorkloadName = str
else:
    WorkloadName = Literal[tuple(WORKLOADS)]


def _degrees(s: Any, most: int) -> list[int]:
    return [degree for degree in divisors(s.gpus) if degree <= max(most, 1)]


def _context_ranks(s: Any) -> int:
    return int(max((s.seq_len or 0) // FEWEST_RANK_TOKENS, 8))


def _virtual_stages(s: Any) -> tuple[int, ...]:
    """Those that cut the fullest rank's layers evenly."""
    return divisors(math.ceil(s.arch.layers / s.pp)) if s.pp > 1 else (1,)


def _lighter_last_stages(s: Any) -> dict[int, int]:
    """By pp, where the layers divide, but the head costs so much that the last rank is better off with fewer."""
    stack = Stack.of(s)
    balanced = {pp: rank_layers(stack, pp, 1)[-1] for pp in divisors(stack.layers)[1:]}
    return {pp: layers for pp, layers in balanced.items() if layers * pp < stack.layers}


def _lightens_last_stage(s: Any) -> Any:
    return sum((s.pp == pp) & (s.last_stage_layers == layers) for pp, layers in _lighter_last_stages(s).items()) > 0


def _fast_groups(s: Any) -> tuple[int, ...]:
    """The ranks that the fast link joins."""
    return (0, s.hardware.domain) if s.hardware else (0,)


def _offloads(s: Any) -> bool:
    return bool(getattr(s.engine, "optimizer_offload", None))


def _zero_stages(s: Any) -> tuple[int, ...]:
    """With no backward pass there are only weights to shard. Engines offload only an optimizer that is sharded."""
    if not WORKLOADS[s.workload].has("backward"):
        return 0, 3
    return (1, 2, 3) if _offloads(s) else (0, 1, 2, 3)


def _zero_applies(s: Any) -> Any:
    """A lone replica shards nothing, but its stage still decides what offload takes off the GPU."""
    offloads_weights = bool(getattr(s.engine, "param_offload", None))
    return (s.gpus > s.tp * s.pp) | _offloads(s) | ((s.zero == 3) & offloads_weights)


def _micro_batches(s: Any) -> list[int]:
    return [
        size for size in divisors(s.global_batch) if size == 1 or size * (s.seq_len or 1) <= MOST_MICRO_BATCH_TOKENS
    ]


class RunSpec(Record):
    """Everything that a run depends on. `runner.resolve.spec` makes one from what the user gave."""

    arch: Model
    engine: PluginConfig
    launcher: PluginConfig = PluginConfig(name="local")
    hardware: Hardware | None = None
    """None where it could not be told."""
    workload: WorkloadName = "train"
    precision: Annotated[Precision, Knob("work", columns=("dtype",))] = "bf16"
    quantized: Annotated[Literal["linear", "experts"], Knob("work")] = "linear"
    """What a precision of under 16 bits applies to: all the layers' `linear` weights, or the routed `experts` alone."""
    peft: Annotated[Peft, Knob("work", "backward")] = "none"
    """`lora` freezes the model, a vision tower too, and trains adapters on the decoder's layers. `qlora` also keeps
    those layers' matrices in 4 bits."""
    lora_rank: Annotated[Annotated[Count, Field(le=4096)] | None, Knob("work", "backward", columns=("lora_r",))] = None
    """The adapters' rank; 16 unless given."""
    lora_targets: Annotated[LoraTargets | None, Knob("work", "backward")] = None
    """The matrices that have adapters: attention's inputs (`qkv`), those and its output (`attention`), or unless given
    `all` of the layers' but a router's."""
    train_embeddings: Annotated[bool, Knob("work", "backward")] = False
    """Under `peft`, the embedding and the head train in full."""
    freeze_vision: Annotated[bool, Knob("work", "backward")] = False
    """The vision tower does not train. Its projector still does, but for under `peft`."""
    device: Device | None = None
    """`cuda` also stands for ROCm, as it does in torch. None for an estimate."""

    tp: Annotated[
        Count,
        Knob(
            "degree",
            tries=lambda s: _degrees(s, s.arch.most_tp),
            stage="mesh",
            columns=("tensor_model_parallel_size", "tensor_parallel_size", "tensor_parallel_degree", "tp_size"),
        ),
    ] = 1
    """Tensor-parallel degree."""
    pp: Annotated[
        Count,
        Knob(
            "degree",
            tries=lambda s: _degrees(s, s.arch.layers),
            stage="mesh",
            columns=("pipeline_model_parallel_size", "pipeline_parallel_size", "pipeline_parallel_degree", "pp_size"),
        ),
    ] = 1
    """Pipeline stages."""
    vpp: Annotated[
        Count,
        Knob(
            "layout",
            "backward",
            tries=_virtual_stages,
            stage="mesh",
            columns=("virtual_pipeline_model_parallel_size", "vpp_size", "vp"),
        ),
    ] = 1
    """Virtual stages on each pipeline rank."""
    first_stage_layers: Annotated[
        CountOrZero | None,
        Knob(
            "layout",
            "passes",
            placed=False,
            blank=BALANCED,
            columns=("decoder_first_pipeline_num_layers", "num_layers_in_first_pipeline_stage"),
        ),
    ] = None
    """Layers on the first pipeline rank, in all its virtual stages together. The other ranks are balanced by cost."""
    last_stage_layers: Annotated[
        CountOrZero | None,
        Knob(
            "layout",
            "passes",
            tries=lambda s: (BALANCED, *sorted({*_lighter_last_stages(s).values()})),
            applies=_lightens_last_stage,
            placed=False,
            blank=BALANCED,
            columns=("decoder_last_pipeline_num_layers", "num_layers_in_last_pipeline_stage"),
        ),
    ] = None
    """The same for the last rank. With neither, layers that divide are shared evenly, and others by cost."""
    cp: Annotated[
        Count,
        Knob(
            "degree",
            "passes",
            tries=lambda s: _degrees(s, _context_ranks(s)),
            stage="mesh",
            columns=("context_parallel_size", "context_parallel_degree", "cp_size"),
        ),
    ] = 1
    """Ring context-parallel degree."""
    sp: Annotated[
        Count,
        Knob(
            "degree",
            "passes",
            tries=lambda s: _degrees(s, min(s.arch.most_tp, _context_ranks(s) // s.cp)),
            stage="mesh",
            columns=("ulysses_sequence_parallel_size", "ds_sequence_parallel_size", "sp_size"),
        ),
    ] = 1
    """Ulysses sequence-parallel degree."""
    ep: Annotated[
        Count,
        Knob(
            "layout",
            tries=lambda s: divisors(math.gcd(s.arch.experts or 1, s.gpus)),
            stage="crossed",
            columns=("expert_model_parallel_size", "expert_parallel_size", "expert_parallel_degree", "ep_size"),
        ),
    ] = 1
    """Expert-parallel degree."""
    expert_tp: Annotated[
        Count | None,
        Knob(
            "layout",
            "passes",
            tries=lambda s: (0, 1, 2, 4, 8) if s.arch.experts else (0,),
            applies=lambda s: (s.tp > 1) | (s.expert_tp > 1),
            placed=False,
            blank=0,
            columns=("expert_tensor_parallel_size", "etp"),
        ),
    ] = None
    """Ranks that split each routed expert. Unless given, `tp` at ep=1, and otherwise 1 or the framework's choice."""
    dp: Annotated[
        Count, Knob("degree", stage="mesh", columns=("data_parallel_size", "data_parallel_degree", "dp_size"))
    ] = 1
    """Data-parallel degree."""
    gpus: Count = 1
    """Ranks in all: tp * pp * cp * sp * dp."""
    zero: Annotated[
        int,
        Field(strict=True, ge=0, le=3),
        Knob("layout", "passes", tries=_zero_stages, stage="crossed", applies=_zero_applies, columns=("zero_stage",)),
    ] = 0
    """ZeRO stage."""
    shard_group: Annotated[
        Count | None,
        Knob(
            "layout",
            "passes",
            tries=_fast_groups,
            applies=lambda s: (s.zero > 1) & (s.dp * s.cp * s.sp > s.shard_group),
            placed=False,
            blank=0,
            columns=("data_parallel_shard_degree", "mics_shard_size"),
        ),
    ] = None
    """ZeRO shards within groups of this many of the dp * cp * sp ranks, and copies between them. Unless given, all."""
    sequence_parallel: Annotated[
        bool, Knob("layout", "passes", tries=lambda _: (True, False), stage="crossed", applies=lambda s: s.tp > 1)
    ] = False
    """Megatron's sequence parallelism, inside a tensor-parallel group."""
    recompute: Annotated[
        Recompute,
        Knob(
            "layout",
            "backward",
            tries=lambda _: get_args(Recompute),
            stage="crossed",
            columns=("recompute_granularity",),
        ),
    ] = "none"
    """What the backward pass computes again: `full` is whole layers, and `selective` is `recompute_modules`."""
    recompute_layers: Annotated[
        Count | None,
        Knob(
            "layout",
            "backward",
            tries=lambda s: (0, *(count for count in RECOMPUTED_LAYERS if count < s.arch.layers)),
            applies=lambda s: (s.recompute == "full") & (s.recompute_layers * s.pp * s.vpp < s.arch.layers),
            placed=False,
            blank=0,
        ),
    ] = None
    """With recompute=full, only the first so many layers of each virtual stage are recomputed. Unless given, all."""
    recompute_modules: Annotated[
        Modules | None,
        Knob(
            "layout",
            "backward",
            tries=lambda s: ("", *dict.fromkeys(modules_to_try(s.arch))),
            applies=lambda s: s.recompute == "selective",
            placed=False,
            blank="",
        ),
    ] = None
    """What recompute=selective covers, as a list or as mlp+moe_act; unless given, `core_attn`. The others are
    `layernorm`, `mla_up_proj`, `mlp` (a dense one), `moe` (all of it), `moe_act`, `shared_experts`, and
    `alternate_gemms`, which is torchtitan's policy."""

    micro_batch: Annotated[
        Count | None,
        Knob(
            "layout",
            "passes",
            tries=_micro_batches,
            columns=("micro_batch_size", "mbs", "per_device_train_batch_size", "train_micro_batch_size_per_gpu"),
        ),
    ] = None
    """Sequences in one forward pass of a data-parallel rank."""
    global_batch: Annotated[
        Count | None, Knob("work", "passes", columns=("global_batch_size", "gbs", "train_batch_size"))
    ] = None
    """Sequences in one step."""
    seq_len: Annotated[Length | None, Knob("work", "sequences", columns=("seq_length", "sequence_length"))] = None
    """Tokens in a sequence, text and visual together."""
    visual_tokens: Annotated[LengthOrZero | None, Knob("work", "sequences")] = None
    """How many of a sequence's tokens come from images."""
    images: Annotated[Count | None, Knob("work", "sequences")] = None
    """Images in a sequence, which share its visual tokens."""
    dataset: Annotated[str | None, Knob("work", "examples")] = None
    """A JSONL, CSV or Parquet file of lengths, text or chats. The examples have its lengths, cut to `seq_len`. A served
    load has its prompts' and answers' lengths, and any times of arrival."""
    packing: Annotated[bool, Knob("work", "sequences")] = False
    """Packs the dataset's examples into sequences of `seq_len`. If not, a micro-batch is padded to its longest."""
    dataset_column: str | None = None
    """The dataset's column of lengths, text or messages, or two as question+answer. Unless given, a usual name."""
    tokenizer: str | None = None
    """The folder or hub id whose tokenizer and chat template count the dataset's text. Unless given, the model's."""
    dataset_digest: str | None = None
    """Of the dataset's lengths, as a result records it. If given, a file that has other lengths is refused."""
    price_per_gpu_hour: Annotated[Positive, Field(le=1e12)] | None = None
    """In any currency, for the cost of an epoch."""
    examples: Examples | None = Field(None, exclude_if=lambda examples: examples is None)
    """Resolved, and never given: the dataset's lengths, frozen so that a run needs no file."""
    recorded: RecordedRequests | None = Field(None, exclude_if=lambda recorded: recorded is None)
    """The same for a served load."""

    batch: Annotated[
        Count | None, Knob("work", "batch", tries=lambda _: REPLICA_BATCHES, stage="crossed", columns=("batch_size",))
    ] = None
    """Requests generated at once."""
    input_len: Annotated[Length | None, Knob("work", "decoding", columns=("input_length", "prompt_len", "isl"))] = None
    """Tokens in a prompt."""
    output_len: Annotated[Length | None, Knob("work", "decoding", columns=("output_length", "osl"))] = None
    """Tokens generated for a request."""
    max_ttft_s: Annotated[Seconds | None, Knob("limit", "latency")] = None
    """The longest acceptable wait for a request's first token."""
    max_tpot_s: Annotated[Seconds | None, Knob("limit", "latency")] = None
    """The longest acceptable time for each later token."""
    percentile: Annotated[Annotated[Positive, Field(ge=1, le=99.9)] | None, Knob("limit", "load")] = None
    """The percentage of a served load's requests that must keep both limits; 95 unless given."""
    rate: Annotated[
        Annotated[Positive, Field(ge=LOWEST_RATE, le=HIGHEST_RATE)] | None,
        Knob("work", "load", columns=("request_rate", "qps")),
    ] = None
    """Requests that arrive in a second, on average."""
    arrivals: Annotated[Literal["poisson", "even", "recorded"] | None, Knob("work", "load")] = None
    """At a `rate`, the gaps between requests are random (`poisson`, the default) or `even`. Those `recorded` in a
    `dataset` are its default, and are stretched to any `rate` that is given."""
    concurrency: Annotated[Count | None, Knob("work", "load", columns=("max_concurrency",))] = None
    """The most requests in flight. With no `rate`, each answer brings the next request at once."""
    requests: Annotated[
        Annotated[Amount, Field(le=1_000_000)] | None, Knob("work", "load", columns=("num_prompts",))
    ] = None
    """Requests in a served load."""
    length_spread: Annotated[Annotated[float, Field(strict=True, ge=0, lt=1)] | None, Knob("work", "load")] = None
    """Served lengths are spread evenly, up to this share either side of `input_len` and `output_len`."""
    prefix_len: Annotated[LengthOrZero | None, Knob("work", "load", columns=("random_prefix_len",))] = None
    """The first tokens of `input_len` that all prompts share, and that the server caches once."""
    max_seqs: Annotated[
        Count | None,
        Knob("layout", "scheduler", placed=False, blank=0, columns=("max_num_seqs", "max_running_requests")),
    ] = None
    """The most requests in one step of a replica. Unless given, the server's own default for the GPU."""
    max_batched_tokens: Annotated[
        Length | None,
        Knob("layout", "scheduler", placed=False, blank=0, columns=("max_num_batched_tokens", "chunked_prefill_size")),
    ] = None
    """The most tokens in such a step; longer prompts are cut into chunks. Unless given, the server's own default."""

    algorithm: Annotated[Graph | None, Knob("work", "graph")] = None
    """RLHF: ppo (the default), grpo, dpo, or a YAML file with a graph of calls. `global_batch` counts prompts."""
    roles: Annotated[dict[str, Model] | None, Knob("work", "graph")] = None
    """RLHF: the models that are not the actor's, such as roles.critic=llama3-8b. `none` drops a role's calls."""
    placement: Annotated[dict[str, "CallPlacement"] | None, Knob("layout", "graph")] = None
    """RLHF: a call's own mesh and layout, such as placement.actor_generate.tp=2."""
    samples: Annotated[Count | None, Knob("work", "graph")] = None
    """RLHF: answers to each prompt."""
    mini_batches: Annotated[Count | None, Knob("work", "graph")] = None
    """RLHF: optimizer steps in one epoch over an iteration's samples."""
    epochs: Annotated[Count | None, Knob("work", "graph")] = None
    """RLHF: training passes over an iteration's samples."""
    output_spread: Annotated[Annotated[float, Field(strict=True, ge=0, le=3)] | None, Knob("work", "graph")] = None
    """RLHF: the standard deviation of the logarithm of an answer's length, whose mean is `output_len`."""
    group_correlation: Annotated[Annotated[float, Field(strict=True, ge=0, le=1)] | None, Knob("work", "graph")] = None
    """RLHF: the correlation of the lengths of a prompt's answers, where the trainer sends them all to one replica."""
    max_output_len: Annotated[Length | None, Knob("work", "graph")] = None
    """RLHF: the length at which an answer is cut off; twice `output_len` unless given."""
    asynchronous: Annotated[bool | None, Knob("work", "graph")] = None
    """RLHF: generate the next samples during training, with weights one step old. This changes the algorithm."""

    iters: Annotated[Amount, Field(le=1_000_000)] | None = None
    """Timed steps. Unless given, timing stops when the interval is tight or `budget_s` is spent."""
    warmup: CountOrZero = 3
    """Untimed steps that come first."""
    budget_s: Seconds = 60.0
    """Timed seconds after which a run with no `iters` stops; 10 on a CPU."""
    time_limit_s: Seconds = 1800.0
    """A run that takes longer, start-up included, ends as `timeout`. Unless given, it follows from the run's
    predicted duration."""
    seed: CountOrZero = 0
    """Decides the weights and the data."""
    env: dict[str, str] = Field(default_factory=dict)
    """Variables for the workers."""
    calibration: str | None = None
    """A file of constants for the estimator, in place of the shipped ones."""
    profile: ProfileStore | None = None
    """A store of timings for the estimator in place of the user's own, or `none`. Resolved: those that it uses."""


KNOBS = {knob.key: knob for knob in (*knobs_of(RunSpec), *knobs_of(Software, "engine."))}
LAYOUT_KNOBS = tuple(
    knob
    for knob in KNOBS.values()
    if (knob.role in ("degree", "layout") and knob.needs != "graph") or (knob.role == "software" and knob.tries)
)
"""All that a search may choose: the layout keys, and the switches of the software that it tries."""
SEARCHED_KNOBS = tuple(knob for knob in KNOBS.values() if knob.tries or knob.key == "dp")
"""With the requests in flight, and without a layout key that declares nothing to try."""
IN_FLIGHT_KEYS = ("batch", "concurrency")
DEGREES = tuple(key for key, knob in KNOBS.items() if knob.role == "degree")
"""Their product is `gpus`."""
LAYOUT_KEYS = tuple(knob.key for knob in LAYOUT_KNOBS if knob.role != "software")
PLACED_KNOBS = tuple(knob for knob in LAYOUT_KNOBS if knob.placed)
PLACED_KEYS = tuple(key for key in LAYOUT_KEYS if KNOBS[key].placed)
"""With PLACED_KNOBS, those of the above that each call of an RLHF iteration has for itself."""
PLAIN_LAYOUT = {key: KNOBS[key].off for key in LAYOUT_KEYS if KNOBS[key].off is not None}
"""Each layout key where it is off. `micro_batch` has no such value: it follows from the work."""
WORK_KEYS = tuple(key for key, knob in KNOBS.items() if knob.role == "work")
DATASET_KEYS = ("dataset_column", "tokenizer", "dataset_digest", "price_per_gpu_hour")
"""Those that are no knobs, and mean something only beside `dataset`."""
LIMIT_KEYS = {key.removeprefix("max_"): key for key in KNOBS if KNOBS[key].role == "limit" and key.startswith("max_")}
"""By the metric that each bounds."""
SCHEDULER_KEYS, LOAD_KEYS, RLHF_KEYS = (
    tuple(key for key, knob in KNOBS.items() if knob.needs in traits and knob.role != "software")
    for traits in (("scheduler",), ("load", "scheduler"), ("graph",))
)
WORKLOAD_KEYS = {
    name: tuple(key for key, knob in KNOBS.items() if knob.needs and knob.role != "software" and knob.serves(name))
    for name in WORKLOADS
}
"""The top-level keys that mean something to some workloads only."""


def stated(layout: Mapping[str, Any]) -> dict[str, Any]:
    """A row of arrays of layouts, by its dotted keys, as a spec takes it: without the knobs that it leaves blank."""
    values = {key: KNOBS[key].stated(value) if key in KNOBS else value for key, value in layout.items()}
    return {key: value for key, value in values.items() if value is not None}


@functools.cache
def foreign_keys(workload: str) -> frozenset[str]:
    """The knobs that mean nothing to this workload."""
    return frozenset(key for key, knob in KNOBS.items() if not knob.serves(workload))


@functools.cache
def in_flight_key(workload: str) -> str | None:
    """The key that counts the requests in flight. None where there are no requests."""
    return next((key for key in IN_FLIGHT_KEYS if KNOBS[key].serves(workload)), None)


class _OwnPlacement(Record):
    first_gpu: CountOrZero | None = None
    gpus: Count | None = None
    """With `first_gpu`, the call's mesh: a run of GPUs, numbered node by node."""
    memory_share: Share | None = None
    """Generation: the share of a GPU for its weights and KV cache, as vLLM's gpu_memory_utilization."""
    offload: bool | None = None
    """A role's last call: the model waits in host memory between its calls."""

    def given(self) -> dict[str, object]:
        return self.model_dump(exclude_none=True)


def _optional(knob: Knob) -> Any:
    """The knob's field again, null unless it is given."""
    record: Any = Software if knob.role == "software" else RunSpec
    for name in knob.key.removeprefix("engine.").split("."):
        field = record.model_fields[name]
        record = field.annotation
    notes = [note for note in field.metadata if not isinstance(note, Knob)]
    return (Annotated[record, *notes] if notes else record) | None, None


if TYPE_CHECKING:
    CallPlacement = _OwnPlacement
else:
    CallPlacement = create_model(
        "CallPlacement",
        __base__=_OwnPlacement,
        __module__=__name__,
        __doc__="The keys under `placement.CALL.`. A knob means what it does for a run; `dp` follows from `gpus`.",
        **{knob.name: _optional(knob) for knob in PLACED_KNOBS if knob.key != "dp"},
    )
