"""Runs jobs on real ranks, and compares each step with unmodified transformers: `compare_ranks.py JOBS.json`.

It imports once and forks the ranks, and jobs with as many ranks share a process group. It writes NAME.json beside JOBS.
"""

import json
import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from deepspeed.utils import safe_get_full_optimizer_state

from runner.engines.autosp import worker_step
from runner.engines.autosp.worker_data import draw_sample, palette, visual_mask
from runner.engines.autosp.worker_job import AutoSpJob
from runner.engines.autosp.worker_ranks import take_place
from runner.engines.autosp.worker_weights import describe_model, draw

CPU = torch.device("cpu")
STEPS = 3


def transformers_model(job):
    config = transformers.AutoConfig.for_model(**job.config)
    multimodal = hasattr(config, "vision_config")
    builder = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    model = builder.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()  # no dropout
    for name, parameter in model.named_parameters():
        parameter.data = draw(name, parameter.shape, job.seed, CPU)
    return model


def transformers_inputs(job, model):
    """The whole global batch, as a processor would give it."""
    config, visual = model.config, visual_mask(job).expand(job.global_batch, -1)
    patches = 4 * sum(rows * columns for rows, columns in job.image_grids)
    samples = [draw_sample(job, config, number, patches) for number in range(job.global_batch)]
    tokens = torch.stack([sample.tokens for sample in samples])
    if not patches:
        return {"input_ids": tokens, "labels": tokens}
    # A placeholder outside the vocabulary, which the random text cannot contain.
    config.image_token_id, config.video_token_id = -1, -2
    inputs = {"input_ids": tokens.masked_fill(visual, -1), "labels": tokens.masked_fill(visual, -100)}
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: ids[0].clamp(min=0))
    chosen, patch = torch.cat([sample.patches for sample in samples]), config.vision_config.patch_size
    if config.model_type == "internvl":
        side = 2 * job.image_grids[0][0]
        pixels = palette(job, 3 * patch[0] ** 2)[chosen].view(-1, side, side, 3, *patch)
        return {**inputs, "pixel_values": pixels.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)}
    grids = torch.tensor([[1, 2 * rows, 2 * columns] for rows, columns in job.image_grids] * job.global_batch)
    pixels = palette(job, 3 * config.vision_config.temporal_patch_size * patch**2)[chosen]
    return {**inputs, "pixel_values": pixels, "image_grid_thw": grids, "mm_token_type_ids": visual.long()}


def reference(job):
    """The first step's gradients, and each step's loss and norm."""
    model = transformers_model(job)
    inputs = transformers_inputs(job, model)
    adam = torch.optim.Adam(model.parameters(), job.lr, (0.9, 0.95))
    gradients, values = None, []
    for _ in range(STEPS if job.train else 1):
        loss = model(**inputs, use_cache=False).loss
        loss.backward()
        gradients = gradients or {
            name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
            for name, parameter in model.named_parameters()
        }
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        values.append({"loss": loss.item(), "grad_norm": norm.item()})
        adam.step()
        adam.zero_grad()
    return gradients, values


def gradients_that_adam_saw(step, job, norm):
    """After one step Adam's first moment is a tenth of the clipped gradient."""
    adam = step.engine.basic_optimizer
    names, parameters = zip(*step.model.whole.named_parameters(), strict=True)
    if job.zero:
        moments = [safe_get_full_optimizer_state(parameter, "exp_avg") for parameter in parameters]
    else:
        moments = [adam.state[master]["exp_avg"] for master in adam.param_groups[0]["params"]]
    return {name: moment * 10 * max(1, norm + 1e-6) for name, moment in zip(names, moments, strict=True)}


def compare(job, checker):
    step = worker_step.TrainingStep(job, take_place(CPU, job.sp))
    held = sum(getattr(parameter, "ds_tensor", parameter).numel() for parameter in step.model.parameters())
    values, gradients, skipped = [], {}, 0
    while len(values) < (STEPS if job.train else 1):
        step()
        if (latest := step.values()) is None:
            skipped += 1
            continue
        values.append(latest)
        if job.train and not gradients:
            gradients = gradients_that_adam_saw(step, job, latest["grad_norm"])
    if not checker:
        return None
    expected_gradients, expected_values = reference(job)
    return {
        "values": values,
        "expected_values": expected_values,
        "skipped": skipped,
        "share_of_weights": held / sum(gradient.numel() for gradient in expected_gradients.values()),
        "gradients": {
            name: {"error": (gradients[name] - expected).abs().max().item(), "size": expected.abs().max().item()}
            for name, expected in expected_gradients.items()
            if job.train
        },
    }


def without_kept_weights(*arguments, config=worker_step.deepspeed_config):
    """ZeRO 3 would keep models this small whole from forward to backward, and hide a weight that is not gathered."""
    settings = config(*arguments)
    limits = ("param_persistence_threshold", "max_reuse_distance", "max_live_parameters", "prefetch_bucket_size")
    settings["zero_optimization"] |= {f"stage3_{limit}": 0 for limit in limits}
    return settings


def run_rank(rank, world, jobs, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    worker_step.deepspeed_config = without_kept_weights
    dist.init_process_group("gloo", f"file://{folder}/{world}.store", rank=rank, world_size=world)
    for name, job in jobs.items():
        try:
            if found := compare(job, checker=rank == 0):
                (folder / f"{name}.json").write_text(json.dumps(found))
        except Exception:
            (folder / f"{name}.error").write_text(traceback.format_exc())
            raise
    dist.barrier()


if __name__ == "__main__":
    path = Path(sys.argv[1])
    jobs = {name: AutoSpJob(**job) for name, job in json.loads(path.read_text()).items()}
    for job in {job.config["model_type"]: job for job in jobs.values()}.values():
        describe_model(job.config)  # imports the family
    for world in sorted({job.sp * job.dp for job in jobs.values()}):
        own = {name: job for name, job in jobs.items() if job.sp * job.dp == world}
        torch.multiprocessing.start_processes(run_rank, (world, own, path.parent), world, start_method="fork")
