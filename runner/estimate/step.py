"""How one training or forward step is cut up over ranks: what its time and its memory both start from."""

from dataclasses import dataclass

from runner.estimate.layouts import Layouts
from runner.estimate.operators import LocalBatch
from runner.estimate.pipeline import BlockParameters, Stage, StageParameters, parts, stages
from runner.estimate.setting import Setting
from runner.estimate.values import Values, any_, ceil, log, maximum, minimum, where


@dataclass(frozen=True)
class ShardedStep:
    setting: Setting
    layouts: Layouts
    training: bool
    gpus: Values
    micro_batches: Values
    shard: LocalBatch
    tower_shard: LocalBatch
    stages: list[Stage]
    parts: BlockParameters
    holdings: list[StageParameters]
    """One for each of `stages`."""
    replicas: Values
    """Ranks that hold the same weights, over which ZeRO shards them."""
    expert_replicas: Values
    expert_load: Values
    full_recompute: Values
    selective_recompute: Values

    def share_of(self, held: StageParameters) -> Values:
        """The parameters that are a rank's own under ZeRO."""
        return (held.blocks + held.ends) / self.replicas + held.experts / self.expert_replicas


def shard_step(setting: Setting, layouts: Layouts) -> ShardedStep:
    shape, tp, training = setting.shape, layouts.tp, setting.workload == "train"
    replicas = layouts.dp * layouts.cp * layouts.sp
    expert_tp = expert_load = 1.0
    if any_(shape.moe_layers):
        splits = where(layouts.ep == 1, 1.0, shape.expert_ffn_hidden >= setting.framework.splits_experts_from)
        expert_tp = where(splits, minimum(tp, tp * replicas / layouts.ep), 1.0)
        expert_load = busiest_load(setting, layouts.ep)

    def shard(length: Values) -> LocalBatch:
        tokens = layouts.micro_batch * ceil(length / (layouts.cp * layouts.sp))
        residual_tokens = tokens / where(layouts.sequence_parallel, tp, 1.0)
        return LocalBatch(layouts.micro_batch, tokens, residual_tokens, tp, layouts.sp, layouts.ep, expert_tp)

    decoder_shard = shard(layouts.seq_len)
    pieces, split = parts(shape, setting.tower, tp, layouts.ep * expert_tp), stages(shape, layouts.pp)
    return ShardedStep(
        setting=setting,
        layouts=layouts,
        training=training,
        gpus=replicas * tp * layouts.pp,
        micro_batches=ceil(layouts.global_batch / (layouts.dp * layouts.micro_batch)),
        shard=decoder_shard,
        tower_shard=shard(maximum(setting.tower.positions, 1.0)) if any_(setting.tower.positions) else decoder_shard,
        stages=split,
        parts=pieces,
        holdings=[pieces.held_by(stage) for stage in split],
        replicas=replicas,
        expert_replicas=maximum(replicas * tp / (layouts.ep * expert_tp), 1.0),
        expert_load=expert_load,
        full_recompute=1.0 * (layouts.recompute == "full") if training else 0.0,
        selective_recompute=1.0 * (layouts.recompute == "selective") if training else 0.0,
    )


def busiest_load(setting: Setting, ep: Values) -> Values:
    """Tokens on the busiest expert-parallel rank, over the mean."""
    rank_spread = setting.constants.expert_imbalance * (ep / setting.shape.experts) ** 0.5
    return 1 + rank_spread * worst_of(ep)


def worst_of(count: Values) -> Values:
    """About how many standard deviations the largest of so many normal draws lies above their mean."""
    return (2 * log(count)) ** 0.5
