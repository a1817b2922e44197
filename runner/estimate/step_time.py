"""The time of a training or forward step: stages, the pipeline's schedule, data parallelism and the optimizer."""

from runner.estimate.block_time import BlockTime, Piece
from runner.estimate.pipeline import Stage, StageParameters
from runner.estimate.step import ShardedStep, worst_of
from runner.estimate.values import Values, any_, ceil, maximum, minimum, where


class StepTime:
    def __init__(self, step: ShardedStep) -> None:
        self.step, self.layouts, self.framework, self.device = (
            step,
            step.layouts,
            step.setting.framework,
            step.setting.device,
        )
        self.timer = BlockTime(step)
        self.network = self.timer.network
        self.pp_group = self.network.group(step.layouts.pp, step.layouts.tp * step.replicas)
        self.layers = ceil(step.setting.shape.layers / step.layouts.pp)
        self.held = _fullest(step.holdings)
        self.sends_s = self._sends()
        self.dp_each_s, self.dp_once_s = self._data_parallel()

    def breakdown(self) -> dict[str, Values]:
        step, layouts, pieces = self.step, self.layouts, self.timer.pieces()
        stage, device_s, stage_s, all_stages_s = self._slowest(pieces)
        each = {name: _over(stage, [getattr(piece, name) for piece in pieces]) for name in Piece._fields[:-1]}
        each["host"] = maximum(stage_s - device_s, 0.0)
        each["pp"], each["dp"], spare_s = self._waits(stage_s)
        times = {name: step.micro_batches * seconds for name, seconds in each.items()}
        # In a full interleaved pipeline a chunk's gradients are ready while the other chunks still work.
        beside = maximum((step.micro_batches >= layouts.pp) * layouts.pp * (1 - 1 / layouts.vpp), 1.0)
        once_s = self.network.exposed(self.dp_once_s, self.framework.dp_overlap * beside * spare_s)
        tied_bytes = step.training * step.parts.tied_embeddings * step.parts.head * self.framework.reduce_bytes
        return times | {
            "dp": times["dp"] + once_s + self.network.send(self.pp_group, tied_bytes),
            "bubble": self._bubble(stage_s + each["pp"] + each["dp"], all_stages_s),
            "optimizer": self._optimizer() if step.training else 0.0,
            "stragglers": times["compute"] * step.setting.constants.straggler_spread * worst_of(step.gpus),
        }

    def _slowest(self, pieces: tuple[Piece, ...]) -> tuple[Stage, Values, Values, Values]:
        """The stage that sets the pace; its time on the device, and with the host; all stages' time with waits."""
        on_device, on_host = [piece.device_s for piece in pieces], [piece.dispatch for piece in pieces]
        slowest: list[Values] = []
        all_stages_s = 0.0
        for stage in self.step.stages:
            device_s = _over(stage, on_device)
            stage_s = self.timer.kernels.pace(device_s, _over(stage, on_host)) * (stage.copies > 0)
            pp_s, dp_s, _ = self._waits(stage_s)
            all_stages_s = all_stages_s + stage.copies * (stage_s + pp_s + dp_s)
            own = [*stage, device_s, stage_s]
            if slowest:
                slower = stage_s > slowest[-1]
                own = [where(slower, *pair) for pair in zip(own, slowest, strict=True)]
            slowest = own
        return Stage(*slowest[:-2]), slowest[-2], slowest[-1], all_stages_s

    def _waits(self, stage_s: Values) -> tuple[Values, Values, Values]:
        """A micro-batch's exposed pp and dp time, and how much of `stage_s` is left to hide anything else."""
        cover_s = self.framework.pp_overlap * (self.layouts.vpp > 1) * stage_s
        spare_s = stage_s - minimum(self.sends_s, cover_s)
        pp_s, dp_s = self.network.exposed(self.sends_s, cover_s), self.network.exposed(self.dp_each_s, spare_s)
        return pp_s, dp_s, maximum(spare_s - self.dp_each_s, 0.0)

    def _bubble(self, stage_s: Values, all_stages_s: Values) -> Values:
        """Filling and draining pass through every other stage, a chunk at a time: (pp - 1) / vpp stages' time."""
        chunk, micro_batches = ceil(self.layers / self.layouts.vpp) / self.layers, self.step.micro_batches
        # With fewer micro-batches than stages, the first one's way through all the chunks is what takes longest.
        starved_s = all_stages_s - stage_s * (micro_batches - (micro_batches - 1) * chunk)
        return maximum(maximum((all_stages_s - stage_s) * chunk, starved_s), 0.0)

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
        """Before any overlap: for each micro-batch, and once a step."""
        step, held, framework, network, zero = self.step, self.held, self.framework, self.network, self.layouts.zero
        group = network.group(step.replicas, self.layouts.tp)
        # Megatron's buckets hold 40 million parameters, or a million for each rank; ZeRO 3 goes by layer.
        buckets = maximum((held.blocks + held.ends) / maximum(4e7, 1e6 * step.replicas), 1.0)
        calls = where(maximum(zero == 3, framework.fsdp), self.layers, minimum(self.layers, buckets))

        halved = 1.0 * (zero == 0)

        def sweep_s(bytes_each: Values) -> Values:
            """All the rank's parameters, gathered or reduce-scattered."""
            seconds = network.all_gather(group, (held.blocks + held.ends) * bytes_each, calls, halved)
            if any_(held.experts):
                experts = network.group(step.expert_replicas, self.layouts.ep * step.shard.expert_tp)
                own_calls = calls * (held.experts > 0)
                seconds = seconds + network.all_gather(experts, held.experts * bytes_each, own_calls, halved)
            return seconds

        gather_s = sweep_s(self.device.value_bytes)
        if not step.training:
            return (zero == 3) * gather_s, 0.0
        reduce_s = sweep_s(maximum(framework.reduce_bytes, self.device.value_bytes))
        regathers = where(zero == 3, 2.0, (zero == 2) * framework.fsdp)
        each_s = regathers * gather_s + (zero >= 2) * reduce_s
        return each_s, (zero < 2) * reduce_s + where(zero == 0, reduce_s, (regathers == 0) * gather_s)

    def _optimizer(self) -> Values:
        step, framework = self.step, self.framework
        updated = where(self.layouts.zero >= 1, step.share_of(self.held), self.held.total)
        on_device_s = self.timer.kernels.update(updated)
        on_host_s = (framework.reduce_bytes + self.device.value_bytes) / self.device.host_link_bytes_s
        on_host_s = on_host_s + 1 / step.setting.constants.host_adam_parameters_s
        update_s = where(framework.optimizer_offload, updated * on_host_s, on_device_s)
        return update_s + self.timer.kernels.step_host_s(self.layers)


def _over(stage: Stage, by_piece: list[Values]) -> Values:
    dense, mixed, front, head = by_piece
    return stage.dense_layers * dense + stage.moe_layers * mixed + stage.first * front + stage.last * head


def _fullest(holdings: list[StageParameters]) -> StageParameters:
    fullest = holdings[0]
    for held in holdings[1:]:
        more = held.total > fullest.total
        fullest = StageParameters(*(where(more, *pair) for pair in zip(held, fullest, strict=True)))
    return fullest
