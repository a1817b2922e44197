"""What a user's DeepSpeed config says of a job, in our keys. The names are those of deepspeed.ai/docs/config-json."""

import fnmatch
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from runner.core.errors import BadInput
from runner.core.knobs import dotted

AUTO = "auto"
"""transformers' Trainer fills such a value in from its own arguments."""
ACCUMULATION = "gradient_accumulation_steps"
COUNTS = {
    "global_batch": "train_batch_size",
    "micro_batch": "train_micro_batch_size_per_gpu",
    ACCUMULATION: ACCUMULATION,
    "zero": "zero_optimization.stage",
    "sp": "sequence_parallel_size",
    "dp": "data_parallel_size",
    "tp": "tensor_parallel.autotp_size",
}
OVERLAP = "zero_optimization.overlap_comm"
OFFLOADS = {
    "engine.optimizer_offload": "zero_optimization.offload_optimizer.device",
    "engine.param_offload": "zero_optimization.offload_param.device",
}
_OLD_OFFLOADS = {"zero_optimization.cpu_offload": "engine.optimizer_offload"}
_PRECISIONS = {"bf16.enabled": "bf16", "bfloat16.enabled": "bf16", "fp16.enabled": "fp16"}
_OPTIMIZERS = {"adam": None, "adamw": None, "fusedadam": None, "muon": "muon"}
_HARMLESS = """
steps_per_print gradient_clipping prescale_gradients gradient_predivide_factor wall_clock_breakdown memory_breakdown
dump_state scheduler.* optimizer.params.* tensorboard.* wandb.* comet.* csv_monitor.* comms_logger.* flops_profiler.*
timers.* checkpoint.* aio.* zero_allow_untested_optimizer zero_force_ds_cpu_optimizer fp16.*loss_scale* fp16.auto_cast
fp16.initial_scale_power fp16.*hysteresis activation_checkpointing.profile activation_checkpointing.number_checkpoints
activation_checkpointing.num_checkpoints zero_optimization.*_on_model_save zero_optimization.elastic_checkpoint
zero_optimization.ignore_unused_parameters zero_optimization.round_robin_gradients pipeline.*_partitioned
"""
_TUNING = """
zero_optimization.*_bucket_size zero_optimization.contiguous_gradients zero_optimization.reduce_scatter
zero_optimization.allgather_partitions zero_optimization.sub_group_size zero_optimization.stage3_*
zero_optimization.offload_*.pin_memory zero_optimization.offload_*.buffer_* zero_optimization.offload_*.max_in_cpu
zero_optimization.offload_*.fast_init zero_optimization.offload_*.nvme_path
"""
"""Of ZeRO's buffers, which a prediction has at their usual sizes."""
_PARTLY_KNOWN = ("zero_optimization", "activation_checkpointing", "optimizer", "fp16", "bf16", "pipeline", "data_types")
"""Any other section is named as a whole."""
_PLAIN = {
    "zero_optimization.zero_hpz_partition_size": 1,
    "zero_optimization.mics_shard_size": -1,
    "zero_optimization.offload_optimizer.ratio": 1,
}


@dataclass
class DeepSpeedConfig:
    keys: dict[str, Any] = field(default_factory=dict)
    """Dotted, with ACCUMULATION."""
    left_open: dict[str, str] = field(default_factory=dict)
    """By our key, the name of a setting that is `auto`, or no value."""
    unmodelled: list[str] = field(default_factory=list)
    tuning: list[str] = field(default_factory=list)
    for_trainer: bool = False
    """Whether it has an `auto`."""


def parse_config(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise BadInput(f"{name} is not JSON: {error}.") from None
    except RecursionError:
        raise BadInput(f"{name} nests too deeply to be a DeepSpeed config.") from None


def read_config(config: Any, name: str, zero: object = None) -> DeepSpeedConfig:
    """`zero` is the user's, which takes the place of the config's. What is offloaded depends on the stage."""
    if not isinstance(config, Mapping):
        raise BadInput(f"{name} is not a DeepSpeed config, which is a JSON object.")
    off = {key for key, part in config.items() if isinstance(part, Mapping) and part.get("enabled") is False}
    settings = dotted({key: part for key, part in config.items() if key not in off})
    read = DeepSpeedConfig({"zero": 0, "precision": "fp32"}, for_trainer=AUTO in settings.values())
    for key, setting in COUNTS.items():
        if type(value := settings.pop(setting, None)) is int and (value > 0 or key == "zero"):
            read.keys[key] = value
        elif value not in (None, 0):
            read.left_open[key] = setting
    if type(zero) is int:
        read.left_open.pop("zero", "")
        read.keys["zero"] = zero
    _read_precision(settings, read)
    _read_zero(settings, read)
    if (kind := str(settings.get("optimizer.type", "adam")).lower()) in _OPTIMIZERS:
        settings.pop("optimizer.type", None)
        read.keys |= {"engine.optimizer": _OPTIMIZERS[kind]} if _OPTIMIZERS[kind] else {}
    for setting, value in settings.items():
        if _is_among(setting, _HARMLESS) or value == _PLAIN.get(setting):
            continue
        if _is_among(setting, _TUNING):
            read.tuning += [setting.removeprefix("zero_optimization.")] * (value != AUTO)
        elif value and not _is_idle(setting, read):
            section = setting.partition(".")[0]
            read.unmodelled += [(setting if section in _PARTLY_KNOWN else section)[:80]]
    read.keys = {key: value for key, value in read.keys.items() if key not in read.left_open}
    return read


def _read_precision(settings: dict[str, Any], read: DeepSpeedConfig) -> None:
    values = {setting: settings.pop(setting) for setting in _PRECISIONS if setting in settings}
    if len(on := {_PRECISIONS[setting] for setting, value in values.items() if value is True}) > 1:
        raise BadInput("The config enables both fp16 and bf16, which DeepSpeed refuses.")
    read.keys |= {"precision": on.pop()} if on else {}
    if values and read.keys["precision"] == "fp32":
        read.left_open["precision"] = next(iter(values))


def _read_zero(settings: dict[str, Any], read: DeepSpeedConfig) -> None:
    """DeepSpeed overlaps by default at stage 3 alone, and offloads only what the stage shards."""
    zero = read.keys["zero"]
    if not isinstance(overlap := settings.pop(OVERLAP, zero == 3), bool):
        read.left_open["engine.overlap"] = OVERLAP
    read.keys["engine.overlap"] = overlap and zero > 0
    for setting, key in _OLD_OFFLOADS.items():
        if settings.pop(setting, None):
            settings[OFFLOADS[key]] = "cpu"
    for (key, setting), least_zero in zip(OFFLOADS.items(), (1, 3), strict=True):
        device = settings.pop(setting, "none")
        read.keys[key] = device == "cpu" and zero >= least_zero
        if device == AUTO:
            read.left_open[key] = setting
        elif device not in ("none", "cpu"):
            read.unmodelled.append(setting)


def _is_idle(setting: str, read: DeepSpeedConfig) -> bool:
    """Whether it belongs to a precision that is not the job's."""
    return setting.partition(".")[0] in {"fp16", "bf16", "bfloat16"} - {read.keys["precision"]}


def _is_among(setting: str, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(setting, pattern) for pattern in patterns.split())


def settings_for(keys: Mapping[str, Any], accumulation: int) -> dict[str, Any]:
    """The settings that give those of our keys that a config can say, by their dotted names."""
    settings = {COUNTS[key]: keys[key] for key in ("zero", "micro_batch") if key in keys}
    settings |= {OVERLAP: keys["engine.overlap"]} if "engine.overlap" in keys else {}
    settings |= {setting: "cpu" if keys[key] else "none" for key, setting in OFFLOADS.items() if key in keys}
    return settings | ({ACCUMULATION: accumulation} if accumulation else {})
