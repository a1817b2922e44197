"""What a user's script is told, and what follows from that about the work of its steps."""

import json

from runner.core.spec import RunSpec
from runner.engines.base import interpreter
from runner.engines.command.options import ScriptOptions


def placeholder_values(spec: RunSpec, out: str = "") -> dict[str, str]:
    """What each placeholder becomes, but for those that only a started process knows."""
    values = dict(spec) | {f"arch.{key}": value for key, value in spec.arch}
    values |= {"python": interpreter(spec), "out": out, "steps": spec.iters and spec.warmup + spec.iters}
    if spec.global_batch and spec.micro_batch:
        values["accumulation"] = spec.global_batch // (spec.dp * spec.micro_batch)
    plain = {name: value for name, value in values.items() if isinstance(value, str | int | float)}
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in plain.items()}


def told_its_batch(options: ScriptOptions) -> bool:
    return "global_batch" in options.placeholders or options.placeholders >= {"micro_batch", "accumulation"}


def step_sequences(spec: RunSpec) -> int | None:
    """The sequences in a step of the script, where that is known. Told only a micro-batch, it runs one on each rank."""
    options = ScriptOptions.of(spec)
    one_each = "micro_batch" in options.placeholders and spec.global_batch == spec.dp * (spec.micro_batch or 0)
    return spec.global_batch if options.runs_arch or told_its_batch(options) or one_each else None
