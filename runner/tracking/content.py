"""What W&B is told of one point. All of it comes from the point's result."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from runner.comparing.entries import compared_as
from runner.comparing.matching import knobs_off
from runner.comparing.nodes import node_of
from runner.core.overrides import key_of
from runner.core.result import Result
from runner.core.spec import KNOBS, LAYOUT_KNOBS
from runner.reporting.console import printable
from runner.reporting.heading import layout_words, unmodelled_words

MOST_STEPS = 10_000
LONGEST_NAME = 128
_GROUPS = ("arch", "engine", "hardware", "launcher")


def kind(result: Result) -> str:
    """`predicted`, `traced`, `cpu` or `gpu`."""
    return compared_as(result).key


def name(result: Result, shared_overrides: Collection[str]) -> str:
    """The model and the layout, then whatever else tells it from the sweep's other points."""
    in_front = {"arch", *(knob.key for knob in LAYOUT_KNOBS)}
    others = [word for word in result.overrides if word not in shared_overrides and key_of(word) not in in_front]
    layout = [result.workload.name] if result.workload.has("graph") else layout_words(result.spec) or ["dp=1"]
    words = [result.spec.get("arch", {}).get("name", "model"), *layout, *others]
    repeat = f" #{result.repeat + 1}" * bool(result.repeat)
    return printable(" ".join(words))[: LONGEST_NAME - len(repeat)] + repeat


def columns(result: Result) -> dict[str, Any]:
    """The flat part of the config. A switch of the software is there under its name, without `engine.`."""
    flat = {key: value for key, value in result.spec.items() if not isinstance(value, dict)} | knobs_off(result)
    flat |= {knob.name: knob.of(result.spec) for key, knob in KNOBS.items() if "." in key}
    flat |= {group: (result.spec.get(group) or {}).get("name") for group in _GROUPS}
    flat |= {"kind": kind(result), "node": node_of(result), "repeat": result.repeat}
    return {key: value for key, value in flat.items() if value is not None}


def config(result: Result) -> dict[str, Any]:
    """A launcher's options are left out: they hold shell lines and account names."""
    nested = {
        "model": result.model,
        "engine_options": {key: value for key, value in result.spec.get("engine", {}).items() if key != "name"},
        "env": result.spec.get("env"),
        "provenance": result.environment,
    }
    return columns(result) | {"overrides": " ".join(result.overrides)} | {k: v for k, v in nested.items() if v}


def prediction_errors(result: Result) -> Mapping[str, float]:
    """Only where the prediction is for what the run was on."""
    on_its_cpu = kind(result) == "cpu" and (result.spec.get("hardware") or {}).get("vendor") == "cpu"
    if on_its_cpu and (key := result.time_key) in result.predicted and result.metrics.get(key):
        return {key: result.predicted[key] / result.metrics[key] - 1}
    return result.prediction_error


def figures(result: Result) -> dict[str, Any]:
    """A measurement has its plain name; a prediction's begins with `predicted/`, and a trace's with `traced/`."""
    values: dict[str, Any] = {"status": result.status, **result.metrics}
    predicted = {key: value for key, value in result.predicted.items() if not isinstance(value, dict | list | None)}
    if result.status != "ok" and predicted.get("fits") is False:  # or it would lead the charts of throughput
        predicted.pop("tokens_per_s", None)
    for block in (values, predicted):
        if "tokens_per_s" in block and "gpus" in result.spec:
            block.setdefault("tokens_per_s_per_gpu", block["tokens_per_s"] / result.spec["gpus"])
    values |= {f"predicted/{key}": value for key, value in predicted.items()}
    values |= {f"breakdown_s/{part}": seconds for part, seconds in result.step_breakdown_s().items()}
    if result.breakdown_s:
        parts = result.predicted.get("breakdown_s", {}).items()
        values |= {f"predicted/breakdown_s/{part}": seconds for part, seconds in parts}
    values |= {f"prediction_error/{key}": value for key, value in prediction_errors(result).items()}
    values |= {f"{block}/{key}": value for block, key, value in result.rehearsal_figures()}
    if result.unmodelled:
        values |= {"unmodelled": printable(" ".join(result.unmodelled)), "note": unmodelled_words(result)}
    return values | ({"reason": printable(result.reason)} if result.reason else {})


def summary(result: Result) -> dict[str, Any]:
    values = figures(result) | ({"memory_kind": result.memory_kind} if result.memory_kind else {})
    for key, (low, high) in result.intervals.items():
        values |= {f"interval/{key}_low": low, f"interval/{key}_high": high}
    for key, parts in result.predicted.items():
        if isinstance(parts, dict):
            values |= {f"predicted/{key}/{part}": value for part, value in parts.items()}
    return values


def history(result: Result) -> Iterator[tuple[int, dict[str, float]]]:
    """Each timed step, or each served request. A long series is thinned evenly."""
    length = max(map(len, result.samples.values()), default=0)
    for step in range(0, length, math.ceil(length / MOST_STEPS) or 1):
        yield step, {f"steps/{key}": series[step] for key, series in result.samples.items() if step < len(series)}
