"""The host's memory on the fullest node: its processes, what they hold as they start, and what is offloaded."""

from typing import NamedTuple

from runner.estimate.memory_interval import BELOW, doubt
from runner.estimate.setting import Setting
from runner.estimate.step import ShardedStep
from runner.estimate.values import GIB, Values, any_, maximum, minimum, where

LAUNCHER_GIB = 0.16
"""A real job's torchrun, and the process above it. It and RANK_GIB are from benchmarks/host_memory.py, on a CPU."""
RANK_GIB = 0.3
"""The interpreter with torch and an engine, without the libraries that ranks share."""
GPU_RANK_GIB = 2.0
"""What the driver, the kernels and the communicators add to a rank that has a GPU. It is assumed, not measured."""


class HostBytes(NamedTuple):
    """Of one rank, besides its process."""

    offloaded_bytes: Values = 0.0
    """On the stage that has most."""
    mean_offloaded_bytes: Values = 0.0
    """Over all stages."""
    starting_bytes: Values = 0.0
    """The weights, where they are made on the host before they go to the device."""


def step_host_bytes(step: ShardedStep, offloaded_bytes: list[Values]) -> HostBytes:
    """`offloaded_bytes` is that of a rank of each of the partition's stages."""
    setting, model, framework = step.setting, step.partition, step.setting.framework
    starting_bytes = most_bytes = all_bytes = 0.0
    if any_(framework.builds_on_host):
        # Where the weights are sharded, a node loads them once, and its ranks take their shares.
        copies = where(step.zero.shards_weights, 1 / node_ranks(setting, step.gpus), 1.0) * framework.builds_on_host
        for stage, held, trained in zip(model.stages, model.held, model.trained, strict=True):
            starting_bytes = maximum(starting_bytes, (stage.copies > 0) * step.stored(held, trained).total)
        starting_bytes = starting_bytes * copies * setting.device.value_bytes
    if any(map(any_, offloaded_bytes)):
        listed = 0.0
        for stage, held, stage_bytes in zip(model.stages, model.held, offloaded_bytes, strict=True):
            most_bytes = maximum(most_bytes, stage.copies * stage_bytes)
            all_bytes, listed = all_bytes + stage.copies * stage_bytes, listed + stage.copies * held.total
        # The other stages offload as much for each parameter as these do.
        others = model.other_stages.copies * model.parameters.held_by(model.other_stages).total
        all_bytes = all_bytes * (1 + others / listed) / step.layouts.pp
    return HostBytes(most_bytes, all_bytes, starting_bytes)


def node_ranks(setting: Setting, gpus: Values) -> Values:
    return minimum(gpus, setting.device.node_gpus)


def node_gib(setting: Setting, gpus: Values, held_gib: Values) -> Values:
    """Of a node whose ranks together hold so much besides their own processes."""
    return LAUNCHER_GIB + node_ranks(setting, gpus) * (RANK_GIB + (1 - setting.device.cpu) * GPU_RANK_GIB) + held_gib


def host_gib(setting: Setting, gpus: Values, host: HostBytes, tensors_gib: Values) -> Values:
    """`tensors_gib` is what a rank has on its device, which on a CPU is the host."""
    if not (any_(setting.device.cpu) or any(map(any_, host))):
        return node_gib(setting, gpus, 0.0)
    ranks = node_ranks(setting, gpus)
    # The ranks of a stage are neighbours, so a node has the fullest stage alone unless it has most of the model.
    running_gib = minimum(ranks * host.offloaded_bytes, gpus * host.mean_offloaded_bytes) / GIB
    running_gib = running_gib + setting.device.cpu * ranks * tensors_gib
    return node_gib(setting, gpus, maximum(running_gib, ranks * host.starting_bytes / GIB))


def least_host_gib(setting: Setting, gpus: Values, offloaded_gib: Values) -> Values:
    """What a node that holds so much is sure to need: nothing that is assumed, or that a careful start avoids."""
    return node_ranks(setting, gpus) * RANK_GIB + offloaded_gib * (1 - doubt(setting, BELOW)["optimizer"])


def host_limit_gib(setting: Setting, gpus: Values) -> Values:
    """What the launcher lets a node have; None where it does not say."""
    whole_gib, each_gib = setting.host_limits_gib
    return whole_gib or (each_gib and each_gib * node_ranks(setting, gpus))
