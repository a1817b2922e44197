"""What the estimator asks of a kind of block. Each answers in the module of its name, in `runner.estimate.blocks`.

All is for one rank and one micro-batch. Any number may be an array over layouts, the block's own fields included.
"""

import functools
import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from runner.core.block import ADAPTER, Block, Weight, declared_in
from runner.estimate.adapters import DEQUANTISE, adapter_operators, adapter_saved_bytes, dequantisation
from runner.estimate.collectives import Network
from runner.estimate.device import Device
from runner.estimate.frameworks import Framework
from runner.estimate.kernels import Kernels, Pass
from runner.estimate.operators import Linear, LocalBatch, Operator
from runner.estimate.values import Values, any_, maximum, minimum, where

B = TypeVar("B", bound=Block)


class RankWork(NamedTuple):
    """What a block is given to do."""

    shard: LocalBatch
    device: Device
    framework: Framework
    length: Values
    """Of a whole sequence, over all ranks."""
    pairs: Values
    """Of query and key that the masks let through, in a whole sequence."""
    square: Values
    """The pairs that unfused attention computes: masked ones too."""
    vocab: Values
    """Logits for each token."""
    cp: Values = 1.0
    within: Values = 1.0
    """The share of a sequence's causal pairs that lie within one document."""
    dropout: Values = 0.0
    expert_load: Values = 1.0
    """Tokens on the busiest expert-parallel rank, over the mean."""
    visual_share: Values = 0.0
    """In a vision tower, the visual tokens that each position gives."""
    tiled_mlp: Values = 0.0
    """Whether a dense MLP runs in tiles. A vision tower's does not."""
    keeps_every_input: Values = 0.0
    """Whether a frozen GEMM keeps its input too, as in the linear function of DeepSpeed's ZeRO 3."""
    serving: bool = False
    """An inference engine runs it, for prefill or for decoding."""
    routing_skew: Values = 0.0
    """The variance of an expert's popularity among the tokens of a server's step, over its squared mean."""
    before: Values = 0.0
    """Where a sequence is a chunk of a prompt, the tokens that are cached already."""
    cached_keys: Values = None
    """In a step of decoding, the tokens that each new one attends to."""
    context: Values = None
    """In such a step, all the tokens before it, whatever the masks hide."""

    @property
    def expert_input_bytes(self) -> Values:
        """A GEMM in fp8 or fp4 keeps its input so."""
        device = self.device
        return where(device.quantises_inputs * (1 - self.framework.fsdp), device.weight_bytes, device.value_bytes)

    @property
    def gemm_input_bytes(self) -> Values:
        """The same of a GEMM that is not a routed expert's."""
        return where(self.device.only_experts, self.device.value_bytes, self.expert_input_bytes)


class Tensors(NamedTuple):
    """Bytes that a block keeps for its backward pass, by what recompute does with them."""

    kept_bytes: Values = 0.0
    """Those that only full recompute drops."""
    cheap_bytes: Values = 0.0
    """Those that a pointwise operator can make again."""
    scores_bytes: Values = 0.0
    """Those of unfused attention."""
    alternate_bytes: Values = 0.0
    """Of all three, what is left where only every second GEMM's result is kept, as under `alternate_gemms`."""
    forward_bytes: Values = 0.0
    """Alive at once where there is no backward pass."""

    @property
    def all_bytes(self) -> Values:
        """With no recompute."""
        return self.kept_bytes + self.cheap_bytes + self.scores_bytes


class Redone(NamedTuple):
    """What a block does again for a module of `recompute_modules`."""

    operators: tuple[str, ...] | None = None
    """By name; None for all."""
    collectives: bool = False
    all_reduces: bool = False

    def covers(self, name: str) -> bool:
        return self.operators is None or name.removesuffix(ADAPTER).removesuffix(DEQUANTISE) in self.operators


class Exposed(NamedTuple):
    """Seconds that a block waits for its own collectives, under the name of their degree."""

    tp: Values = 0.0
    sp: Values = 0.0
    cp: Values = 0.0
    ep: Values = 0.0
    dispatches: Values = 0.0
    """Operators that they add for the host, in one pass."""


NO_COLLECTIVES = Exposed()


class Passes(NamedTuple):
    """How often a micro-batch goes through a block, and what times it."""

    network: Network
    kernels: Kernels
    forward: Values = 1.0
    """Twice with full recompute."""
    backward: bool = False

    @property
    def total(self) -> Values:
        return self.forward + self.backward


@dataclass(frozen=True)
class SplitWeights:
    """Counts of parameters, by how ranks share them out."""

    whole: Values
    tp: Values
    limited: Values
    """Split over the tensor-parallel group, but into no more than `tp_limit` pieces."""
    tp_limit: Values
    experts: Values
    modules: Values
    """How many matrices they are, where none is joined with another. The next has those of one routed expert."""
    expert_modules: Values

    @classmethod
    def of(cls, weights: Iterable[Weight]) -> Self:
        counts = dict.fromkeys(("whole", "tp", "limited", "experts", "modules", "expert_modules"), 0.0)
        tp_limit = math.inf
        for weight in weights:
            counts["expert_modules" if weight.split == "experts" else "modules"] += weight.parts * bool(weight.gemms)
            counts["limited" if weight.tp_limit < math.inf else weight.split] += weight.copies * weight.size
            tp_limit = min(tp_limit, weight.tp_limit)
        return cls(**counts, tp_limit=tp_limit)

    def on_rank(self, tp: Values) -> Values:
        """All but the routed experts."""
        held = self.whole + self.tp / tp if any_(self.tp) else self.whole
        return held + self.limited / minimum(tp, self.tp_limit) if any_(self.limited) else held


@dataclass(frozen=True, eq=False)
class BlockCost(Generic[B]):
    ends_in_gemm: ClassVar[bool] = False
    """Its last operator is a GEMM whose output no gradient needs, so recompute may stop before it."""
    modules: ClassVar[Mapping[str, Redone]] = {}
    """Those of core/recompute.py that it has. `dropped_bytes` says what each saves."""
    own_norm: ClassVar[bool] = False
    """Several GEMMs read its input, so the norm before it is a module of its own in every framework."""
    static_shapes: ClassVar[bool] = True
    """Whether a CUDA graph can hold it."""
    checked: ClassVar[bool] = True
    """Whether its time has been compared with measurements. If not, the interval is wider."""
    input_readers: ClassVar[tuple[str, ...]] = ()
    """The GEMMs for whose sake its input is kept."""

    block: B
    key: Hashable
    """It tells a model's blocks apart, and is the same for those of different models that can share an array."""
    backward: bool
    """Whether a backward pass gets this far."""
    weights: SplitWeights
    trained: SplitWeights
    trainable: Mapping[str, float]
    """For each operator that has frozen weights, the share that trains."""
    adapters: Mapping[str, float]
    """For each that has adapters, how many."""
    packed: frozenset[str]
    """Those whose weights are kept in 4 bits."""

    def operators(self, work: RankWork) -> list[Operator]:
        """Those of the forward pass. A Linear has the name of the weight that it reads."""
        raise NotImplementedError

    def saved(self, work: RankWork) -> Tensors:
        """Besides the block's input, which the residual block counts."""
        raise NotImplementedError

    def keeps_input(self, name: str, work: RankWork) -> Values:
        """Whether a GEMM does: only its weight's gradient needs that, or an adapter's which has no copy of its own."""
        if self.trainable.get(name, 1.0):
            return 1.0
        shared = 1.0 - work.framework.adapters_copy_inputs if name in self.adapters else 0.0
        return shared if name in self.packed else maximum(shared, work.keeps_every_input)

    def all_saved(self, work: RankWork) -> Tensors:
        """With what its adapters keep, and less its input where no gradient needs that."""
        tensors = self.saved(work)
        if not self.trainable:
            return tensors
        more_bytes = self.adapters_bytes(self.operators(work), work) * (1 - self.repeats_forward(work))
        if readers := [name for name in self.input_readers if name in self.trainable]:
            kept = minimum(sum(self.keeps_input(name, work) for name in readers) + self.repeats_forward(work), 1.0)
            more_bytes = (
                more_bytes - (1 - kept) * work.shard.residual_tokens * self.block.hidden * work.gemm_input_bytes
            )
        return tensors._replace(cheap_bytes=tensors.cheap_bytes + more_bytes)

    def adapters_bytes(self, operators: Iterable[Operator], work: RankWork) -> Values:
        """What those of these operators keep."""
        adapted = (op for op in operators if isinstance(op, Linear) and op.name in self.adapters)
        return sum(adapter_saved_bytes(op, *self._adapter(op, work)) for op in adapted)

    def _adapter(self, op: Linear, work: RankWork) -> tuple[Values, Values, Values, Values]:
        framework = work.framework
        parts = where(framework.joins_projections, 1.0, self.adapters[op.name])
        return parts, self.block.lora_rank, work.device.value_bytes, framework.adapters_copy_inputs

    def repeats_forward(self, work: RankWork) -> Values:
        """Whether it keeps nothing but its input, and runs once more in the backward pass whatever recompute does."""
        return 0.0

    def dropped_bytes(self, module: str, work: RankWork, saved: Tensors) -> Values:
        """What it need not keep where one of its `modules` is recomputed."""
        return saved.all_bytes

    def widest_bytes(self, work: RankWork, saved: Tensors) -> Values:
        """Of its widest tensor, whose gradient is alive for a while."""
        return 0.0

    def largest_weight(self, work: RankWork) -> Values:
        """In values on a rank, for a block whose weights are a layer's largest."""
        return 0.0

    def global_buffer_bytes(self, work: RankWork) -> Values:
        """What it takes of the framework's `global_buffer`."""
        return 0.0

    def all_reduces(self, work: RankWork) -> Values:
        """Of its output over the tensor-parallel group: one for each pair of column- and row-parallel GEMMs."""
        return 1.0

    def collectives(self, work: RankWork, passes: Passes, times: Pass) -> Exposed:
        """Any others. `times` are those of its own operators."""
        return NO_COLLECTIVES

    def prefill_values(self, work: RankWork) -> Values:
        """Alive at once for each token of a prompt, but for `workspace_values`."""
        return 0.0

    def workspace_values(self, work: RankWork) -> Values:
        """For each token, in a buffer that a server may keep from step to step."""
        return 0.0

    def widened_values(self, work: RankWork) -> Values:
        """For each cached token that a later chunk of a prompt attends to."""
        return 0.0

    @property
    def patches_a_token(self) -> Values:
        """That a vision tower merges into one of the decoder's."""
        return 0.0

    def held(self, weights: SplitWeights, tp: Values, vocab: Values) -> Values:
        """How many of these parameters a rank has, but for routed experts."""
        return weights.on_rank(tp)

    @property
    def has_dropout(self) -> bool:
        """False where it marks a model as newer than GPT's kind, which alone trains with dropout."""
        return True

    @property
    def code_path(self) -> Hashable:
        """An engine runs the same code for blocks that agree in this, so a profile of one holds for the others."""
        return self.block.kind

    def listed(self, work: RankWork) -> list[Operator]:
        """The operators, with the frozen ones marked, and with those of adapters and 4-bit weights."""
        operators = self.operators(work)
        if not self.trainable:
            return operators
        listed: list[Operator] = []
        for op in operators:
            if not isinstance(op, Linear):
                listed.append(op)
                continue
            if op.name in self.packed:
                listed.append(dequantisation(op, work.device.value_bytes))
            listed.append(op._replace(trainable=self.trainable.get(op.name, 1.0)))
            if op.name in self.adapters:
                listed += adapter_operators(op, *self._adapter(op, work))
        return listed


@functools.cache
def cost_class(kind: str) -> type[BlockCost[Any]]:
    subclass: type[BlockCost[Any]] = declared_in(f"runner.estimate.blocks.{kind}", BlockCost)
    return subclass
