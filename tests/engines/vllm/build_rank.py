"""Runs in vLLM's interpreter: for each job on stdin, builds one rank's model, and tells what vLLM made of it.

A CPU has no quantised kernels, so the choice of kernel is stubbed. The layers, their checks and the loader are real.
"""

import importlib
import json
import sys
import tempfile
import traceback
from unittest import mock

import torch
from compressed_tensors.compressors import unpack_from_int32
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import get_ep_group, get_tp_group, get_world_group, parallel_state
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype

from runner.engines.vllm import worker_weights
from runner.engines.vllm.worker_checkpoint import dummy_folder

EXPERT_METHODS = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
"""MXFP4's magnitudes, from the OCP Microscaling specification. The fourth bit is the sign."""


def stub_kernels():
    get_quantization_config("fp8")  # imports every method, but for those of compressed-tensors' experts
    for name in ("w8a8_int8", "w8a8_fp8", "wna16"):
        importlib.import_module(f"{EXPERT_METHODS}.compressed_tensors_moe_{name}")
    for name, module in list(sys.modules.items()):
        for chooser in dir(module) if name.startswith("vllm.model_executor.layers.") else ():
            if chooser.endswith("_linear_kernel"):
                setattr(module, chooser, lambda *_, **__: mock.Mock(__name__="kernel"))
            elif chooser.startswith("select_") and chooser.endswith("_moe_backend"):
                setattr(module, chooser, lambda *_, **__: (mock.Mock(), mock.Mock()))


def build(job, device):
    folder, arguments = dummy_folder(job["config"], None), job["arguments"] | {"enforce_eager": True}
    config = EngineArgs(model=str(folder), max_model_len=32, **arguments).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype), torch.device(device):
        for group in (get_tp_group(), get_ep_group(), get_world_group()):
            group.world_size = config.parallel_config.tensor_parallel_size
        loader = get_model_loader(config.load_config)
        with mock.patch("torch.distributed.get_world_size", return_value=config.parallel_config.world_size):
            model = loader.create_model(config, config.model_config)
        if device == "cpu":
            loader.load_weights(model, config.model_config)
    return model


def dequantised(weight, scale):
    (scale,) = scale.unique()
    if weight.dtype == torch.int32:
        rows = weight.flatten(0, -2)
        return unpack_from_int32(rows, 4, torch.Size([len(rows), 8 * rows.shape[1]])).float() * scale
    if weight.dtype == torch.uint8:
        nibbles = torch.stack([weight % 16, weight // 16]).long()
        return E2M1[nibbles % 8] * (1 - 2 * (nibbles // 8)) * 2.0 ** (scale.item() - 127)
    return weight.float() * scale


def weights(model):
    tensors, found = dict(model.named_parameters()), {}
    for name, scale in tensors.items():
        stem = name.removesuffix("_inv").removesuffix("_scale")
        if stem != name and stem.endswith("weight"):
            stored = tensors.get(stem, tensors.get(f"{stem}_packed"))
            values = dequantised(stored.data, scale.data)
            found[stem] = {
                "dtype": str(stored.dtype),
                "zeros": (values == 0).float().mean().item(),
                "mean": values.mean().item(),
                "std": values.std().item(),
            }
    return found


def observe(job):
    """Only a small model is given memory and loaded."""
    small = job["config"].get("hidden_size") == 256
    try:
        model = build(job, "cpu" if small else "meta")
    except (ValueError, AssertionError, ZeroDivisionError) as error:
        return {"refusal": "".join(traceback.format_exception(error, limit=-1))}
    schemes = {type(layer.scheme).__name__ for layer in model.modules() if getattr(layer, "scheme", None)}
    return {"refusal": None, "schemes": sorted(schemes), "weights": weights(model) if small else {}}


ExpertMapManager.get_compressed_map_string = lambda _: ""  # a log line, which reads a tensor that has no values
worker_weights.register()
stub_kernels()
asked = json.load(sys.stdin)
mixture = next(job for job in asked.values() if job["config"]["model_type"] == "qwen3_moe")  # to get an expert group
with tempfile.TemporaryDirectory() as folder:
    alone = EngineArgs(
        model=str(dummy_folder(mixture["config"], None)), skip_tokenizer_init=True
    ).create_engine_config()
    with set_current_vllm_config(alone):
        parallel_state.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        parallel_state.initialize_model_parallel()
    print(json.dumps({name: observe(job) for name, job in asked.items()}))
