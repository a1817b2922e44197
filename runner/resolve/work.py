"""The work of a run on one model: what the user gave, and for the rest what is typical of the preset."""

from collections.abc import Mapping
from typing import Any

from runner.core.errors import BadInput
from runner.core.images import image_tokens
from runner.core.spec import RLHF_KEYS, WORKLOAD_KEYS
from runner.core.training import fill_training
from runner.core.workloads import USUAL_CONCURRENCY, WORKLOADS
from runner.engines.base import load_engine
from runner.resolve.dataset import fill_dataset, fill_requests


def described(given: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that must be read before they can be validated. It has none."""
    if foreign := given.keys() & RLHF_KEYS:
        raise BadInput(f"{min(foreign)} is a key of workload=rlhf. Leave it out, or give that.")
    return {}


def imply_recompute(settings: dict[str, Any]) -> None:
    """Each of these keys belongs to one kind of recompute, which then need not be given."""
    for key, recompute in (("recompute_layers", "full"), ("recompute_modules", "selective")):
        if settings.get(key):
            settings.setdefault("recompute", recompute)


def _read_dataset(settings: dict[str, Any]) -> bool:
    """Not for an engine that is about to refuse it."""
    if settings.keys() & {"examples", "recorded"}:
        return True  # a stored spec keeps what it froze
    if "dataset" not in settings:
        if settings.get("packing"):
            raise BadInput("packing=true needs a dataset. Give dataset=FILE, or leave it out.")
        return False
    if "dataset" not in load_engine(settings["engine"].name).knobs:
        return False
    (fill_requests if WORKLOADS[settings["workload"]].has("load") else fill_dataset)(settings)
    return True


def _peft_freezes_tower(settings: Mapping[str, Any]) -> bool:
    return settings.get("peft", "none") != "none" and settings["arch"].vision is not None


def refuse_trained_tower(settings: Mapping[str, Any]) -> None:
    if settings.get("freeze_vision") is False and settings["workload"] == "train" and _peft_freezes_tower(settings):
        raise BadInput(
            f"freeze_vision=false cannot go with peft={settings['peft']}, which freezes the vision tower and gives it "
            "no adapters. Leave it out, or give peft=none."
        )


def fill_work(settings: dict[str, Any]) -> None:
    model, keys = settings["arch"], WORKLOAD_KEYS[settings["workload"]]
    typical = model.typical
    imply_recompute(settings)
    fill_training(settings)
    if _peft_freezes_tower(settings):  # so that it is shown, and the same work whether or not it was typed
        settings.setdefault("freeze_vision", True)
    has_dataset = _read_dataset(settings)
    for key in type(typical).model_fields:
        if key in keys and key not in ("micro_batch", "visual_tokens"):  # these two follow from others, below
            settings.setdefault(key, getattr(typical, key))
    if "rate" in keys and not settings.get("rate"):
        settings.setdefault("concurrency", USUAL_CONCURRENCY)
    if "micro_batch" in keys:
        total = settings.get("global_batch")
        if total and settings.get("vpp", 1) > 1:  # the interleaved schedule cannot run a step of one pass
            settings.setdefault("micro_batch", 1)
        settings.setdefault("micro_batch", max(total // settings["dp"], 1) if total else typical.micro_batch)
        settings.setdefault("global_batch", settings["micro_batch"] * settings["dp"])
    if "visual_tokens" in keys and not has_dataset:
        # A short sequence keeps room for text: the preset's images shrink, by whole tiles, to at most half of it.
        tile = (model.vision and model.vision.tile_tokens) or 1
        room = (
            typical.visual_tokens
            if typical.visual_tokens < settings["seq_len"]
            else settings["seq_len"] // 2 // tile * tile
        )
        visual = settings.setdefault("visual_tokens", room)
        if visual >= settings["seq_len"]:
            raise BadInput(
                f"visual_tokens={visual} leaves no text in seq_len={settings['seq_len']}, which counts both. "
                f"Try seq_len={2 * visual}."
            )
        image_tokens(model, visual, settings.get("images"))
