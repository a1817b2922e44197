"""What the adapter tells the worker. Standard library only."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runner.engines.kineto.timeline import megatron_group

DEEPSPEED_CONFIG = "ds_config.json"
"""In the run's folder, where the workers start."""
FSDP_FLAG = "--use-megatron-fsdp"


@dataclass(frozen=True)
class Data:
    source: str | None
    """An indexed dataset, or JSONL in a file or at a URL. None for random tokens."""
    vocab: int
    text_key: str = "text"
    tokenizer: str | None = None
    cache: str | None = None
    download_limit_s: float = 600.0


@dataclass(frozen=True)
class MegatronJob:
    kind: str
    code_base: str | None
    packages: Sequence[str]
    flags: Sequence[str]
    optional_flags: Sequence[Sequence[str]]
    """Each is left out where the code base does not know it."""
    extra_args: Sequence[str]
    deepspeed: dict[str, Any] | None
    transformer_engine: bool
    flash_attention: bool
    weights_by_name: bool
    data: Data
    method: Mapping[str, Any]
    """What the result records of the adapter's choices, however the run ends."""
    traced_ranks: Sequence[int] = ()
    """Those that leave a trace of one more step. With none, no step is profiled."""

    @property
    def fsdp(self) -> bool:
        return FSDP_FLAG in self.flags

    @classmethod
    def parse(cls, stored: Mapping[str, Any]) -> "MegatronJob":
        return cls(**{**stored, "data": Data(**stored["data"])})


def name_of(group: Any) -> str:
    """A process group of Megatron Core that has no name spans all ranks."""
    return megatron_group(group.group_desc, "world")
