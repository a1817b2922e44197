"""The time of a training or forward step: stages, the pipeline's schedule, data parallelism and the optimizer."""

from runner.estimate.block_time import BlockTime, LayerTime
from runner.estimate.pipeline import StageParameters
from runner.estimate.step import ShardedStep, worst_of
from runner.estimate.values import Values, any_, ceil, dot, maximum, minimum, where


class StepTime:
    def __init__(self, step: ShardedStep) -> None:
        self.step, self.layouts = step, step.layouts
        self.framework, self.device = step.setting.framework, step.setting.device
        self.timer = BlockTime(step)
        self.network = self.timer.network
        self.pp_group = self.network.group(step.layouts.pp, step.layouts.tp * step.replicas)
        self.dp_group = self.network.group(step.replicas, step.layouts.tp)
        self.layers = ceil(step.setting.shape.layers / step.layouts.pp)
        held, trained = step.partition.held, step.partition.trained
        self.held = _fullest(held)
        self.trained = self.held if trained is held else _fullest(trained)
        self.sends_s = self._sends()
        self._covers_sends = self.framework.pp_overlap * (step.layouts.vpp > 1)
        self.dp_each_s, self.dp_once_s = self._data_parallel()

    def breakdown(self) -> dict[str, Values]:
        step, layouts, kinds = self.step, self.layouts, self.timer.by_kind()
        micro_batches = step.schedule.micro_batches
        counts, device_s, stage_s, all_stages_s = self._slowest(kinds)
        by_part = zip(LayerTime._fields, zip(*kinds, strict=True), strict=True)
        each = {name: dot(counts, seconds) for name, seconds in by_part if name != "dispatch"}
        each["host"] = maximum(stage_s - device_s, 0.0)
        each["pp"], each["dp"], spare_s = self._waits(stage_s)
        times = {name: micro_batches * seconds for name, seconds in each.items()}
        # In a full interleaved pipeline a chunk's gradients are ready while the other chunks still work.
        beside = maximum((micro_batches >= layouts.pp) * layouts.pp * (1 - 1 / layouts.vpp), 1.0)
        once_s = self.network.exposed(self.dp_once_s, self.framework.dp_overlap * beside * spare_s)
        tied_bytes = step.training * step.partition.trained_parameters.tied * self.framework.reduce_bytes
        chunk_share = ceil(self.layers / layouts.vpp) / self.layers
        return times | {
            "dp": times["dp"] + once_s + self.network.send(self.pp_group, tied_bytes),
            "bubble": step.schedule.bubble_s(stage_s + each["pp"] + each["dp"], all_stages_s, chunk_share),
            "optimizer": self._optimizer() if step.training else 0.0,
            "stragglers": times["compute"] * step.setting.constants.straggler_spread * worst_of(step.gpus),
        }

    def _slowest(self, kinds: list[LayerTime]) -> tuple[list[Values], Values, Values, Values]:
        """The slowest stage's counts; its time on the device, and with the host; all stages' time with waits."""
        on_device, on_host = [kind.device_s for kind in kinds], [kind.dispatch for kind in kinds]
        counts: list[Values] = []
        slowest_device_s = slowest_s = all_stages_s = 0.0
        for stage in self.step.partition.stages:
            device_s = dot(stage.counts, on_device)
            stage_s = self.timer.kernels.pace(device_s, dot(stage.counts, on_host)) * (stage.copies > 0)
            pp_s, dp_s, _ = self._waits(stage_s)
            all_stages_s = all_stages_s + stage.copies * (stage_s + pp_s + dp_s)
            if not counts:
                counts, slowest_device_s, slowest_s = stage.counts, device_s, stage_s
                continue
            slower = stage_s > slowest_s
            counts = [where(slower, *pair) for pair in zip(stage.counts, counts, strict=True)]
            slowest_device_s, slowest_s = where(slower, device_s, slowest_device_s), maximum(stage_s, slowest_s)
        return counts, slowest_device_s, slowest_s, all_stages_s

    def _waits(self, stage_s: Values) -> tuple[Values, Values, Values]:
        """A micro-batch's exposed pp and dp time, and how much of `stage_s` is left to hide anything else."""
        cover_s = self._covers_sends * stage_s
        spare_s = stage_s - minimum(self.sends_s, cover_s)
        pp_s, dp_s = self.network.exposed(self.sends_s, cover_s), self.network.exposed(self.dp_each_s, spare_s)
        return pp_s, dp_s, maximum(spare_s - self.dp_each_s, 0.0)

    def _sends(self) -> Values:
        """Between stages, for one micro-batch. Each tensor-parallel rank sends its share, and the group gathers."""
        step, layouts, network = self.step, self.layouts, self.network
        if not any_(layouts.pp > 1):
            return 0.0
        state_bytes = step.shard.tokens * (step.setting.shape.hidden * self.device.value_bytes)
        gather_s = (1 - layouts.sequence_parallel) * network.all_gather(self.timer.tp_group, state_bytes)
        sync_s = self.framework.pipeline_syncs * step.setting.constants.pipeline_sync_s
        send_s = network.send(self.pp_group, state_bytes / layouts.tp) + gather_s + sync_s
        return (layouts.pp > 1) * (1 + step.training) * layouts.vpp * send_s

    def _data_parallel(self) -> tuple[Values, Values]:
        """Before any overlap: for each micro-batch, and once a step. Only what trains is reduced and updated."""
        zero, value_bytes = self.step.zero, self.device.value_bytes
        gather_s = self._sweep_s(self.held, value_bytes)
        if not self.step.training:
            return zero.shards_weights * gather_s, 0.0
        scatter_s = self._sweep_s(self.trained, maximum(self.framework.reduce_bytes, value_bytes))
        updated_s = gather_s if self.trained is self.held else self._sweep_s(self.trained, value_bytes)
        each_s = zero.micro_batch_gathers * gather_s + zero.micro_batch_scatters * scatter_s
        return each_s, zero.step_gathers * updated_s + (zero.step_scatters + 2 * zero.step_all_reduces) * scatter_s

    def _sweep_s(self, parameters: StageParameters, bytes_each: Values) -> Values:
        """To gather or reduce-scatter all of these."""
        step, network, halved = self.step, self.network, self.step.zero.step_all_reduces
        dense = parameters.blocks + parameters.ends
        # Megatron's buckets hold 40 million parameters, or a million for each rank.
        buckets = maximum(dense / maximum(4e7, 1e6 * step.replicas), 1.0)
        calls = where(step.zero.by_layer, self.layers, minimum(self.layers, buckets))
        seconds = network.all_gather(self.dp_group, dense * bytes_each, calls, halved)
        if any_(parameters.experts):
            group = network.group(step.expert_replicas, self.layouts.ep * step.shard.expert_tp)
            expert_calls = calls * (parameters.experts > 0)
            seconds = seconds + network.all_gather(group, parameters.experts * bytes_each, expert_calls, halved)
        return seconds

    def _optimizer(self) -> Values:
        step, framework = self.step, self.framework
        updated = where(step.zero.shards_optimizer, step.share_of(self.trained), self.trained.total)
        on_device_s = self.timer.kernels.update(updated)
        on_host_s = (framework.reduce_bytes + self.device.value_bytes) / self.device.host_link_bytes_s
        on_host_s = on_host_s + 1 / step.setting.constants.host_adam_parameters_s
        update_s = where(framework.optimizer_offload, updated * on_host_s, on_device_s)
        return update_s + self.timer.kernels.step_host_s(self.layers)


def _fullest(stages: list[StageParameters]) -> StageParameters:
    fullest = stages[0]
    for held in stages[1:]:
        more = held.total > fullest.total
        fullest = StageParameters(*(where(more, *pair) for pair in zip(held, fullest, strict=True)))
    return fullest
