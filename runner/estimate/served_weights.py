"""The bytes of a server's weights on its fullest rank."""

from runner.estimate.pipeline import Partition
from runner.estimate.setting import Setting
from runner.estimate.values import Values, maximum


def weights_bytes(setting: Setting, model: Partition, tp: Values, expert_tp: Values) -> Values:
    device, most_bytes = setting.device, 0.0
    for stage, held in zip(model.stages, model.held, strict=True):
        stage_bytes = held.blocks * device.dense_weight_bytes + held.experts * device.weight_bytes
        most_bytes = maximum(most_bytes, (stage.copies > 0) * (stage_bytes + held.ends * device.value_bytes))
    return most_bytes
