"""Which Megatron a run uses."""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from runner.core.errors import Malformed

SCRIPT = "pretrain_gpt.py"
HYBRID_SCRIPT = "pretrain_hybrid.py"
Kind = Literal["megatron-core", "megatron-lm", "megatron-deepspeed"]
DEEPSPEED: Kind = "megatron-deepspeed"
_CONFIG = "megatron/core/transformer/transformer_config.py"
_PARSER = (
    *("megatron/training/arguments.py", _CONFIG, "megatron/core/model_parallel_config.py"),
    *("megatron/training/config/common_config.py", "megatron/training/config/training_config.py"),
)


@functools.cache
def kind_of(code_base: str | None) -> Kind:
    if code_base is None:
        return "megatron-core"
    root = Path(code_base)
    if (root / SCRIPT).is_file():
        if (root / "megatron/training/arguments.py").is_file():
            return "megatron-lm"
        older = root / "megatron/arguments.py"
        if older.is_file() and b"deepspeed" in older.read_bytes():
            return "megatron-deepspeed"
    raise Malformed(
        f"engine.code_base={code_base} is not a checkout of Megatron-DeepSpeed, or of Megatron-LM with "
        f"megatron/training/. Give the folder that holds {SCRIPT}; engine=command runs any other script."
    )


def script_for(flags: Collection[str]) -> str:
    """The one of a checkout that takes them."""
    return HYBRID_SCRIPT if "--hybrid-layer-pattern" in flags else SCRIPT


def broken_by_fpdt(code_base: str | None) -> bool:
    """Megatron-DeepSpeed's commit 676a482 broke grouped queries, and rotary positions in a pipeline."""
    return _says(code_base, "megatron/model/transformer.py", b"mixed_x_layer.shape[-1] // 3")


def adds_a_token(code_base: str | None) -> bool:
    """Whether its NullTokenizer puts the end of a document after --vocab-size tokens, as before Megatron Core 0.18."""
    files = ("megatron/training/tokenizer/tokenizer.py", "megatron/core/tokenizers/text/libraries/null_tokenizer.py")
    return kind_of(code_base) == "megatron-deepspeed" or any(
        _says(code_base, file, b"_vocab_size_without_eod + 1") for file in files
    )


def knows(code_base: str | None, flag: str, *words: str) -> bool:
    """Whether a checkout of Megatron-LM has a flag, with these among its choices. The package has all that we give."""
    # A flag is written out in the parser, or is made of a config's field.
    spellings = [(f"'{word}'", f'"{word}"') for word in (flag, *words)]
    field = f"\n    {flag.removeprefix('--').replace('-', '_')}: "
    return code_base is None or all(
        any(_says(code_base, file, spelling.encode()) for spelling in either for file in _PARSER)
        for either in [(*spellings[0], field), *spellings[1:]]
    )


def can_balance(code_base: str | None) -> bool:
    """Whether it can force an even routing, which Megatron-DeepSpeed and older checkouts of Megatron-LM cannot."""
    return code_base is None or _says(code_base, _CONFIG, b"moe_router_force_load_balancing")


def has_muon(code_base: str | None) -> bool:
    """As Megatron Core has it since 0.18. Before, it could neither shard nor overlap under that name."""
    return code_base is None or _says(code_base, _PARSER[0], b"use_layer_wise_distributed_optimizer")


@functools.cache
def _says(code_base: str | None, file: str, code: bytes) -> bool:
    return code_base is not None and (path := Path(code_base, file)).is_file() and code in path.read_bytes()
