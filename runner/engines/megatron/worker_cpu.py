"""Lets Megatron Core, which takes a GPU for granted, run on CPUs over gloo. Nothing imports this on a GPU."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
import torch.distributed as dist

CPU = torch.device("cpu")


def adapt() -> None:
    """Call it before Megatron is imported."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron's fusions are torch.compile
    importlib.import_module("torch._dynamo")  # it must see torch as it was
    sys.modules.update(dict.fromkeys(("transformer_engine", "apex"), None))  # type: ignore[arg-type]
    if importlib.util.find_spec("triton") is None:
        sys.modules["megatron.core.transformer.moe.ops.paged_stash"] = MagicMock()  # the one hard import of it
    _keep_tensors_here()
    _stand_in_for_cuda()
    _adapt_megatron()


def _here(value: Any) -> Any:
    return CPU if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def called(*values: Any, pin_memory: bool = False, **named: Any) -> Any:
        return function(*map(_here, values), **{name: _here(value) for name, value in named.items()})

    return called


def _keep_tensors_here() -> None:
    for name in ("tensor", "zeros", "ones", "empty", "full", "arange", "rand", "randn"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    torch.Tensor.to = _on_cpu(torch.Tensor.to)
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    true_type = torch.Tensor.type

    def type_for_megatron(self: torch.Tensor, *values: Any, **named: Any) -> Any:
        """Its optimizers tell precisions apart by names such as 'torch.cuda.FloatTensor'."""
        kind = true_type(self, *values, **named)
        asked_by_megatron = isinstance(kind, str) and sys._getframe(1).f_globals["__name__"].startswith("megatron")
        return kind.replace("torch.", "torch.cuda.") if asked_by_megatron else kind

    torch.Tensor.type = type_for_megatron


class _Idle:
    """A stream or an event, where all work is done by the time that its call returns."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def _itself(self, *_: Any, **__: Any) -> "_Idle":
        return self

    wait_stream = wait_event = record_event = synchronize = record = wait = _itself


def _stand_in_for_cuda() -> None:
    cuda = torch.cuda
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = _Idle
    cuda.stream = lambda _: contextlib.nullcontext()
    cuda.synchronize = cuda.set_device = lambda *_, **__: None
    cuda.current_device = lambda: CPU
    cuda.device_count = lambda: 1
    cuda.is_current_stream_capturing = lambda: False
    cuda.get_device_properties = lambda *_: SimpleNamespace(major=8, minor=0, total_memory=0, name="cpu")
    cuda.manual_seed = torch.default_generator.manual_seed
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
    all_to_all = dist.all_to_all_single

    def with_plain_sizes(
        out: Any, given: Any, output_split_sizes: Any = None, input_split_sizes: Any = None, **named: Any
    ) -> Any:
        """The experts' dispatcher turns its sizes into lists only as it copies them off a GPU."""
        sizes = (size.tolist() if torch.is_tensor(size) else size for size in (output_split_sizes, input_split_sizes))
        return all_to_all(out, given, *sizes, **named)

    dist.all_to_all_single = with_plain_sizes


def _adapt_megatron() -> None:
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import TransformerConfig
    from megatron.training import training

    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    training.initialize_megatron = functools.partial(training.initialize_megatron, allow_no_cuda=True)
    training.set_jit_fusion_options = lambda *_, **__: None
    if fused_kernels := sys.modules.get("megatron.legacy.fused_kernels"):  # older checkouts ask nvcc for its version
        fused_kernels.load = lambda _: None  # type: ignore[attr-defined]
    finish_config = TransformerConfig.__post_init__

    def safe_on_gloo(config: Any) -> None:
        if config.virtual_pipeline_model_parallel_size:
            # Two interleaved stages swap activations and gradients at once. Batched, gloo takes one for the other.
            config.batch_p2p_comm = False
            # Older checkouts free an output while gloo is still sending it.
            config.deallocate_pipeline_outputs = False
        finish_config(config)

    TransformerConfig.__post_init__ = safe_on_gloo
