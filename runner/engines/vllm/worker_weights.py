"""Dummy weights under which a model does the work that it would with trained ones.

vLLM draws every float from +-0.001 and leaves integers unwritten. Then fp8 weights and fp16 activations are zeros, on
which a chip draws less power, and a router's bias outweighs its input, so that all tokens go to the same few experts.

Here a token's embedding outweighs all that the blocks add to it, no bias favours an expert, and a router's rows are
equally long. So the model's own router spreads random tokens evenly, in whichever kernel it runs and at no further
cost. vLLM's routing simulator would not do: kernels that route by themselves ignore it or are passed over for it.
"""

import math
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

EMBEDDING_RMS = 16.0
NORM_WEIGHT = 0.5
BYTE_RMS = 32.0
"""Of int8 and fp8 weights, as stored."""
NIBBLE_RMS = {torch.int32: 4.3, torch.uint8: 3.0}
"""Of four-bit weights, by what they are packed in: integers from -7 to 7, or floats of MXFP4 and NVFP4."""
CHUNK_VALUES = 2**24
"""Drawn at once. A layer's experts can have billions."""
_WEIGHT = re.compile(r"(w\d+_)?weight(_packed)?")
_WEIGHT_SCALE = re.compile(r"(w\d+_)?weight_scale(_inv)?")
_GLOBAL_SCALE = re.compile(r"(w\d+_)?(weight|input)_global_scale")
"""NVFP4's, for a whole tensor. compressed-tensors divides by it."""
_IN_A_BLOCK = re.compile(r"\.\d+\.")


class DummyWeights(DummyModelLoader):
    def __init__(self, load_config: Any) -> None:
        BaseModelLoader.__init__(self, load_config)  # vLLM's own dummy loader refuses any setting
        self._only_quantised = load_config.model_loader_extra_config.get("only_quantised", False)

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        """vLLM repacks the weights for its kernels afterwards, so here they lie as in a checkpoint."""
        # A layer that is quantised while loading has no memory yet. vLLM scales its small values up by itself.
        layers = [(path, layer) for path, layer in model.named_modules() if not _is_deferred(layer)]
        super().load_weights(model, model_config)
        for path, layer in layers:
            tensors = dict(_own_tensors(layer))
            weight = next((tensor for name, tensor in tensors.items() if _WEIGHT.fullmatch(name)), None)
            if weight is not None and _is_quantised(weight):
                _fill_quantised(path, tensors, weight.dtype, model_config.get_hidden_size())
            elif not self._only_quantised:
                _fill_floats(path, tensors, isinstance(layer, VocabParallelEmbedding | torch.nn.Embedding))
            if not self._only_quantised:
                _fill_neutral(tensors)


def register() -> None:
    """Under vLLM's own name for it, by which the rest of vLLM knows that there is no checkpoint to read."""
    register_model_loader("dummy")(DummyWeights)


def _is_deferred(layer: torch.nn.Module) -> bool:
    return any(tensor.is_meta for _, tensor in _own_tensors(layer))


def _own_tensors(layer: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Those that a checkpoint would hold."""
    for name, tensor in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)):
        if name not in layer._non_persistent_buffers_set:
            yield name, tensor.data


def _is_quantised(weight: torch.Tensor) -> bool:
    return not weight.is_floating_point() or weight.element_size() == 1


def _fill_floats(path: str, tensors: dict[str, torch.Tensor], is_embedding: bool) -> None:
    for name, tensor in tensors.items():
        if not _WEIGHT.fullmatch(name):
            continue
        width = tensor.shape[-1]
        if tensor.dim() > 1:
            length = EMBEDDING_RMS * math.sqrt(width) if is_embedding else 1.0
            _draw(f"{path}.{name}", tensor, lambda values, length=length: values * length / _row_lengths(values))
        elif _IN_A_BLOCK.search(path):
            tensor.fill_(NORM_WEIGHT)
        else:  # The last norm keeps the logits nearly equal, so that each sequence samples other tokens.
            tensor.fill_(1 / (EMBEDDING_RMS * width))


def _fill_quantised(path: str, tensors: dict[str, torch.Tensor], stored_as: torch.dtype, hidden: int) -> None:
    """With their scales, the weights come to the size of unquantised ones."""
    scale = 1 / math.sqrt(hidden) / NIBBLE_RMS.get(stored_as, BYTE_RMS)
    for name in (name for name in tensors if _GLOBAL_SCALE.fullmatch(name)):
        tensors[name].fill_(1 / scale if "weight" in name else 1)
    if any(map(_GLOBAL_SCALE.fullmatch, tensors)):  # a group's own scale has too few bits for so small a number
        scale = 1.0
    for name, tensor in tensors.items():
        if _WEIGHT_SCALE.fullmatch(name):
            tensor.fill_(127 + round(math.log2(scale)) if tensor.dtype == torch.uint8 else scale)  # E8M0: an exponent
        elif _WEIGHT.fullmatch(name) and stored_as in NIBBLE_RMS:
            _draw(f"{path}.{name}", tensor.view(torch.uint8), _nibble_pairs)
        elif _WEIGHT.fullmatch(name):
            _draw(f"{path}.{name}", tensor, lambda values: (values * BYTE_RMS).round().clamp(-127, 127))


def _fill_neutral(tensors: dict[str, torch.Tensor]) -> None:
    """Biases, and the scales of activations and of the KV cache."""
    for name, tensor in tensors.items():
        if name.endswith("bias"):
            tensor.zero_()
        elif name.endswith("_scale") and not (_WEIGHT_SCALE.fullmatch(name) or _GLOBAL_SCALE.fullmatch(name)):
            tensor.fill_(1)


def _draw(name: str, tensor: torch.Tensor, from_normal: Callable[..., torch.Tensor]) -> None:
    """Seeded by its name, so that the copies of a router on several ranks agree, and two layers do not."""
    generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
    for chunk in tensor.split(max(CHUNK_VALUES * len(tensor) // max(tensor.numel(), 1), 1)):
        values = torch.randn(chunk.shape, generator=generator, dtype=torch.float32, device=tensor.device)
        chunk.copy_(from_normal(values))


def _row_lengths(values: torch.Tensor) -> torch.Tensor:
    return values.norm(dim=-1, keepdim=True)


def _nibble_pairs(values: torch.Tensor) -> torch.Tensor:
    """Bytes whose halves are uniform over 1 to 15, which is symmetric about zero as int4 and as MXFP4."""
    pairs = (torch.special.ndtr(values) * 15**2).clamp(max=15**2 - 1).to(torch.uint8)
    return (pairs // 15 + 1) * 16 + pairs % 15 + 1
