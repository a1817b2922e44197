"""What must hold for every model, device, framework and valid layout."""

import math

import numpy as np
import pytest
from estimate_specs import spec_of
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from runner.core.errors import BadInput
from runner.core.hardware import preset_names
from runner.core.spec import RunSpec
from runner.estimate import cost
from runner.estimate.frameworks import frameworks
from runner.estimate.layouts import Layouts
from runner.estimate.predict import predict
from runner.estimate.rates import chip_of
from runner.estimate.setting import Setting

ARCHS = ("gpt3-6.7b", "llama3-70b", "gemma2-9b", "mixtral-8x7b", "deepseek-v3", "qwen2.5vl-7b", "gpt-oss-20b", "llama")
thorough = settings(max_examples=4 * settings().max_examples)


def one_of(*values):
    return st.sampled_from(values)


@st.composite
def specs(draw, workloads=("train", "train", "forward", "generate")):
    arch, workload = draw(one_of(*ARCHS)), draw(one_of(*workloads))
    keys = {"tp": draw(one_of(1, 2, 4)), "pp": draw(one_of(1, 1, 2, 3, 4)), "dp": draw(one_of(1, 2, 8, 64))}
    if spec_of(arch).arch.experts:
        keys["ep"] = math.gcd(draw(one_of(1, 2, 8)), keys["tp"] * keys["dp"])
    if workload == "generate":
        keys |= {"batch": draw(st.integers(1, 600)), "input_len": draw(st.integers(1, 20_000))}
        keys |= {"output_len": draw(st.integers(1, 3000)), "precision": draw(one_of("fp16", "fp8", "int4"))}
    else:
        keys |= {"cp": draw(one_of(1, 1, 4)), "sp": draw(one_of(1, 1, 2)), "zero": draw(st.integers(0, 3))}
        keys |= {"seq_len": draw(st.integers(16, 70_000)), "micro_batch": draw(one_of(1, 2, 5))}
        keys |= {"sequence_parallel": draw(st.booleans()), "precision": draw(one_of("fp32", "fp16", "fp16", "fp8"))}
        keys["global_batch"] = keys["dp"] * keys["micro_batch"] * draw(one_of(1, 3, 32))
    if workload == "train":
        keys |= {"vpp": draw(one_of(1, 3)) if keys["pp"] > 1 else 1}
        keys["recompute"] = draw(one_of("none", "selective", "full"))
    engine = {"framework": draw(one_of("unknown", *frameworks())), "year": draw(one_of(None, 2021, 2023, 2024))}
    try:
        # The formulas must hold for every framework's facts, even in a layout that its rules leave out.
        spec = spec_of(arch, draw(one_of(*preset_names())), engine={"framework": "unknown"}, workload=workload, **keys)
        spec = spec.model_copy(update={"engine": spec.engine.model_copy(update=engine)})
        Setting.of(spec)
    except BadInput:
        assume(False)
    return spec


def estimate(spec, **varied):
    return cost.estimate(Setting.of(spec), Layouts.of(spec, **varied))


@thorough
@given(specs())
def test_the_parts_add_up_and_none_is_negative(spec):
    found, block = estimate(spec), predict(spec)
    time = "latency_s" if spec.workload == "generate" else "step_time_s"
    assert sum(block["breakdown_s"].values()) == pytest.approx(block[time])
    assert sum(block["memory_gib"].values()) == pytest.approx(block["device_memory_gib"])
    assert min(*found.breakdown_s.values(), *found.memory_gib.values()) > -1e-9 * max(found.time_s, 1)
    assert 0 < block[f"{time}_low"] < block[time] < block[f"{time}_high"] < math.inf
    assert block["peak_memory_gib"] <= block["reserved_memory_gib"] < block["device_memory_gib"]
    assert not (block["fits"] and block["would_prune"])


@thorough
@given(specs(), one_of("memory_gb_s", "link_gb_s", "internode_gbps_per_node", "host_link_gb_s"), st.floats(1, 50))
def test_more_bandwidth_never_slows_a_run(spec, figure, factor):
    faster = spec.hardware.model_copy(update={figure: getattr(spec.hardware, figure) * factor})
    assume(chip_of(faster).rates("gemm") == chip_of(spec.hardware).rates("gemm"))  # or else it is another timed GPU
    assert estimate(spec.model_copy(update={"hardware": faster})).time_s <= estimate(spec).time_s * (1 + 1e-12)


@thorough
@given(specs(workloads=("train",)))
def test_recompute_never_raises_memory_and_never_saves_time(spec):
    found = estimate(spec, recompute=np.array(["none", "selective", "full"]))
    for gib in (found.allocated_gib, found.reserved_gib, found.device_gib):
        assert np.all(np.diff(gib) <= 1e-9 * gib[0])
    # Collectives hide behind each pass by a fixed share of the step, which is a little off for a few tokens.
    assert np.all(found.time_s >= found.time_s[0] * (0.99 if spec.seq_len < 128 else 1 - 1e-12))


@given(specs(workloads=("generate",)))
def test_latency_is_the_first_token_and_then_each_other(spec):
    found = estimate(spec)
    assert found.time_s == pytest.approx(found.ttft_s + (spec.output_len - 1) * found.tpot_s)


@given(specs(workloads=("generate",)))
def test_the_largest_batch_fits_and_one_more_request_does_not(spec):
    largest = estimate(spec).largest_batch
    assume(largest)
    found = estimate(spec, batch=np.array([largest, largest + 1]))
    assert found.fits.tolist() == [True, False]
    assert found.device_gib[0] <= spec.hardware.memory_gib


@given(specs())
def test_an_array_of_layouts_gives_what_each_gives_alone(spec):
    layouts = Layouts.of(spec, tp=np.array([1, 2, 4, 1]), pp=np.array([1, 2, 1, 4]), vpp=1, ep=1)
    together = cost.estimate(Setting.of(spec), layouts)
    for index in range(4):
        alone, taken = cost.estimate(Setting.of(spec), layouts.take(index)), together.take(index)
        assert taken.breakdown_s == pytest.approx(alone.breakdown_s)
        assert taken.memory_gib == pytest.approx(alone.memory_gib)
        assert (taken.high_s, taken.fits) == (pytest.approx(alone.high_s), alone.fits)


@pytest.mark.parametrize("count", [0, 1, cost.CHUNK + 1])
def test_any_number_of_layouts_gives_as_many_answers(count):
    found = estimate(spec_of("llama3-8b"), seq_len=np.arange(count) + 128)
    assert len(found.time_s) == len(found.memory_gib["context"]) == count
    assert np.all(np.diff(found.allocated_gib) >= 0)


def test_the_largest_sizes_that_a_spec_takes_stay_finite():
    most = 2**31
    arch = {"layers": 4096, "hidden": 2**20, "ffn_hidden": 2**20, "heads": 4096, "vocab": 2**24}
    slow = {"memory_gb_s": 1e-3, "peak_tflops": {"bf16": 1e-3}}
    for work in ({"seq_len": most, "global_batch": most}, {"workload": "generate", "batch": most, "input_len": most}):
        spec: RunSpec = spec_of(arch, changed=slow, **work)
        assert math.isfinite(estimate(spec).high_s)
