"""A launch script means what Megatron's own parser makes of its flags."""

import shlex

import pytest
from launch_scripts import LLAMA, UNTUNED, edited, script
from megatron_logs import line

from runner import api

pytestmark = pytest.mark.engine

H100 = "hardware=h100-80gb"
BARE = "--num-layers 12 --hidden-size 1024 --num-attention-heads 16 --seq-length 1024 --max-position-embeddings 1024"
BARE += " --micro-batch-size 2 --vocab-size 32000 --tokenizer-type NullTokenizer --lr 1e-4 --train-iters 10"
EXPERTS = "--num-experts 16 --disable-bias-linear --moe-token-dispatcher-type alltoall --expert-model-parallel-size 4"
SPELLINGS = [
    BARE,
    f"{BARE} --fp16 --swiglu --sequence-parallel --use-rotary-position-embeddings --group-query-attention",
    f"{BARE} --bf16 {EXPERTS} --moe-layer-freq '([0]*3+[1]*9)' --moe-grouped-gemm "
    "--multi-latent-attention --position-embedding-type rope",
    f"{BARE} --bf16 {EXPERTS} --moe-layer-freq 2 --swiglu --fp8-format hybrid --context-parallel-size 2",
    f"{BARE} --bf16 --pipeline-model-parallel-size 2 "
    "--pipeline-model-parallel-layout 'Et*3|(t*3|)*2,t*3,L' --global-batch-size 256",
    f"{LLAMA.replace('layers 32', 'layers 30')} --pipeline-model-parallel-size 4 "
    "--num-layers-per-virtual-pipeline-stage 4 --account-for-embedding-in-pipeline-split "
    "--account-for-loss-in-pipeline-split",
]


def question(flags, kind, spec):
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    return {"question": kind, "flags": shlex.split(flags), "gpus": 64, "vpp": spec["vpp"], "env": env}


def test_scripts_and_their_edits_agree_with_megatron(ask_megatron, tmp_path):
    def explained(text, name, *overrides):
        (tmp_path / name).write_text(text)
        return api.explain(tmp_path / name, H100, *overrides, out=tmp_path / f"out{len(list(tmp_path.iterdir()))}")

    found = {flags: explained(script(flags), "job.sh") for flags in (*SPELLINGS, *UNTUNED)}
    edits = [
        edited(flags, change["edit"])
        for flags in UNTUNED
        for change in (*found[flags]["changes"], found[flags]["best_layout"])
    ]
    found |= {flags: explained(script(flags), "job.sh") for flags in edits}
    listings = ask_megatron([question(flags, "listing", one["spec"]) for flags, one in found.items()])
    for (flags, scripted), listing in zip(found.items(), listings, strict=True):
        logged = explained(f"{listing}\n{line(1, 100, batch=scripted['spec']['global_batch'])}", "job.log")
        assert logged["spec"]["arch"] == scripted["spec"]["arch"], flags
        for figure in ("step_time_s", "device_memory_gib"):
            assert logged["predicted"][figure] == pytest.approx(scripted["predicted"][figure]), flags
