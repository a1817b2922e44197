"""The host time that DeepSpeed's ZeRO 3 adds to each module in a pass: the prior of the constant `zero3_hook_s`.

python benchmarks/zero3_hooks.py

One process stands for 16 ranks, and the matrices are too small to take any time, so what is left is Python's.
"""

import os
import time

os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")

import deepspeed
import deepspeed.comm.torch
import torch

from runner.engines.worker_fake_group import fake_the_ranks

MODULES, WIDTH, STEPS = 512, 32, 4


def pass_s(zero: int) -> float:
    """For each module: the mean of the forward and the backward pass, in the quickest step."""
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(MODULES)))
    stage = {"stage": zero, "stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 8 * WIDTH**2}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": stage | {"reduce_bucket_size": 200 * WIDTH**2}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    times_s = []
    for _ in range(STEPS):
        started_s = time.process_time()
        engine.backward(engine(torch.randn(4, WIDTH)).sum())
        times_s.append(time.process_time() - started_s)
        engine.step()
    return min(times_s) / (2 * MODULES)


if __name__ == "__main__":
    deepspeed.comm.torch.build_shm_op = lambda: None  # the other ranks would never join its shared memory
    fake_the_ranks(0, 16)
    torch.distributed.init_process_group()
    plain_s, hooked_s = pass_s(0), pass_s(3)
    print(f"A module's pass takes {plain_s * 1e6:.0f} us at zero=0, and {hooked_s * 1e6:.0f} us at zero=3.")
