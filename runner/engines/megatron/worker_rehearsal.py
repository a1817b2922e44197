"""Rehearses a Megatron run: its own pretraining script, on fake tensors, until its steps are traced."""

import contextlib
import functools
import gc
import importlib
import shutil
from types import ModuleType
from typing import Any
from unittest.mock import patch

from runner.engines.megatron.worker import SCRATCH, accepted_flags, adapt, data_flags, load, run_script
from runner.engines.megatron.worker_job import MegatronJob, name_of
from runner.engines.trace.worker_job import TraceJob
from runner.engines.worker_protocol import Worker, run_worker

_FSDP_BUFFERS = {"optimizer": "main_weight_buffer", "gradients": "main_grad_buffer", "weights": "model_weight_buffer"}


class _Traced(BaseException):
    """Leaves Megatron's training loop."""


def main(worker: Worker) -> None:
    worker.phase("loading torch and Megatron")
    gc.disable()
    # Imported here, so that a broken installation is recorded like any other failure.
    from runner.engines.trace.worker_steps import Tracer, rehearse_cases

    tracer = Tracer(TraceJob.parse(worker.job["trace"]).gpu)
    training, arguments = load(MegatronJob.parse(worker.job["run"]), no_gpu=True)
    rehearse_cases(worker, functools.partial(_rehearse, tracer, training, arguments))


def _rehearse(tracer: Any, training: ModuleType, arguments: ModuleType, worker: Worker) -> None:
    from runner.engines.megatron import worker_fake_kernels, worker_validate
    from runner.engines.trace.worker_steps import forked, report_ranks

    job, scratch = MegatronJob.parse(worker.job["run"]), worker.folder / SCRATCH
    data = data_flags(job, scratch)
    if real_flags := worker.job["real_flags"]:
        forked(lambda: bool(worker_validate.validate([*data, *real_flags], worker.spec["gpus"])))
    adapt(job, training, no_gpu=True)
    worker_fake_kernels.adapt(tracer)
    if job.fsdp:
        importlib.import_module("runner.engines.megatron.worker_cpu_fsdp").start_faster()
    flags = [*accepted_flags(job, arguments), *data, *job.extra_args]
    worker.report(method={"code_base": job.kind, "flags": flags})
    tracer.collectives.name_of = name_of
    _trace_train_step(tracer, training)
    load_data = training.build_train_valid_test_data_loaders

    def told_to_train(*args: Any, **named: Any) -> Any:
        training.get_args().do_train = True  # a stage that reads no data hears this from the first
        return load_data(*args, **named)

    training.build_train_valid_test_data_loaders = told_to_train  # type: ignore[attr-defined]

    def run_rank() -> None:
        with contextlib.suppress(_Traced):
            run_script(job, flags)

    report_ranks(worker, tracer, run_rank)
    shutil.rmtree(scratch, ignore_errors=True)


def _trace_train_step(tracer: Any, training: ModuleType) -> None:
    train_step = training.train_step

    def traced(forward: Any, batches: Any, model: Any, optimizer: Any, *more: Any, **named: Any) -> Any:
        if "step" not in vars(optimizer):
            tracer.label_before(optimizer, functools.partial(_label, tracer.memory, model, optimizer))
        with tracer.step() as count, patch.object(training, "get_num_microbatches", lambda: count):
            outcome = train_step(forward, batches, model, optimizer, *more, **named)
        if tracer.done:
            raise _Traced
        return outcome

    training.train_step = traced  # type: ignore[attr-defined]


def _label(memory: Any, model: Any, optimizer: Any) -> None:
    """In fp32 the optimizer's weights are the model's, so the later label counts."""
    from runner.engines.trace.worker_ledger import tensors_in

    inner = [getattr(part, "optimizer", None) for part in getattr(optimizer, "chained_optimizers", [optimizer])]
    memory.label("optimizer", tensors_in([(part.param_groups, part.state) for part in inner if part]))
    weights = [weight for chunk in model for weight in chunk.parameters()]
    memory.label("gradients", tensors_in([vars(weight).get("main_grad", weight.grad) for weight in weights]))
    memory.label("weights", weights)
    for chunk in model:  # under FSDP, the model's own weights are the optimizer's for now
        for group in getattr(getattr(chunk, "param_and_grad_buffer", None), "parameter_groups", ()):
            for part, name in _FSDP_BUFFERS.items():
                memory.label(part, tensors_in(getattr(getattr(group, name), "data", None)))


if __name__ == "__main__":
    run_worker(main)
