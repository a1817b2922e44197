"""The bytes of a server's weights on its fullest rank."""

from runner.estimate.pipeline import Partition
from runner.estimate.setting import Setting
from runner.estimate.values import Values, any_, ceil, dot, maximum, where

MXFP4_HIDDEN_TILE, MXFP4_WIDTH_TILE = 256, 128
"""Marlin's and TensorRT-LLM's, in mxfp4_round_up_hidden_size_and_intermediate_size of vLLM's fused_moe/oracle."""


def weights_bytes(setting: Setting, model: Partition, expert_tp: Values) -> Values:
    device, most_bytes = setting.device, 0.0

    def mean_bytes(narrow_bytes: Values, wide_share: Values) -> Values:
        return narrow_bytes + wide_share * (device.value_bytes - narrow_bytes)

    dense_bytes = mean_bytes(device.stored_bytes, maximum(device.only_experts, device.wide_share))
    expert_bytes = mean_bytes(device.stored_bytes * _padding(setting, expert_tp), device.wide_experts_share)
    towers = [layer.on_images * held for layer, held in zip(setting.shape.kinds, model.parameters.ends, strict=True)]
    for stage, held in zip(model.stages, model.held, strict=True):
        ends = held.ends - setting.arguments.language_model_only * dot(stage.counts, towers)
        stage_bytes = held.blocks * dense_bytes + held.experts * expert_bytes + ends * device.value_bytes
        most_bytes = maximum(most_bytes, (stage.copies > 0) * stage_bytes)
    return most_bytes


def _padding(setting: Setting, expert_tp: Values) -> Values:
    """MXFP4's kernels need each side of a rank's share of an expert in whole tiles."""
    if not any_(mxfp4 := setting.device.mxfp4):
        return 1.0
    hidden, width = setting.shape.hidden / MXFP4_HIDDEN_TILE, setting.shape.expert_width / expert_tp / MXFP4_WIDTH_TILE
    return where(mxfp4, ceil(hidden) / hidden * ceil(width) / maximum(width, 1e-9), 1.0)
