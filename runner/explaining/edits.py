"""A change of our keys as an edit of Megatron's flags, or of a DeepSpeed config."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runner.core.record import PluginConfig
from runner.core.software import KERNELS_OFF
from runner.core.spec import RunSpec
from runner.engines.deepspeed_config import COUNTS, OFFLOADS, settings_for
from runner.engines.megatron.arguments import Flag, declared, parse_flags
from runner.engines.megatron.code_base import DEEPSPEED
from runner.engines.megatron.described import ENGINE
from runner.engines.megatron.flags import as_argv, training_flags
from runner.engines.megatron.options import MegatronOptions
from runner.explaining.changed import KERNEL_KEYS, as_typed, changed, switched_off
from runner.explaining.explanation import Edit

_TOGETHER = ({"recompute", "recompute_layers", "recompute_modules"},)
"""Keys whose flags depend on one another."""
_OF_A_CONFIG = ("zero", "micro_batch", "engine.overlap", *OFFLOADS)


def config_edit(before: RunSpec, after: RunSpec, keys: Mapping[str, Any]) -> Edit:
    others = {key: value for key, value in keys.items() if key not in _OF_A_CONFIG}
    settings = _settings(before, after, keys) | {COUNTS[key]: keys[key] for key in ("sp", "tp") if key in keys}
    return Edit(config=settings, overrides=as_typed({k: v for k, v in others.items() if k not in COUNTS}))


def _settings(before: RunSpec, after: RunSpec, keys: Mapping[str, Any]) -> dict[str, Any]:
    old, new = ((spec.global_batch or 1) // (spec.dp * (spec.micro_batch or 1)) for spec in (before, after))
    return settings_for(keys, new * (new != old))


@dataclass(frozen=True)
class FlagEdits:
    known_arguments: Collection[str]
    """Those that the job's code base has."""
    typed: Sequence[Flag] | None = None
    """The job's own flags. With none, they are taken to be as ours would be."""

    def __call__(self, before: RunSpec, after: RunSpec, keys: Mapping[str, Any]) -> Edit | None:
        old, new = _flags(before), _flags(after)
        for key in keys.keys() & {*KERNEL_KEYS} - {"engine.overlap"}:
            if _flags(changed(after, {key: False}) or after) == new:  # as flash attention with no Transformer Engine
                return None
        own = old if self.typed is None else {flag.name: flag for flag in self.typed}
        moved = {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
        # The job may spell a key with other flags than ours, as in --recompute-activations.
        of_keys = {key for name in moved for key in _keys_of(name)} - {"pp"}
        of_keys |= {key for group in _TOGETHER if group & of_keys for key in group}
        of_the_split = "pp" in keys or "vpp" in keys or keys.keys() & {"first_stage_layers", "last_stage_layers"}
        of_keys |= {"pp", "vpp", "engine.ends_as_layers"} if of_the_split else set()
        names = [name for name in {**own, **new} if name in moved or _keys_of(name) & of_keys]
        differing = [name for name in names if _value(own.get(name)) != _value(new.get(name))]
        added = [new[name] for name in differing if name in new and self._says_more(new[name], own)]
        if any(flag.name not in self.known_arguments and _keys_of(flag.name) for flag in added):
            return None
        return Edit(
            remove=[shlex.join(own[name].argv) for name in differing if name in own],
            add=[shlex.join(flag.argv) for flag in added],
            config=_settings(before, after, keys) if getattr(before.engine, "framework", None) == DEEPSPEED else {},
        )

    def _says_more(self, flag: Flag, own: Mapping[str, Flag]) -> bool:
        """A code base that lacks a kernel needs no flag to switch it off."""
        return flag.name in self.known_arguments or flag.name in own or flag.value != "false"


def _value(flag: Flag | None) -> str | None:
    return flag and flag.value


def _keys_of(name: str) -> set[str]:
    entry = declared(name)
    return {key for key in (entry.key, entry.recipe) if key} if entry else set()


def _flags(spec: RunSpec) -> dict[str, Flag]:
    """Those that we would give Megatron for it."""
    options = {name: value for name, value in spec.engine if name in MegatronOptions.model_fields and value is not None}
    off = [key.rpartition(".")[2] for key in switched_off(spec)]
    engine = PluginConfig(**options | {"name": ENGINE, KERNELS_OFF: off})
    return parse_flags(as_argv(training_flags(spec.model_copy(update={"engine": engine}))))
