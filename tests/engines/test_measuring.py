"""The one way of measuring, from steps to metrics."""

import itertools
import time
from types import SimpleNamespace

import pytest

from runner.core.flops import step_flops
from runner.core.hardware import load_preset
from runner.engines.collect import collect_steps
from runner.engines.worker_protocol import RunFailed, emit, status_of
from runner.engines.worker_timing import Sampler, WallClock, time_steps
from runner.resolve.spec import resolve

ARCH = {"name": "tiny", "family": "llama", "layers": 2, "hidden": 64, "heads": 8, "vocab": 100}


def sample(times, **spec):
    sampler = Sampler({"warmup": 2, "iters": None, "budget_s": 60} | spec)
    for seconds in times:
        sampler.add(seconds)
        if sampler.stopped_by:
            return sampler.stopped_by, sampler.samples
    return None


def test_steady_steps_stop_as_soon_as_the_interval_is_tight():
    assert sample(itertools.chain([9.0, 9.0], itertools.repeat(1.0))) == ("interval", [1.0] * 10)


def test_noisy_steps_stop_at_the_budget():
    assert sample(itertools.cycle([1.0, 2.0])) == ("budget", [1.0, 2.0] * 20)


def test_steps_longer_than_the_budget_are_still_sampled_thrice():
    assert sample(itertools.repeat(100.0)) == ("budget", [100.0] * 3)


def test_iters_wins_over_both():
    assert sample(itertools.repeat(100.0), iters=25, warmup=0) == ("iters", [100.0] * 25)


def test_energy_leaves_out_the_time_between_steps(monkeypatch):
    now, reports = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    clock = WallClock()
    clock.energy_j = lambda: 100 * now[0]  # 100 W throughout
    worker = SimpleNamespace(
        spec={"warmup": 1, "iters": 4}, emit=lambda *_, **__: None, report=lambda **told: reports.append(told)
    )

    def spend(seconds):
        now[0] += seconds
        return {}

    time_steps(worker, clock, lambda: spend(2), lambda: spend(1))
    assert reports[0]["rank"]["energy_j"] == pytest.approx(4 * 2 * 100)


def spec_of(**values):
    return resolve(
        {"arch": ARCH, "engine": {"name": "autosp"}, "seq_len": 100, "hardware": load_preset("h100-80gb"), **values}
    )


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"sp": 2}, (2, 1, 1, 1)),
        ({"sp": 2, "gpus": 8}, (8, 4, 1, 4)),
        ({"dp": 2, "global_batch": 8}, (2, 2, 4, 8)),
        ({"dp": 2, "micro_batch": 3}, (2, 2, 3, 6)),
        ({"dp": 2, "micro_batch": 2, "global_batch": 12}, (2, 2, 2, 12)),
    ],
)
def test_degrees_and_batches_follow_from_each_other(given, expected):
    spec = spec_of(**given)
    assert (spec.gpus, spec.dp, spec.micro_batch, spec.global_batch) == expected


def collect(folder, device_name, device="cuda"):
    (folder / "ranks").mkdir()
    for rank, times in enumerate([(9, 1, 4, 2), (9, 3, 1, 5)]):
        emit(folder, rank, "step", kind="skipped", seconds=0.1, values={})
        for step, seconds in enumerate(times):
            emit(folder, rank, "step", kind="timed" if step else "warmup", seconds=seconds, values={"loss": 8 - step})
        facts = {"host": "a", "peak_memory_gib": 10 + rank, "energy_j": 600}
        emit(folder, rank, "report", rank=facts, environment={"device_name": device_name, "device_memory_gib": 79.2})
    spec = spec_of(dp=2, device=device, precision="bf16")
    return spec, collect_steps(spec, folder)


def test_metrics_from_two_ranks(tmp_path):
    spec, measured = collect(tmp_path, "NVIDIA H100 80GB HBM3")
    assert measured.samples["step_time_s"] == [3, 4, 5]
    expected = {
        "step_time_s": 4,
        "tokens_per_s": 50,
        "peak_memory_gib": 11,
        "energy_j_per_step": 400,
        "loss": 5,
        "first_loss": 8,
    }
    assert {name: measured.metrics[name] for name in expected} == expected
    assert measured.metrics["mfu"] == pytest.approx(step_flops(spec) / 4 / 2 / 989e12, rel=1e-3)


@pytest.mark.parametrize(("name", "device"), [("NVIDIA A100-SXM4-80GB", "cuda"), ("x86_64", "cpu")])
def test_no_mfu_on_another_device_than_the_preset_describes(tmp_path, name, device):
    assert "mfu" not in collect(tmp_path, name, device)[1].metrics


def test_a_run_with_no_timed_step_is_a_failure(tmp_path):
    with pytest.raises(RunFailed, match="no timed step"):
        collect_steps(spec_of(), tmp_path)


def test_a_math_library_that_finds_no_room_is_out_of_memory():
    assert status_of("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`") == "oom"
    assert status_of("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`") == "crashed"
