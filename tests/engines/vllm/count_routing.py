"""Runs in vLLM's interpreter: for each job on stdin, generates with the real engine and counts each expert's tokens."""

import json
import sys

import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.layers.fused_moe.layer import MoERunner

from runner.engines.vllm.worker_checkpoint import dummy_folder

BATCH, INPUT_LEN, OUTPUT_LEN = 64, 8, 9


def observe(job):
    llm = LLM(
        model=str(dummy_folder(job["config"], None)),
        max_model_len=32,
        kv_cache_memory_bytes=(BATCH + 2) * 128 * job["token_bytes"],
        worker_extension_cls="runner.engines.vllm.worker_rank.RankFacts",
        **job["arguments"],
    )
    (model,) = llm.apply_model(lambda model: model)
    mixtures = [layer for layer in model.modules() if isinstance(layer, MoERunner)]
    routed, outputs = [[] for _ in mixtures], []
    for layer, calls in zip(mixtures, routed, strict=True):
        layer.router.set_capture_fn(lambda experts, calls=calls: calls.append(experts.clone()))
    for name, layer in model.named_modules():
        if name.endswith(("qkv_proj", "o_proj", "down_proj", "mlp.experts", "logits_processor")):
            layer.register_forward_hook(lambda _, __, out: outputs.append(out[0] if isinstance(out, tuple) else out))

    prompts = torch.randint(llm.model_config.get_vocab_size(), (BATCH, INPUT_LEN), generator=torch.manual_seed(0))
    answers = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts.tolist()],
        SamplingParams(max_tokens=OUTPUT_LEN, ignore_eos=True, detokenize=False),
        use_tqdm=False,
    )
    outputs = [output for output in outputs if output is not None]  # a layer may be called for its side effects
    tokens = torch.tensor([answer.outputs[0].token_ids for answer in answers])
    experts = mixtures[0].moe_config.num_experts if mixtures else 0
    return {
        "tokens_by_expert": [torch.cat(calls).flatten().bincount(minlength=experts).tolist() for calls in routed],
        "experts_a_decode_step": [len(call.unique()) for calls in routed for call in calls if len(call) == BATCH],
        "tokens_a_step": min(len(step.unique()) for step in tokens.T),
        "tokens_a_sequence": min(len(sequence.unique()) for sequence in tokens),
        "finite": all(output.isfinite().all() for output in outputs),
        "zeros": max((output == 0).float().mean().item() for output in outputs),
        "scoring": sorted({layer.router.scoring_func for layer in mixtures}),
        "biased": any("e_score_correction_bias" in name for name, _ in model.named_parameters()),
    }


print(json.dumps({name: observe(job) for name, job in json.load(sys.stdin).items()}))
