"""The time of a training or forward step: stages, the pipeline's schedule, data parallelism and the optimizer."""

from functools import reduce
from operator import sub

from runner.estimate.block_time import BlockTime, LayerTime
from runner.estimate.data_parallel import DataParallel
from runner.estimate.operators import Linear
from runner.estimate.optimizers import newton_schulz, optimizer
from runner.estimate.pipeline import StageParameters
from runner.estimate.step import ShardedStep, worst_of
from runner.estimate.values import Values, any_, dot, maximum, minimum, where


class StepTime:
    def __init__(self, step: ShardedStep) -> None:
        self.step, self.layouts = step, step.layouts
        self.framework, self.device = step.setting.framework, step.setting.device
        self.timer = BlockTime(step)
        self.network = self.timer.network
        self.pp_group = self.network.group(step.layouts.pp, step.layouts.tp * step.replicas)
        self.layers = reduce(maximum, [stage.layers for stage in step.partition.stages])
        held, trained = step.partition.held, step.partition.trained
        self.held = self.trained = _fullest(held)
        if trained is not held:
            self.trained = _fullest(trained)
            self.held = step.stored(self.held, self.trained)
        self.sends_s = self._sends()
        self._covers_sends = self.framework.pp_overlap * (step.layouts.vpp > 1)
        self.dp_each, self.dp_once = DataParallel(step, self.network, self.layers, self.held, self.trained).traffic()
        self._forward_share = 1 / (3 - step.setting.shape.adapted + step.full_recompute) if step.training else 1.0
        self.fetches_s = self._fetches()

    def breakdown(self) -> dict[str, Values]:
        step, layouts, kinds = self.step, self.layouts, self.timer.by_kind()
        micro_batches = step.schedule.micro_batches
        if unrecomputed := step.unrecomputed():  # as further kinds: what a layer that is spared takes less
            pairs = zip(BlockTime(unrecomputed).by_kind(), kinds, strict=True)
            kinds = [*kinds, *(LayerTime(*map(sub, spared, whole)) for spared, whole in pairs)]
        counts, device_s, stage_s, all_stages_s, stall_s = self._slowest(kinds)
        by_part = zip(LayerTime._fields, zip(*kinds, strict=True), strict=True)
        each = {name: dot(counts, seconds) for name, seconds in by_part if name != "dispatch"}
        each["host"] = maximum(stage_s - device_s, 0.0)
        each["pp"], each["dp"], *spare_s = self._waits(stage_s)
        if any_(self.fetches_s):
            each["offload"] = each["offload"] + self.network.exposed(self.fetches_s, stage_s)
        times = {name: micro_batches * seconds for name, seconds in each.items()}
        # In a full interleaved pipeline a chunk's gradients are ready while the other chunks still work.
        beside = maximum((micro_batches >= layouts.pp) * layouts.pp * (1 - 1 / layouts.vpp), 1.0)
        once_s, _, _ = self.dp_once.waits(self.network, *(beside * pass_s for pass_s in spare_s))
        tied_bytes = step.training * step.partition.trained_parameters.tied * step.reduce_bytes
        bubble_s = step.schedule.bubble_s(stage_s + each["pp"] + each["dp"], all_stages_s, 1 / layouts.vpp)
        return times | {
            "dp": times["dp"] + once_s + self.network.send(self.pp_group, tied_bytes),
            "bubble": bubble_s + micro_batches * stall_s,
            "optimizer": self._optimizer() if step.training else 0.0,
            "stragglers": times["compute"] * step.setting.constants.straggler_spread * worst_of(step.gpus),
        }

    def _slowest(self, kinds: list[LayerTime]) -> tuple[list[Values], Values, Values, Values, Values]:
        """The slowest stage's counts; its time on the device, and with the host; all stages' time with waits.

        And how much longer a micro-batch takes because virtual stages are uneven.
        """
        on_device, on_host = [kind.device_s for kind in kinds], [kind.dispatch for kind in kinds]
        counts: list[Values] = []
        slowest_device_s = slowest_s = all_stages_s = stalled_s = 0.0
        others = self.step.partition.other_stages
        for stage in [*self.step.partition.stages, *[others] * any_(others.copies)]:
            own = [*stage.counts, *stage.spared][: len(kinds)]
            device_s = dot(own, on_device)
            stage_s = self.timer.kernels.pace(device_s, dot(own, on_host)) * (stage.copies > 0)
            pp_s, dp_s, _, _ = self._waits(stage_s)
            all_stages_s = all_stages_s + stage.copies * (stage_s + pp_s + dp_s)
            if any_(stage.waits):
                shape = self.step.setting.shape
                in_all = [layer.count * (layer.place == "decoder") for layer in shape.kinds]
                stalled_s = stage_s + stage.waits * dot(in_all, on_device[: len(in_all)]) / shape.layers
            if not counts:
                counts, slowest_device_s, slowest_s = own, device_s, stage_s
            elif stage is not others and any_(slower := stage_s > slowest_s):
                counts = [where(slower, *pair) for pair in zip(own, counts, strict=True)]
                slowest_device_s, slowest_s = where(slower, device_s, slowest_device_s), maximum(stage_s, slowest_s)
        return counts, slowest_device_s, slowest_s, all_stages_s, maximum(stalled_s - slowest_s, 0.0)

    def _waits(self, stage_s: Values) -> tuple[Values, Values, Values, Values]:
        """A micro-batch's exposed pp and dp time, and how much of each pass is left to hide anything else."""
        cover_s = self._covers_sends * stage_s
        spare_s = stage_s - minimum(self.sends_s, cover_s)
        forward_s = self._forward_share * spare_s
        pp_s = self.network.exposed(self.sends_s, cover_s, sends=True)
        return pp_s, *self.dp_each.waits(self.network, forward_s, spare_s - forward_s)

    def _sends(self) -> Values:
        """Between stages, for one micro-batch. Each tensor-parallel rank sends its share, and the group gathers."""
        step, layouts, network = self.step, self.layouts, self.network
        if not any_(layouts.pp > 1):
            return 0.0
        state_bytes = step.shard.tokens * (step.setting.shape.hidden * self.device.value_bytes)
        gather_s = (1 - layouts.sequence_parallel) * network.all_gather(self.timer.tp_group, state_bytes)
        send_s = network.send(self.pp_group, state_bytes / layouts.tp) + gather_s
        return (layouts.pp > 1) * (1 + step.training) * layouts.vpp * send_s

    def _fetches(self) -> Values:
        """What crosses the host's link beside a micro-batch.

        An offloaded shard of the weights comes each time that it is gathered, and one of the gradients goes to an
        offloaded optimizer each time that it is reduced.
        """
        step, framework, moved_bytes = self.step, self.framework, 0.0
        if any_(framework.param_offload):
            shard_bytes = step.share_of(self.held) * self.device.value_bytes
            moved_bytes = framework.param_offload * step.zero.micro_batch_gathers * shard_bytes
        if step.training and any_(sends := step.gradients_on_host):
            moved_bytes = moved_bytes + sends * step.share_of(self.trained) * step.reduce_bytes
        return moved_bytes / self.network.host_bytes_s

    def _optimizer(self) -> Values:
        step, framework = self.step, self.framework
        updated = where(step.zero.shards_optimizer, step.share_of(self.trained), self.trained.total)
        update_s = self.timer.kernels.update(updated)
        if any_(framework.optimizer_offload):
            moved_bytes = step.reduce_bytes * (1 - step.gradients_on_host)
            moved_bytes = moved_bytes + self.device.value_bytes * (1 - framework.param_offload)
            stepping_s = optimizer(framework.optimizer).traffic_share / step.setting.constants.host_adam_parameters_s
            on_host_s = moved_bytes / self.device.host_link_bytes_s + stepping_s
            update_s = where(framework.optimizer_offload, updated * on_host_s, update_s)
        if any_(orthogonalises := optimizer(framework.optimizer).orthogonalises):
            update_s = update_s + orthogonalises * self._newton_schulz_s()
        return update_s + self.timer.kernels.step_host_s(self.layers)

    def _newton_schulz_s(self) -> Values:
        """Under ZeRO each matrix has one owner, as in Megatron's layer-wise distributed optimizer."""
        step, kinds_s = self.step, []
        owners = [where(step.zero.shards_optimizer, ranks, 1.0) for ranks in (step.shards, step.expert_shards)]
        for layer in step.setting.shape.kinds:
            work = None if layer.end else step.work(layer, dropout=False) or step.text  # a tower steps with no images
            work = work and work._replace(tiled_mlp=0.0)
            weights = [op for cost in layer.blocks if work for op in cost.listed(work) if isinstance(op, Linear)]
            gemms = ((gemm, owners[weight.routed]) for weight in weights for gemm in newton_schulz(weight))
            kinds_s.append(sum(self.timer.kernels.forward(gemm) / ranks for gemm, ranks in gemms))
        return reduce(maximum, [dot(stage.counts, kinds_s) for stage in step.partition.stages])


def _fullest(stages: list[StageParameters]) -> StageParameters:
    fullest = stages[0]
    for held in stages[1:]:
        more = held.total > fullest.total
        fullest = StageParameters(*(where(more, *pair) for pair in zip(held, fullest, strict=True)))
    return fullest
