"""One run, fully decided."""

import functools
import math
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from pydantic import Field

from runner.core.hardware import Hardware
from runner.core.knobs import Knob, divisors, knobs_of
from runner.core.model import Model
from runner.core.record import Amount, Count, CountOrZero, Length, LengthOrZero, PluginConfig, Positive, Record, Seconds
from runner.core.rlhf import CallPlacement, Graph
from runner.core.software import Precision, Software
from runner.core.spelling import SWITCHES, Spelled
from runner.core.workloads import WORKLOADS

Recompute = Literal["none", "selective", "full"]
Device = Literal["cpu", "cuda"]
ProfileStore = Annotated[str, Spelled(lambda text: text if SWITCHES.get(text.lower(), True) else "none")]
"""`false` and `off` are other words for `none`."""

MOST_MICRO_BATCH_TOKENS = 2**17
"""A search tries no larger micro-batch."""
if TYPE_CHECKING:
    WorkloadName = str
else:
    WorkloadName = Literal[tuple(WORKLOADS)]


def _zero_stages(s: Any) -> tuple[int, ...]:
    """With no backward pass there are only weights to shard."""
    return (0, 1, 2, 3) if WORKLOADS[s.workload].has("backward") else (0, 3)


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
    device: Device | None = None
    """`cuda` also stands for ROCm, as it does in torch. None for an estimate."""

    tp: Annotated[
        Count,
        Knob(
            "degree",
            columns=("tensor_model_parallel_size", "tensor_parallel_size", "tensor_parallel_degree", "tp_size"),
        ),
    ] = 1
    """Tensor-parallel degree."""
    pp: Annotated[
        Count,
        Knob(
            "degree",
            columns=("pipeline_model_parallel_size", "pipeline_parallel_size", "pipeline_parallel_degree", "pp_size"),
        ),
    ] = 1
    """Pipeline stages."""
    vpp: Annotated[
        Count, Knob("layout", "backward", columns=("virtual_pipeline_model_parallel_size", "vpp_size", "vp"))
    ] = 1
    """Virtual stages on each pipeline rank."""
    cp: Annotated[
        Count, Knob("degree", "passes", columns=("context_parallel_size", "context_parallel_degree", "cp_size"))
    ] = 1
    """Ring context-parallel degree."""
    sp: Annotated[
        Count,
        Knob("degree", "passes", columns=("ulysses_sequence_parallel_size", "ds_sequence_parallel_size", "sp_size")),
    ] = 1
    """Ulysses sequence-parallel degree."""
    ep: Annotated[
        Count,
        Knob(
            "layout",
            tries=lambda s: divisors(math.gcd(s.arch.experts or 1, s.gpus)),
            columns=("expert_model_parallel_size", "expert_parallel_size", "expert_parallel_degree", "ep_size"),
        ),
    ] = 1
    """Expert-parallel degree."""
    dp: Annotated[Count, Knob("degree", columns=("data_parallel_size", "data_parallel_degree", "dp_size"))] = 1
    """Data-parallel degree."""
    gpus: Count = 1
    """Ranks in all: tp * pp * cp * sp * dp."""
    zero: Annotated[
        int,
        Field(strict=True, ge=0, le=3),
        Knob("layout", "passes", tries=_zero_stages, applies=lambda s: s.gpus > s.tp * s.pp, columns=("zero_stage",)),
    ] = 0
    """ZeRO stage."""
    sequence_parallel: Annotated[
        bool, Knob("layout", "passes", tries=lambda _: (True, False), applies=lambda s: s.tp > 1)
    ] = False
    """Megatron's sequence parallelism, inside a tensor-parallel group."""
    recompute: Annotated[
        Recompute, Knob("layout", "backward", tries=lambda _: get_args(Recompute), columns=("recompute_granularity",))
    ] = "none"
    """Which activations the backward pass computes again."""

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

    batch: Annotated[Count | None, Knob("work", "batch", columns=("batch_size",))] = None
    """Requests generated at once."""
    input_len: Annotated[Length | None, Knob("work", "decoding", columns=("input_length", "prompt_len", "isl"))] = None
    """Tokens in a prompt."""
    output_len: Annotated[Length | None, Knob("work", "decoding", columns=("output_length", "osl"))] = None
    """Tokens generated for a request."""
    max_ttft_s: Annotated[Seconds | None, Knob("limit", "latency")] = None
    """The longest acceptable wait for a request's first token."""
    max_tpot_s: Annotated[Seconds | None, Knob("limit", "latency")] = None
    """The longest acceptable time for each later token."""
    rate: Annotated[
        Annotated[Positive, Field(ge=0.001, le=1_000_000)] | None, Knob("work", "load", columns=("request_rate", "qps"))
    ] = None
    """Requests that arrive in a second, on average."""
    concurrency: Annotated[Count | None, Knob("work", "load", columns=("max_concurrency",))] = None
    """The most requests in flight. With no `rate`, each answer brings the next request at once."""
    requests: Annotated[
        Annotated[Amount, Field(le=1_000_000)] | None, Knob("work", "load", columns=("num_prompts",))
    ] = None
    """Requests in a served load."""
    length_spread: Annotated[Annotated[float, Field(strict=True, ge=0, lt=1)] | None, Knob("work", "load")] = None
    """Served lengths are spread evenly, up to this share either side of `input_len` and `output_len`."""

    algorithm: Annotated[Graph | None, Knob("work", "graph")] = None
    """RLHF: ppo (the default), grpo, dpo, or a YAML file with a graph of calls. `global_batch` counts prompts."""
    roles: Annotated[dict[str, Model] | None, Knob("work", "graph")] = None
    """RLHF: the models that are not the actor's, such as roles.critic=llama3-8b. `none` drops a role's calls."""
    placement: Annotated[dict[str, CallPlacement] | None, Knob("layout", "graph")] = None
    """RLHF: a call's own mesh and layout, such as placement.actor_generate.tp=2."""
    samples: Annotated[Count | None, Knob("work", "graph")] = None
    """RLHF: answers to each prompt."""
    mini_batches: Annotated[Count | None, Knob("work", "graph")] = None
    """RLHF: optimizer steps in one epoch over an iteration's samples."""
    epochs: Annotated[Count | None, Knob("work", "graph")] = None
    """RLHF: training passes over an iteration's samples."""
    output_spread: Annotated[Annotated[float, Field(strict=True, ge=0, le=3)] | None, Knob("work", "graph")] = None
    """RLHF: the standard deviation of the logarithm of an answer's length, whose mean is `output_len`."""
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
    """A run that takes longer, start-up included, ends as `timeout`."""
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
    knob for knob in KNOBS.values() if knob.tries or (knob.role in ("degree", "layout") and knob.needs != "graph")
)
"""All that a search may choose: the layout keys, and the switches of the software that it tries."""
DEGREES = tuple(key for key, knob in KNOBS.items() if knob.role == "degree")
"""Their product is `gpus`."""
LAYOUT_KEYS = tuple(knob.key for knob in LAYOUT_KNOBS if knob.role != "software")
PLAIN_LAYOUT = {key: KNOBS[key].off for key in LAYOUT_KEYS if KNOBS[key].off is not None}
"""Each layout key where it is off. `micro_batch` has no such value: it follows from the work."""
WORK_KEYS = tuple(key for key, knob in KNOBS.items() if knob.role == "work")
LOAD_KEYS, RLHF_KEYS = (tuple(key for key in KNOBS if KNOBS[key].needs == trait) for trait in ("load", "graph"))
WORKLOAD_KEYS = {
    name: tuple(key for key, knob in KNOBS.items() if knob.needs and knob.role != "software" and knob.serves(name))
    for name in WORKLOADS
}
"""The top-level keys that mean something to some workloads only."""


@functools.cache
def foreign_keys(workload: str) -> frozenset[str]:
    """The knobs that mean nothing to this workload."""
    return frozenset(key for key, knob in KNOBS.items() if not knob.serves(workload))
