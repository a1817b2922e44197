"""A layout as the arguments of `vllm serve`."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from runner.core.spec import RunSpec
from runner.engines.vllm.arguments import engine_arguments
from runner.engines.vllm.options import VllmOptions

_OF_THE_BENCHMARK = frozenset(
    (
        *("load_format", "seed", "enable_prefix_caching", "skip_tokenizer_init", "generation_config"),
        *("disable_log_stats", "use_tqdm_on_load", "language_model_only"),
    )
)
"""vLLM's arguments that make a measurement fair, and would harm a server."""


def files(spec: RunSpec) -> dict[str, str]:
    options = VllmOptions.of(spec)
    arguments = {"max_num_seqs": spec.batch or spec.concurrency} | engine_arguments(spec, options)
    kept = {name: value for name, value in arguments.items() if name in options.args or name not in _OF_THE_BENCHMARK}
    return {"vllm_arguments.txt": shlex.join(_argv(kept))}


def _argv(arguments: Mapping[str, Any]) -> Iterator[str]:
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif isinstance(value, list):
            yield from (f"--{flag}", *map(str, value))
        elif value is not None:
            yield from (f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value))
