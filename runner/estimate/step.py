"""How one training or forward step is sharded over ranks: what its time and its memory both start from."""

from typing import NamedTuple, TypeVar

from numpy import ndarray

from runner.core.block import attended_pairs
from runner.core.workloads import WORKLOADS
from runner.estimate.block import RankWork
from runner.estimate.layouts import Layouts
from runner.estimate.operators import LocalBatch
from runner.estimate.pipeline import Partition, StageParameters, partition
from runner.estimate.schedules import Schedule
from runner.estimate.setting import Setting
from runner.estimate.shape import Layer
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
    """Ranks that hold the same weights, over which ZeRO shards them."""
    expert_replicas: Values
    full_recompute: Values
    selective_recompute: Values

    @property
    def shard(self) -> LocalBatch:
        return self.text.shard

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

    def share_of(self, held: StageParameters) -> Values:
        """The parameters that are a rank's own under ZeRO."""
        return (held.blocks + held.ends) / self.replicas + held.experts / self.expert_replicas


def shard_step(setting: Setting, layouts: Layouts) -> ShardedStep:
    shape, tower, tp, training = setting.shape, setting.tower, layouts.tp, WORKLOADS[setting.workload].has("backward")
    replicas = layouts.dp * layouts.cp * layouts.sp
    expert_tp = 1.0
    if any_(shape.experts):
        splits = where(layouts.ep == 1, 1.0, shape.expert_width >= setting.framework.splits_experts_from)
        expert_tp = where(splits, minimum(tp, tp * replicas / layouts.ep), 1.0)

    def work(length: Values, pairs: Values, square: Values, **more: Values) -> RankWork:
        tokens = layouts.micro_batch * ceil(length / (layouts.cp * layouts.sp))
        residual_tokens = tokens / where(layouts.sequence_parallel, tp, 1.0)
        shard = LocalBatch(layouts.micro_batch, tokens, residual_tokens, tp, layouts.sp, layouts.ep, expert_tp)
        return RankWork(
            shard, setting.device, setting.framework, length, pairs, square, shape.vocab, layouts.cp, **more
        )

    seq_len, images = layouts.seq_len, None
    if any_(tower.positions):
        positions = maximum(tower.positions, 1.0)
        images = work(positions, tower.pairs, maximum(tower.pairs, 1.0), visual_share=tower.visual_tokens / positions)

    return ShardedStep(
        setting=setting,
        layouts=layouts,
        training=training,
        gpus=replicas * tp * layouts.pp,
        schedule=Schedule(layouts.pp, layouts.vpp, ceil(layouts.global_batch / (layouts.dp * layouts.micro_batch))),
        zero=zero_stage(layouts.zero, setting.framework.fsdp),
        text=work(
            seq_len,
            attended_pairs(shape.masks, seq_len),
            seq_len * seq_len,
            expert_load=busiest_load(setting, layouts.ep),
        ),
        images=images,
        partition=partition(shape, tp, layouts.pp, layouts.ep * expert_tp),
        replicas=replicas,
        expert_replicas=maximum(replicas * tp / (layouts.ep * expert_tp), 1.0),
        full_recompute=1.0 * (layouts.recompute == "full") if training else 0.0,
        selective_recompute=1.0 * (layouts.recompute == "selective") if training else 0.0,
    )


def busiest_load(setting: Setting, ep: Values) -> Values:
    """Tokens on the busiest expert-parallel rank, over the mean."""
    if not any_(setting.shape.experts):
        return 1.0
    rank_spread = setting.constants.expert_imbalance * (ep / maximum(setting.shape.experts, 1.0)) ** 0.5
    return 1 + rank_spread * worst_of(ep)


def worst_of(count: Values) -> Values:
    """About how many standard deviations the largest of so many normal draws lies above their mean."""
    return (2 * log(count)) ** 0.5
