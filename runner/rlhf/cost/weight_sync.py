"""Sending a model's weights to its servers, which load whole tensors under the names of the checkpoint.

So every rank of the trainer gathers every tensor, one after another, whatever the server's layout. That is what verl's
get_per_tensor_param and NeMo RL's refit_policy_generation do.
"""

from runner.core.model import Model
from runner.estimate.pipeline import partition
from runner.estimate.setting import Setting
from runner.rlhf.cost.moves import Mesh, Shards
from runner.rlhf.cost.trainer import TRAINER


def checkpoint_tensors(model: Model) -> int:
    """Its matrices, with each expert's apart. Gains and biases are too few to matter."""
    return sum(
        count * weight.copies * weight.parts
        for block, count in model.blocks
        for weight in block.weights
        if weight.gemms and not weight.tied
    )


class WeightSync:
    def __init__(self, setting: Setting, model: Model) -> None:
        """`setting` is the server's."""
        device, (whole,) = setting.device, partition(setting.shape, tp=1.0, pp=1.0, expert_ranks=1.0).held
        self._network, self._domain = setting.network(device, setting.constants), int(device.domain)
        self._dense_bytes = (whole.blocks + whole.ends) * device.value_bytes
        self._expert_bytes = whole.experts * device.value_bytes
        self._bytes = self._dense_bytes + self._expert_bytes
        packing_s = 2 * self._bytes / device.memory_bytes_s  # into the bucket that the server reads
        self.least_s = float(packing_s + checkpoint_tensors(model) * TRAINER.tensor_s / device.host_speed)
        """What it takes between any two layouts."""
        self._times_s: dict[tuple[int, Shards, bool, bool], float] = {}

    def time_s(self, trainer: Mesh, shards: Shards, server: Mesh) -> float:
        first, end = min(trainer.first_gpu, server.first_gpu), max(trainer.end, server.end)
        apart, remote = end - first > trainer.gpus, first // self._domain != (end - 1) // self._domain
        if (key := (trainer.gpus, shards, apart, remote)) not in self._times_s:
            sending_s = self._broadcast_s(trainer.gpus, remote=remote) if apart else 0.0
            self._times_s[key] = float(self.least_s + self._gather_s(trainer.gpus, shards) + sending_s)
        return self._times_s[key]

    def _gather_s(self, gpus: int, shards: Shards) -> float:
        """Over ZeRO's ranks, then from the stage that has it to all others, then over those that split it."""
        network, stage_gpus, seconds = self._network, gpus / shards.pp, 0.0
        for whole_bytes, pieces in ((self._dense_bytes, shards.tp), (self._expert_bytes, shards.expert_ranks)):
            if whole_bytes:
                copies = network.group(max(stage_gpus / pieces, 1.0) if shards.zero3 else 1.0, pieces)
                seconds += network.all_gather(copies, whole_bytes / pieces)
                seconds += network.send(network.group(float(shards.pp), stage_gpus), whole_bytes / pieces)
                seconds += network.all_gather(network.group(float(pieces)), whole_bytes)
        return seconds

    def _broadcast_s(self, gpus: int, *, remote: bool) -> float:
        """A ring from the trainer's first node, through all its ports (verl's nccl_checkpoint_engine.py)."""
        senders = min(gpus, self._domain) if remote else 1
        ring = self._network.group(2.0 * senders, self._domain / senders if remote else 1.0)
        # In a gather a rank lacks all but its own piece, and here it lacks everything.
        return float(self._network.all_gather(ring, self._bytes * ring.size / (ring.size - 1)))
