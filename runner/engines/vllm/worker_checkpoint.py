"""The model that vLLM is pointed at."""

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.core.paths import user_cache
from runner.core.quantisation import QUANTISED, Scheme, stored_quantisation
from runner.engines.worker_protocol import RunFailed


def dummy_folder(config: Mapping[str, Any], vocab: int | None) -> Path:
    """A folder with the config and, given a vocabulary's size, a made-up tokenizer.

    It is named for its contents, because vLLM reuses what it has compiled only for a model at the same path.
    """
    files: dict[str, Any] = {"config.json": config, **(_tokenizer(vocab) if vocab else {})}
    texts = {name: json.dumps(content) for name, content in files.items()}
    root = Path(os.environ.get("VLLM_CACHE_ROOT") or user_cache() / "vllm").expanduser()
    folder = root / "meshrunner" / hashlib.sha256("".join(texts.values()).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        if not (folder / name).exists():
            with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:  # other runs may be reading
                file.write(text)
            Path(file.name).replace(folder / name)
    return folder


def _tokenizer(vocab: int) -> dict[str, Any]:
    word_level = {"type": "WordLevel", "vocab": {f"w{token}": token for token in range(vocab)}, "unk_token": "w0"}
    return {
        "tokenizer.json": {"version": "1.0", "added_tokens": [], "model": word_level},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": f"w{vocab - 1}"},
    }


def quantisation_for(precision: str, config: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, str]:
    """The arguments that give a real checkpoint this precision. vLLM follows the checkpoint, whatever is asked."""
    stored, quantised = stored_quantisation(config), precision in QUANTISED
    if stored:
        held = Scheme.of(stored).precision
        if not quantised or held not in (None, precision):
            raise RunFailed(
                "invalid",
                f"The checkpoint is quantised ({stored.get('quant_method')}), so precision={precision} would be "
                f"untrue. Give precision={held or 'fp8, fp4, int8 or int4, whichever its weights have'}.",
            )
        return {}
    if not quantised or "quantization" in given:
        return {}
    if precision == "fp8":
        return {"quantization": "fp8_per_tensor"}
    raise RunFailed(
        "invalid",
        f"The checkpoint is not quantised, and vLLM makes only fp8 while it loads. For precision={precision} "
        "give a quantised checkpoint, engine.args.quantization=METHOD or engine.weights=dummy.",
    )
