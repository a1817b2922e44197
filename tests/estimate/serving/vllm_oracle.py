"""Drives vLLM's own Scheduler, with no weights or tokenizer. It runs in vLLM's environment: loads in, steps out."""

import json
import sys
import tempfile
from pathlib import Path

import torch
from vllm.config import CacheConfig, DeviceConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

CONTEXT = 4096


def base_config():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": CONTEXT}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model | sizes | {"vocab_size": 1024}))
        return VllmConfig(
            model_config=ModelConfig(model=folder, skip_tokenizer_init=True, dtype="bfloat16"),
            scheduler_config=SchedulerConfig(max_model_len=CONTEXT, is_encoder_decoder=False, async_scheduling=False),
            cache_config=CacheConfig(),
            device_config=DeviceConfig("cpu"),
        )


def scheduler_for(config, load):
    limits, cache, size = config.scheduler_config, config.cache_config, load["block_tokens"]
    limits.max_num_batched_tokens = limits.max_num_scheduled_tokens = load["max_batched_tokens"]
    limits.max_num_seqs, limits.enable_chunked_prefill = load["max_seqs"], True
    blocks = load["blocks"] + 1  # vLLM keeps one empty
    cache.block_size, cache.num_gpu_blocks, cache.enable_prefix_caching = size, blocks, load["caches"]
    layer = FullAttentionSpec(block_size=size, num_kv_heads=1, head_size=1, dtype=torch.float32)
    layout = KVCacheConfig(blocks, [], [KVCacheGroupSpec(["layer"], layer)])
    return Scheduler(config, layout, StructuredOutputManager(config), size)


def steps_of(config, load):
    """Each step's tokens by request, and the preemptions. A step takes a second, and so does a wait with no work."""
    scheduler, count = scheduler_for(config, load), len(load["input_lens"])
    hasher = get_request_block_hasher(load["block_tokens"], sha256) if load["caches"] else None
    steps, sent, now, preemptions = [], 0, 0, 0
    while sent < count or scheduler.get_num_unfinished_requests():
        while sent < count and load["due"][sent] <= now and scheduler.get_num_unfinished_requests() < load["clients"]:
            prompt = [0] * load["prefix_len"] + [sent + 1] * (load["input_lens"][sent] - load["prefix_len"])
            sampling = SamplingParams(max_tokens=load["output_lens"][sent], ignore_eos=True)
            scheduler.add_request(Request(str(sent), prompt, sampling, None, block_hasher=hasher))
            sent += 1
        planned, now = scheduler.schedule(), now + 1
        names = list(planned.num_scheduled_tokens)
        requests = [scheduler.requests[name] for name in names]
        tokens = [[1000] * (request.num_computed_tokens >= request.num_tokens) for request in requests]
        places = {name: place for place, name in enumerate(names)}
        scheduler.update_from_output(planned, ModelRunnerOutput(names, places, tokens))
        steps += [dict(planned.num_scheduled_tokens)] * bool(names)
        preemptions += len(planned.preempted_req_ids or ())
    return {"steps": steps, "preemptions": preemptions}


if __name__ == "__main__":
    init_none_hash(sha256)
    shared = base_config()
    loads = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([steps_of(shared, load) for load in loads]))
