"""How one training or forward step is sharded over ranks: what its time and its memory both start from."""

from typing import NamedTuple, TypeVar

from numpy import ndarray

from runner.core.block import attended_pairs
from runner.core.recompute import recomputed
from runner.core.workloads import WORKLOADS
from runner.estimate.adapters import PACKED_BYTES
from runner.estimate.block import RankWork
from runner.estimate.layouts import Layouts
from runner.estimate.operators import LocalBatch
from runner.estimate.optimizers import MASTER_BYTES, optimizer
from runner.estimate.pipeline import Partition, StageParameters, partition
from runner.estimate.schedules import Schedule
from runner.estimate.setting import Setting
from runner.estimate.shape import Layer
from runner.estimate.stages import Split
from runner.estimate.values import Values, any_, ceil, log, maximum, minimum, where
from runner.estimate.zero import ZeroStage, zero_stage

T = TypeVar("T", bound=tuple[Values, ...])


class ShardedStep(NamedTuple):
    setting: Setting
    layouts: Layouts
    training: bool
    gpus: Values
    schedule: Schedule
    zero: ZeroStage
    text: RankWork
    images: RankWork | None
    """None where there are none."""
    partition: Partition
    replicas: Values
    """Ranks that hold the same weights."""
    expert_replicas: Values
    shards: Values
    """Those of `replicas` that are in one shard group."""
    expert_shards: Values
    gradient_bytes: Values
    """Kept for each parameter."""
    reduce_bytes: Values
    """Sent for each parameter's gradient."""
    full_recompute: Values
    recomputed: dict[str, Values]
    """The modules of selective recompute, each with the layouts that have it."""

    @property
    def shard(self) -> LocalBatch:
        return self.text.shard

    @property
    def gradients_on_host(self) -> Values:
        """Whether a rank's shard of them goes to an offloaded optimizer as it is reduced. Megatron's stays."""
        framework = self.setting.framework
        if not any_(framework.optimizer_offload):
            return 0.0
        return framework.optimizer_offload * self.zero.shards_gradients * (framework.reducer != "megatron")

    def work(self, layer: Layer, *, dropout: bool) -> RankWork | None:
        """None for a layer that has nothing to do."""
        work = self.images if layer.on_images else self.text
        if dropout and work and any_(drops := self.setting.framework.dropout * layer.dropout):
            return work._replace(dropout=drops)
        return work

    def where_busy(self, layer: Layer, costs: T) -> T:
        """A layer's costs, but zero for those of many runs that lack it or give it no images."""
        busy = layer.count * self.setting.tower.positions if layer.on_images else layer.count
        return type(costs)(*(cost * (busy > 0) for cost in costs)) if type(busy) is ndarray else costs

    def unrecomputed(self) -> "ShardedStep | None":
        """How the layers run that `recompute_layers` leaves out, if it leaves out any."""
        return self._replace(full_recompute=0.0) if self.training and any_(self.layouts.recompute_layers) else None

    def quantised(self, held: StageParameters) -> StageParameters:
        """Those that a narrow precision applies to."""
        return StageParameters(where(self.setting.device.only_experts, 0.0, held.blocks), held.experts, 0.0)

    def stored(self, held: StageParameters, trained: StageParameters) -> StageParameters:
        """The room that they take and send, in values of the activations' width: less, for those kept in 4 bits."""
        if not any_(packed := self.setting.shape.packed):
            return held
        spared = packed * (1 - PACKED_BYTES / self.setting.device.value_bytes)
        blocks, experts = (whole - spared * (whole - own) for whole, own in zip(held[:2], trained[:2], strict=True))
        return StageParameters(blocks, experts, held.ends)

    def share_of(self, held: StageParameters) -> Values:
        """The parameters that are a rank's own under ZeRO."""
        return (held.blocks + held.ends) / self.shards + held.experts / self.expert_shards


def shard_step(setting: Setting, layouts: Layouts, documents: tuple[Values, Values] | None = None) -> ShardedStep:
    """`documents` are RankWork's `pairs` and `within`, for sequences that are not one whole document."""
    shape, tower, tp, training = setting.shape, setting.tower, layouts.tp, WORKLOADS[setting.workload].has("backward")
    replicas = layouts.dp * layouts.cp * layouts.sp
    expert_tp = 1.0
    if any_(shape.experts):
        splits = where(layouts.ep == 1, 1.0, shape.expert_width >= setting.framework.splits_experts_from)
        expert_tp = where(splits, minimum(tp, tp * replicas / layouts.ep), 1.0)
        if any_(layouts.expert_tp):
            expert_tp = where(layouts.expert_tp, layouts.expert_tp, expert_tp)
    shards = replicas
    expert_shards = expert_replicas = maximum(replicas * tp / (layouts.ep * expert_tp), 1.0)
    if any_(layouts.shard_group):
        shards = where(layouts.shard_group, layouts.shard_group, replicas)
        expert_shards = maximum(expert_replicas * shards / replicas, 1.0)
    zero, stack = zero_stage(layouts.zero, setting.framework), setting.stack
    ends = layouts.first_stage_layers, layouts.last_stage_layers
    split = Split(layouts.pp, layouts.vpp, *ends, stack.last_cost, stack.ends_as_layers, layouts.recompute_layers)
    gradient_bytes, reduce_bytes = _gradient_bytes(setting, zero)

    def work(length: Values, pairs: Values, square: Values, **more: Values) -> RankWork:
        tokens = layouts.micro_batch * ceil(length / (layouts.cp * layouts.sp))
        residual_tokens = tokens / where(layouts.sequence_parallel, tp, 1.0)
        shard = LocalBatch(layouts.micro_batch, tokens, residual_tokens, tp, layouts.sp, layouts.ep, expert_tp)
        if any_(shape.adapted):
            more["keeps_every_input"] = (setting.framework.reducer == "deepspeed") * zero.shards_weights
        return RankWork(
            shard, setting.device, setting.framework, length, pairs, square, shape.vocab, layouts.cp, **more
        )

    seq_len, images = layouts.seq_len, None
    pairs, within = documents or (attended_pairs(shape.masks, seq_len), 1.0)
    if any_(tower.positions):
        positions = maximum(tower.positions, 1.0)
        images = work(positions, tower.pairs, maximum(tower.pairs, 1.0), visual_share=tower.visual_tokens / positions)

    return ShardedStep(
        setting=setting,
        layouts=layouts,
        training=training,
        gpus=replicas * tp * layouts.pp,
        schedule=Schedule(layouts.pp, layouts.vpp, ceil(layouts.global_batch / (layouts.dp * layouts.micro_batch))),
        zero=zero,
        text=work(
            seq_len,
            pairs,
            seq_len * seq_len,
            within=within,
            expert_load=busiest_load(setting, layouts.ep),
            tiled_mlp=1.0 * setting.framework.tiled_mlp if training else 0.0,
        ),
        images=images,
        partition=partition(shape, tp, split, layouts.ep * expert_tp),
        replicas=replicas,
        expert_replicas=expert_replicas,
        shards=shards,
        expert_shards=expert_shards,
        gradient_bytes=gradient_bytes,
        reduce_bytes=reduce_bytes,
        full_recompute=1.0 * (layouts.recompute == "full") if training else 0.0,
        recomputed={name: rows for name, rows in recomputed(layouts).items() if any_(rows)} if training else {},
    )


def _gradient_bytes(setting: Setting, zero: ZeroStage) -> tuple[Values, Values]:
    """Kept and sent. With no master weights to add them to, they are as wide as the weights."""
    framework, value_bytes = setting.framework, setting.device.value_bytes
    has_master = optimizer(framework.optimizer).has_master * (value_bytes < MASTER_BYTES)
    widths = framework.gradient_bytes, framework.reduce_bytes
    if any_(framework.sharded_gradient_bytes):
        narrowed = zero.shards_gradients * framework.sharded_gradient_bytes
        widths = where(narrowed, narrowed, widths[0]), where(narrowed, narrowed, widths[1])
    return where(has_master, widths[0], value_bytes), where(has_master, widths[1], value_bytes)


def busiest_load(setting: Setting, ep: Values) -> Values:
    """Tokens on the busiest expert-parallel rank, over the mean."""
    if not any_(setting.shape.experts):
        return 1.0
    rank_spread = setting.constants.expert_imbalance * (ep / maximum(setting.shape.experts, 1.0)) ** 0.5
    return 1 + (1 - setting.framework.even_routing) * rank_spread * worst_of(ep)


def worst_of(count: Values) -> Values:
    """About how many standard deviations the largest of so many normal draws lies above their mean."""
    return (2 * log(count)) ** 0.5
