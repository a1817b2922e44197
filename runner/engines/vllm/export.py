"""A layout as the arguments of `vllm serve`."""

import json
import math
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from runner.core.quantisation import QUANTISED, stored_quantisation
from runner.core.spec import RunSpec
from runner.engines.base import NOTES_FILE
from runner.engines.vllm.arguments import engine_arguments
from runner.engines.vllm.options import VllmOptions
from runner.engines.vllm.worker_checkpoint import quantisation_for

_OF_THE_BENCHMARK = frozenset(
    (
        *("load_format", "seed", "enable_prefix_caching", "skip_tokenizer_init", "generation_config"),
        *("disable_log_stats", "use_tqdm_on_load", "language_model_only"),
    )
)
"""vLLM's arguments that make a measurement fair, and would harm a server."""
ARGUMENTS_FILE = "vllm_arguments.txt"
_SERVE = f"xargs vllm serve MODEL < {ARGUMENTS_FILE}"
_NODES = "on each of {nodes} nodes, with --nnodes {nodes} --node-rank N --master-addr HOST, and --headless where N > 0."


_USUAL = {"pipeline_parallel_size": 1, "enable_expert_parallel": False, "kv_cache_dtype": "auto"}
_USUAL |= {"tensor_parallel_size": 1, "enforce_eager": False, "enable_chunked_prefill": True}
"""vLLM's own defaults, which a command need not repeat."""


def files(spec: RunSpec) -> dict[str, str]:
    arguments, notes = _described(spec)
    return {ARGUMENTS_FILE: shlex.join(_argv(arguments)), NOTES_FILE: "\n".join(notes)}


def serve_command(spec: RunSpec) -> str:
    """Of one replica."""
    unusual = {name: value for name, value in _described(spec)[0].items() if _USUAL.get(name) != value}
    return shlex.join(["vllm", "serve", spec.arch.source or "MODEL", *_argv(unusual)])


def _described(spec: RunSpec) -> tuple[dict[str, Any], list[str]]:
    """The server's arguments, and notes on them."""
    options = VllmOptions.of(spec)
    # vLLM would not start if the model's whole context did not fit its cache.
    arguments = {"max_num_seqs": spec.batch and spec.batch * options.n, "max_model_len": "auto"}
    notes = [f"Each replica takes {spec.gpus} GPU{'s' * (spec.gpus > 1)}. Start one with", f"    {_SERVE}"]
    if spec.hardware and (nodes := math.ceil(spec.gpus / spec.hardware.gpus_per_node)) > 1 and spec.device != "cpu":
        notes.append(_NODES.format(nodes=nodes))
    if spec.precision in QUANTISED and "quantization" not in options.args:
        plain = spec.quantized == "linear" and not (options.fp8_recipe or options.weight_only)
        if spec.precision == "fp8" and plain and not stored_quantisation(spec.arch.hf_config or {}):
            arguments |= quantisation_for(spec.precision, {}, {})
            notes.append("It quantises the weights as it loads them. For an fp8 checkpoint, leave --quantization out.")
        else:
            whose = "whose experts are" if spec.quantized == "experts" else "that is"
            blocks = f" ({options.fp8_recipe})" if options.fp8_recipe else ""
            notes.append(f"MODEL must be a checkpoint {whose} quantised to {spec.precision}{blocks}.")
    arguments |= engine_arguments(spec, options) | ({"data_parallel_size": spec.dp} if spec.dp > 1 else {})
    kept = {name: value for name, value in arguments.items() if name in options.args or name not in _OF_THE_BENCHMARK}
    return kept, notes


def _argv(arguments: Mapping[str, Any]) -> Iterator[str]:
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif isinstance(value, list):
            yield from (f"--{flag}", *map(str, value))
        elif value is not None:
            yield from (f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value))
