"""Megatron's flags for Llama-3-8B, as a launch script, and with the edits that `explain` gives."""

import shlex

LLAMA = (
    "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --group-query-attention "
    "--num-query-groups 8 --swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope "
    "--untie-embeddings-and-output-weights --seq-length 4096 --max-position-embeddings 4096 --vocab-size 128256 "
    "--micro-batch-size 1 --global-batch-size 512 --bf16 --lr 1e-4 --train-iters 10 --tokenizer-type NullTokenizer"
)
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
UNTUNED = [
    f"{LLAMA} --tensor-model-parallel-size 4 --use-distributed-optimizer {FULL} --no-rope-fusion",
    f"{LLAMA} --tensor-model-parallel-size=8 --sequence-parallel --tp-comm-overlap --recompute-activations",
    f"{LLAMA} --pipeline-model-parallel-size 8 --num-virtual-stages-per-pipeline-rank 2 --use-distributed-optimizer",
    f"{LLAMA} --tensor-model-parallel-size 4 --pipeline-model-parallel-size 4 --transformer-impl local {FULL}",
    f"{LLAMA} --pipeline-model-parallel-size 4 --decoder-last-pipeline-num-layers 2 --use-distributed-optimizer {FULL}",
    f"{LLAMA} --num-experts 8 --expert-model-parallel-size 8 --moe-token-dispatcher-type alltoall {FULL} "
    "--pipeline-model-parallel-size 4 --num-layers-per-virtual-pipeline-stage 4 --use-distributed-optimizer",
]


def script(flags, before=""):
    return f"#!/bin/bash\n{before}\ntorchrun --nnodes 8 --nproc_per_node 8 pretrain_gpt.py {flags}\n"


def edited(flags, edit):
    text = f"{shlex.join(shlex.split(flags.replace('=', ' ')))} "
    for flag in edit["remove"]:
        assert f"{flag} " in text
        text = text.replace(f"{flag} ", "")
    return text + " ".join(edit["add"])
