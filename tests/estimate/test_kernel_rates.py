"""Kernels against the medians of NVIDIA's timings in aiconfigurator-core 0.12.0."""

from dataclasses import replace

import pytest
from estimate_specs import spec_of

from runner.estimate.constants import Constants, priors
from runner.estimate.kernels import Kernels
from runner.estimate.layouts import Layouts
from runner.estimate.operators import Linear
from runner.estimate.server_step import ServerStep
from runner.estimate.setting import Setting

BURST = Constants(**priors().constants | {"ample_watts_per_tflops": 1e-3, "matmul_efficiency": 1.0})


def kernels(gpu, precision="bf16"):
    """In a burst, as they were timed."""
    setting = Setting.of(spec_of("llama3-8b", gpu, workload="generate", precision=precision))
    return Kernels(setting.device, replace(setting.framework, fused_cast=True), BURST, 1.0)


@pytest.mark.parametrize(
    ("gpu", "tflops"),
    [("a100-80gb", 252), ("h100-80gb", 766), ("h200", 753), ("b200", 1516), ("gb200", 1680), ("l40s", 214)],
)
def test_a_large_gemm_runs_at_its_timed_rate(gpu, tflops):
    seconds = kernels(gpu).forward(Linear("any", 8192.0, 8192.0, 8192.0))
    assert 2 * 8192**3 / seconds / 1e12 == pytest.approx(tflops, rel=0.15)


def test_one_row_takes_about_as_long_as_reading_the_weights():
    seconds = kernels("h200").forward(Linear("any", 1.0, 16384.0, 16384.0))
    assert 1 < seconds / (2 * 16384**2 / 4.8e12) < 1.3


def test_narrower_weights_are_faster_but_never_by_more_than_their_width():
    op = Linear("any", 8192.0, 8192.0, 8192.0)
    bf16_s, fp8_s, fp4_s = (kernels("b200", precision).forward(op) for precision in ("bf16", "fp8", "fp4"))
    assert 1.3 < bf16_s / fp8_s < 2.2 and 1.2 < fp8_s / fp4_s < 2.2


@pytest.mark.parametrize(
    ("arch", "gpu", "framework", "precision", "ep", "timed_ms"),
    [
        ("qwen3-30b-a3b", "h100-80gb", "vllm", "bf16", 1, 1.489),
        ("qwen3-30b-a3b", "h100-80gb", "vllm", "bf16", 8, 0.580),  # not an eighth: all tokens keep their places
        ("gpt-oss-120b", "h100-80gb", "vllm", "fp4", 1, 2.931),
        ("deepseek-v3", "b200", "trtllm", "fp4", 1, 1.401),  # its other backend takes 2.622
    ],
)
def test_a_servers_experts_take_their_timed_time_for_8192_tokens(arch, gpu, framework, precision, ep, timed_ms):
    spec = spec_of(arch, gpu, workload="generate", precision=precision, tp=ep, ep=ep, engine={"framework": framework})
    step = ServerStep(replace(Setting.of(spec), constants=BURST), Layouts.of(spec).as_floats())
    operators = (op for cost, _ in step.shape.served_blocks for op in cost.operators(step.work(1.0, 8192.0)))
    seconds = step.kernels.run([op for op in operators if getattr(op, "routed", False)], backward=False).forward_s
    assert 1e3 * seconds == pytest.approx(timed_ms, rel=0.3)
