"""Adapters, frozen and 4-bit weights, tiles and offload, against hand calculations for Llama 3 8B."""

import numpy as np
import pytest

from runner import api
from runner.core.flops import step_flops
from runner.core.parameters import count
from runner.core.training import Training
from runner.estimate.constants import shipped
from runner.estimate.cost import estimate, evaluate
from runner.estimate.layouts import Layouts
from runner.estimate.runs import Run, stack_runs
from runner.estimate.setting import Setting

GIB = 2**30
LAYERS, HIDDEN, FFN, KV, VOCAB, TOKENS = 32, 4096, 14336, 1024, 128256, 4096
MATRICES = LAYERS * (2 * HIDDEN * HIDDEN + 2 * HIDDEN * KV + 3 * HIDDEN * FFN)
ALL = 8_030_261_248
ADAPTERS = 41_943_040  # what peft prints for r=16 on every linear layer


def spec(words, arch="llama3-8b"):
    defaults = f"engine=estimator arch={arch} hardware=a100-80gb seq_len={TOKENS} micro_batch=1".split()
    return api.spec(*{word.partition("=")[0]: word for word in (*defaults, *words.split())}.values())


def cost(words, arch="llama3-8b"):
    run = spec(words, arch)
    return estimate(Setting.of(run), Layouts.of(run))


def parts(words, arch="llama3-8b"):
    return {name: gib * GIB for name, gib in cost(words, arch).memory_gib.items()}


def kept_by_a_layer(words):
    """Bytes for each token."""
    deep, shallow = (parts(f"{words} arch.layers={layers}")["activations"] for layers in (32, 31))
    return (deep - shallow) / TOKENS


@pytest.mark.parametrize(
    ("words", "trainable"),
    [
        ("peft=lora", ADAPTERS),
        ("peft=qlora lora_rank=64", 4 * ADAPTERS),
        ("peft=lora lora_targets=qkv", LAYERS * 16 * (4 * HIDDEN + 2 * KV)),
        ("peft=lora lora_targets=attention", LAYERS * 16 * (6 * HIDDEN + 2 * KV)),
        ("peft=lora train_embeddings=true", ADAPTERS + 2 * VOCAB * HIDDEN),
    ],
)
def test_only_what_trains_has_optimizer_state(words, trainable):
    run = spec(words)
    counted = count(run.arch, Training.of(run))
    assert (counted.total, counted.trainable) == (ALL, trainable)
    assert parts(words)["optimizer"] == pytest.approx(12 * trainable)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("lora_rank=8", "lora_rank=8 belongs to peft"),
        ("lora_targets=qkv", "lora_targets=qkv belongs to peft"),
        ("train_embeddings=true", "train_embeddings=true belongs to peft"),
        ("freeze_vision=true", "needs a vision tower"),
        ("peft=qlora precision=fp8 hardware=h100-80gb", "cannot run precision=fp8"),
        ("peft=lora workload=forward", "means nothing to workload=forward"),
        ("engine.tiled_mlp=true", "megatron-core cannot run engine.tiled_mlp"),
    ],
)
def test_a_key_with_nothing_to_act_on_is_refused(words, named):
    with pytest.raises(api.BadInput, match=named):
        spec(words)


def test_a_frozen_matrix_has_two_products_and_an_adapter_three():
    spared = step_flops(spec("")) - step_flops(spec("peft=lora"))
    assert spared == pytest.approx(2 * TOKENS * (MATRICES + VOCAB * HIDDEN - 3 * ADAPTERS))


def test_4_bit_weights_take_4_127_bits_and_time_to_widen():  # Dettmers et al. 2023, section 3
    spared = parts("peft=lora")["weights"] - parts("peft=qlora")["weights"]
    assert spared == pytest.approx(MATRICES * (16 - 4.127) / 8, rel=1e-3)
    assert cost("peft=qlora").time_s > cost("peft=lora").time_s


def test_zero_3_gathers_4_bit_weights_as_they_are():
    job = "engine.framework=torchtune gpus=16 zero=3 hardware.internode_gbps_per_node=1"
    ratio = cost(f"{job} peft=qlora").breakdown_s["dp"] / cost(f"{job} peft=lora").breakdown_s["dp"]
    assert ratio == pytest.approx((ALL - 0.75 * MATRICES + 1.5 * ADAPTERS) / (ALL + 1.5 * ADAPTERS), rel=0.02)


def test_a_frozen_gemm_keeps_no_input():
    # The MLP's two inputs go, and the one adapter of Megatron's joined projection keeps 16 values.
    assert kept_by_a_layer("") - kept_by_a_layer("peft=lora lora_targets=qkv") == pytest.approx(2 * (HIDDEN + FFN - 16))


def test_a_frozen_tower_has_no_state_and_its_projector_has():
    run = spec("freeze_vision=true", "qwen2vl-7b")
    counted = count(run.arch, Training.of(run))
    assert counted.total - counted.trainable == pytest.approx(counted.by_kind["vision"], rel=1e-4)
    assert cost("freeze_vision=true", "qwen2vl-7b").time_s < cost("", "qwen2vl-7b").time_s


def test_a_tiled_mlp_keeps_nothing_and_runs_once_more():
    job = "engine.framework=deepspeed seq_len=16384 engine.loss_tile=1024 zero=1"
    whole, tiled = cost(job), cost(f"{job} engine.tiled_mlp=true")
    frozen = "engine.framework=deepspeed peft=lora lora_targets=qkv"
    spared = kept_by_a_layer(frozen) - kept_by_a_layer(f"{frozen} engine.tiled_mlp=true")
    # The gate, its activation and the up projection go, and the input is kept in their place.
    assert spared == pytest.approx(2 * (3 * FFN - HIDDEN))
    forward_s = LAYERS * 16384 * 6 * HIDDEN * FFN / 312e12
    assert 1 < (tiled.time_s - whole.time_s) / forward_s < 2


def test_fused_kernels_spare_time_and_memory():
    eager, fused = (cost(f"engine.framework=deepspeed engine.fused_kernels={on}") for on in ("false", "true"))
    assert fused.time_s < eager.time_s and fused.memory_gib["activations"] < eager.memory_gib["activations"]


@pytest.mark.parametrize(
    ("optimizer", "host_bytes"),
    [("adam", 16 * ALL), ("adam_8bit", 10 * ALL), ("adam_bf16", 8 * ALL), ("muon", 16 * ALL - 4 * MATRICES)],
)
def test_the_host_has_an_offloaded_optimizers_own_state_and_the_gradients(optimizer, host_bytes):
    offloaded = cost(
        f"engine.framework=deepspeed gpus=8 zero=2 engine.optimizer_offload=true engine.optimizer={optimizer}"
    )
    assert offloaded.offloaded_gib * GIB == pytest.approx(host_bytes / 8, rel=1e-3)
    assert offloaded.memory_gib["optimizer"] == offloaded.memory_gib["gradients"] == 0


def test_activation_offload_leaves_the_ends_tensors_on_the_device():
    job = "engine.framework=deepspeed recompute=full engine.activation_offload=true"
    with_an_end = cost(f"{job} arch.mtp_layers=1").offloaded_gib
    assert with_an_end * GIB == pytest.approx((LAYERS + 1) * TOKENS * HIDDEN * 2 * (1 - 2 / LAYERS))


def test_the_trainer_keeps_whole_gradients_while_fsdp_accumulates():
    job = "engine.framework=transformers gpus=8 zero=3 recompute=full"
    assert parts(f"{job} global_batch=8")["gradients"] <= 4 * ALL / 8 * 1.3
    assert parts(f"{job} global_batch=16")["gradients"] >= 2 * ALL


def test_runs_that_train_differently_are_costed_together_as_they_are_alone():
    jobs = ("", "peft=lora", "peft=lora lora_rank=64", "peft=qlora lora_targets=qkv", "engine.tiled_mlp=true")
    jobs = [f"engine.framework={name} gpus=2 zero=3 {job}" for job in jobs for name in ("deepspeed", "transformers")]
    archs = ("llama3-8b", "mixtral-8x7b", "qwen2vl-7b", "deepseek-v3")
    runs = [Run(spec(job, arch)) for job in jobs for arch in archs]
    together = evaluate(*stack_runs(runs, [run.setting(shipped()) for run in runs]))
    alone = [cost(job, arch) for job in jobs for arch in archs]
    np.testing.assert_allclose(together.time_s, [one.time_s for one in alone])
    np.testing.assert_allclose(together.device_gib, [one.device_gib for one in alone])


def test_adapters_freeze_a_tower_whether_or_not_that_is_typed():
    assert spec("peft=lora", "qwen2vl-7b") == spec("peft=lora freeze_vision=true", "qwen2vl-7b")
    with pytest.raises(api.BadInput, match="freeze_vision=false cannot go with peft=qlora"):
        spec("peft=qlora freeze_vision=false", "qwen2vl-7b")


def test_a_plan_for_the_trainer_splits_sequences_with_ulysses_only_under_deepspeed():
    def most_sp(framework):
        work = {"arch": "llama3-8b", "hardware": "a100-80gb", "gpus": 4, "peft": "lora", "global_batch": 4}
        return api.plan(f"engine.framework={framework}", top=50, **work)["sp"].max()

    assert (most_sp("transformers"), most_sp("transformers-deepspeed")) == (1, 4)


@pytest.mark.parametrize(("gpus", "zero", "traced_gib"), [(1, 2, 12.86), (2, 2, 12.86), (1, 3, 9.61), (2, 3, 7.68)])
def test_a_tables_gradient_is_widened_on_the_device_for_an_offloaded_optimizer(gpus, zero, traced_gib):
    """The figures are those of `rehearse`."""
    job = "arch.layers=4 seq_len=2048 global_batch=8 micro_batch=2 recompute=full engine.optimizer_offload=true"
    found = cost(f"{job} engine.framework=autosp gpus={gpus} zero={zero}", "qwen3-8b")
    assert found.allocated_gib == pytest.approx(traced_gib, rel=0.05)


def test_qlora_is_costed_as_a_framework_that_has_it():
    job = ("arch=qwen3-8b", "hardware=rtx-4090", "peft=qlora", "recompute=full")
    assert api.estimate(*job) == api.estimate(*job, "engine.framework=autosp")
    assert api.estimate(*job) != api.estimate(*job, "engine.framework=transformers")
