import re

import numpy as np
import pytest
from made_up_profiles import keep, llama_8b_linears

from runner.core.errors import BadInput
from runner.estimate.constants import Calibration, shipped
from runner.estimate.predict import predict
from runner.resolve.spec import resolve
from runner.rlhf.cost.lengths import lengths

WORK = "arch=llama3-8b gpus=16 tp=4 global_batch=64 input_len=512 output_len=512"


def test_each_call_costs_what_the_estimator_says_of_it_alone(costed, asked):
    calls = costed(f"{WORK} algorithm=dpo samples=1 output_spread=0 mini_batches=2 epochs=3")["calls"]
    sampled = costed(f"{WORK} output_spread=0 placement.actor_generate.memory_share=0.9")["calls"]["actor_generate"]

    def alone(line):
        return predict(resolve(asked(f"arch=llama3-8b hardware=h100-80gb gpus=16 tp=4 {line}").request.values))

    passes = "seq_len=1024 micro_batch=1 sequence_parallel=true"
    assert calls["actor_train"]["run_s"] == pytest.approx(6 * alone(f"{passes} global_batch=32 zero=1")["step_time_s"])
    scored = alone(f"{passes} workload=forward global_batch=64")["step_time_s"]
    assert calls["reference_score"]["run_s"] == pytest.approx(scored)
    generated = alone("workload=generate batch=64 input_len=512 output_len=512")["latency_s"]
    # In each of 512 steps, a replica's 16 requests draw a token: 56 bytes a logit, in 12 kernels of 2 µs or more.
    assert 1 < (sampled["run_s"] - generated) / (512 * (16 * 128_256 * 56 / 3.35e12 + 12 * 2e-6)) < 2


def test_a_calibration_and_a_profile_reach_every_call(costed, tmp_path):
    Calibration(constants=shipped().constants | {"slowdown": 2.0}).write(tmp_path / "slow.json")
    pin = keep(tmp_path / "store", llama_8b_linears(100, 1024) + llama_8b_linears(100, 8192))
    usual = costed(f"{WORK} tp=1")["calls"]
    for slower in (f"calibration={tmp_path / 'slow.json'}", f"profile='{pin}'"):
        assert all(
            call["run_s"] > usual[name]["run_s"] for name, call in costed(f"{WORK} tp=1 {slower}")["calls"].items()
        )


def test_a_scalar_head_and_a_smaller_model_cost_less(costed):
    calls = costed(f"{WORK} roles.critic=llama3.2-1b")["calls"]
    assert calls["critic_score"]["run_s"] < calls["reward_score"]["run_s"] < calls["reference_score"]["run_s"]
    assert calls["critic_train"]["arch"] == "llama3.2-1b"


def test_lengths_match_a_sample_of_their_distribution():
    found = lengths(1000, 10**6, 0.5, 512)
    drawn = np.random.default_rng(0).lognormal(np.log(1000) - 0.125, 0.5, (400, 512))
    assert found.longest == pytest.approx(np.median(drawn.max(axis=1)), rel=0.05)
    for most in (1100, 2000, 10**6):
        steps = sum(stretch.steps * stretch.unfinished for stretch in lengths(1000, most, 0.5, 512).stretches)
        assert steps == pytest.approx(999, rel=0.005)


def test_the_longest_answer_sets_the_pace_and_a_short_cache_makes_waves(costed):
    def generation(line):
        return costed(f"{WORK} algorithm=grpo {line}")["calls"]["actor_generate"]

    even, spread, long_tail = map(generation, ("output_spread=0", "", "max_output_len=8192"))
    assert even["run_s"] < spread["run_s"] < long_tail["run_s"]
    short = generation("placement.actor_generate.memory_share=0.1")
    assert spread["waves"] == 1 < short["waves"] and short["run_s"] > spread["run_s"]


def test_a_server_takes_its_share_and_the_context_beside_it(costed):
    call = costed(f"{WORK} algorithm=grpo placement.actor_generate.memory_share=0.25")["calls"]["actor_generate"]
    assert 1 < call["active_gib"] - 0.25 * 79.2 < 3


def test_resident_memory_is_every_model_that_is_not_offloaded(costed):
    kept = costed(f"{WORK} algorithm=dpo")
    parked = costed(f"{WORK} algorithm=dpo placement.actor_train.offload=true")
    weights_gib = 2 * 8.03e9 / 4 / 2**30
    # Beside two models' weights: fp32 gradients, and 12 bytes of optimizer shared by four replicas.
    assert kept["calls"]["reference_score"]["resident_gib"] == pytest.approx(weights_gib * (2 + 2 + 1.5), rel=0.01)
    assert parked["calls"]["reference_score"]["resident_gib"] == pytest.approx(weights_gib, rel=0.01)
    train = parked["calls"]["actor_train"]
    assert 1 < train["load_s"] / (2.5 * weights_gib * 2**30 / 63e9) < 2 and train["offload_s"] == train["load_s"]
    assert parked["host_memory_gib"] - kept["host_memory_gib"] == pytest.approx(8 * 2.5 * weights_gib, rel=0.01)
    assert parked["step_time_s"] == pytest.approx(kept["step_time_s"] + 2 * train["load_s"])


def test_asynchronous_generation_runs_beside_training(costed):
    rest = " ".join(f"placement.{call}.first_gpu=8" for call in ("reference_score", "actor_train"))
    line = f"{WORK} algorithm=grpo roles.reward=none placement.actor_generate.gpus=8 {rest}"
    waiting, overlapped = costed(line), costed(f"{line} asynchronous=true")
    generation_s = waiting["calls"]["actor_generate"]["end_s"]
    server, sync_s = overlapped["calls"]["actor_generate"], waiting["calls"]["actor_generate"]["move_s"]
    assert server["load_s"] == server["offload_s"] == 0  # it never sleeps, and both sides wait for the weights
    assert server["move_s"] == overlapped["calls"]["actor_train"]["offload_s"] == sync_s
    assert overlapped["step_time_s"] == pytest.approx(
        max(server["end_s"], waiting["step_time_s"] - generation_s + sync_s)
    )
    assert waiting["idle_share"] == pytest.approx(0.5)
    assert waiting["calls"]["actor_generate"]["move_s"] > 0 == waiting["calls"]["actor_score"]["move_s"]


REMAX = """\
scalar_heads: [judge]
samples: 4
calls:
  - {name: sample, role: actor, does: generate}
  - {name: greedy, role: actor, does: generate, samples: 1}
  - {name: judge, role: judge, does: score, after: [sample, greedy], samples: 5}
  - {name: learn, role: actor, does: train, after: [judge]}
"""


def test_a_users_own_graph_is_costed(costed, tmp_path):
    (path := tmp_path / "remax.yaml").write_bytes(b"\xef\xbb\xbf" + REMAX.replace("\n", "\r\n").encode())
    calls = costed(f"{WORK} algorithm={path} roles.judge.layers=8")["calls"]
    assert list(calls) == ["sample", "greedy", "judge", "learn"]
    assert calls["greedy"]["run_s"] < calls["sample"]["run_s"]


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("after: [judge]", "after: [learn]", "not listed before"),
        ("name: greedy", "name: sample", "Two calls"),
        ("[judge]\nsamples", "[actor]\nsamples", "cannot generate"),
        ("generate, samples", "train, samples", "must be its last call"),
        ("does: score", "does: infer", "does=infer"),
        ("samples: 4", "samples: 4\nsamples: 2", "samples is repeated"),
        ("calls:", "calls: {", "is not YAML"),
    ],
)
def test_a_faulty_graph_is_refused_by_its_fault(costed, tmp_path, old, new, told):
    (path := tmp_path / "own.yaml").write_text(REMAX.replace(old, new))
    with pytest.raises(BadInput, match=told):
        costed(f"{WORK} algorithm={path}")


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("algorithm=grpoo", "Did you mean grpo?"),
        ("roles.critc=llama3-8b", "Did you mean critic?"),
        ("roles.critic=llama3-8", "is not a preset"),
        ("placement.actor_trian.tp=2", "Did you mean actor_train"),
        ("placement.actor_train.tp=3", "In placement.actor_train"),
        ("placement.actor_train.gpus=24", "there are gpus=16"),
        ("placement.actor_train.first_gpu=4 placement.actor_train.gpus=8", "inside one node"),
        ("placement.actor_generate.recompute=full", "means nothing"),
        ("placement.actor_score.offload=true", "placement.actor_train.offload"),
        ("mini_batches=5", "does not divide"),
        ("max_output_len=100", "below the mean"),
        ("algorithm=dpo asynchronous=true", "has none"),
        ("seq_len=1024", "means nothing to workload=rlhf"),
    ],
)
def test_bad_keys_are_refused_with_the_way_out(costed, words, told):
    with pytest.raises(BadInput, match=re.escape(told)):
        costed(f"{WORK} {words}")


def test_under_lora_only_trained_roles_change_and_the_actor_stands_for_the_reference(costed):
    job = "arch=llama3-8b gpus=8 tp=2 global_batch=256 micro_batch=16 placement.actor_generate.memory_share=0.2"
    full, adapted, own = (
        costed(f"{job} {more}")["calls"] for more in ("", "peft=lora", "peft=lora roles.reference=llama3-8b")
    )
    assert [calls["reference_score"]["role"] for calls in (full, adapted, own)] == ["reference", "actor", "reference"]
    for name in ("actor_generate", "reward_score", "reference_score"):
        assert own[name]["run_s"] == full[name]["run_s"]
    assert all(adapted[name]["run_s"] < 0.95 * full[name]["run_s"] for name in ("actor_train", "critic_train"))
    half_a_model_gib = 8.03e9 * 2 / 2 / 2**30
    spared_gib = own["actor_train"]["resident_gib"] - adapted["actor_train"]["resident_gib"]
    assert spared_gib == pytest.approx(half_a_model_gib, rel=0.01)
