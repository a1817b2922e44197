"""Finds a config.json, and has transformers fill in its defaults and rename its old keys.

This runs as a process of its own, which can be stopped when the hub does not answer, and from which torch is
hidden: that saves seconds, and gives the same answer in every install.
"""

import contextlib
import functools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.core.errors import BadInput
from runner.core.hf.decoders import DECODERS
from runner.core.hf.hybrids import fold_global_layers
from runner.core.hf.settings import Config, Undescribable, require
from runner.core.hf.shape import CLASSIFIER, MTP_LAYERS, UNKNOWN_KEYS, decoder_of, unknown_keys
from runner.core.hf.towers import MULTIMODAL
from runner.core.model import MOST_LAYERS
from runner.core.quantisation import Scheme, stored_quantisation

LARGEST_CONFIG_BYTES = 2**22
MODELOPT_FILE = "hf_quant_config.json"
"""Up to its release 0.29, ModelOpt kept its quantization_config there alone."""
_SETS_A_LIST_LENGTH = re.compile(r"(n|num)_(hidden_)?(layers?|labels)|depth")
_LANGUAGE_MODEL = "ForCausalLM|LMHeadModel|ForConditionalGeneration"
_CLASSIFIER = "ForSequenceClassification|ForTokenClassification"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# A run has its own precision, and never runs a checkpoint's code. quantization_config stays: see beyond_shape.py.
_OF_THE_CHECKPOINT = {
    *("auto_map", "dtype", "torch_dtype", "_name_or_path"),
    *("id2label", "label2id", "transformers_version", "attn_implementation", "_attn_implementation"),
    "time_step_limit",  # a clamp, up to an infinity that JSON cannot hold
}


def locate(source: str) -> Path:
    path = Path(source).expanduser()
    if path.exists():
        return path / "config.json" if path.is_dir() else path
    if not is_hub_id(source):
        raise BadInput("there is no such file or folder, and it is not a hub id such as Qwen/Qwen3-8B.")
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(source, "config.json", local_files_only=not hub_answers(source)))
    except errors.GatedRepoError:
        fault = "the hub gives this model only to those who have accepted its terms. Do so, and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        fault = "there is no such file or folder, nor such a model on the hub. If it is private, set HF_TOKEN"
    except errors.LocalEntryNotFoundError:
        fault = "there is no such file or folder, and the hub cannot be reached. Give the path of its config.json"
    except errors.EntryNotFoundError:
        fault = "this model on the hub has no config.json"
    raise BadInput(f"{fault}.")


def is_hub_id(source: str) -> bool:
    return bool(_HUB_ID.fullmatch(source)) and not source.lower().endswith(".json")


@functools.cache
def hub_answers(source: str) -> bool:
    """A download would go on trying for half a minute on a cluster that has no way out."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(source, "config.json"))
    except Exception as error:  # Those of the connection belong to whichever HTTP client this version uses.
        return isinstance(error, errors.HfHubHTTPError)
    return True


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        raw = file.read(LARGEST_CONFIG_BYTES + 1)
    if len(raw) > LARGEST_CONFIG_BYTES:
        raise BadInput(
            f"it is over {LARGEST_CONFIG_BYTES >> 20} MiB, which no config.json is. Give the model's config."
        )
    try:
        return json.loads(raw, object_hook=_section)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"it is not valid JSON ({error}). Give the model's config.json.") from None


def parse(path: Path) -> Config:
    config = _read(path)
    if isinstance(config, dict) and config.get("model_type") is None and config.get("architectures"):
        config["model_type"] = "unnamed"
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise BadInput("it has no model_type, so it is not the config.json of a transformers model.")
    return config


def _with_modelopt(config: Config, source: str, path: Path) -> Config:
    """With the quantisation of the file beside a checkpoint's config.json, as vLLM reads it."""
    if path.name != "config.json" or any(
        "quantization_config" in (part or ()) for part in (config, config.get("text_config"))
    ):
        return config
    beside = path.with_name(MODELOPT_FILE)
    if not beside.exists() and not Path(source).expanduser().exists():
        from huggingface_hub import errors, hf_hub_download

        with contextlib.suppress(errors.EntryNotFoundError, errors.LocalEntryNotFoundError):
            beside = Path(hf_hub_download(source, MODELOPT_FILE, local_files_only=not hub_answers(source)))
    try:
        return config | {"quantization_config": _read(beside)} if beside.exists() else config
    except BadInput:
        raise BadInput(f"its {MODELOPT_FILE} cannot be read. Give the one that the checkpoint came with.") from None


def _section(values: Config) -> Config:
    for name, value in values.items():
        if isinstance(value, int) and value > MOST_LAYERS and _SETS_A_LIST_LENGTH.fullmatch(name):
            raise BadInput(f"{name}={value} is over the limit of {MOST_LAYERS}.")
    if older := values.pop("compression_config", None):  # the first name that compressed-tensors gave it
        values.setdefault("quantization_config", older)
    return {name: value for name, value in values.items() if name not in _OF_THE_CHECKPOINT}


def _complete(given: Config) -> Config:
    """The config as transformers holds it, with a list of its keys that are not understood."""
    from transformers import CONFIG_MAPPING, AutoConfig

    if given["model_type"] == "internvl_chat":
        given = _native_internvl(given)
    if given["model_type"] == "llama4" and "text_config" in given and not given.get("vision_config"):
        given = _decoder_alone(given)
    given = _by_architecture(given)
    kind = given["model_type"]
    require(kind in CONFIG_MAPPING, "transformers does not know it, and a model's own code is never run")
    if kind not in MULTIMODAL:
        decoder_of(given)
    held = AutoConfig.for_model(**given)
    config: Config = json.loads(json.dumps(held.to_dict()), object_hook=_section)
    if "attention_k_eq_v" in (text := config.get("text_config") or config):
        fold_global_layers(text)
    # Some families default to a layer of multi-token prediction, which a checkpoint that says nothing lacks.
    text.update({key: 0 for key in MTP_LAYERS if text.get(key) and key not in (given.get("text_config") or given)})
    unknown = unknown_keys(config, _changed(held), _undeclared(held))
    _check_quantisation(config)
    return config | ({UNKNOWN_KEYS: unknown} if unknown else {})


def _by_architecture(given: Config) -> Config:
    """As servers do, it goes by the class that `architectures` names. A classifier is given as its language model."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )

    named, given_kind = given.get("architectures"), given["model_type"]
    if not named:
        return given
    classes = {**MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    known = [kind for kind in (given_kind, *DECODERS, *MULTIMODAL) if kind in DECODERS | MULTIMODAL and kind in classes]
    for kind in (kind for kind in known if (kind in MULTIMODAL) == ("text_config" in given) or kind == given_kind):
        stem = CONFIG_MAPPING_NAMES[kind].removesuffix("Config").removesuffix("Text").replace("_", "_?")
        for name in named:
            if name == classes[kind] or re.fullmatch(rf"{stem}(Text)?({_LANGUAGE_MODEL})", name, re.IGNORECASE):
                return given | {"model_type": kind}
            if re.fullmatch(rf"{stem}(Text)?({_CLASSIFIER})", name, re.IGNORECASE):
                return given | {"model_type": kind, "architectures": [classes[kind]], CLASSIFIER: name}
    # A fork with code of its own keeps the model_type of the family that it came from.
    require(given_kind not in known, f"its architecture is {named[0]:.80}, which is not that family's language model")
    return given


def _check_quantisation(config: Config) -> None:
    """Reads it once, so that a wrong kind of value is met here and not in the middle of a run."""
    try:
        Scheme.of(stored_quantisation(config))
    except (AttributeError, TypeError, ValueError) as error:
        raise Undescribable(f"its quantization_config cannot be read ({error})") from None


def _undeclared(held: Any, prefix: str = "") -> Iterator[str]:
    declared = type(held)().to_dict()
    for name in held.to_dict():
        if name not in declared:
            yield prefix + name
        elif hasattr(section := vars(held).get(name), "to_dict"):
            yield from _undeclared(section, f"{prefix}{name}.")


def _changed(held: Any, prefix: str = "") -> Iterator[str]:
    """Those of the keys that the family declares which differ from its defaults."""
    values = held.to_dict()
    for name, default in type(held)().to_dict().items():
        if hasattr(section := vars(held).get(name), "to_dict"):
            yield from _changed(section, f"{prefix}{name}.")
        elif name not in _OF_THE_CHECKPOINT and json.dumps(values.get(name) or None) != json.dumps(default or None):
            yield prefix + name


def _decoder_alone(config: Config) -> Config:
    """Of a Llama 4 whose tower was cut from its config. transformers would put in one that cannot run."""
    stored = {key: config[key] for key in ("quantization_config",) if key in config}
    return {**config["text_config"], **stored, "model_type": "llama4_text", "architectures": ["Llama4ForCausalLM"]}


def _native_internvl(chat: Config) -> Config:
    """InternVL's own format, which needs the authors' code, as the model of the same shape in transformers."""
    text, tower = dict(chat["llm_config"]), dict(chat["vision_config"])
    if text["model_type"] == "internlm2":  # A Llama whose projections are stored fused.
        text |= {"model_type": "llama", "attention_bias": text.pop("bias", True), "architectures": None}
    require(chat.get("select_layer", -1) == -1, "it skips the last layers of its tower (select_layer)")
    size = chat.get("force_image_size") or tower["image_size"]
    ratio = chat["downsample_ratio"]
    same = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "patch_size")
    return {
        "model_type": "internvl",
        "text_config": text,
        "vision_config": {
            **{name: tower[name] for name in same},
            "model_type": "internvl_vision",
            "image_size": size,
            "norm_type": tower.get("norm_type", "rms_norm"),
            "attention_bias": tower["qkv_bias"],
            "use_qk_norm": tower["qk_normalization"],
        },
        "downsample_ratio": ratio,
        "image_seq_length": int((size // tower["patch_size"] * ratio) ** 2),
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
    }


def describable(given: Config) -> Config:
    """The complete config, if a Model can stand for it."""
    try:
        return _complete(given)
    except Undescribable as error:
        raise BadInput(
            f"this {given['model_type']:.80} model cannot be described: {error}. "
            "To use a near shape, edit a preset, as in arch=llama3-8b arch.layers=40."
        ) from None
    except Exception as error:  # For a wrong value, transformers raises errors of many kinds.
        fault = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise BadInput(f"it is not a valid config of a {given['model_type']:.80} model ({fault:.400}).") from None


def _answer(source: str) -> dict[str, Any]:
    try:
        path = locate(source)
        return {"config": describable(_with_modelopt(parse(path), source, path))}
    except BadInput as error:
        return {"fault": str(error)}
    except OSError as error:
        return {"fault": f"{error.filename or 'it'} cannot be read: {error.strerror or error}."}


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    print(json.dumps(_answer(sys.argv[1])))
