"""Where a rank stands among those that share its sequences, and DeepSpeed's view of the process group."""

from dataclasses import dataclass
from datetime import timedelta

import deepspeed
import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Place:
    """Neighbouring ranks share a sequence, so that their all-to-alls stay within a node where they can."""

    device: torch.device
    sp: int = 1
    sp_rank: int = 0
    dp_rank: int = 0
    group: dist.ProcessGroup | None = None
    """The ranks that share this one's sequences."""

    def name_of(self, group: dist.ProcessGroup) -> str:
        return "sp" if group is self.group else "dp"

    def share(self, length: int, multiple: int = 1) -> int:
        """How many of `length` rows each rank holds. The last ranks' are filled up with padding."""
        return -(-length // (self.sp * multiple)) * multiple

    def shard(self, whole: torch.Tensor, multiple: int = 1, padding: int = 0) -> torch.Tensor:
        """This rank's share of the last dimension."""
        share = self.share(whole.shape[-1], multiple)
        local = whole[..., self.sp_rank * share : (self.sp_rank + 1) * share]
        return torch.nn.functional.pad(local, (0, share - local.shape[-1]), value=padding)

    def staged(self, table: torch.Tensor) -> torch.Tensor:
        """On the host, where it takes none of the device's memory until its micro-batch runs."""
        return table.contiguous().pin_memory() if self.device.type == "cuda" else table


def take_place(device: torch.device, sp: int, timeout: timedelta | None = None) -> Place:
    """Splits the default process group, real or fake, into groups of `sp` ranks."""
    if device.type == "cpu":
        # DeepSpeed would spend 40 s compiling a shared-memory all-reduce that only inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # It also refuses fp16 on processors without instructions for it, though torch runs it on any.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed()
    # Where it spans all ranks it is still a group of its own, so that a trace tells its collectives from ZeRO's.
    group = dist.new_subgroups(sp, timeout=timeout)[0] if sp > 1 else None
    dp_rank, sp_rank = divmod(dist.get_rank(), sp)
    return Place(device, sp, sp_rank, dp_rank, group)
