"""The memory of a training or forward step, on its fullest stage."""

from functools import reduce
from typing import NamedTuple

from runner.core.hardware import BLAS_WORKSPACE_BYTES
from runner.estimate.activations import Saved, global_buffer_bytes, largest_weight, saved_by_kind
from runner.estimate.gradient_buffers import Moments
from runner.estimate.model_state import ModelState
from runner.estimate.pipeline import StageParameters
from runner.estimate.setting import Setting
from runner.estimate.stages import Stage
from runner.estimate.step import ShardedStep
from runner.estimate.values import GIB, Values, any_, dot, maximum, minimum, where

LAYERS_IN_TRANSIT = 2
"""Where activations are offloaded, the device has those of the running layer and of the one that is on its way."""
MLP_TENSORS = 4
"""Those that an eager gated MLP keeps, all of one size."""


class StepMemory(NamedTuple):
    parts_bytes: dict[str, Values]
    offloaded_bytes: list[Values]
    """What a rank of each of the partition's stages keeps on the host."""


def step_memory(step: ShardedStep) -> StepMemory:
    layouts, model = step.layouts, step.partition
    groups = 1.0 * (layouts.tp > 1) + 2.0 * (layouts.pp > 1) + (step.replicas > 1) + (layouts.ep > 1)
    if step.shards is not step.replicas:
        groups = groups + (step.shards > 1) * (step.shards < step.replicas)
    outside_bytes = context_bytes(step.setting, groups + (layouts.cp > 1) + (layouts.sp > 1))
    memory = _StageMemory(step, room_bytes=0.99 * step.setting.device.capacity_bytes - outside_bytes)
    fullest: dict[str, Values] = {}
    allocated_bytes = reserved_bytes = 0.0
    offloaded_bytes = []
    for stage, held, trained in zip(model.stages, model.held, model.trained, strict=True):
        parts, total_bytes, reserve_bytes, host_bytes = memory.of(stage, held, trained)
        offloaded_bytes.append(host_bytes)
        if not fullest:
            fullest, allocated_bytes, reserved_bytes = parts, total_bytes, total_bytes + reserve_bytes
            continue
        present = stage.copies > 0
        if any_(more := present & (total_bytes > allocated_bytes)):
            fullest = {name: where(more, parts[name], old) for name, old in fullest.items()}
            allocated_bytes = where(more, total_bytes, allocated_bytes)
        reserved_bytes = maximum((total_bytes + reserve_bytes) * present, reserved_bytes)
    return StepMemory(
        fullest | {"reserve": reserved_bytes - allocated_bytes, "context": outside_bytes}, offloaded_bytes
    )


def context_bytes(setting: Setting, groups: Values) -> Values:
    """Outside the allocator. On a CPU it is the interpreter and its libraries."""
    constants = setting.constants
    return where(setting.device.cpu, 0.5, constants.context_gib + groups * constants.communicator_gib) * GIB


def _by_layer(step: ShardedStep, kinds: list[Saved]) -> tuple[list[Values], dict[str, Values]]:
    """What one layer of each kind keeps of a micro-batch; and by place, the most that any needs besides as it runs."""
    setting, kept_bytes, working_bytes = step.setting, [], dict.fromkeys(("first", "decoder", "last"), 0.0)
    scales = {"first": 1, "decoder": setting.constants.kept_activations, "last": step.training}
    for layer, saved in zip(setting.shape.kinds, kinds, strict=True):
        kept_bytes.append(saved.kept_bytes * scales[layer.place])
        working_bytes[layer.place] = maximum(working_bytes[layer.place], saved.working_bytes)
    return kept_bytes, working_bytes


class _Activations(NamedTuple):
    """Of all micro-batches in flight, at the moments at which memory may peak."""

    kept_bytes: Values
    loss_bytes: Values
    layer_bytes: Values
    """As the first layer goes backward."""
    embedding_bytes: Values
    """As the embedding or a vision tower does."""
    freed_bytes: Values
    """By the layers of one virtual stage, as they go backward."""
    host_bytes: Values


class _StageMemory:
    def __init__(self, step: ShardedStep, room_bytes: Values) -> None:
        setting, shard, framework = step.setting, step.shard, step.setting.framework
        self.step, self.room_bytes, self.state = step, room_bytes, ModelState(step)
        saved = saved_by_kind(step)
        self.kept_bytes, self.working_bytes = _by_layer(step, saved)
        self.block_bytes = reduce(maximum, [kind.block_bytes for kind in saved])
        """What the backward pass of one block brings back from the host."""
        self.forward_bytes = reduce(maximum, [kind.forward_bytes for kind in saved])
        kinds = zip(setting.shape.kinds, self.kept_bytes, strict=True)
        self.decoder_bytes = [0.0 if layer.place == "first" else kept_bytes for layer, kept_bytes in kinds]
        self.further_bytes: list[Values] = []
        """What a layer of each kind keeps besides, if `recompute_layers` spares it."""
        if unrecomputed := step.unrecomputed():
            all_bytes, self.spared_working_bytes = _by_layer(unrecomputed, saved_by_kind(unrecomputed))
            self.further_bytes = [more - less for more, less in zip(all_bytes, self.kept_bytes, strict=True)]

        value_bytes, tile = setting.device.value_bytes, framework.loss_tile
        self.state_bytes = shard.residual_tokens * (setting.shape.hidden * value_bytes)
        # A tile's gradient is written over its logits, beside one fp32 copy.
        logits = minimum(shard.tokens, where(tile, tile, shard.tokens)) * setting.shape.vocab / shard.tp
        self.logits_bytes = logits * where(tile, value_bytes + 4, framework.loss_peak_bytes)
        if any_(keeps := framework.tiles_keep_logits * (tile > 0)):
            all_logits = shard.tokens * setting.shape.vocab / shard.tp
            self.logits_bytes = self.logits_bytes + keeps * (all_logits * value_bytes - logits * 4 * framework.compile)
        self.table_bytes = step.partition.trained_parameters.head * value_bytes * step.training
        head_gradient_bytes = self.table_bytes * (1 - framework.fused_accumulation)
        # A tiled loss makes the head's gradient beside the logits. Otherwise only the logits' own is left by then.
        loss_bytes = where(
            tile,
            self.logits_bytes + head_gradient_bytes + self.state_bytes * step.training,
            maximum(self.logits_bytes, logits * value_bytes + head_gradient_bytes + self.state_bytes * step.training),
        )
        self.working_bytes["last"] = maximum(self.working_bytes["last"], loss_bytes)
        self.waiting_bytes = head_gradient_bytes * setting.shape.tied_embeddings
        """A tied head's gradient, until the embedding's is added to it."""
        self.weight = largest_weight(step)
        self.last_norm_bytes = self.state_bytes * (2 + 4 / value_bytes * step.training * (1 - framework.fused_norm))
        workspace_bytes = where(framework.kernel_libraries, setting.constants.workspace_gib * GIB, BLAS_WORKSPACE_BYTES)
        self.lasting_bytes = (1 - setting.device.cpu) * workspace_bytes + global_buffer_bytes(step)

    def _held(self, counts: list[Values], in_flight: list[Values], each_bytes: list[Values]) -> Values:
        """A rank cannot hold more micro-batches than there are."""
        if not self.step.training:
            return dot(counts, each_bytes)
        return minimum(dot(in_flight, each_bytes), self.step.schedule.micro_batches * dot(counts, each_bytes))

    def _activations(self, stage: Stage) -> _Activations:
        step, working, framework = self.step, self.working_bytes, self.step.setting.framework
        kept_bytes, layer_bytes = self._held(stage.counts, stage.in_flight, self.kept_bytes), working["decoder"]
        freed_bytes = dot(stage.counts, self.decoder_bytes)
        if self.further_bytes:
            further_bytes = self._held(stage.spared, stage.spared_in_flight, self.further_bytes)
            # The spared layers go backward first, and leave room for the others to be recomputed in.
            layer_bytes = where(further_bytes, self.spared_working_bytes["decoder"], layer_bytes)
            kept_bytes, freed_bytes = kept_bytes + further_bytes, freed_bytes + dot(stage.spared, self.further_bytes)
        in_flight = step.schedule.in_flight(stage.position) if step.training else 1.0
        host_bytes = returning_bytes = 0.0
        if step.training and any_(framework.activation_offload):
            leaving = 1 - LAYERS_IN_TRANSIT / maximum(in_flight * stage.layers, LAYERS_IN_TRANSIT)
            kinds = zip(step.setting.shape.kinds, self.kept_bytes, strict=True)
            ends_bytes = self._held(stage.counts, stage.in_flight, [layer.end * kept for layer, kept in kinds])
            staying_bytes = (1 - leaving) * (kept_bytes - ends_bytes)
            staying_bytes = where(framework.offloads_by_tensor, minimum(staying_bytes, self.block_bytes), staying_bytes)
            # Until the backward pass asks for them, only the last tensor is on the device.
            by_tensor = framework.activation_offload * framework.offloads_by_tensor
            last_bytes = maximum(self.state_bytes, (1 - step.full_recompute) * self.block_bytes / MLP_TENSORS)
            returning_bytes = by_tensor * maximum(staying_bytes - last_bytes, 0.0)
            host_bytes = framework.activation_offload * (kept_bytes - ends_bytes - staying_bytes)
            kept_bytes, freed_bytes = kept_bytes - host_bytes, freed_bytes * (1 - framework.activation_offload)
        if any_(framework.layer_graphs):  # each has a copy of its input, and their pool is not the ends' to use
            graphs_bytes = framework.layer_graphs * (in_flight * stage.layers * self.state_bytes + layer_bytes)
            kept_bytes, layer_bytes = kept_bytes + graphs_bytes, layer_bytes * (1 - framework.layer_graphs)
            freed_bytes = freed_bytes * (1 - framework.layer_graphs)
        if any_(keeps := (1 - stage.last) * (1 - framework.frees_outputs)):  # what it has handed on
            kept_bytes = kept_bytes + keeps * in_flight * self.state_bytes
        waiting_bytes = stage.first * stage.last * self.waiting_bytes
        freed_bytes = freed_bytes / step.layouts.vpp
        first_bytes = maximum(working["first"], self.table_bytes + self.state_bytes)
        forward_bytes = kept_bytes - returning_bytes if any_(returning_bytes) else kept_bytes
        return _Activations(
            kept_bytes=forward_bytes,
            loss_bytes=forward_bytes + stage.last * (working["last"] + self.last_norm_bytes),
            layer_bytes=kept_bytes + layer_bytes + waiting_bytes,
            embedding_bytes=stage.first * (kept_bytes - freed_bytes + first_bytes + waiting_bytes),
            freed_bytes=freed_bytes,
            host_bytes=host_bytes,
        )

    def _peak(self, stage: Stage, passes: _Activations, moments: Moments) -> tuple[Values, Values, Values]:
        """Activations, gradients and buffers, at the moment of the passes at which their sum is largest."""
        layers = maximum(stage.layers / self.step.layouts.vpp, 1.0)
        others = [(passes.embedding_bytes, moments.embedding)]
        if any_(moments.prefetched_bytes):
            ahead = moments.loss._replace(buffers_bytes=moments.loss.buffers_bytes + moments.prefetched_bytes)
            others.append((passes.kept_bytes + self.forward_bytes, ahead))
        for held in moments.layers:
            done = minimum(held.layers_done, layers - 1) / layers if any_(held.layers_done) else 0.0
            others.append((passes.layer_bytes - done * passes.freed_bytes, held))
        peak = passes.loss_bytes, *moments.loss[:2]
        for activations_bytes, held in others:
            if held is moments.loss:  # the same throughout, so there is less to compare
                peak = maximum(peak[0], activations_bytes), *peak[1:]
                continue
            more = activations_bytes + held[0] + held[1] > peak[0] + peak[1] + peak[2]
            peak = where(more, activations_bytes, peak[0]), where(more, held[0], peak[1]), where(more, held[1], peak[2])
        return peak

    def of(
        self, stage: Stage, held: StageParameters, trained: StageParameters
    ) -> tuple[dict[str, Values], Values, Values, Values]:
        """The tensors by part, their sum, the allocator's reserve, and what is on the host."""
        setting = self.step.setting
        constants, on_gpu = setting.constants, 1 - setting.device.cpu
        state, passes = self.state.of(stage, held, trained, self.weight), self._activations(stage)
        activations_bytes, gradients_bytes, buffers_bytes = self._peak(stage, passes, state.moments)
        passing_bytes = activations_bytes + buffers_bytes
        # The optimizer's step comes after the passes. What it needs beyond them is gradients first, and then buffers.
        at_step = state.moments.step
        beyond_bytes = maximum(at_step[0] + at_step[1] - passing_bytes - gradients_bytes, 0.0)
        later_bytes = minimum(beyond_bytes, maximum(at_step[0] - gradients_bytes, 0.0))
        # The allocator keeps the blocks of the passes, which are too small for the step's flat buffers.
        cached_bytes = minimum(activations_bytes, maximum(at_step[1] - buffers_bytes, 0.0))

        logits_bytes = minimum(stage.last * self.logits_bytes, activations_bytes)
        parts = {
            "weights": state.weights_bytes,
            "gradients": gradients_bytes + later_bytes,
            "optimizer": state.optimizer_bytes,
            "activations": activations_bytes - logits_bytes,
            "logits": logits_bytes,
            "buffers": buffers_bytes + beyond_bytes - later_bytes + self.lasting_bytes,
        }
        total_bytes = sum(parts.values())
        # Unlike fragments, the cached blocks are given back when the device fills up.
        reserve_bytes = constants.fragmentation * passing_bytes
        reserve_bytes = reserve_bytes + minimum(
            cached_bytes, maximum(self.room_bytes - total_bytes - reserve_bytes, 0.0)
        )
        reserve_bytes = maximum(reserve_bytes, state.startup_bytes - total_bytes)
        return parts, total_bytes, on_gpu * reserve_bytes, state.host_bytes + passes.host_bytes
