"""The memory of a training or forward step, on its fullest stage."""

from typing import NamedTuple

from runner.estimate.activations import saved_by_kind
from runner.estimate.pipeline import Stage, StageParameters
from runner.estimate.setting import Setting
from runner.estimate.step import ShardedStep
from runner.estimate.values import GIB, Values, any_, dot, maximum, minimum, where

ADAM_BYTES = 8
MASTER_BYTES = 4


class _Activations(NamedTuple):
    """Of one micro-batch."""

    kept_bytes: list[Values]
    """By one layer of each kind."""
    working_bytes: dict[str, Values]
    """The most that any layer needs besides while it runs, by its place."""


def step_memory(step: ShardedStep) -> dict[str, Values]:
    """Bytes by part."""
    setting, layouts = step.setting, step.layouts
    activations = _Activations([], dict.fromkeys(("first", "decoder", "last"), 0.0))
    for layer, saved in zip(setting.shape.kinds, saved_by_kind(step), strict=True):
        scale = setting.constants.kept_activations if layer.place == "decoder" else 1.0
        activations.kept_bytes.append(scale * saved.kept_bytes)
        activations.working_bytes[layer.place] = maximum(activations.working_bytes[layer.place], saved.working_bytes)

    groups = 1.0 * (layouts.tp > 1) + 2.0 * (layouts.pp > 1) + (step.replicas > 1) + (layouts.ep > 1)
    outside_bytes = context_bytes(setting, groups + (layouts.cp > 1) + (layouts.sp > 1))
    room_bytes = 0.99 * setting.device.capacity_bytes - outside_bytes
    fullest: dict[str, Values] = {}
    allocated_bytes = reserved_bytes = 0.0
    for stage, held, trained in zip(step.stages, step.held, step.trained, strict=True):
        parts = _stage(step, stage, held, trained, activations, room_bytes)
        reserve_bytes, present = parts.pop("reserve"), stage.copies > 0
        total_bytes = sum(parts.values()) * present
        more = total_bytes > allocated_bytes
        fullest = {name: where(more, parts[name], old) for name, old in fullest.items()} if fullest else parts
        allocated_bytes = maximum(total_bytes, allocated_bytes)
        reserved_bytes = maximum(total_bytes + reserve_bytes * present, reserved_bytes)
    return fullest | {"reserve": reserved_bytes - allocated_bytes, "context": outside_bytes}


def context_bytes(setting: Setting, groups: Values) -> Values:
    """Outside the allocator. On a CPU it is the interpreter and its libraries."""
    constants = setting.constants
    return where(setting.device.cpu, 0.5, constants.context_gib + groups * constants.communicator_gib) * GIB


def _stage(
    step: ShardedStep,
    stage: Stage,
    held: StageParameters,
    trained: StageParameters,
    activations: _Activations,
    room_bytes: Values,
) -> dict[str, Values]:
    setting, shard, framework, constants = step.setting, step.shard, step.setting.framework, step.setting.constants
    shape, value_bytes, on_gpu = setting.shape, setting.device.value_bytes, 1 - setting.device.cpu
    state, stepping_bytes, gathered_bytes = _state(step, stage, held, trained)

    in_flight = step.schedule.in_flight(stage.position) if step.training else 1.0
    state_bytes = shard.residual_tokens * (shape.hidden * value_bytes)
    # Each micro-batch in flight also keeps what it hands on: to the next stage, or to the last norm and the head.
    kept_bytes = in_flight * (dot(stage.counts, activations.kept_bytes) + (1 + stage.last) * state_bytes)
    working_bytes = activations.working_bytes["decoder"]
    for here, place in ((stage.first, "first"), (stage.last, "last")):
        if any_(activations.working_bytes[place]):
            working_bytes = maximum(working_bytes, here * activations.working_bytes[place])
    # Unless it is summed as it is made, a weight's gradient is a tensor of its own for a while.
    loose_bytes = step.training * (1 - framework.fused_accumulation) * value_bytes
    head_gradient_bytes = loose_bytes * step.trained_parameters.head
    embedding_gradient_bytes = loose_bytes * minimum(step.parameters.head, trained.ends)
    logits = (
        minimum(shard.tokens, where(framework.loss_tile, framework.loss_tile, shard.tokens)) * shape.vocab / shard.tp
    )
    # A tile's gradient is written over its logits, beside one fp32 copy.
    logits_bytes = stage.last * logits * where(framework.loss_tile, value_bytes + 4, framework.loss_peak_bytes)

    # The loss, a layer's backward pass and the optimizer's step come one after another, so only the largest counts...
    loss_bytes = logits_bytes + stage.last * (framework.loss_tile > 0) * (head_gradient_bytes + state_bytes)
    passes_bytes = maximum(kept_bytes + maximum(loss_bytes, working_bytes), stage.first * embedding_gradient_bytes)
    peak_bytes = maximum(passes_bytes, stepping_bytes)
    # ...but the allocator keeps the blocks of the passes, which are too small for the step's flat buffers.
    cached_bytes = minimum(passes_bytes, stepping_bytes)
    if any_(framework.holds_gathered):
        gathers = framework.holds_gathered * constants.held_gathers * stage.layers * (shard.tp > 1)
        cached_bytes = cached_bytes + gathers * shard.tokens * (shape.hidden * value_bytes)
    # Unlike fragments, those blocks are given back when the device fills up.
    reserve_bytes = constants.fragmentation * (passes_bytes + gathered_bytes)
    buffers_bytes = gathered_bytes + on_gpu * constants.workspace_gib * GIB
    spare_bytes = room_bytes - (sum(state.values()) + peak_bytes + buffers_bytes + reserve_bytes)
    reserve_bytes = reserve_bytes + minimum(cached_bytes, maximum(spare_bytes, 0.0))
    return state | {
        "activations": passes_bytes - logits_bytes,
        "logits": logits_bytes,
        "buffers": buffers_bytes + peak_bytes - passes_bytes,
        "reserve": on_gpu * reserve_bytes,
    }


def _state(
    step: ShardedStep, stage: Stage, held: StageParameters, trained: StageParameters
) -> tuple[dict[str, Values], Values, Values]:
    """What lasts, what the optimizer's step makes, and the buffers of data parallelism.

    With mixed precision and Adam, the first is the (2 + 2 + 12) bytes a parameter of Rajbhandari et al. 2020, section
    3.1, of which a frozen parameter needs the first term only.
    """
    framework, device, zero = step.setting.framework, step.setting.device, step.zero
    value_bytes, has_replicas = device.value_bytes, step.replicas > 1
    whole, share, layer = _sizes(step, stage, held)
    # With sharded weights, a rank has the running layer and the next one whole, and the ends throughout.
    gathered_bytes = where(zero.shards_weights * has_replicas, (2 * layer + held.ends) * value_bytes, 0.0)
    if not step.training:
        weights_bytes = (whole - held.ends) * device.weight_bytes + held.ends * value_bytes
        weights_bytes = weights_bytes * where(zero.shards_weights, share / maximum(whole, 1.0), 1.0)
        return {"weights": weights_bytes, "gradients": 0.0, "optimizer": 0.0}, 0.0, gathered_bytes

    all_trained, trained_share, trained_layer = (
        (whole, share, layer) if trained is held else _sizes(step, stage, trained)
    )
    mixed_precision = value_bytes < MASTER_BYTES
    # FSDP keeps only the master's shard of a weight that has one, and casts it as it is gathered.
    sharded = where(framework.fsdp * mixed_precision, share - trained_share, share)
    weights_bytes = where(zero.shards_weights, sharded, whole) * value_bytes
    if any_(fp8_copies := device.quantises_inputs * (1 - framework.fsdp) * (1 - framework.fp8_weights)):
        # Transformer Engine keeps each fp8 weight and its transpose.
        weights_bytes = weights_bytes + where(zero.shards_weights, 0.0, fp8_copies * 2 * (whole - held.ends))
    gradients = where(zero.shards_gradients, trained_share, all_trained)
    updated = where(framework.optimizer_offload, 0.0, where(zero.shards_optimizer, trained_share, all_trained))
    state = {
        "weights": weights_bytes,
        "gradients": gradients * where(mixed_precision, framework.gradient_bytes, value_bytes),
        "optimizer": updated * (ADAM_BYTES + where(mixed_precision, MASTER_BYTES, 0.0)),
    }

    # A gradient is whole until it is scattered; a GEMM that sums its own still hands autograd a placeholder.
    tables = 1 + stage.first * stage.last * (1 - step.setting.shape.tied_embeddings)
    scattered_bytes = where(zero.shards_gradients * has_replicas, framework.reduce_bytes, 0.0)
    largest = maximum(trained.ends / tables, trained_layer)
    fresh_bytes = largest * (framework.fused_accumulation * value_bytes + scattered_bytes)
    buckets_bytes = has_replicas * minimum(framework.bucket_bytes, all_trained * value_bytes)
    return state, updated * framework.step_bytes, gathered_bytes + fresh_bytes + buckets_bytes


def _sizes(step: ShardedStep, stage: Stage, parameters: StageParameters) -> tuple[Values, Values, Values]:
    """All of them, the rank's own shard, and those of a mean layer."""
    layer = (parameters.blocks + parameters.experts) / maximum(stage.layers, 1.0)
    return parameters.total, step.share_of(parameters), layer
