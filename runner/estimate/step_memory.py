"""The memory of a training or forward step, on its fullest stage."""

from runner.estimate.activations import Saved, saved
from runner.estimate.pipeline import Stage, StageParameters
from runner.estimate.setting import Setting
from runner.estimate.step import ShardedStep
from runner.estimate.values import GIB, Values, any_, maximum, minimum, where

ADAM_BYTES = 8
MASTER_BYTES = 4


def step_memory(step: ShardedStep) -> dict[str, Values]:
    """Bytes by part."""
    setting, layouts, shape, tower = step.setting, step.layouts, step.setting.shape, step.setting.tower
    square = layouts.seq_len * layouts.seq_len
    dense = mixed = seen = Saved(0.0, 0.0)
    if any_(shape.layers > shape.moe_layers):
        dense = saved(step, shape, step.shard, layouts.seq_len, square, experts=False)
    if any_(shape.moe_layers):
        mixed = saved(step, shape, step.shard, layouts.seq_len, square, experts=True)
    if any_(tower.positions):
        layer = saved(step, tower.blocks, step.tower_shard, tower.positions, tower.pairs, experts=False)
        ends = step.tower_shard.tokens * (tower.patch_values + 4 * tower.blocks.hidden) * setting.device.value_bytes
        present = tower.positions > 0
        seen = Saved(present * (tower.blocks.layers * layer.kept_bytes + ends), present * layer.working_bytes)

    groups = 1.0 * (layouts.tp > 1) + 2.0 * (layouts.pp > 1) + (step.replicas > 1) + (layouts.ep > 1)
    outside_bytes = context_bytes(setting, groups + (layouts.cp > 1) + (layouts.sp > 1))
    room_bytes = 0.99 * setting.device.capacity_bytes - outside_bytes
    fullest: dict[str, Values] = {}
    allocated_bytes = reserved_bytes = 0.0
    for stage, held in zip(step.stages, step.holdings, strict=True):
        parts = _stage(step, stage, held, (dense, mixed, seen), room_bytes)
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
    step: ShardedStep, stage: Stage, held: StageParameters, layers: tuple[Saved, ...], room_bytes: Values
) -> dict[str, Values]:
    dense, mixed, seen = layers
    setting, shard, framework, constants = step.setting, step.shard, step.setting.framework, step.setting.constants
    shape, value_bytes, on_gpu = setting.shape, setting.device.value_bytes, 1 - setting.device.cpu
    state, stepping_bytes, gathered_bytes = _state(step, stage, held)

    in_flight = _in_flight(step, stage) if step.training else 1.0
    state_bytes = shard.residual_tokens * (shape.hidden * value_bytes)
    layers_bytes = stage.dense_layers * dense.kept_bytes + stage.moe_layers * mixed.kept_bytes
    layers_bytes = layers_bytes * constants.kept_activations
    # Each micro-batch in flight also keeps what it hands on: to the next stage, or to the last norm and the head.
    kept_bytes = in_flight * (layers_bytes + stage.first * seen.kept_bytes + (1 + stage.last) * state_bytes)
    working_bytes = maximum(maximum(dense.working_bytes, mixed.working_bytes), stage.first * seen.working_bytes)
    # Unless it is summed as it is made, a weight's gradient is a tensor of its own for a while.
    fresh_bytes = step.training * (1 - framework.fused_accumulation) * step.parts.head * value_bytes
    logits = (
        minimum(shard.tokens, where(framework.loss_tile, framework.loss_tile, shard.tokens)) * shape.vocab / shard.tp
    )
    # A tile's gradient is written over its logits, beside one fp32 copy.
    logits_bytes = stage.last * logits * where(framework.loss_tile, value_bytes + 4, framework.loss_peak_bytes)

    # The loss, a layer's backward pass and the optimizer's step come one after another, so only the largest counts...
    loss_bytes = logits_bytes + stage.last * (framework.loss_tile > 0) * (fresh_bytes + state_bytes)
    passes_bytes = maximum(kept_bytes + maximum(loss_bytes, working_bytes), stage.first * fresh_bytes)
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


def _in_flight(step: ShardedStep, stage: Stage) -> Values:
    """Micro-batches whose activations a stage holds at its peak, from the warm-up of Megatron's schedules."""
    pp, vpp = step.layouts.pp, step.layouts.vpp
    after = pp - 1 - stage.position
    return minimum(where(vpp > 1, (2 * after + (vpp - 1) * pp + 1) / vpp, after + 1), step.micro_batches)


def _state(step: ShardedStep, stage: Stage, held: StageParameters) -> tuple[dict[str, Values], Values, Values]:
    """What lasts, what the optimizer's step makes, and the buffers of data parallelism."""
    framework, device, zero = step.setting.framework, step.setting.device, step.layouts.zero
    value_bytes, whole = device.value_bytes, held.total
    share = step.share_of(held)
    layer = (held.blocks + held.experts) / maximum(stage.layers, 1.0)
    spread = step.replicas > 1
    # ZeRO 3 has the running layer and the next one whole, and the ends throughout.
    gathered_bytes = (zero == 3) * spread * (2 * layer + held.ends) * value_bytes
    if not step.training:
        weights_bytes = (whole - held.ends) * device.weight_bytes + held.ends * value_bytes
        weights_bytes = weights_bytes * where(zero == 3, share / maximum(whole, 1.0), 1.0)
        return {"weights": weights_bytes, "gradients": 0.0, "optimizer": 0.0}, 0.0, gathered_bytes

    updated, on_device = where(zero >= 1, share, whole), 1 - framework.optimizer_offload
    master_bytes = MASTER_BYTES * (value_bytes < MASTER_BYTES)
    weights_bytes = where(zero == 3, share * (1 - framework.fsdp * (master_bytes > 0)), whole) * value_bytes
    # Transformer Engine keeps each fp8 weight and its transpose.
    copies = device.quantises_inputs * (1 - framework.fsdp) * (1 - framework.fp8_weights) * (zero < 3)
    weights_bytes = weights_bytes + copies * 2 * (whole - held.ends)
    gradient_bytes = where(master_bytes, framework.gradient_bytes, value_bytes)
    # A gradient is whole until it is scattered; a product that sums its own still hands autograd a placeholder.
    largest = maximum(held.ends / (1 + stage.first * stage.last * (1 - step.parts.tied_embeddings)), layer)
    fresh_bytes = largest * (framework.fused_accumulation * value_bytes + (zero >= 2) * spread * framework.reduce_bytes)
    buckets_bytes = spread * minimum(framework.bucket_bytes, whole * value_bytes)
    state = {
        "weights": weights_bytes,
        "gradients": where(zero >= 2, share, whole) * gradient_bytes,
        "optimizer": updated * (on_device * (master_bytes + ADAM_BYTES)),
    }
    return state, updated * (on_device * framework.step_bytes), gathered_bytes + fresh_bytes + buckets_bytes
