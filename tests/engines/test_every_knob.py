"""Each declared knob, on each engine, changes what is launched and what is predicted, or is refused."""

import ast
import functools
import subprocess
import sys
from pathlib import Path

import pytest

from runner.core.errors import BadInput
from runner.core.knobs import with_keys
from runner.core.presets import read_preset
from runner.core.software import Software
from runner.core.spec import KNOBS, RunSpec
from runner.engines.base import engines_by_preference, why_unpredicted
from runner.engines.megatron import libraries
from runner.engines.vllm import installed
from runner.estimate.predict import predict
from runner.resolve.spec import resolve

ENGINES = {name: engine for name, engine in engines_by_preference().items() if not engine.hidden}
NO_EFFECT = {
    ("max_ttft_s", "max_tpot_s", "percentile"): (
        {"launched", "predicted"},
        "a limit judges a run and chooses a plan's layout",
    ),
    ("engine.args.enable_prefix_caching",): ({"predicted"}, "engine=vllm refuses prefix_len without it"),
    ("engine.args.language_model_only",): ({"launched", "predicted"}, "engine=vllm never loads a vision tower"),
}
"""The knobs that are known not to matter to a side, and why."""
JOBS = (
    {"arch": "llama3-8b", "gpus": 8},
    {"arch": "llama3-8b", "gpus": 8, "tp": 2, "pp": 2, "sequence_parallel": True, "global_batch": 16},
    {"arch": "qwen3-30b-a3b", "gpus": 2, "tp": 2},
    {"arch": "qwen2vl-7b", "gpus": 8},
    {"arch": "gpt3-6.7b"},
    {"arch": "llama3-8b", "gpus": 8, "engine.flash_attention": False},
    {"arch": "qwen3-30b-a3b", "gpus": 64, "ep": 16, "pp": 4, "global_batch": 64},
    {"arch": "llama3-8b", "prefix_len": 256, "max_ttft_s": 0.1},
    {"arch": "qwen3-30b-a3b", "gpus": 8, "ep": 2},
)
"""A knob has to act on one of them: some act only beside a pipeline, experts that are dealt out or a vision tower."""
VALUES = {
    "dataset": (None, str(Path(__file__).parents[2] / "examples" / "chat_lengths.csv")),
    "percentile": (None, 50),
    "algorithm": ("ppo", "grpo"),
    "recompute_modules": (None, "mlp"),
    "roles": (None, {"critic": "llama3-70b"}),
    "placement": (None, {"actor_generate": {"tp": 4}}),
}
"""Of the knobs whose values do not follow from their type."""


@pytest.fixture(autouse=True)
def no_process(monkeypatch):
    """The interpreter passes for one that has every kernel, so that none is asked."""
    monkeypatch.setattr(libraries, "_can_use_a_gpu", lambda python: True)
    monkeypatch.setattr(libraries, "_asked", lambda *_: libraries.ALL)
    monkeypatch.setattr(installed, "_versions", lambda python: {})
    monkeypatch.setattr(subprocess, "Popen", lambda *argv, **_: pytest.fail(f"{argv} was started"))


@functools.cache
def preset(group, name):
    return dict(read_preset(group, name))


@functools.cache
def schema_of(record):
    return record.model_json_schema()


def values_of(knob):
    """Values of every kind that the knob's field takes."""
    if knob.key in VALUES:
        return VALUES[knob.key]
    schema = schema_of(Software if knob.key.startswith("engine.") else RunSpec)
    field = schema
    for part in knob.key.removeprefix("engine.").split("."):
        field = schema["$defs"][field["$ref"].rpartition("/")[2]] if "$ref" in field else field
        field = field["properties"][part]
    field = field.get("anyOf", [field])[0]
    by_type = {"boolean": (False, True), "integer": (None, 1, 2, 3, 4, 256, 512), "number": (None, 0.4, 0.8, 50.0)}
    return field.get("enum") or by_type[field["type"]]


def specs_of(name, knob, workload, job):
    """One for each value that the engine takes."""
    options = {"runs_arch": True, "argv": ["run"]} if name == "command" else {}
    values = {"engine": {"name": name, **options}, "hardware": preset("hardware", "h100-80gb"), "workload": workload}
    values |= {"arch": preset("arch", job["arch"]), "device": "cuda" if ENGINES[name].measures else None}
    values = with_keys(
        values, {key: job[key] for key in job if key == "gpus" or (key in KNOBS and KNOBS[key].serves(workload))}
    )
    for value in values_of(knob):
        try:
            yield resolve(with_keys(values, {knob.key: value}), ["arch", knob.key])
        except BadInput:
            continue


@functools.cache
def read_by_workers(name):
    """The keys that the engine's workers take from the dumped spec itself: all texts that they subscript by."""
    folder = Path(sys.modules[type(ENGINES[name]).__module__].__file__).parent
    trees = [ast.parse(path.read_text()) for path in folder.glob("worker*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    keys = [node.slice for node in nodes if isinstance(node, ast.Subscript) and "spec" in ast.unparse(node.value)]
    return {key.value for key in keys if isinstance(key, ast.Constant)}


def launched(name, knob, spec):
    command = ENGINES[name].command(spec, Path("run"))
    return repr((command, knob.of(spec) if knob.name in read_by_workers(name) else None))


def predicted(name, knob, spec):
    try:
        return why_unpredicted(spec) or repr(predict(spec))
    except BadInput as refusal:
        return str(refusal)


@pytest.mark.parametrize("key", KNOBS)
@pytest.mark.parametrize("name", ENGINES)
def test_a_knob_changes_the_launch_and_the_prediction_or_is_refused(name, key):
    engine, knob = ENGINES[name], KNOBS[key]
    sides = {"launched": launched, "predicted": predicted} if engine.measures else {"predicted": predicted}
    needed = sides.keys() - {side for keys, (idle, _) in NO_EFFECT.items() if key in keys for side in idle}
    dropped = {}
    for workload in engine.workloads:
        taken, unchanged = False, set(needed)
        for job in JOBS:
            if not unchanged:
                break
            specs = list({repr(knob.of(spec)): spec for spec in specs_of(name, knob, workload, job)}.values())
            taken |= len(specs) > 1
            unchanged = {side for side in unchanged if len({sides[side](name, knob, spec) for spec in specs}) < 2}
        if taken and unchanged:
            dropped[workload] = unchanged
    assert dropped == {}
