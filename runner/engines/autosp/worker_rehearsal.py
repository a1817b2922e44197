"""Rehearses an AutoSP run: DeepSpeed's whole step, on fake tensors."""

import contextlib
import functools
import gc
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from runner.engines.autosp.worker_job import AutoSpJob
from runner.engines.trace.worker_job import TraceJob
from runner.engines.worker_protocol import Worker, run_worker

_GRADIENTS = ("averaged_gradients", "all_grad_tensors", "grad_partitions_flat_buffer")
_MASTER_WEIGHTS = ("fp32_groups", "fp32_groups_flat", "single_partition_of_fp32_groups", "fp32_partitioned_groups_flat")
"""Where DeepSpeed's optimizers keep them."""


def main(worker: Worker) -> None:
    # Imported here, so that a broken installation is recorded like any other failure.
    worker.phase("loading torch, transformers and DeepSpeed")
    gc.disable()
    from runner.engines.trace.worker_steps import Tracer, rehearse_cases, report_ranks

    tracer = Tracer(TraceJob.parse(worker.job["trace"]).gpu)
    if tracer.gpu:
        _adapt_deepspeed(tracer)
    _cut_faster()
    from runner.engines.autosp.worker_step import TrainingStep
    from runner.engines.autosp.worker_weights import describe_model

    def rehearse(case: Worker) -> None:
        job = AutoSpJob(**case.job["run"])
        if job.peft == "qlora":
            _adapt_bitsandbytes()
        report_ranks(case, tracer, functools.partial(_run_rank, tracer, job, TrainingStep))

    describe_model(worker.job["run"]["config"])  # transformers imports most of its code on demand
    if any(case.job["run"]["peft"] != "none" for case in worker.cases()):
        importlib.import_module("peft")
    rehearse_cases(worker, rehearse)


def _adapt_deepspeed(tracer: Any) -> None:
    """Its CUDA accelerator, with the meta device's name."""
    import torch
    from deepspeed import get_accelerator

    from runner.engines.trace.worker_gpu import has_flash_kernel

    accelerator = get_accelerator()
    accelerator.device_name = accelerator.current_device_name = lambda *_: "meta"
    accelerator.device = lambda *_: tracer.device
    accelerator.is_available = lambda: True
    accelerator.on_accelerator = lambda tensor: not tensor.is_cpu
    accelerator.range_push = accelerator.range_pop = accelerator.reset_peak_memory_stats = lambda *_, **__: None
    accelerator.available_memory = lambda *_: 0  # ZeRO 1 and 2 then start without a spare copy of the weights
    zeros_like = torch.zeros_like

    def for_its_shape(tensor: torch.Tensor, **named: Any) -> torch.Tensor:
        """ZeRO 1 and 2 keep such tensors on the real meta device."""
        with tracer.device if named.get("device") == "meta" else contextlib.nullcontext():
            return zeros_like(tensor, **named)

    torch.zeros_like = for_its_shape
    linear: Any = importlib.import_module("deepspeed.runtime.zero.linear")
    linear._get_autocast_device_type = lambda _: "cpu"  # it is off, and the meta device has none to ask
    segments: Any = importlib.import_module("runner.engines.autosp.worker_segments")
    segments.can_use_flash_attention = lambda call: has_flash_kernel(call.query, call.key, call.value)
    # FlexAttention keeps what FlashAttention does, and the cap is taken inside its kernel.
    in_one_call = segments.Segments._in_one_call
    segments.Segments._in_one_call = lambda *parts, scores: in_one_call(*parts, scores._replace(cap=None))


def _adapt_bitsandbytes() -> None:
    """Its own fake kernels serve, but for the product, which widens the weight unseen (backends/cuda/ops.py)."""
    import bitsandbytes
    import torch

    def product(hidden: torch.Tensor, packed: torch.Tensor, state: Any, bias: torch.Tensor | None) -> torch.Tensor:
        return torch.nn.functional.linear(hidden, bitsandbytes.functional.dequantize_4bit(packed, state), bias)

    bitsandbytes.matmul_4bit = product


def _cut_faster() -> None:
    """ZeRO 3 cuts each weight into a view for every rank, and a trace need not see views."""
    import torch
    from torch.utils._mode_utils import no_dispatch

    def unseen(cut: Callable[..., Any]) -> Callable[..., Any]:
        def called(*args: Any, **named: Any) -> Any:
            with no_dispatch():
                return cut(*args, **named)

        return called

    torch.chunk, torch.Tensor.narrow = unseen(torch.chunk), unseen(torch.Tensor.narrow)


def _run_rank(tracer: Any, job: AutoSpJob, step_class: Any) -> None:
    from deepspeed.runtime.zero import partitioned_param_coordinator, stage3

    from runner.engines.autosp.worker_ranks import take_place

    # These compare gathered lists, which are too long to keep their values.
    stage3.assert_ints_same_as_other_ranks = partitioned_param_coordinator.assert_ints_same_as_other_ranks = id
    place = take_place(tracer.device, job.sp)
    tracer.collectives.name_of = place.name_of
    step = step_class(job, place)
    step.load(None)
    optimizer, batches = step.engine.optimizer, step.batches
    if job.train:
        for weight in filter(lambda weight: weight.requires_grad, step.model.parameters()):
            weight.register_hook(lambda gradient: tracer.memory.label("gradients", [gradient]))
        tracer.label_before(optimizer, functools.partial(_label_gradients, tracer.memory, step))
    while not tracer.done:
        with tracer.step() as count:
            step.batches, step.engine.micro_steps = batches[:count], 0
            step.engine.set_train_batch_size(count * job.micro_batch * step.engine.dp_world_size)
            step()
    if job.train:
        tracer.memory.label("optimizer", _tensors(optimizer, *_MASTER_WEIGHTS, "state"))
    tracer.memory.label("weights", (getattr(weight, "ds_tensor", weight) for weight in step.model.parameters()))
    for state in filter(None, (getattr(layer, "quant_state", None) for layer in step.model.modules())):
        tracer.memory.label("weights", _tensors(state, "absmax"))


def _label_gradients(memory: Any, step: Any) -> None:
    whole = (weight.grad for weight in step.model.parameters() if weight.grad is not None)
    memory.label("gradients", [*whole, *_tensors(step.engine.optimizer, *_GRADIENTS)])


def _tensors(owner: Any, *names: str) -> Iterator[Any]:
    from runner.engines.trace.worker_ledger import tensors_in

    return tensors_in([getattr(owner, name, None) for name in names])


if __name__ == "__main__":
    run_worker(main)
