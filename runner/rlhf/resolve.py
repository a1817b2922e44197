"""The keys of `workload=rlhf`, from what a user gave: the graph, each role's model, and the defaults."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.core.call_graph import Graph
from runner.core.errors import BadInput, Malformed, either, suggest
from runner.core.hf import read_model
from runner.core.model import Model
from runner.core.paths import group_options
from runner.core.presets import merged, read_preset, read_preset_file
from runner.core.rlhf import PLACEMENT_KEYS
from runner.core.spec import SCHEDULER_KEYS, CallPlacement
from runner.core.spelling import one_of
from runner.core.training import FULL, TRAINING_KEYS, fill_training

USUAL_PROMPTS, USUAL_SMALL_PROMPTS = 512, 16
USUAL_OUTPUT_SPREAD = 0.5
USUAL_LONGEST = 2
"""Times the mean answer."""
MOST_SEQUENCES = 2**24
ABSENT = "none"


def described(given: Mapping[str, Any]) -> dict[str, Any]:
    """`algorithm` as a Graph, `roles` as Models and `placement` as records. `given` has `arch` as a Model."""
    graph, roles = _graph(given.get("algorithm", "ppo")), _by_name(given, "roles", "roles.critic=llama3-8b")
    for role in roles.keys() - set(graph.roles):
        raise Malformed(f"roles.{role} is no role of algorithm={graph.name}. {suggest(role, graph.roles)}")
    if "actor" in roles:
        raise BadInput("roles.actor is the model that arch= names. Give it there.")
    graph = graph.without([role for role, model in roles.items() if str(model).lower() == ABSENT])
    if not graph.calls:
        raise BadInput(f"No call of algorithm={graph.name} is left. Keep one of its roles.")
    keeps_base = str(given.get("peft", "none")) != "none" and not given.get("train_embeddings")
    if keeps_base and "reference" not in roles and _has_reference_within(graph):
        graph = graph.merged("reference", into="actor")
    models = {
        role: _model(role, roles[role], given["arch"], scores=role in graph.scalar_heads)
        for role in graph.roles
        if role in roles
    }
    placement = _by_name(given, "placement", "placement.actor_train.tp=4")
    places = {name: _place(graph, name, keys) for name, keys in placement.items()}
    return {"algorithm": graph, "roles": models, "placement": places}


def _has_reference_within(graph: Graph) -> bool:
    """Whether an actor with its adapters off can stand for the reference, as it does in verl and TRL."""
    if "reference" not in graph.roles or "reference" in graph.scalar_heads or graph.trains("reference"):
        return False
    return graph.trains("actor") and graph.home("reference") < graph.home("actor")


def fill_work(settings: dict[str, Any]) -> None:
    fill_training(settings)
    graph, model = settings["algorithm"], settings["arch"]
    settings.setdefault("input_len", model.typical.input_len)
    mean = settings.setdefault("output_len", model.typical.output_len)
    prompts = settings.setdefault("global_batch", USUAL_SMALL_PROMPTS if model.small else USUAL_PROMPTS)
    usual = {
        "samples": graph.samples,
        "epochs": graph.epochs,
        "mini_batches": math.gcd(graph.mini_batches, prompts),
        "output_spread": USUAL_OUTPUT_SPREAD,
        "max_output_len": USUAL_LONGEST * mean,
        "asynchronous": False,
        "micro_batch": 1,
        "zero": 1,
        "sequence_parallel": True,
    }
    settings |= usual | settings
    if settings["max_output_len"] < mean:
        raise BadInput(f"max_output_len={settings['max_output_len']} is below the mean, output_len={mean}. Raise it.")
    if prompts % settings["mini_batches"]:
        raise BadInput(
            f"mini_batches={settings['mini_batches']} does not divide the global_batch={prompts} prompts. "
            f"Try mini_batches={math.gcd(settings['mini_batches'], prompts)}."
        )
    if (sequences := prompts * max(call.samples or settings["samples"] for call in graph.calls)) > MOST_SEQUENCES:
        raise BadInput(f"An iteration takes at most {MOST_SEQUENCES:,} sequences, and this has {sequences:,}.")
    if not any(map(graph.trains, graph.roles)):
        for key in (key for key in TRAINING_KEYS if settings.get(key) not in (None, getattr(FULL, key))):
            raise BadInput(f"{key} says what trains, and no call of algorithm={graph.name} does. Leave it out.")
    if settings["asynchronous"] and all(call.does != "generate" for call in graph.calls):
        raise BadInput(f"asynchronous=true overlaps generation, and algorithm={graph.name} has none. Leave it out.")
    if all(call.does != "generate" for call in graph.calls):
        for key in filter(settings.get, SCHEDULER_KEYS):
            raise BadInput(f"{key} limits generation, and algorithm={graph.name} has none. Leave it out.")
    groups = (call.samples or settings["samples"] for call in graph.calls if call.does == "generate")
    if settings.get("group_correlation") and max(groups, default=1) == 1:
        raise BadInput(
            f"group_correlation is among the answers to one prompt, and algorithm={graph.name} generates no two "
            "for any here. Leave it out."
        )


def _by_name(given: Mapping[str, Any], key: str, example: str) -> dict[str, Any]:
    if not isinstance(values := given.get(key, {}), Mapping):
        raise Malformed(f"{key}={str(values)[:80]} needs a name, as in {example}.")
    return {str(name): value for name, value in values.items() if value is not None}


def _graph(algorithm: Any) -> Graph:
    """By name, from a file, or as it was stored."""
    if isinstance(algorithm, Mapping):
        return Graph.parse(algorithm, "algorithm.")
    name, path = str(algorithm), Path(str(algorithm)).expanduser()
    if preset := one_of(name, group_options("algorithms")):
        values = {"name": preset} | _without_nulls(read_preset("algorithms", preset, Graph))
        return Graph.parse(values, f"{preset}.yaml: ")
    if not path.suffix:
        raise Malformed(
            f"algorithm={name[:80]} is not known. {suggest(name, group_options('algorithms'))} Or give a YAML file."
        )
    return Graph.parse({"name": path.stem} | _without_nulls(read_preset_file(path, "algorithms", Graph)), f"{path}: ")


def _model(role: str, given: Any, actor: Model, *, scores: bool) -> Model:
    """A preset's name; or keys, which read a `source`, or edit the preset that they `name`, or else the actor."""
    keys = dict(given) if isinstance(given, Mapping) else {"name": str(given)}
    classifier = {"from_classifier": True} if scores else {}
    if keys.get("source"):
        return read_model({"name": "hf"} | classifier | keys, f"roles.{role}.")
    if "name" not in keys:
        return Model.parse(merged(actor.model_dump(exclude={"hf_config", "source"}), keys), f"roles.{role}.")
    if preset := one_of(str(keys["name"]), group_options("arch")):
        edits = {key: value for key, value in keys.items() if key != "name"}
        keys = merged(keys | _without_nulls(read_preset("arch", preset, Model)), edits)
        return read_model(classifier | keys if keys.get("source") else keys, f"roles.{role}.")
    if len(keys) == 1:
        raise Malformed(
            f"roles.{role}={keys['name'][:80]} is not a preset. {suggest(keys['name'], group_options('arch'))}"
        )
    return Model.parse(keys, f"roles.{role}.")


def _place(graph: Graph, name: str, keys: Any) -> CallPlacement:
    positions = {call.name: position for position, call in enumerate(graph.calls)}
    if name not in positions:
        raise Malformed(f"placement.{name} is no call of algorithm={graph.name}. {suggest(name, positions)}")
    if not isinstance(keys, Mapping):
        raise Malformed(f"placement.{name}={str(keys)[:80]} needs a key, as in placement.{name}.tp=2.")
    place, call = CallPlacement.parse(keys, f"placement.{name}."), graph.calls[positions[name]]
    home = graph.calls[graph.home(call.role)]
    if place.offload is not None and call is not home:
        raise BadInput(f"{call.role} is kept where its last call runs. Give placement.{home.name}.offload instead.")
    for key in sorted(place.given().keys() - {"offload", *PLACEMENT_KEYS[call.does]}):
        raise BadInput(f"placement.{name}.{key} means nothing there. It takes {either(PLACEMENT_KEYS[call.does])}.")
    return place


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
