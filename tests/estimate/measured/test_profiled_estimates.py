import numpy as np
import pytest
from estimate_specs import spec_of
from made_up_profiles import H100, keep, linear, llama_8b_linears

from runner.core.hardware import cpu_hardware
from runner.estimate.constants import Calibration, shipped
from runner.estimate.cost import estimate, with_timings
from runner.estimate.layouts import Layouts
from runner.estimate.measured.layers import layers_timing
from runner.estimate.measured.network import fit_link, links_variant
from runner.estimate.measured.store import Timing
from runner.estimate.operators import Linear
from runner.estimate.predict import predict
from runner.estimate.setting import Setting


def kernels_of(pin, calibration=None, **keys):
    setting = with_timings(Setting.of(spec_of("llama3-8b", profile=pin, **keys), calibration))
    return setting.kernels(setting.device, setting.framework, setting.constants, 1.0)


def network_of(pin, **changed):
    setting = with_timings(Setting.of(spec_of("llama3-8b", profile=pin, changed=changed)))
    return setting.network(setting.device, setting.constants)


def all_reduces(latency_s=3e-5, bytes_s=5e10):
    shapes = [{"bytes": 4**power, "size": 8, "local": 8, "stride": 1} for power in range(6, 15)]
    variant = links_variant(H100, across=False)
    return [
        Timing(kind="all_reduce", variant=variant, shape=one, seconds={"forward": latency_s + one["bytes"] / bytes_s})
        for one in shapes
    ]


def test_a_timed_shape_takes_its_measured_time_under_any_calibration(tmp_path):
    pin = keep(tmp_path, [linear(4096, 4096, 4096, 1e-3, 3e-3), linear(8192, 4096, 4096, 5e-3, 7e-3)])
    slow = Calibration(constants=shipped().constants | {"matmul_efficiency": 0.5})
    for kernels in (kernels_of(pin), kernels_of(pin, slow)):
        assert kernels.forward(Linear("any", 4096.0, 4096.0, 4096.0)) == pytest.approx(1e-3)
        assert kernels.backward(Linear("any", 8192.0, 4096.0, 4096.0)) == pytest.approx(7e-3)


def test_a_shape_between_timed_ones_runs_at_their_speed(tmp_path):
    pin = keep(tmp_path, [*llama_8b_linears(300, 4096), *llama_8b_linears(300, 8192)])
    flops = 2 * 6000 * 4096 * 5000
    assert kernels_of(pin).forward(Linear("any", 6000.0, 4096.0, 5000.0)) == pytest.approx(flops / 300e12, rel=0.03)


def test_timings_of_one_precision_say_nothing_of_another(tmp_path):
    op, pin = Linear("any", 4096.0, 4096.0, 4096.0), keep(tmp_path, llama_8b_linears())
    assert kernels_of(pin, precision="fp8").forward(op) == kernels_of("none", precision="fp8").forward(op)


def test_the_measured_share_is_the_time_in_timed_operators(tmp_path):
    predicted = predict(spec_of("llama3-8b", seq_len=4096, profile=keep(tmp_path, llama_8b_linears(300))))
    weights = 32 * 4096 * (6144 + 4096 + 28672 + 14336) + 4096 * 128256
    linear_s = 6 * weights * 4096 / 300e12
    assert predicted["profiled_share"] == pytest.approx(linear_s / predicted["step_time_s"], abs=0.01)
    assert "profiled_share" not in predict(spec_of("llama3-8b", seq_len=4096))


def test_the_interval_is_wider_outside_the_sampled_range(tmp_path):
    def width(seq_len, pin):
        predicted = predict(spec_of("llama3-8b", seq_len=seq_len, profile=pin))
        return predicted["step_time_s_high"] / predicted["step_time_s_low"], predicted["profiled_share"]

    near, far = (keep(tmp_path / str(rows), llama_8b_linears(300, rows)) for rows in (4096, 32768))
    (near_width, _), (far_width, far_share) = width(4096, near), width(4096, far)
    assert far_share == 0
    assert near_width < far_width


def test_many_layouts_at_once_get_the_same_times_as_each_alone(tmp_path):
    spec = spec_of("llama3-8b", global_batch=64, profile=keep(tmp_path, [*llama_8b_linears(), *all_reduces()]))
    layouts = Layouts.of(spec, tp=np.array([1, 8, 2, 8]), dp=np.array([8, 1, 8, 2]), micro_batch=np.array([1, 4, 2, 4]))
    together = estimate(Setting.of(spec), layouts)
    for index in range(4):
        alone = estimate(Setting.of(spec), layouts.take(index))
        assert together.time_s[index] == pytest.approx(alone.time_s)
        assert together.profiled_share[index] == pytest.approx(alone.profiled_share, abs=1e-6)


def test_latency_and_bandwidth_are_recovered_and_used_on_the_same_links_only(tmp_path):
    assert fit_link(all_reduces(3e-5, 5e10)) == pytest.approx((3e-5, 5e10))
    pin = keep(tmp_path, all_reduces(3e-5, 5e10))
    network, plain = network_of(pin), network_of("none")
    assert network.all_reduce(network.group(8.0), 2.0**26) == pytest.approx(3e-5 + 2**26 / 5e10)
    assert network.all_reduce(network.group(8.0), 1e8) == pytest.approx(3e-5 + 1e8 / 5e10, rel=0.05)
    assert network.all_reduce(network.group(16.0), 1e8) == plain.all_reduce(plain.group(16.0), 1e8)
    other, other_plain = (network_of(one, link_gb_s=31.0) for one in (pin, "none"))
    assert other.all_reduce(other.group(8.0), 1e8) == other_plain.all_reduce(other_plain.group(8.0), 1e8)


def test_an_engines_timed_layers_add_up_to_its_step(tmp_path):
    cpu = cpu_hardware(4, 16.0)
    model = {"layers": 2, "heads": 2, "vocab": 256, "hidden": 32}

    def spec(arch, profile="none", global_batch=2, **keys):
        work = {"global_batch": global_batch, "micro_batch": 1, "precision": "fp32", "device": "cpu"} | keys
        on_cpu = spec_of(arch, engine={"framework": "autosp"}, **work)
        return on_cpu.model_copy(update={"hardware": cpu, "profile": profile})

    def timed(run, *times_s):
        seconds = dict(zip(("block", "embedding", "head", "optimizer"), times_s, strict=True))
        return layers_timing(run, {}).model_copy(update={"seconds": seconds})

    wide = model | {"hidden": 256, "vocab": 4096}
    timings = (
        timed(spec(model, seq_len=16), 2e-3, 3e-4, 5e-4, 1e-3),
        timed(spec(wide, seq_len=256), 0.02, 2e-3, 0.015, 9e-3),
    )
    pin = keep(tmp_path, timings, cpu)
    two, six = (predict(spec(wide, pin, count, seq_len=256))["step_time_s"] for count in (2, 6))
    micro_batch_s = 2 * 0.02 + 2e-3 + 0.015
    assert two == pytest.approx(2 * micro_batch_s + 9e-3, rel=1e-3)
    assert six == pytest.approx(6 * micro_batch_s + 9e-3, rel=1e-3)
