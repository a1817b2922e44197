#!/bin/bash
# A launch script for Megatron-LM, as people write them. docs/guides/slow-job.md explains it.
#SBATCH --nodes=8
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1

TP=${TP:-4}
GLOBAL_BATCH=$((SLURM_NNODES * 64))
HEAD_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export CUDA_DEVICE_MAX_CONNECTIONS=1

MODEL=(
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --swiglu
    --num-attention-heads 32 --group-query-attention --num-query-groups 8
    --seq-length 8192 --max-position-embeddings 8192 --position-embedding-type rope
    --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights
    --attention-dropout 0 --hidden-dropout 0
)
LAYOUT=(
    --tensor-model-parallel-size "$TP" --sequence-parallel --use-distributed-optimizer
    --micro-batch-size 1 --global-batch-size $GLOBAL_BATCH --bf16
    --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
)

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint "$HEAD_NODE:29500" \
    pretrain_gpt.py "${MODEL[@]}" "${LAYOUT[@]}" \
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model "$TOKENIZER" --vocab-size 128256 \
    --data-path "$DATA" --save "checkpoints/$(date +%F)" --save-interval 1000 --train-iters 100000 --lr 3e-4
