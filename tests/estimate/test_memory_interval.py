import numpy as np
import pytest
from commands import ROOT, SHARED
from estimate_specs import spec_of

from runner.estimate.constants import load_calibration, shipped
from runner.estimate.cost import estimate
from runner.estimate.layouts import Layouts
from runner.estimate.predict import predict
from runner.estimate.setting import Setting

TRAINING = {"gpus": 16, "tp": 2, "zero": 1, "seq_len": 4096, "global_batch": 64, "micro_batch": 1}
TRACED = {"framework": "megatron", "transformer_engine": False}


def trained(engine=None, memory_gib=79.2, **keys):
    return predict(spec_of("llama3-8b", engine=engine, changed={"memory_gib": memory_gib}, **TRAINING | keys))


def width(predicted):
    return (predicted["peak_memory_gib_high"] - predicted["peak_memory_gib_low"]) / predicted["peak_memory_gib"]


@pytest.mark.parametrize(
    "work",
    [
        TRAINING,
        TRAINING | {"workload": "forward"},
        {"workload": "generate", "batch": 8, "input_len": 1000, "output_len": 100},
        {"workload": "serve", "concurrency": 8, "input_len": 1000, "output_len": 100},
        {"workload": "rlhf", "algorithm": "grpo", "gpus": 8, "tp": 4},
    ],
    ids=lambda work: work.get("workload", "train"),
)
def test_every_workload_has_an_interval_around_its_memory(work):
    predicted = predict(spec_of("llama3-8b", **work))
    for name in ("peak_memory_gib", "device_memory_gib"):
        assert 0.5 * predicted[name] < predicted[f"{name}_low"] < predicted[name] < predicted[f"{name}_high"]
    assert sum(predicted["memory_gib"].values()) == pytest.approx(predicted["device_memory_gib"])
    assert predicted["device_memory_gib"] >= predicted["peak_memory_gib"]


def test_the_interval_is_as_wide_as_the_software_is_unknown():
    engines = (TRACED, {"framework": "megatron"}, {"framework": "megatron-core"}, {"framework": "unknown"})
    widths = [width(trained(engine)) for engine in engines]
    assert widths == sorted(widths)
    assert widths[0] < 0.05 and widths[-1] > 0.4


def test_it_allows_for_16_bit_gradients_where_a_run_may_have_had_them():
    predicted = trained({"framework": "megatron-core"}, seq_len=128)
    gradients_gib = 4 * 8.03e9 / 2 / 2**30
    assert predicted["peak_memory_gib_low"] < predicted["peak_memory_gib"] - 0.9 * gradients_gib / 2


@pytest.mark.parametrize("engine", [TRACED, None], ids=["traced", "described"])
def test_only_the_low_end_prunes(engine):
    roomy = trained(engine)
    just_over = trained(engine, roomy["device_memory_gib"] / 1.007)
    assert not just_over["fits"] and not just_over["would_prune"]
    assert not trained(engine, roomy["device_memory_gib_low"] * 1.001)["would_prune"]
    assert trained(engine, roomy["device_memory_gib_low"] * 0.999)["would_prune"]


def test_a_layout_fits_or_may_fit_or_is_pruned():
    spec = spec_of("llama3-8b", **TRAINING | {"global_batch": 1920})
    sizes = np.array([1, 2, 3, 4, 5, 6, 8, 10, 12])
    cost = estimate(Setting.of(spec), Layouts.of(spec, micro_batch=sizes))
    assert (1 * cost.fits + cost.may_fit + cost.would_prune == 1).all()
    assert cost.fits.any() and cost.may_fit.any() and cost.would_prune.any()
    assert [cost.take(position).may_fit for position in range(len(sizes))] == cost.may_fit.tolist()


def test_a_batch_that_can_run_in_waves_is_not_pruned():
    work = {"workload": "generate", "batch": 512, "input_len": 8000, "output_len": 100}
    predicted = predict(spec_of("llama3-8b", **work))
    assert not predicted["fits"] and not predicted["would_prune"]
    assert predict(spec_of("llama3-70b", **work))["would_prune"]


def test_a_calibration_from_before_the_interval_gets_the_shipped_one():
    stored = load_calibration(ROOT / "tests" / "stored" / "format-1" / "calibration.json")
    assert stored.memory_scales == shipped().memory_scales


@pytest.mark.skipif(not (SHARED / "measured").is_dir(), reason="the published runs are not here")
@pytest.mark.parametrize("hidden", [(), ("framework",), ("recompute", "zero")], ids=str)
def test_published_runs_that_worked_are_not_pruned(monkeypatch, hidden):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from memory_refit import predicted, score
    from published import published

    runs = [one for place, one in enumerate(published(SHARED, hidden)) if not one.is_load or place % 20 == 0]
    found = score(predicted(runs, lambda _: shipped()))
    assert np.mean(found.wrongly_pruned) <= 0.005 and np.mean(found.served_and_pruned) <= 0.005
    assert np.mean(found.inside) >= 0.85
    if not hidden:
        assert np.mean(found.oom_pruned) >= 0.7 and np.mean(found.inside) <= 0.95
