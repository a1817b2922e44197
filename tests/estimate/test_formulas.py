"""The model against the field's closed formulas, and against sums of tensor sizes."""

import pytest
from estimate_specs import spec_of

from runner.core.errors import BadInput
from runner.core.hardware import cpu_hardware
from runner.estimate.predict import predict

GIB = 2**30
LLAMA_8B, LLAMA_70B = 8_030_261_248, 70_553_706_496


def state_bytes(block):
    return sum(block["memory_gib"].get(part, 0) for part in ("weights", "gradients", "optimizer")) * GIB


@pytest.mark.parametrize(("zero", "bytes_each"), [(0, 16), (1, 4 + 12 / 64), (2, 2 + 14 / 64), (3, 16 / 64)])
def test_each_zero_stage_shards_one_more_part_of_the_16_bytes(zero, bytes_each):
    block = predict(spec_of("llama3-8b", engine={"framework": "nemo"}, dp=64, zero=zero))
    assert state_bytes(block) == pytest.approx(LLAMA_8B * bytes_each, rel=1e-3)


def test_offload_moves_the_optimizer_to_the_host_and_costs_time():
    kept, moved = (predict(spec_of("llama3-8b", engine={"optimizer_offload": choice})) for choice in (False, True))
    assert state_bytes(kept) - state_bytes(moved) == pytest.approx(12 * LLAMA_8B, rel=1e-3)
    assert moved["breakdown_s"]["optimizer"] > 10 * kept["breakdown_s"]["optimizer"]


@pytest.mark.parametrize(
    ("keys", "per_sbh"),
    [
        ({}, 10 + 24 / 8 + 5 * 96 * 2048 / (12288 * 8)),
        ({"sequence_parallel": True}, (34 + 5 * 96 * 2048 / 12288) / 8),
        ({"sequence_parallel": True, "recompute": "selective"}, 34 / 8),
        ({"recompute": "full"}, 2),
    ],
)
def test_a_gpt_layer_keeps_the_textbook_bytes(keys, per_sbh):
    def activations(layers):
        arch = spec_of("gpt3-175b").arch.model_dump() | {"layers": layers}
        spec = spec_of(arch, engine={"framework": "megatron-lm", "year": 2022}, tp=8, seq_len=2048, **keys)
        return predict(spec)["memory_gib"]["activations"] * GIB

    assert activations(11) - activations(10) == pytest.approx(2048 * 12288 * per_sbh)


@pytest.mark.parametrize("vpp", [1, 2, 4])
def test_the_bubble_is_the_other_stages_over_the_chunks_run(vpp):
    arch = {"layers": 64, "hidden": 8192, "heads": 64, "vocab": 8}
    parts = predict(spec_of(arch, pp=8, vpp=vpp, micro_batch=1, global_batch=32))["breakdown_s"]
    assert parts["bubble"] / (parts["compute"] + parts["pp"]) == pytest.approx(7 / (vpp * 32), rel=0.01)


@pytest.mark.parametrize("vpp", [1, 4])
def test_one_micro_batch_gains_nothing_from_a_pipeline(vpp):
    whole = predict(spec_of("llama3-8b", workload="train"))["breakdown_s"]
    parts = predict(spec_of("llama3-8b", pp=4, vpp=vpp))["breakdown_s"]
    assert parts["compute"] + parts["bubble"] == pytest.approx(whole["compute"], rel=0.03)


def test_the_fullest_stage_sets_the_pace():
    def compute_s(layers):
        arch = {"layers": layers, "hidden": 8192, "heads": 64, "vocab": 8}
        return predict(spec_of(arch, pp=4, micro_batch=1, global_batch=64))["breakdown_s"]["compute"]

    assert compute_s(13) == pytest.approx(compute_s(16), rel=0.01)
    assert compute_s(12) == pytest.approx(0.75 * compute_s(16), rel=0.01)


@pytest.mark.parametrize(
    ("arch", "keys", "token_bytes"),
    [
        ("llama3-70b", {"tp": 4}, 80 * 2 * 2 * 128 * 2),
        ("llama3-70b", {"tp": 16}, 80 * 2 * 128 * 2),  # each KV head is on two ranks
        ("llama3-70b", {"tp": 4, "pp": 2, "engine": {"kv_precision": "fp8"}}, 40 * 2 * 2 * 128),
        ("deepseek-v3", {"tp": 32}, 61 * (512 + 64) * 2),
        ("gemma2-9b", {}, 42 * 2 * 8 * 256 * 2 * (1 + 4096 / 8192) / 2),  # every other layer has a window
    ],
)
def test_the_kv_cache_is_as_large_as_its_tensors(arch, keys, token_bytes):
    block = predict(spec_of(arch, workload="generate", batch=2, input_len=8000, output_len=192, **keys))
    assert block["memory_gib"]["kv_cache"] * GIB == pytest.approx(
        2 * 8192 * token_bytes, rel=0.002
    )  # a window straddles a block


@pytest.mark.parametrize(("precision", "weight_bytes", "most"), [("bf16", 2, 1.5), ("fp8", 1, 2), ("int4", 0.5, 2.5)])
def test_decoding_one_request_takes_somewhat_longer_than_reading_the_weights(precision, weight_bytes, most):
    block = predict(spec_of("llama3-70b", "h200", workload="generate", precision=precision))
    assert 1 < block["tpot_s"] / (LLAMA_70B * weight_bytes / 4.8e12) < most


def test_one_request_reads_only_its_own_experts():
    one, many = (predict(spec_of("mixtral-8x7b", "h200", workload="generate", batch=batch)) for batch in (1, 32))
    assert 2.5 < many["breakdown_s"]["decode"] / one["breakdown_s"]["decode"] < 46.7 / 12.9


def test_a_batch_past_the_cache_runs_in_waves_and_is_not_pruned():
    largest = predict(spec_of("llama3-8b", workload="generate"))["largest_batch"]
    full, twice = (predict(spec_of("llama3-8b", workload="generate", batch=n * largest)) for n in (1, 2))
    assert twice["latency_s"] == pytest.approx(2 * full["latency_s"])
    assert (twice["fits"], twice["would_prune"]) == (False, False)
    assert predict(spec_of("llama3-70b", workload="generate"))["would_prune"]


def test_a_forward_pass_has_a_third_of_the_compute_and_only_weights():
    trained, forward = (predict(spec_of("llama3-8b", workload=name, micro_batch=4)) for name in ("train", "forward"))
    assert forward["breakdown_s"]["compute"] == pytest.approx(trained["breakdown_s"]["compute"] / 3, rel=0.1)
    assert state_bytes(forward) == pytest.approx(2 * LLAMA_8B, rel=1e-3)


def test_the_interval_is_wider_where_we_know_less():
    def width(spec):
        block = predict(spec)
        return block["step_time_s_high"] / block["step_time_s_low"]

    known = spec_of("llama3-8b")
    unknown = spec_of("llama3-8b", engine={"framework": "unknown"})
    assert width(known) < width(unknown) < width(known.model_copy(update={"hardware": cpu_hardware(8, 32.0)}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hardware": "a100-80gb", "precision": "fp8"}, "precision=fp8 cannot train on hardware=a100-80gb. Try"),
        ({"precision": "int4"}, "precision=int4 cannot train"),
        ({"engine": {"framework": "megatron-cor"}}, "Did you mean megatron-core"),
        ({"calibration": "absent.json"}, "absent.json cannot be read"),
    ],
)
def test_what_cannot_be_estimated_is_refused_by_name(keys, message):
    with pytest.raises(BadInput, match=message):
        predict(spec_of("llama3-8b", **keys))
