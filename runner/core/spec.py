"""One run, fully decided."""

import functools
from typing import Annotated, Literal

from pydantic import Field

from runner.core.hardware import Hardware
from runner.core.model import Model
from runner.core.record import Amount, Choice, Count, CountOrZero, Length, LengthOrZero, Positive, Record, Seconds
from runner.core.rlhf import CallPlacement, Graph
from runner.core.spelling import SWITCHES, Spelled

Workload = Literal["train", "forward", "generate", "serve", "rlhf"]
Precision = Literal["fp32", "fp16", "bf16", "fp8", "int8", "int4"]
Recompute = Literal["none", "selective", "full"]
Device = Literal["cpu", "cuda"]
ProfileStore = Annotated[str, Spelled(lambda text: text if SWITCHES.get(text.lower(), True) else "none")]
"""`false` and `off` are other words for `none`."""

DEGREES = ("tp", "pp", "cp", "sp", "dp")
"""Their product is `gpus`."""
LAYOUT_KEYS = ("tp", "pp", "vpp", "cp", "sp", "ep", "dp", "zero", "sequence_parallel", "recompute", "micro_batch")

_SEQUENCES = (
    "seq_len",
    "global_batch",
    "micro_batch",
    "visual_tokens",
    "images",
    "cp",
    "sp",
    "sequence_parallel",
    "zero",
)
_REQUESTS = ("input_len", "output_len", "max_ttft_s", "max_tpot_s")
LOAD_KEYS = ("rate", "concurrency", "requests", "length_spread")
RLHF_KEYS = (
    *("algorithm", "roles", "placement", "samples", "mini_batches", "epochs"),
    *("output_spread", "max_output_len", "asynchronous"),
)
WORKLOAD_KEYS: dict[str, tuple[str, ...]] = {
    "train": (*_SEQUENCES, "vpp", "recompute"),
    "forward": _SEQUENCES,
    "generate": ("batch", *_REQUESTS),
    "serve": (*LOAD_KEYS, *_REQUESTS),
    "rlhf": (
        *(*RLHF_KEYS, "global_batch", "input_len", "output_len"),
        *("micro_batch", "cp", "sp", "sequence_parallel", "zero", "vpp", "recompute"),
    ),
}
"""The keys that mean something to some workloads only."""


@functools.cache
def foreign_keys(workload: str) -> frozenset[str]:
    """Those that mean nothing to this workload."""
    return frozenset(key for keys in WORKLOAD_KEYS.values() for key in keys).difference(WORKLOAD_KEYS.get(workload, ()))


class RunSpec(Record):
    """Everything that a run depends on. `runner.engines.resolve` makes one from what the user gave."""

    arch: Model
    engine: Choice
    launcher: Choice = Choice(name="local")
    hardware: Hardware | None = None
    """None where it could not be told."""
    workload: Workload = "train"
    precision: Precision = "bf16"
    device: Device | None = None
    """`cuda` also stands for ROCm, as it does in torch. None for an estimate."""

    tp: Count = 1
    """Tensor-parallel degree."""
    pp: Count = 1
    """Pipeline stages."""
    vpp: Count = 1
    """Virtual stages on each pipeline rank."""
    cp: Count = 1
    """Ring context-parallel degree."""
    sp: Count = 1
    """Ulysses sequence-parallel degree."""
    ep: Count = 1
    """Expert-parallel degree."""
    dp: Count = 1
    """Data-parallel degree."""
    gpus: Count = 1
    """Ranks in all: tp * pp * cp * sp * dp."""
    zero: Annotated[int, Field(strict=True, ge=0, le=3)] = 0
    """ZeRO stage."""
    sequence_parallel: bool = False
    """Megatron's sequence parallelism, inside a tensor-parallel group."""
    recompute: Recompute = "none"
    """Which activations the backward pass computes again."""

    micro_batch: Count | None = None
    """Sequences in one forward pass of a data-parallel rank."""
    global_batch: Count | None = None
    """Sequences in one step."""
    seq_len: Length | None = None
    """Tokens in a sequence, text and visual together."""
    visual_tokens: LengthOrZero | None = None
    """How many of a sequence's tokens come from images."""
    images: Count | None = None
    """Images in a sequence, which share its visual tokens."""

    batch: Count | None = None
    """Requests generated at once."""
    input_len: Length | None = None
    """Tokens in a prompt."""
    output_len: Length | None = None
    """Tokens generated for a request."""
    max_ttft_s: Seconds | None = None
    """The longest acceptable wait for a request's first token."""
    max_tpot_s: Seconds | None = None
    """The longest acceptable time for each later token."""
    rate: Annotated[Positive, Field(ge=0.001, le=1_000_000)] | None = None
    """Requests that arrive in a second, on average."""
    concurrency: Count | None = None
    """The most requests in flight. With no `rate`, each answer brings the next request at once."""
    requests: Annotated[Amount, Field(le=1_000_000)] | None = None
    """Requests in a served load."""
    length_spread: Annotated[float, Field(strict=True, ge=0, lt=1)] | None = None
    """Served lengths are spread evenly, up to this share either side of `input_len` and `output_len`."""

    algorithm: Graph | None = None
    """RLHF: ppo (the default), grpo, dpo, or a YAML file with a graph of calls. `global_batch` counts prompts."""
    roles: dict[str, Model] | None = None
    """RLHF: the models that are not the actor's, such as roles.critic=llama3-8b. `none` drops a role's calls."""
    placement: dict[str, CallPlacement] | None = None
    """RLHF: a call's own mesh and layout, such as placement.actor_generate.tp=2."""
    samples: Count | None = None
    """RLHF: answers to each prompt."""
    mini_batches: Count | None = None
    """RLHF: optimizer steps in one epoch over an iteration's samples."""
    epochs: Count | None = None
    """RLHF: training passes over an iteration's samples."""
    output_spread: Annotated[float, Field(strict=True, ge=0, le=3)] | None = None
    """RLHF: the standard deviation of the logarithm of an answer's length, whose mean is `output_len`."""
    max_output_len: Length | None = None
    """RLHF: the length at which an answer is cut off; twice `output_len` unless given."""
    asynchronous: bool | None = None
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


PLAIN_LAYOUT = {key: RunSpec.model_fields[key].default for key in LAYOUT_KEYS if key != "micro_batch"}
"""Each layout key where it is off. `micro_batch` has no such value: it follows from the work."""
