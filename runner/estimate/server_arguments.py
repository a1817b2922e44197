"""What a run's `engine.args` tell its server about memory. The names are vLLM's, and 0 stands for a size not given."""

from dataclasses import dataclass
from typing import Self

from runner.core.software import switch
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
    def of(cls, spec: RunSpec) -> Self:
        args = switch(spec, "args") or {}
        given = {name: float(args[name]) for name in READ if type(args.get(name)) in (int, bool)}
        return cls(**given, on_a100=float(spec.hardware is not None and "a100" in spec.hardware.name.lower()))


READ = tuple(name for name in ServerArguments.__dataclass_fields__ if name != "on_a100")
"""The arguments that an estimate acts on."""
