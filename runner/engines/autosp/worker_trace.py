"""One rank's forward and backward pass, traced with fake tensors and fake collectives: any size, and no GPU."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from runner.engines.autosp.worker_job import AutoSpJob
from runner.engines.autosp.worker_model import ShardedModel
from runner.engines.autosp.worker_ranks import Place, take_place
from runner.engines.autosp.worker_weights import DTYPES, fill_weights


@dataclass(frozen=True)
class Trace:
    """Of one micro-batch on one rank. Kernels' own workspace is not seen, so the bytes are lower bounds."""

    parameters: int
    flops: int
    """Of matrix products and attention, recomputation included."""
    attention_flops: int
    """Causal attention counts as half, and a backward pass counts as two forward passes."""
    saved_bytes: int
    """Held when the forward pass ends. The tiled loss holds the head's gradient by then."""
    activation_bytes: int
    """The peak, over the weights and a full set of gradients."""


@contextlib.contextmanager
def fake_ranks(job: AutoSpJob, device: torch.device, rank: int = 0) -> Iterator[Place]:
    """Makes this process one rank of the job's layout. Its collectives move nothing, and return at once."""
    dist.init_process_group("fake", rank=rank, world_size=job.sp * job.dp, store=FakeStore())
    try:
        yield take_place(device, job.sp)
    finally:
        dist.destroy_process_group()


def trace(job: AutoSpJob, rank: int = 0) -> Trace:
    """Rank 0 has the most heads. ZeRO and the optimizer are left out."""
    with fake_ranks(job, torch.device("cpu"), rank) as place:
        model = ShardedModel(job, place)
        batch = model.micro_batches()[0]
        with FakeTensorMode(allow_non_fake_inputs=True), torch.set_grad_enabled(job.train):
            fill_weights(model.whole, lambda _, shape: nn.Parameter(torch.empty(shape, dtype=DTYPES[job.precision])))
            for parameter in model.parameters():
                parameter.grad = torch.empty_like(parameter)
            with _Meter() as meter:
                loss = model(**vars(batch))
                saved_bytes = meter.live_bytes
                if job.train:
                    loss.backward()
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return Trace(
        parameters, meter.product_flops + meter.attention_flops, meter.attention_flops, saved_bytes, meter.peak_bytes
    )


class _Meter(TorchDispatchMode):
    """Counts each operator's FLOPs, and each storage that it makes until that is freed.

    torch's FlopCounterMode passes over the CPU's attention, and its hooks keep recomputed activations alive.
    """

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = self.product_flops = self.attention_flops = 0

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = operator(*args, **kwargs or {})
        kind = operator.overloadpacket
        if kind is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
            self.attention_flops += _attention_flops(args[0], *args[4:])
        elif kind is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward:
            self.attention_flops += 2 * _attention_flops(args[1], *args[7:])
        elif kind in flop_registry:
            self.product_flops += flop_registry[kind](*args, out_val=outputs)
        if not operator.is_view:
            inputs = _storages((args, kwargs))
            for key, storage in _storages(outputs).items():
                if key not in inputs:
                    self._hold(storage.nbytes())
                    weakref.finalize(storage, self._hold, -storage.nbytes())
        return outputs

    def _hold(self, size: int) -> None:
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    storages = (value.untyped_storage() for value in tree_leaves(values) if isinstance(value, Tensor))
    return {id(storage): storage for storage in storages}


def _attention_flops(query: Tensor, is_causal: bool = False) -> int:
    batch, heads, length, width = query.shape
    flops: int = 4 * batch * heads * length**2 * width  # QK^T and PV, at 2 FLOPs a multiply-add
    return flops // 2 if is_causal else flops
