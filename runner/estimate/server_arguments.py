"""A run's ServerArgs as numbers, which can be stacked. 0 stands for a size that is not given."""

from dataclasses import dataclass
from typing import Self

from runner.core.errors import BadInput
from runner.core.software import ServerArgs
from runner.core.spec import RunSpec


@dataclass(frozen=True)
class ServerArguments:
    max_num_seqs: float = 0.0
    max_num_batched_tokens: float = 0.0
    max_model_len: float = 0.0
    kv_cache_memory_bytes: float = 0.0
    num_gpu_blocks_override: float = 0.0
    block_size: float = 0.0
    language_model_only: float = 0.0
    enable_prefix_caching: float = 1.0
    on_a100: float = 0.0
    """vLLM tells this GPU by its name, and gives it the limits of a small one."""

    @classmethod
    def of(cls, spec: RunSpec, args: ServerArgs) -> Self:
        if (
            args.max_model_len
            and not spec.dataset
            and (length := (spec.input_len or 0) + (spec.output_len or 0)) > args.max_model_len
        ):
            raise BadInput(
                f"Prompt and output take {length:,} tokens, and the server refuses a request of more than "
                f"engine.args.max_model_len={args.max_model_len}. Try engine.args.max_model_len={length}."
            )
        given = {name: float(value) for name, value in args if value is not None}
        return cls(**given, on_a100=float(spec.hardware is not None and "a100" in spec.hardware.name.lower()))
