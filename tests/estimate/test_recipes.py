"""What each knob and switch of a recipe costs, against hand calculations, and where it is refused."""

import pytest
from estimate_specs import spec_of

from runner.core.errors import BadInput
from runner.core.model import Model
from runner.estimate.constants import shipped
from runner.estimate.frameworks import frameworks
from runner.estimate.predict import predict

GIB = 2**30
TOKENS, HIDDEN, FFN, LAYERS = 8192, 4096, 14336, 32
MATRICES = LAYERS * HIDDEN * (2 * HIDDEN + 2 * 1024 + 3 * FFN)
PARAMETERS = 8_030_261_248
"""Of Llama 3 8B, as are the sizes above."""
CONSTANTS = shipped().values
NETWORK_BYTES_S = 50e9 * CONSTANTS.network_efficiency
"""Of an H100 with a port of 400 Gb/s."""


def llama(hardware="h100-80gb", **keys):
    return predict(spec_of("llama3-8b", hardware, **{"seq_len": TOKENS, "micro_batch": 1} | keys))


def qwen(**keys):
    """48 layers of 128 experts, 768 wide. A token of 2,048 values goes to 8."""
    return predict(spec_of("qwen3-30b-a3b", **{"seq_len": TOKENS, "micro_batch": 1} | keys))


def seconds(predicted, part):
    return predicted["breakdown_s"].get(part, 0.0)


def held_bytes(predicted, part):
    return predicted["memory_gib"].get(part, 0.0) * GIB


@pytest.mark.parametrize("vpp", [1, 2])
def test_recompute_of_some_layers_costs_their_share_of_full_recompute(vpp):
    mesh = {"pp": 2, "vpp": vpp, "global_batch": 8}
    choices = {}, {"recompute_layers": 4}, {"recompute": "full"}
    none, some, full = (seconds(llama(**mesh, **keys), "compute") for keys in choices)
    assert (some - none) / (full - none) == pytest.approx(4 * vpp / 16)


def test_each_recomputed_layer_keeps_its_input_alone():
    # A layer keeps 4 states, queries, keys, values and attention's output, and three tensors as wide as the MLP.
    layer_bytes = 2 * TOKENS * (4 * HIDDEN + 2 * HIDDEN + 2 * 1024 + 3 * FFN)
    fewer, more = (held_bytes(llama(recompute_layers=count), "activations") for count in (4, 12))
    assert fewer - more == pytest.approx(8 * (layer_bytes - 2 * TOKENS * HIDDEN), rel=0.02)


def test_a_recomputed_mlp_costs_its_flops_and_frees_its_inner_tensors():
    plain, redone = llama(), llama(recompute_modules="mlp")
    flops = 2 * TOKENS * LAYERS * 3 * HIDDEN * FFN
    assert 0.55 * 989e12 < flops / (seconds(redone, "compute") - seconds(plain, "compute")) < 0.8 * 989e12
    freed_bytes = held_bytes(plain, "activations") - held_bytes(redone, "activations")
    assert freed_bytes == pytest.approx(LAYERS * 2 * TOKENS * 3 * FFN, rel=0.04)


@pytest.mark.parametrize("framework", [*frameworks(), "unknown"])
def test_selective_is_attention_in_every_framework_that_takes_it(framework):
    def with_scores(**keys):
        return llama(engine={"framework": framework, "flash_attention": False}, seq_len=2048, **keys)

    try:
        selective = with_scores(recompute="selective")
    except BadInput as error:
        assert "recompute=selective" in str(error) or "does not train" in str(error)
        return
    assert selective == with_scores(recompute_modules="core_attn")
    # The softmax's output is 32 heads of 2,048 squared values in each layer. One layer's are alive as it runs again.
    freed_bytes = held_bytes(with_scores(), "activations") - held_bytes(selective, "activations")
    assert freed_bytes == pytest.approx(LAYERS * 32 * 2048**2 * 2, rel=0.04)


def test_beside_fused_attention_selective_saves_nothing():
    plain, selective = llama(), llama(recompute="selective")
    assert selective["peak_memory_gib"] == plain["peak_memory_gib"]
    assert selective["step_time_s"] > plain["step_time_s"]


def test_recomputed_experts_send_their_tokens_once_more():
    plain, redone = (seconds(qwen(gpus=16, ep=16, **keys), "ep") for keys in ({}, {"recompute_modules": "moe"}))
    assert redone / plain == pytest.approx(3 / 2)


def test_experts_biases_are_added_apart_in_many_passes_over_their_outputs():
    spec = spec_of("qwen3-30b-a3b", seq_len=TOKENS, micro_batch=1, gpus=8, ep=8)
    biased = spec.model_copy(update={"arch": Model.parse(spec.arch.model_dump() | {"mlp_bias": True})})
    one_pass_s = 48 * TOKENS * 8 * 2048 * 2 / 3.35e12
    assert 30 < (seconds(predict(biased), "compute") - seconds(predict(spec), "compute")) / one_pass_s < 60


def test_expert_tp_splits_the_experts_weights_and_gathers_their_tokens():
    whole, split = (qwen(tp=2, gpus=8, ep=2, expert_tp=degree, sequence_parallel=True) for degree in (1, 2))
    experts = 48 * 128 * 3 * 2048 * 768
    assert held_bytes(whole, "weights") - held_bytes(split, "weights") == pytest.approx(2 * experts * (1 / 2 - 1 / 4))
    # In a group of two, a gather brings as many bytes as a rank has. An all-to-all of two sends half of its own.
    assert seconds(split, "ep") / seconds(whole, "ep") == pytest.approx(3, rel=0.1)


def test_deepep_sends_a_token_once_to_each_node():
    keys = {"gpus": 32, "ep": 32, "changed": {"internode_gbps_per_node": 200.0}}  # so that NVLink does not count
    plain, merged = (seconds(qwen(**keys, engine={"dispatcher": name}), "ep") for name in ("alltoall", "deepep"))
    assert merged / plain == pytest.approx(4 * (1 - 0.75**8) / 8, rel=0.01)  # 8 draws among 4 nodes


def test_a_shard_group_shards_the_state_and_sums_the_shards_across_nodes():
    engine = {"overlap": False}
    one_node, hybrid = (llama(gpus=gpus, zero=1, shard_group=8, engine=engine) for gpus in (8, 64))
    assert held_bytes(hybrid, "optimizer") == pytest.approx(12 * PARAMETERS / 8, rel=1e-3)
    ring_bytes = 2 * (7 / 8) * 4 * PARAMETERS / 8  # an all-reduce of a shard in fp32, among 8 nodes
    assert seconds(hybrid, "dp") - seconds(one_node, "dp") == pytest.approx(ring_bytes / NETWORK_BYTES_S, rel=0.01)


def test_a_shard_group_of_all_ranks_changes_nothing():
    assert llama(gpus=64, zero=3, shard_group=64) == llama(gpus=64, zero=3)


@pytest.mark.parametrize(("zero", "weights_shards"), [(2, 1), (3, 16)])
def test_megatrons_fsdp_shards_what_its_stage_of_zero_does(zero, weights_shards):
    predicted = llama(gpus=16, zero=zero, engine={"framework": "megatron"})
    expected = [2 * PARAMETERS / weights_shards, 4 * PARAMETERS / 16, 12 * PARAMETERS / 16]
    assert [held_bytes(predicted, part) for part in ("weights", "gradients", "optimizer")] == pytest.approx(
        expected, 0.01
    )


@pytest.mark.parametrize("framework", ["megatron-core", "megatron-lm", "megatron", "nemo", "torchtitan", "unknown"])
def test_tensor_parallel_overlap_is_on_or_off(framework):
    def tp_s(**engine):
        return seconds(llama(tp=8, sequence_parallel=True, engine={"framework": framework} | engine), "tp")

    assert tp_s(tp_overlap=True) < 0.8 * tp_s(tp_overlap=False)
    assert tp_s() == tp_s(tp_overlap=framework == "nemo")


def test_cuda_graphs_take_the_host_out_of_a_step_that_waits_for_it():
    eager, graphed = (llama(tp=8, seq_len=512, engine={"eager": value}) for value in (True, False))
    assert seconds(eager, "host") > seconds(eager, "compute")
    assert seconds(graphed, "host") < 0.1 * seconds(eager, "host")
    assert seconds(graphed, "compute") == seconds(eager, "compute")


def test_weights_in_fp8_spare_the_wide_copy_and_half_of_their_gather():
    wide, narrow = (
        llama(gpus=8, zero=1, precision="fp8", engine={"fp8_params": value, "overlap": False})
        for value in (False, True)
    )
    assert held_bytes(wide, "weights") - held_bytes(narrow, "weights") == pytest.approx(2 * MATRICES, rel=1e-3)
    # A step scatters 4 bytes for each parameter and gathers 2.
    assert 1 - seconds(narrow, "dp") / seconds(wide, "dp") == pytest.approx(MATRICES / (6 * PARAMETERS), rel=0.03)


def test_a_scale_from_a_tensors_own_values_takes_a_pass_over_it():
    delayed, current = (llama(precision="fp8", engine={"fp8_recipe": name}) for name in ("delayed", "tensorwise"))
    values = TOKENS * LAYERS * (3 * HIDDEN + FFN + 6144 + 2 * HIDDEN + 2 * FFN)  # GEMMs' inputs, and outputs' gradients
    read_s = 2 * values / 3350e9
    assert read_s < seconds(current, "compute") - seconds(delayed, "compute") < 1.5 * read_s


def test_fp4_is_faster_than_fp8_by_less_than_its_peak_and_is_less_sure():
    fp8, fp4 = (llama("b200", precision=name) for name in ("fp8", "fp4"))
    assert 1 < seconds(fp8, "compute") / seconds(fp4, "compute") < 1.45
    assert fp4["step_time_s_high"] / fp4["step_time_s"] > 1.05 * fp8["step_time_s_high"] / fp8["step_time_s"]


@pytest.mark.parametrize(
    ("name", "state_bytes"),
    [
        ("adam", 12 * PARAMETERS),
        ("adam_8bit", 6 * PARAMETERS),
        ("adam_bf16", 4 * PARAMETERS),
        ("muon", 12 * PARAMETERS - 4 * MATRICES),
    ],
)
def test_an_optimizer_keeps_its_own_state(name, state_bytes):
    predicted = llama(engine={"optimizer": name, "framework": "unknown"})
    assert held_bytes(predicted, "optimizer") == pytest.approx(state_bytes, rel=1e-3)


def test_muon_costs_five_newton_schulz_steps_on_each_matrix_shared_among_the_ranks():
    def further_s(**keys):
        adam, muon = (seconds(llama(engine={"optimizer": name}, **keys), "optimizer") for name in ("adam", "muon"))
        return muon - adam * 42 / 50  # it moves 8 bytes fewer for each parameter

    flops = 5 * LAYERS * sum(4 * HIDDEN**2 * long + 2 * HIDDEN**3 for long in (6144, HIDDEN, 2 * FFN, FFN))
    assert 0.55 * 989e12 < flops / further_s() < 0.8 * 989e12
    assert further_s(gpus=8, zero=1) == pytest.approx(further_s() / 8, rel=0.01)


def test_an_offloaded_optimizer_steps_on_the_host():
    spec = spec_of("llama3-8b", gpus=8, zero=1, engine={"optimizer_offload": True})
    predicted = predict(spec)
    each_s = (4 + 2) / (spec.hardware.host_link_gb_s * 1e9) + 1 / CONSTANTS.host_adam_parameters_s
    assert seconds(predicted, "optimizer") == pytest.approx(PARAMETERS / 8 * each_s, rel=0.01)
    assert not held_bytes(predicted, "optimizer")


def test_offload_over_a_slow_link_takes_as_long_as_its_bytes():
    slow = {"changed": {"host_link_gb_s": 0.1}, "gpus": 8, "zero": 3}
    link_bytes_s = 0.1e9 * CONSTANTS.host_link_efficiency
    weights = llama(engine={"framework": "deepspeed", "param_offload": True}, **slow)
    assert seconds(weights, "offload") == pytest.approx(2 * (2 * PARAMETERS / 8) / link_bytes_s, rel=0.03)
    assert not held_bytes(weights, "weights")
    inputs = llama(engine={"framework": "unknown", "activation_offload": True}, recompute="full", **slow)
    assert seconds(inputs, "offload") == pytest.approx(2 * LAYERS * (2 * TOKENS * HIDDEN) / link_bytes_s, rel=0.03)


@pytest.mark.parametrize(
    ("engine", "keys", "told"),
    [
        ({"tp_overlap": True}, {"tp": 2}, "engine.tp_overlap=true overlaps .* Try sequence_parallel=true"),
        (
            {"tp_overlap": True, "transformer_engine": False},
            {},
            "tp_overlap=true while engine.transformer_engine is off",
        ),
        ({"activation_offload": True, "transformer_engine": False}, {}, "activation_offload=true while"),
        ({"transformer_engine": False}, {"sp": 2}, "sp=2 while engine.transformer_engine is off"),
        ({"activation_offload": True}, {"pp": 2}, "activation_offload=true with pp=2"),
        ({"fp8_params": True}, {"precision": "fp8"}, "fp8_params=true while zero is off"),
        ({"fp8_params": True}, {"zero": 1}, "engine.fp8_params is for precision=fp8"),
        ({"fp8_recipe": "mxfp8"}, {"precision": "fp8"}, "mxfp8 needs block scaling"),
        ({}, {"precision": "fp4"}, "precision=fp4 cannot train on hardware=h100"),
        ({"optimizer": "adam_bf16"}, {}, "megatron-core cannot run engine.optimizer=adam_bf16"),
        ({"compile": True}, {}, "megatron-core cannot run engine.compile=true"),
        ({"param_offload": True}, {"zero": 3}, "megatron-core cannot run engine.param_offload=true"),
        ({}, {"zero": 2, "pp": 2}, "cannot run zero=2 with pp=2"),
        ({}, {"recompute_modules": "alternate_gemms"}, "cannot run recompute_modules=alternate_gemms"),
        ({}, {"recompute_modules": "moe"}, "names a module that arch=llama3-8b lacks"),
        ({}, {"recompute": "selective", "recompute_layers": 2}, "recompute_layers=2 needs recompute=full"),
        ({}, {"expert_tp": 2, "gpus": 2}, "expert_tp=2 splits routed experts"),
        ({}, {"shard_group": 2, "gpus": 4}, "shard_group=2 is the group that ZeRO shards over"),
        ({"framework": "hf", "tp_overlap": True}, {}, "transformers cannot run engine.tp_overlap=true"),
        ({"framework": "autosp", "compile": True}, {}, "autosp cannot run engine.compile=true"),
        ({"framework": "autosp"}, {"recompute_layers": 2}, "recompute_layers=2: it needs recompute_layers left out"),
        ({"framework": "torchtitan"}, {"recompute": "selective"}, "Its own kind is recompute_modules=alternate_gemms"),
        ({"framework": "megatron-deepspeed", "dispatcher": "deepep"}, {}, "cannot run engine.dispatcher=deepep"),
        ({"framework": "megatron-deepspeed", "eager": False}, {}, "cannot run engine.eager=false"),
        ({"framework": "megatron-deepspeed"}, {"recompute_modules": "mlp"}, "cannot run recompute_modules=mlp"),
        ({"framework": "megatron-deepspeed"}, {"precision": "fp4", "hardware": "b200"}, "cannot run precision=fp4"),
    ],
)
def test_what_cannot_run_is_refused_by_name(engine, keys, told):
    with pytest.raises(BadInput, match=told):
        llama(engine=engine, **keys)


DEEPSEEK = {"tp": 2, "pp": 8, "vpp": 4, "ep": 64, "global_batch": 8192, "seq_len": 4096}
LLAMA = {"tp": 8, "pp": 8, "vpp": 8, "cp": 2, "global_batch": 512, "seq_len": 8192, "precision": "fp8"}


@pytest.mark.parametrize(
    ("arch", "keys", "engine"),
    [
        ("deepseek-v3", DEEPSEEK, {}),
        ("deepseek-v3", DEEPSEEK | {"recompute_modules": "mla_up_proj+mlp"}, {"dispatcher": "deepep"}),
        ("llama3-405b", LLAMA, {}),
        ("llama3-405b", LLAMA, {"framework": "nemo"}),
        ("llama3-405b", LLAMA, {"framework": "megatron", "fp8_params": True, "tp_overlap": True}),
    ],
)
def test_nvidias_recipes_for_1024_h100s_are_not_pruned(arch, keys, engine):
    assert not predict(spec_of(arch, engine=engine, gpus=1024, zero=1, sequence_parallel=True, **keys))["would_prune"]


def test_bf16_gradients_halve_what_is_kept_and_what_is_sent():
    wide, narrow = (llama(gpus=64, zero=0, engine={"overlap": False, "bf16_gradients": on}) for on in (None, True))
    assert (wide["memory_gib"]["gradients"], narrow["memory_gib"]["gradients"]) == pytest.approx(
        (4 * PARAMETERS / GIB, 2 * PARAMETERS / GIB)
    )
    assert seconds(narrow, "dp") == pytest.approx(seconds(wide, "dp") / 2, rel=0.15)  # latency stays
    with pytest.raises(BadInput, match=r"engine\.bf16_gradients is described for Megatron Core"):
        llama(engine={"framework": "deepspeed", "bf16_gradients": True})


@pytest.mark.parametrize(("model", "fused", "norms"), [(llama, True, 0), (llama, False, 2), (qwen, True, 1)])
def test_only_a_norm_that_is_a_module_of_its_own_is_recomputed(model, fused, norms):
    """Transformer Engine has those before attention and before a dense MLP inside their GEMMs."""
    job = {"gpus": 8, "zero": 1, "engine": {"transformer_engine": fused}}
    kept, less = model(**job), model(**job, recompute="selective", recompute_modules="layernorm")
    layers, hidden = (LAYERS, HIDDEN) if model is llama else (48, 2048)
    saved_bytes = (kept["peak_memory_gib"] - less["peak_memory_gib"]) * GIB
    assert saved_bytes == pytest.approx(norms * layers * TOKENS * hidden * 2, abs=2**10)


@pytest.mark.parametrize("framework", ["megatron", "megatron-core", "autosp"])
def test_a_run_that_is_a_little_over_the_device_is_not_pruned(framework):
    job = {"gpus": 8, "zero": 1, "engine": {"framework": framework}}
    parts = llama(**job, changed={"memory_gib": 20.0})["memory_gib"]  # so full that it caches nothing
    predicted = llama(**job, changed={"memory_gib": sum(parts.values()) / 1.007})
    assert not predicted["fits"] and not predicted["would_prune"]
