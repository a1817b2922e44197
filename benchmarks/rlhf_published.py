"""Published RLHF iteration times beside the predicted ones, for docs/validation/rlhf.md. None is fitted."""

import statistics
from pathlib import Path
from typing import NamedTuple

from runner.cli.compose import one_request
from runner.resolve.freeze import Cluster, freeze

GROUPS = "group_correlation=0.5"
"""No source says how alike a prompt's answers were, so this is the middle of the range."""
ASYNC_LLM = "max_seqs=128 max_batched_tokens=2048"
"""vLLM's limits where an AsyncLLM is given no usage context, as under NeMo RL's `async_engine`."""
UNFUSED = "engine.fusions.expert_permutation=false"
PLAIN_ROPE = "engine.fusions.rotary=false"


class Published(NamedTuple):
    source: str
    name: str
    iteration_s: float
    words: str


def nemo_rl(
    arch: str, gpus: int, prompts: int, samples: int, mean: int, most: int, serve_tp: int, train: str, seconds: float,
    serve_gpus: int | None = None, more: str = "",
) -> Published:  # fmt: skip
    """A row of the H100 BF16 table for v0.5 in docs/about/performance-summary.md of NVIDIA-NeMo/RL, at e7c0123d7.

    Recompute, memory shares and the split of GPUs are from the recipes at 108bffdab. The table has no prompt length:
    100 tokens are assumed. They pin vLLM 0.11.2, of 2025, and reduce gradients in bf16.
    Recipes have `async_engine` where they are asynchronous, or a replica spans nodes.
    Without it, a replica gets a contiguous share of the batch, and so whole GROUPS.
    Its models take turns on the GPUs, and micro-batches are packed to the longest sequence.
    """
    trainers = f"first_gpu={serve_gpus or 0} gpus={gpus - (serve_gpus or 0)} {train}"
    packed = max(most // (mean + 100), 1)
    micro_batch = 1 << packed.bit_length() - 1
    places = {
        "actor_generate": f"tp={serve_tp} gpus={serve_gpus or gpus} memory_share={0.8 if serve_gpus else 0.6}",
        "actor_train": f"{trainers} micro_batch={micro_batch} offload={not serve_gpus}",
        "reference_score": f"{trainers.replace(' recompute=full', '')} micro_batch={micro_batch} offload=true",
    }
    words = f"arch={arch} hardware=h100-80gb gpus={gpus} algorithm=grpo roles.reward=none global_batch={prompts} "
    words += f"samples={samples} mini_batches={prompts * samples // 512} input_len=100 output_len={mean} "
    words += f"max_output_len={most - 100} asynchronous={bool(serve_gpus)} {placed(places)} "
    words += f"engine.year=2025 engine.bf16_gradients=true {ASYNC_LLM if serve_gpus or serve_tp > 8 else GROUPS} {more}"
    return Published("NeMo RL 0.5", f"{arch}, {gpus} H100{', asynchronous' * bool(serve_gpus)}", seconds, words)


def placed(places: dict[str, str]) -> str:
    return " ".join(f"placement.{call}.{word}" for call, words in places.items() for word in words.split())


RUNS = (
    nemo_rl("llama3-8b", 16, 64, 32, 1019, 4096, 1, "pp=2 recompute=full", 92.8),
    nemo_rl("llama3-8b", 16, 64, 32, 1123, 4096, 1, "pp=1 recompute=full", 64.8, serve_gpus=8),
    nemo_rl("qwen3-32b", 32, 64, 32, 3251, 4096, 4, "tp=4 pp=4", 376),
    nemo_rl("qwen3-32b", 64, 64, 32, 3252, 4096, 4, "tp=4 pp=4", 200, serve_gpus=32),
    nemo_rl("qwen3-30b-a3b", 32, 64, 32, 3196, 4096, 2, "ep=8", 198, more=UNFUSED),
    nemo_rl("qwen3-30b-a3b", 32, 64, 32, 3201, 4096, 2, "ep=8 pp=2", 154, serve_gpus=16, more=UNFUSED),
    nemo_rl("qwen3-235b-a22b", 128, 16, 32, 5700, 8192, 16, "tp=2 cp=2 ep=16 pp=8 recompute=full", 431),
    nemo_rl("qwen3-235b-a22b", 256, 16, 32, 5707, 8192, 8, "tp=4 ep=16 pp=8 recompute=full", 203, serve_gpus=128),
    nemo_rl("deepseek-v3", 256, 32, 16, 744, 1536, 32, "ep=16 pp=16 recompute=full", 134, more=PLAIN_ROPE),
    nemo_rl("deepseek-v3", 512, 32, 16, 738, 1536, 32, "ep=16 pp=16 recompute=full", 64.9, 256, PLAIN_ROPE),
    # docs/perf/dpsk.md and run_deepseek671b_math_megatron_96gb.sh of volcengine/verl, at b178a3cd5.
    # They have no mean prompt length: 150 tokens are assumed. The script sets enforce_eager, for vLLM 0.8.5.
    Published(
        "verl",
        "deepseek-v3, 96 H20",
        1700,
        "arch=deepseek-v3 hardware=h20 gpus=96 algorithm=grpo roles.reward=none global_batch=96 samples=8 "
        "mini_batches=3 input_len=150 output_len=1960 max_output_len=9632 engine.optimizer_offload=true "
        f"engine.year=2025 engine.eager=true engine.dispatcher=deepep {PLAIN_ROPE} {GROUPS} "
        "max_batched_tokens=11680 "
        + placed(
            {
                "actor_generate": "tp=32 memory_share=0.6",
                "actor_train": "tp=8 pp=12 ep=8 micro_batch=4 recompute=full offload=true",
                "reference_score": "tp=8 pp=12 ep=8 micro_batch=4 offload=true",
            }
        ),
    ),
    # docs/source/quickstart.rst and examples/scripts/ppo.sh of openpsi-project/ReaLHF, at 08e06499, which added the
    # log: 39 steps in 574.312 s. Later scripts have other lengths and CUDA graphs, beside the same log. The layouts are
    # those of _heuristic_rpc_allocation for one node. They name no GPU: H100 is assumed.
    Published(
        "ReaLHF",
        "4 x llama2-7b PPO, 8 H100",
        574.312 / 39,
        f"arch=llama2-7b hardware=h100-80gb gpus=8 algorithm={Path(__file__).with_name('realhf_ppo.yaml')} "
        "global_batch=128 input_len=256 output_len=256 output_spread=0 engine.year=2024 engine.eager=true "
        + placed(
            {
                "actor_generate": "pp=2",
                "reference_score": "tp=4 micro_batch=64",
                "reward_score": "first_gpu=0 gpus=4 tp=2 micro_batch=64",
                "critic_score": "first_gpu=4 gpus=4 tp=2 micro_batch=64",
                "critic_train": "first_gpu=4 gpus=4 tp=2 micro_batch=16 recompute=full",
                "actor_train": "first_gpu=0 gpus=4 tp=2 micro_batch=16 recompute=full",
            }
        ),
    ),
)


def main() -> None:
    print("| source | run | published | predicted | error |\n|---|---|---|---|---|")
    errors, inside, fitting = [], 0, 0
    for run in RUNS:
        request, _ = one_request(["engine=estimator", "workload=rlhf", *run.words.split()])
        (point,) = freeze([request], Cluster.of([request]))
        if point.status != "estimated":
            raise SystemExit(f"{run.name}: {point.reason}")
        seconds = point.predicted["step_time_s"]
        inside += point.predicted["step_time_s_low"] <= run.iteration_s <= point.predicted["step_time_s_high"]
        fitting += point.predicted["fits"]
        errors.append(seconds / run.iteration_s - 1)
        print(f"| {run.source} | {run.name} | {run.iteration_s:,.4g} s | {seconds:,.3g} s | {errors[-1]:+.0%} |")
    print(f"\nMedian error: {statistics.median(map(abs, errors)):.1%}. Median bias: {statistics.median(errors):+.1%}.")
    print(f"Of {len(RUNS)} runs, {inside} lie inside their 90% interval, and {fitting} are predicted to fit.")


if __name__ == "__main__":
    main()
