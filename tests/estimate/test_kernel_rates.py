"""Kernels against the medians of NVIDIA's timings in aiconfigurator-core 0.12.0."""

from dataclasses import replace

import pytest
from estimate_specs import spec_of

from runner.estimate.constants import Constants, priors
from runner.estimate.kernels import Kernels
from runner.estimate.operators import Linear
from runner.estimate.setting import Setting


def kernels(gpu, precision="bf16"):
    """In a burst, as they were timed."""
    setting = Setting.of(spec_of("llama3-8b", gpu, workload="generate", precision=precision))
    burst = Constants(**priors().constants | {"ample_watts_per_tflops": 1e-3, "matmul_efficiency": 1.0})
    return Kernels(setting.device, replace(setting.framework, fused_cast=True), burst, 1.0)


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
