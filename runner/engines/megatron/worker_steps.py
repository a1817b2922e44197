"""Times the steps of a code base's own training loop, in the way that every engine's are timed."""

import sys
from itertools import cycle
from types import ModuleType
from typing import Any, SupportsFloat
from unittest.mock import patch

import torch
import torch.distributed as dist

from runner.engines.kineto.timeline import OPTIMIZER, UNNAMED
from runner.engines.kineto.worker_step import marked, profile_step
from runner.engines.megatron.worker_job import MegatronJob, name_of
from runner.engines.worker_device import TorchClock, report_peak_memory
from runner.engines.worker_protocol import RunFailed, Worker
from runner.engines.worker_timing import StepTimer

_FUSION_SWITCHES = (
    *("masked_softmax_fusion", "bias_activation_fusion", "bias_gelu_fusion", "bias_dropout_fusion"),
    *("apply_rope_fusion", "gradient_accumulation_fusion", "cross_entropy_loss_fusion"),
    *("moe_grouped_gemm", "moe_permute_fusion", "overlap_p2p_comm", "tp_comm_overlap"),
)
_ENGINE_ATTENTIONS = ("flash_attention", "fused_attention", "unfused_attention")


def time_train_step(worker: Worker, job: MegatronJob, training: ModuleType, device: torch.device) -> None:
    """Wraps `train_step`, whose first arguments are the same in every code base. The last step measures memory."""
    train_step, timer = training.train_step, StepTimer(worker, TorchClock(device))

    def timed(
        forward: Any, batches: Any, model: Any, optimizer: Any, schedule: Any, config: Any, *more: Any, **named: Any
    ) -> Any:
        args, outcomes = training.get_args(), []

        def step() -> None:
            outcomes.append(train_step(forward, batches, model, optimizer, schedule, config, *more, **named))

        if not timer.done and args.curr_iteration + 1 < args.train_iters:
            timer.start()
            step()
            timer.stop()
            timer.record(_values(outcomes[0], model[0], job))
            return outcomes[0]
        if not timer.done and worker.spec["iters"]:
            raise RunFailed("diverged", "fp16 skipped too many steps for `iters` to be timed. Try precision=bf16.")
        batches = _endless(batches)  # this step may be taken several times
        if job.traced_ranks:
            stepper = model[0] if job.deepspeed else optimizer
            name = "_take_model_step" if job.deepspeed else "step"
            with patch.object(stepper, name, marked(OPTIMIZER, getattr(stepper, name))):
                profile_step(worker, device, step, _deepspeed_group if job.deepspeed else name_of, job.traced_ranks)
        report_peak_memory(worker, device, step)
        method = {"kernels": _kernels(job, args, model, optimizer, config), **_facts(job, training, args)}
        worker.report(method=method | ({} if timer.done else {"stopped_by": "steps"}))
        dist.barrier()
        args.train_iters = args.curr_iteration + 1  # the loop ends in its own way
        return outcomes[0]

    training.train_step = timed  # type: ignore[attr-defined]


def _deepspeed_group(group: dist.ProcessGroup) -> str:
    """Megatron-DeepSpeed names no group, and DeepSpeed makes copies of them, so their ranks must tell."""
    state, ranks = sys.modules["megatron.core.parallel_state"], dist.get_process_group_ranks(group)
    known = {"tp": "tensor_model_parallel", "dp": "data_parallel", "pp": "pipeline_model_parallel"}
    for name, kind in known.items():
        if ranks == dist.get_process_group_ranks(getattr(state, f"get_{kind}_group")()):
            return name
    return "pp" if state.get_pipeline_model_parallel_world_size() > 1 else UNNAMED


def _endless(batches: Any) -> Any:
    """A list has an iterator for each virtual stage. Later code bases wrap each in a class that they insist on."""
    if isinstance(batches, list):
        return list(map(_endless, batches))
    if hasattr(batches, "iterable"):
        batches.iterable = cycle(batches.iterable)
        return batches
    return None if batches is None else cycle(batches)


def _values(outcome: tuple[Any, ...], model: Any, job: MegatronJob) -> dict[str, SupportsFloat] | None:
    losses, skipped = outcome[:2]
    if skipped:
        return None
    # Megatron-LM puts three values about checkpoints before the norm, since its version 0.10.
    grad_norm = model.get_global_grad_norm() if job.deepspeed else outcome[5 if len(outcome) > 4 else 2]
    figures = {"loss": losses.get("lm loss", losses.get("loss")), "grad_norm": grad_norm}
    return {name: value for name, value in figures.items() if value is not None}


def _facts(job: MegatronJob, training: ModuleType, args: Any) -> dict[str, Any]:
    if job.deepspeed:
        tflops_at_one_second = training.throughput_calculator(None, args, 1.0, 1)[1]
        flops = tflops_at_one_second * 1e12 * args.world_size
    else:
        flops = training.num_floating_point_operations(args, args.global_batch_size)
    return {
        "megatron_step_flops": float(flops),
        "padded_vocab": args.padded_vocab_size,
        "weights": "by name, the same under every layout" if job.weights_by_name else "the code base's own",
    }


def _kernels(job: MegatronJob, args: Any, model: list[torch.nn.Module], optimizer: Any, config: Any) -> dict[str, Any]:
    """What ran, read off the live model."""

    def classes(*endings: str) -> str:
        modules = (module for chunk in model for name, module in chunk.named_modules() if name.endswith(endings))
        return ", ".join(sorted({type(module).__name__ for module in modules} - {"IdentityOp"}))

    optimizer = getattr(optimizer, "chained_optimizers", [optimizer])[0]
    while (inner := getattr(optimizer, "optimizer", None)) is not None:
        optimizer = inner
    fused = ", fused" * any(group.get("fused") for group in getattr(optimizer, "param_groups", ()))
    switches = [name for name in _FUSION_SWITCHES if getattr(config, name, False)]
    switches += [name for name in ("overlap_grad_reduce", "overlap_param_gather") if getattr(args, name, False)]
    return {
        "transformer_engine": job.transformer_engine,
        "attention": _attention(job),
        "linear": classes("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2", "query_key_value", "dense"),
        "norm": classes("layernorm") or "inside the linear layers",
        "optimizer": f"{type(optimizer).__module__}.{type(optimizer).__name__}{fused}",
        "switches": switches,
    }


def _attention(job: MegatronJob) -> str:
    if not job.transformer_engine:
        fused = "flash-attn 2" if job.deepspeed else "torch scaled_dot_product_attention"
        return fused if job.flash_attention else "unfused"
    # Transformer Engine chooses for each call, and keeps its last choice in a module that has moved between versions.
    modules = (module for name, module in list(sys.modules.items()) if name.startswith("transformer_engine."))
    choice: dict[str, Any] = next(
        filter(None, (getattr(module, "_attention_backends", None) for module in modules)), {}
    )
    return " ".join(["Transformer Engine", *(kind for kind in _ENGINE_ATTENTIONS if choice.get(f"use_{kind}"))])
