"""Freezes a run's dataset into its spec, and chooses the sizes that follow from it."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.core.batches import Batches
from runner.core.errors import BadInput, Malformed
from runner.core.model import Model

SEQ_LEN_STEP = 128
"""A default `seq_len` is a multiple of this, which every usual degree divides."""
USUAL_STEP_EXAMPLES, SMALL_MODEL_STEP_EXAMPLES = 64, 16


def fill_dataset(settings: dict[str, Any]) -> None:
    """`settings` has a `dataset`. Unless given, `seq_len` cuts nothing that the model's context holds."""
    from runner.datasets.census import census  # late: it needs numpy and pyarrow

    model, path = settings["arch"], Path(settings["dataset"]).expanduser().absolute()
    if settings.get("images"):
        raise BadInput(f"images={settings['images']} contradicts dataset=, whose rows give the images. Leave it out.")
    tokenizer, visual_tokens = _tokenizer(settings.get("tokenizer"), model), settings.get("visual_tokens")
    found = census(path, settings.get("dataset_column"), tokenizer, model, visual_tokens, settings.get("seed", 0))
    if visual_tokens and not found.images:
        raise BadInput(f"visual_tokens={visual_tokens} is for the images of dataset={path}, which has none.")
    if not found.images:
        settings["visual_tokens"] = 0
    whole = -(-found.longest // SEQ_LEN_STEP) * SEQ_LEN_STEP
    whole = max(whole, model.typical.seq_len) if settings.get("packing") else whole
    examples = found.examples(settings.setdefault("seq_len", min(whole, model.context or whole)))
    _refuse_changed(settings, path, found.digest)
    settings |= {"dataset": str(path), "examples": examples, "dataset_digest": found.digest}
    settings |= {"dataset_column": found.column, "tokenizer": tokenizer if found.tokenized else None}
    if "global_batch" not in settings:
        settings.setdefault("micro_batch", 1)
        usual = usual_global_batch({"packing": False, "seed": 0} | settings, settings["gpus"])
        settings["global_batch"] = math.lcm(usual, settings["dp"] * settings["micro_batch"])


def fill_requests(settings: dict[str, Any]) -> None:
    """`settings` has a `dataset`, of a served load. Its lengths become the means, and its times give the rate."""
    from runner.datasets.requests import read_requests  # late: it needs numpy and pyarrow

    model, path = settings["arch"], Path(settings["dataset"]).expanduser().absolute()
    tokenizer = _tokenizer(settings.get("tokenizer"), model)
    for key in (key for key in ("length_spread", "price_per_gpu_hour") if settings.get(key)):
        raise BadInput(f"{key}={settings[key]} means nothing to a served load from dataset={path}. Leave it out.")
    closed_loop = settings.get("concurrency") and not settings.get("rate")
    timed = settings.get("arrivals") == "recorded" or not (settings.get("arrivals") or closed_loop)
    output_len, column = settings.get("output_len") or model.typical.output_len, settings.get("dataset_column")
    found = read_requests(
        path, column, tokenizer, output_len, settings.get("requests"), settings.get("seed", 0), timed=timed
    )
    _refuse_changed(settings, path, found.digest)
    for key, mean in (("input_len", found.input_len), ("output_len", found.output_len)):
        if settings.setdefault(key, mean) != mean:
            raise BadInput(f"{key}={settings[key]} contradicts dataset={path}, whose mean is {mean}. Leave it out.")
    if (settings.get("prefix_len") or 0) >= found.shortest_prompt:
        raise BadInput(
            f"prefix_len={settings['prefix_len']} leaves nothing of a prompt of dataset={path}, which has "
            f"{found.shortest_prompt} tokens. Give a shorter one."
        )
    if found.recorded.timed:
        settings |= {"arrivals": "recorded", "rate": settings.get("rate") or found.own_rate()}
        settings.setdefault("requests", found.recorded.kept)
    elif settings.get("arrivals") == "recorded":
        raise BadInput(f"arrivals=recorded needs times, and dataset={path} has no column `arrival_s` or `timestamp`.")
    settings |= {"dataset": str(path), "recorded": found.recorded, "dataset_digest": found.digest}
    settings |= {"dataset_column": found.column, "tokenizer": tokenizer if found.tokenized else None}


def _refuse_changed(settings: Mapping[str, Any], path: Path, found: str) -> None:
    if (digest := settings.get("dataset_digest", found)) != found:
        raise Malformed(
            f"dataset={path} has changed: its lengths have the digest {found}, not dataset_digest={digest}. "
            "Give the file as it was, or leave dataset_digest out."
        )


def usual_global_batch(spec: dict[str, Any], gpus: int) -> int:
    """The GPUs times a power of two, so that many layouts divide it, and near the examples of a fine-tuning step."""
    batches = Batches.of(spec)
    assert batches
    examples = min(SMALL_MODEL_STEP_EXAMPLES if spec["arch"].small else USUAL_STEP_EXAMPLES, batches.rows)
    sequences = examples * batches.epoch_sequences / batches.rows
    return gpus << max(round(math.log2(sequences / gpus)), 0)


def _tokenizer(given: str | None, model: Model) -> str | None:
    """A folder by its absolute path, or a hub id."""
    if not (source := given or model.typical.tokenizer or model.source):
        return None
    path = Path(source).expanduser()
    return str((path.parent if path.is_file() else path).absolute()) if path.exists() else source
