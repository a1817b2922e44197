"""The Model that a user's `arch` stands for."""

import contextlib
import copy
import functools
import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.core.errors import BadInput
from runner.core.hf.settings import Config, Undescribable
from runner.core.hf.shape import CLASSIFIER, read_shape, set_depth
from runner.core.model import MOST_LAYERS, Model
from runner.core.secrets import without_secrets

LOAD_LIMIT_S = 60.0
"""Long enough to import transformers from a cold network file system."""
_TYPICAL_VISUAL_TOKENS = 1024


def read_model(arch: Mapping[str, Any], prefix: str = "arch.") -> Model:
    """A preset or a stored model as it stands; for `arch=hf`, the source's model with the other keys as edits.

    `prefix` is what the user typed before each key.
    """
    edits = {field: value for field, value in arch.items() if value is not None}
    if "hf_config" in edits or not (edits.get("name") == "hf" or "source" in edits):
        return Model.parse(arch, prefix)
    if "source" not in edits:
        raise BadInput(
            f"{prefix[:-1]}=hf needs a model to read. Give {prefix}source= a config.json, a folder or a hub id."
        )
    if edits.get("family") or edits.get("small"):
        raise BadInput(
            f"{prefix}source={edits['source']} brings its own family, and is never a small preset. "
            f"Give it with {prefix[:-1]}=hf, and without {prefix}family or {prefix}small."
        )
    source = str(edits["source"])
    name = _name(source) if edits.get("name", "hf") == "hf" else edits["name"]
    try:
        config = _load(source, source_stamp(source))
    except BadInput as error:
        raise BadInput(f"{prefix}source={source:.200}: {error}") from None
    if CLASSIFIER in config and not edits.get("from_classifier"):
        raise BadInput(
            f"{prefix}source={source:.200}: its architecture is {config[CLASSIFIER]}, which is not a language model. "
            f"Give {prefix}from_classifier=true for the language model of the same shape."
        )
    return from_config(config, edits | {"name": name, "source": source}, prefix)


def from_config(config: Config, edits: Mapping[str, Any], prefix: str = "arch.") -> Model:
    """`config` is complete, as `load.describable` gives it."""
    resized = copy.deepcopy(config)
    set_depth(resized, _depth(edits), _depth(edits.get("vision")))
    try:
        fields = read_shape(resized)
    except Undescribable as error:
        raise BadInput(f"With {prefix}layers={edits.get('layers')}, {error}. Try another depth.") from None
    if not fields.get("kv_lora_rank") and (fields.get("head_dim") or 0) * fields.get("heads", 0) == fields["hidden"]:
        fields["head_dim"] = None  # So that it follows an edit of either.
    if "window" in edits and not fields.get("window"):
        fields["window_layers"] = None
    fields |= {"family": config["model_type"], "hf_config": without_secrets(config)}
    for field, value in edits.items():
        both = isinstance(value, Mapping) and isinstance(fields.get(field), dict)
        fields[field] = {**fields[field], **value} if both else value
    model = Model.parse(fields, prefix)
    if model.vision is None or "visual_tokens" in model.typical.model_fields_set:
        return model
    tile = model.vision.tile_tokens or 1
    typical = model.typical.model_copy(update={"visual_tokens": max(_TYPICAL_VISUAL_TOKENS // tile, 1) * tile})
    return model.model_copy(update={"typical": typical})


def _depth(edits: object) -> int | None:
    """Any other value is left for the Model to refuse."""
    layers = edits.get("layers") if isinstance(edits, Mapping) else None
    return layers if type(layers) is int and 1 <= layers <= MOST_LAYERS else None


def _name(source: str) -> str:
    path = Path(source).absolute()
    return path.parent.name if path.name.lower() == "config.json" else path.name.removesuffix(".json")


def source_stamp(source: object) -> tuple[int, ...] | None:
    """For a cache's key: it changes when a source on disk is edited, or its path comes to mean another file."""
    if isinstance(source, str):
        with contextlib.suppress(OSError, RuntimeError, ValueError):  # a hub id, or a fault that loading will tell
            path = Path(source).expanduser()
            stat = (path / "config.json" if path.is_dir() else path).stat()
            return stat.st_ino, stat.st_mtime_ns, stat.st_size
    return None


@functools.cache
def _load(source: str, _stamp: object) -> Config:
    answer: dict[str, Any]
    command = [sys.executable, "-P", "-m", "runner.core.hf.load", source]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=LOAD_LIMIT_S, check=True)
    except subprocess.TimeoutExpired:
        answer = {"fault": f"no answer in {LOAD_LIMIT_S:g} s. If it is a hub id, give the path of its config.json."}
    except subprocess.CalledProcessError as error:
        last_line = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        answer = {"fault": f"it cannot be loaded ({last_line:.400}). Give the path of a config.json."}
    else:
        answer = json.loads(done.stdout.splitlines()[-1])
    if "fault" in answer:
        raise BadInput(answer["fault"])
    return dict(answer["config"])
