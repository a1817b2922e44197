"""A placement as overrides of verl's trainer (version 0.9), and the placements that verl can take."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from runner.core.errors import BadInput
from runner.core.overrides import format_overrides, switched_on
from runner.core.spec import LAYOUT_KEYS, PLACED_KEYS, PLACED_KNOBS, SCHEDULER_KEYS, RunSpec
from runner.estimate.server_limits import Limits, limits
from runner.estimate.setting import given_switches, options_of
from runner.rlhf.cost.calls import CallWork
from runner.rlhf.cost.iteration import Iteration, Placed
from runner.rlhf.cost.moves import Mesh
from runner.rlhf.cost.placement import call_layouts, call_spec
from runner.rlhf.planning.layouts import TimedPlacement
from runner.rlhf.planning.search import PlacementSpace

_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
_WORKERS = {"actor": _ACTOR, "reference": "actor_rollout_ref.ref", "critic": "critic"}
_MODELS = {"actor": "actor_rollout_ref.model", "critic": "critic.model"}
_LORA_TARGETS = {
    "qkv": ("[q_proj,k_proj,v_proj]", "[linear_qkv]"),
    "attention": ("[q_proj,k_proj,v_proj,o_proj]", "[linear_qkv,linear_proj]"),
    "all": ("all-linear", "[linear_qkv,linear_proj,linear_fc1,linear_fc2]"),
}
"""By peft's names, and by Megatron's."""
_TOKEN_LIMITS = {
    ("actor", "train"): f"{_ACTOR}.ppo_max_token_len_per_gpu",
    ("actor", "score"): f"{_ROLLOUT}.log_prob_max_token_len_per_gpu",
    ("reference", "score"): "actor_rollout_ref.ref.log_prob_max_token_len_per_gpu",
    ("critic", "train"): "critic.ppo_max_token_len_per_gpu",
}
_EXPORTED = ("tp", "pp", "vpp", "cp", "sp", "ep", "zero", "sequence_parallel", "recompute", "micro_batch")
_EXPORTED_SWITCHES = ("optimizer_offload", "memory_share")
_NOT_EXPORTED = [knob for knob in PLACED_KNOBS if knob.name not in (*_EXPORTED, *_EXPORTED_SWITCHES)]
"""A placement for verl has these off."""
_NEEDED = {("actor", "generate"), ("actor", "score"), ("actor", "train")}


def best_for_verl(space: PlacementSpace) -> TimedPlacement:
    """verl has one pool of GPUs for all calls, or one more for asynchronous generation. Raises BadInput if none do."""
    iteration = space.iteration
    kinds, spec = _kinds(iteration), iteration.spec
    if spec.peft == "qlora" or spec.train_embeddings or spec.freeze_vision:
        raise BadInput("verl is exported for full training and LoRA, without qlora, train_embeddings or freeze_vision.")
    if spec.peft != "none" and any(work.call.role == "reference" for work in iteration.works):
        raise BadInput("Under LoRA verl's reference is the actor with its adapters off. Leave out roles.reference.")
    if (
        not _NEEDED <= set(kinds) <= {*_NEEDED, *_TOKEN_LIMITS, ("critic", "score"), ("reward", "score")}
        or len(set(kinds)) < len(kinds)
        or (("critic", "train") in kinds) != (("critic", "score") in kinds)
        or any(work.call.samples for work in iteration.works)
    ):
        raise BadInput("verl's PPO trainer runs the graphs of PPO and GRPO, and this is neither.")
    fsdp = space.held[kinds.index(("actor", "train"))].get("zero") == 3
    assigned = [[space.whole] * len(kinds)]
    if iteration.spec.asynchronous:
        servers = [mesh for mesh in space.meshes[kinds.index(("actor", "generate"))] if mesh != space.whole]
        pools = [(mesh, Mesh(0 if mesh.first_gpu else mesh.end, space.whole.gpus - mesh.gpus)) for mesh in servers]
        pools = [(server, rest) for server, rest in pools if not server.overlaps(rest)]
        assigned = [[server if does == "generate" else rest for _, does in kinds] for server, rest in pools]
    best = space.best_on(
        assigned, lambda position, call: _can_run(iteration.works[position], call, fsdp=fsdp), scores_at_home=True
    )
    if best is None:
        hint = " It serves a reward model whole: give placement.reward_score.zero=0 and placement.reward_score.sp=1."
        hint *= fsdp and ("reward", "score") in kinds
        raise BadInput(f"No placement that verl can take fits, with the keys that were given.{hint}")
    return best


def _kinds(iteration: Iteration) -> list[tuple[str, str]]:
    """Each call's role and what it does. Under LoRA the first of the actor's two scoring calls is the reference's."""
    kinds = [(work.call.role, str(work.call.does)) for work in iteration.works]
    if iteration.spec.peft != "none" and kinds.count(("actor", "score")) == 2:
        kinds[kinds.index(("actor", "score"))] = "reference", "score"
    return kinds


def _can_run(work: CallWork, call: Placed, *, fsdp: bool) -> bool:
    layout, hardware = call.layout, work.spec.hardware
    assert hardware
    if not all(knob.is_off(layout.get(knob.name)) for knob in _NOT_EXPORTED):
        return False
    if call.mesh.gpus > hardware.gpus_per_node and call.mesh.gpus % hardware.gpus_per_node:
        return False
    if work.call.does == "generate":  # RolloutConfig refuses a pipeline
        return bool(layout["pp"] == 1)
    if work.call.role == "reward":  # a vLLM server, which sleeps between its calls
        return call.offload and all(layout[key] == 1 for key in ("pp", "cp", "sp", "ep")) and layout["zero"] != 3
    if fsdp:
        plain = all(layout.get(key, 1) == 1 for key in ("tp", "pp", "cp", "ep"))
        return plain and layout["zero"] == 3 and not layout.get("optimizer_offload")
    layers, pp, vpp = work.spec.arch.layers, layout["pp"], layout.get("vpp", 1)
    stages_work = layers % (pp * vpp) == 0 or (vpp == 1 and _end_layers(layers, pp) >= 2)
    return bool(stages_work and layout["sp"] == 1 and layout["zero"] <= 1)


def _end_layers(layers: int, pp: int) -> int:
    """What is left for the first and the last stage when those between are full."""
    return layers - (pp - 2) * math.ceil(layers / pp)


def verl_overrides(iteration: Iteration, placed: Sequence[Placed]) -> list[str]:
    """What follows `python -m`. Data, model paths and the rest of the recipe are the user's to add."""
    spec = iteration.spec
    assert spec.hardware and spec.global_batch and spec.mini_batches
    calls = dict(zip(_kinds(iteration), zip(iteration.works, placed, strict=True), strict=True))
    roles, trainer, server = {role for role, _ in calls}, calls["actor", "train"][1], calls["actor", "generate"][1]
    fsdp, generation = trainer.layout["zero"] == 3, calls["actor", "generate"][0]
    served = call_layouts(call_spec(generation, server.mesh.gpus, dict(server.layout)), server.layout)
    server_limits = Limits(*map(int, limits(generation.setting, served)))
    longest = (spec.input_len or 0) + (spec.max_output_len or 0)
    values: dict[str, Any] = {
        "algorithm.adv_estimator": "gae" if "critic" in roles else "grpo",
        **_pool("trainer", trainer.mesh, spec.hardware.gpus_per_node),
        "data.train_batch_size": spec.global_batch,
        "data.max_prompt_length": spec.input_len,
        "data.max_response_length": spec.max_output_len,
        f"{_ACTOR}.ppo_mini_batch_size": spec.global_batch // spec.mini_batches,  # in prompts
        f"{_ACTOR}.ppo_epochs": spec.epochs,
        f"{_ACTOR}.use_kl_loss": "reference" in roles,
        f"{_ACTOR}.use_dynamic_bsz": True,  # the other workers follow it
        f"{_ROLLOUT}.name": "vllm",
        f"{_ROLLOUT}.n": spec.samples,
        f"{_ROLLOUT}.tensor_model_parallel_size": server.layout["tp"],
        f"{_ROLLOUT}.expert_parallel_size": server.layout["ep"],
        f"{_ROLLOUT}.gpu_memory_utilization": server.layout["memory_share"],
        f"{_ROLLOUT}.max_num_seqs": server_limits.max_seqs,
        f"{_ROLLOUT}.max_num_batched_tokens": server_limits.max_batched_tokens,
    }
    if reward := calls.pop(("reward", "score"), None):
        values |= _reward_server(*reward, longest)
    if spec.asynchronous:
        values |= _pool("rollout", server.mesh, spec.hardware.gpus_per_node)
        values |= {"actor_rollout_ref.hybrid_engine": False, "algorithm.rollout_correction.bypass_mode": False}
    for kind, (work, call) in calls.items():
        if kind in _TOKEN_LIMITS:
            tokens = max(call.layout["micro_batch"] * (work.spec.seq_len or 1), longest)
            values[_TOKEN_LIMITS[kind]] = math.ceil(tokens / (call.layout["cp"] * call.layout["sp"]))
        if kind[1] == "train" or work.call.role == "reference":
            values |= _fsdp(work, call) if fsdp else _megatron(work, call)
        if kind[1] == "train" and spec.peft != "none":
            values |= _lora(work, fsdp=fsdp)
    if "critic" in roles:  # the V1 trainer reads this one limit for scoring and for training
        values["++critic.ppo_infer_max_token_len_per_gpu"] = values[_TOKEN_LIMITS["critic", "train"]]
    start = ["verl.trainer.main_ppo", *["model_engine=megatron"] * (not fsdp)]
    if spec.asynchronous:
        config = f"one_step_off_ppo_{'' if fsdp else 'megatron_'}trainer"
        start = ["verl.experimental.one_step_off_policy.main_ppo", f"--config-name={config}"]
    return [*start, *(f"{key}={value}" for key, value in values.items())]


def left_out_words(spec: RunSpec) -> str | None:
    """Names the settings that the prediction assumes and `verl_overrides` does not carry."""
    settings = {"precision": spec.precision} if spec.precision != "bf16" else {}
    carried = (*PLACED_KEYS, *SCHEDULER_KEYS, "expert_tp")
    settings |= switched_on({key: getattr(spec, key) for key in LAYOUT_KEYS if key not in carried})
    switches = given_switches(options_of(spec))
    settings |= {knob.key: value for knob, value in switches if knob.name not in _EXPORTED_SWITCHES}
    if not settings:
        return None
    words = " ".join(format_overrides(settings))
    return f"verl's command leaves out {words}, which the prediction assumes. Add verl's own options for that."


def _lora(work: CallWork, *, fsdp: bool) -> dict[str, Any]:
    """The server gets the adapters merged into the weights, as it is costed."""
    model, spec = _MODELS[work.call.role], work.spec
    in_peft, in_megatron = _LORA_TARGETS[spec.lora_targets or "all"]
    values = {"lora_rank": spec.lora_rank, "target_modules": in_peft}
    if not fsdp:
        values = {"lora.rank": spec.lora_rank, "lora.target_modules": in_megatron}
    return {f"{model}.{key}": value for key, value in (values | {"lora.merge": True}).items()}


def _reward_server(work: CallWork, call: Placed, longest: int) -> dict[str, Any]:
    server = {
        "name": "vllm",
        "tensor_model_parallel_size": call.layout["tp"],
        "gpu_memory_utilization": math.ceil(100 * call.cost.total_gib / work.capacity_gib) / 100,
        "max_model_len": longest,
    }
    return {"reward.reward_model.enable": True} | {f"reward.reward_model.rollout.{key}": server[key] for key in server}


def _pool(name: str, mesh: Mesh, node_gpus: int) -> dict[str, int]:
    return {f"{name}.nnodes": math.ceil(mesh.gpus / node_gpus), f"{name}.n_gpus_per_node": min(mesh.gpus, node_gpus)}


def _megatron(work: CallWork, call: Placed) -> dict[str, Any]:
    layout, model, worker = call.layout, work.spec.arch, _WORKERS[work.call.role]
    settings: dict[str, Any] = {
        "tensor_model_parallel_size": layout["tp"],
        "pipeline_model_parallel_size": layout["pp"],
        "context_parallel_size": layout["cp"],
        "sequence_parallel": layout["sequence_parallel"],
        "param_offload": call.offload,
    }
    if model.experts:
        settings["expert_model_parallel_size"] = layout["ep"]
        settings["expert_tensor_parallel_size"] = call.shards.expert_ranks // layout["ep"]
    overrides: dict[str, Any] = {}
    if model.layers % layout["pp"]:
        ends = _end_layers(model.layers, layout["pp"])
        overrides |= {
            "num_layers_in_first_pipeline_stage": ends - ends // 2,
            "num_layers_in_last_pipeline_stage": ends // 2,
        }
    more: dict[str, Any] = {}
    if work.call.does == "train":
        settings["optimizer_offload"] = call.offload
        settings["use_distributed_optimizer"] = layout["zero"] == 1
        settings["virtual_pipeline_model_parallel_size"] = layout["vpp"] if layout["vpp"] > 1 else "null"
        if layout["recompute"] == "full":
            overrides |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
        elif layout["recompute"] == "selective":
            overrides["recompute_granularity"] = "selective"
        if layout["optimizer_offload"]:
            on_host = {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 1.0}
            more = _added(
                f"{worker}.optim.override_optimizer_config", on_host | {"use_precision_aware_optimizer": True}
            )
    if work.call.role == "reference":  # it would inherit the actor's, so it gets its own, whole
        overrides = {"attention_backend": "flash"} | overrides
        listed = ",".join(f"{key}:{value}" for key, value in overrides.items())
        more[f"++{worker}.megatron.override_transformer_config"] = f"{{{listed}}}"
    else:
        more |= _added(f"{worker}.megatron.override_transformer_config", overrides)
    return {f"{worker}.megatron.{key}": value for key, value in settings.items()} | more


def _added(node: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"++{node}.{key}": value for key, value in values.items()}


def _fsdp(work: CallWork, call: Placed) -> dict[str, Any]:
    role, trains = work.call.role, work.call.does == "train"
    fsdp = "critic.fsdp" if role == "critic" else f"{_WORKERS[role]}.fsdp_config"
    values = {f"{fsdp}.ulysses_sequence_parallel_size": call.layout["sp"], f"{fsdp}.param_offload": call.offload}
    values[f"{_WORKERS[role]}.ulysses_sequence_parallel_size"] = call.layout["sp"]
    if trains:
        values[f"{fsdp}.optimizer_offload"] = call.offload
        values[f"{_MODELS[role]}.enable_gradient_checkpointing"] = call.layout["recompute"] != "none"
    return values
