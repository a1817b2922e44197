"""What an iteration takes beside its models' passes."""

import numpy as np
import pytest

from runner.estimate.predict import predict
from runner.resolve.spec import resolve
from runner.rlhf.cost.lengths import largest_of, lengths, running
from runner.rlhf.cost.weight_sync import checkpoint_tensors
from runner.rlhf.planning.make_plan import make_plan

GRPO = "arch=llama3-8b algorithm=grpo roles.reward=none global_batch=64 input_len=512 output_len=512"
LLAMA_BYTES = 2 * 8.03e9


def test_the_actors_entropy_takes_48_bytes_a_logit_more_than_the_references_scores(costed):
    calls = costed(f"{GRPO} gpus=8 output_spread=0 micro_batch=8")["calls"]
    at_full_bandwidth_s = 64 * 8 * 1024 / 8 * 128_256 * 48 / 3.35e12
    assert 1 < (calls["actor_score"]["run_s"] - calls["reference_score"]["run_s"]) / at_full_bandwidth_s < 2


def test_unequal_sequences_take_more_attention_than_equal_ones_in_as_many_micro_batches(costed):
    even, spread = (
        costed(f"{GRPO} gpus=8 output_len=8000 max_output_len=32000 {more}")["calls"]["actor_train"]["run_s"]
        for more in ("output_spread=0", "output_spread=0.5")
    )
    # E[L²] is 1.25 times E[L]², and attention is from a tenth to a half of such a step.
    assert 1.025 < spread / even < 1.125


def test_the_controller_moves_padded_batches_and_dpo_has_none(costed):
    short, long = (costed(f"{GRPO} gpus=8 output_spread=2 max_output_len={most}") for most in (1024, 8192))
    assert all(call["controller_s"] > short["calls"][name]["controller_s"] > 0 for name, call in long["calls"].items())
    assert sum(long["breakdown_s"].values()) == pytest.approx(long["step_time_s"])
    assert "controller" not in costed("arch=llama3-8b algorithm=dpo gpus=8")["breakdown_s"]


def test_a_checkpoint_has_a_tensor_for_each_matrix_of_each_expert(rlhf):
    """Counted from transformers' modules: attention, the MLP or the router and its experts, and the head."""
    for arch, tensors in (("llama3-8b", 32 * (4 + 3) + 1), ("qwen3-30b-a3b", 48 * (4 + 1 + 3 * 128) + 1)):
        model = resolve(rlhf(f"arch={arch} gpus=8").request.values).arch
        assert checkpoint_tensors(model) == tensors


def test_every_rank_gathers_the_whole_model_whatever_the_servers_layout(costed):
    def sync_s(line):
        return costed(f"{GRPO} gpus=16 {line}")["calls"]["actor_generate"]["move_s"]

    whole_s, staged_s = sync_s("placement.actor_generate.tp=1"), sync_s("placement.actor_train.pp=2")
    assert sync_s("placement.actor_generate.tp=8") == whole_s > 2 * LLAMA_BYTES / 3.35e12
    assert 1 < (staged_s - whole_s) / (LLAMA_BYTES / 50e9) < 2  # through each GPU's own port of 400 Gb/s


def test_a_server_sleeps_and_an_offloaded_model_goes_back_after_each_call(costed):
    calls = costed(f"{GRPO} gpus=8 placement.reference_score.offload=true")["calls"]
    assert calls["actor_generate"]["load_s"] == calls["actor_generate"]["offload_s"] > 0
    assert calls["reference_score"]["offload_s"] == calls["reference_score"]["load_s"] > LLAMA_BYTES / 64e9


def test_the_slowest_replica_matches_a_sample():
    found, replicas, answers = lengths(1000, 10**6, 0.5, 1024), 32, 32
    drawn = np.random.default_rng(0).lognormal(np.log(1000) - 0.125, 0.5, (400, replicas, answers))
    tokens = sum(stretch.steps * running(stretch, answers, largest_of(replicas)) for stretch in found.stretches)
    # The stretches give it the longest answer too, which the replica with the most tokens has only sometimes.
    assert 0.99 < tokens / drawn.sum(axis=2).max(axis=1).mean() < 1.05 and tokens > 1.15 * 1000 * answers


def test_a_plan_says_once_what_no_published_run_checks(rlhf):
    plan = make_plan(rlhf("arch=llama3.2-1b algorithm=grpo roles.reward=none gpus=1 hardware=mi250x global_batch=8"))
    assert sum("no published run checks hardware=mi250x" in sentence for sentence in plan.assumptions) == 1


def test_a_trained_router_loads_the_busiest_rank_more_than_a_balanced_one(costed, asked):
    work = "arch=qwen3-30b-a3b gpus=32 ep=32 global_batch=64 recompute=full"
    line = f"{work} algorithm=dpo samples=1 mini_batches=1 input_len=2048 output_len=2048 output_spread=0"
    balanced = asked(f"{work} hardware=h100-80gb seq_len=4096 micro_batch=1 zero=1")
    balanced_s = predict(resolve(balanced.request.values))["step_time_s"]
    # With 4 experts a rank, whose loads vary by about 70%, the busiest of 32 ranks has some 1.7 times the mean.
    assert 1.1 < costed(line)["calls"]["actor_train"]["run_s"] / balanced_s < 1.8
