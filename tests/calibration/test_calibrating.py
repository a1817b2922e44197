from dataclasses import replace

import pytest
from estimate_specs import spec_of
from planted_runs import cluster_with, timed, training, under

from runner.calibration.calibrate import calibrate
from runner.core.metrics import COMMUNICATION_PARTS, RANK_PARTS
from runner.estimate.constants import shipped
from runner.estimate.fit import Observation
from runner.estimate.layouts import Layouts
from runner.estimate.memory_load import memory_load
from runner.estimate.runs import Run
from runner.estimate.setting import Setting

LAYOUTS = [
    {"tp": 2},
    {"tp": 16},
    {"tp": 4, "zero": 3},
    {"tp": 1, "zero": 3},
    {"tp": 2, "pp": 4},
    {"tp": 8, "micro_batch": 4},
]
UNSEEN = training(tp=2, zero=3)


def fitted(evidence):
    return calibrate(evidence, shipped()).calibration


def change(calibration, spec=UNSEEN):
    return under(calibration, spec).time_s / under(shipped(), spec).time_s


def test_a_slow_network_is_blamed_on_the_network():
    cluster = cluster_with(network_efficiency=0.5)
    found = fitted([timed(training(**layout), cluster) for layout in LAYOUTS])
    assert change(cluster) > 1.3
    assert change(found) == pytest.approx(change(cluster), rel=0.06)
    assert change(found, training(gpus=8, tp=2)) == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("slow", [{"network_efficiency": 0.4}, {"slowdown": 1.3}])
def test_one_profiled_run_tells_the_network_from_the_kernels(slow):
    spec, cluster = training(tp=1, zero=3, seq_len=2048), cluster_with(**slow)
    others = (training(gpus=8, zero=1), training(tp=1, zero=3, seq_len=1024))
    real = under(cluster, spec)
    parts = {"communication_s": sum(real.breakdown_s[part] for part in COMMUNICATION_PARTS), "data_wait_s": 3.0}
    parts["rank_compute_s"] = sum(real.breakdown_s[part] for part in RANK_PARTS)
    found = fitted([Observation(Run(spec, measured=parts | {"step_time_s": real.time_s + 3.0}))])
    blind = fitted([timed(spec, cluster)])
    errors = [sum(abs(change(one, other) / change(cluster, other) - 1) for other in others) for one in (found, blind)]
    assert change(found, spec) == pytest.approx(change(cluster, spec), rel=0.06)
    assert errors[0] < min(errors[1], 0.15)


def test_runs_that_match_their_predictions_change_nothing():
    assert change(fitted([timed(training(**layout)) for layout in LAYOUTS])) == pytest.approx(1, abs=0.001)


@pytest.mark.parametrize("factor", [0.8, 1.15, 1.5, 2])
def test_one_run_helps(factor):
    spec = training(tp=2)
    assert change(fitted([timed(spec, factor=factor)]), spec) == pytest.approx(factor, rel=0.06)


@pytest.mark.parametrize("factor", [0.001, 0.1, 10, 1000])
def test_one_wild_run_wrecks_nothing_and_is_named(factor):
    found = calibrate([timed(training(tp=2), factor=factor, name="wild")], shipped())
    assert change(found.calibration) == pytest.approx(1, abs=0.05)
    assert [(one.observation.name, one.name) for one in found.outliers] == [("wild", "step_time_s")]


def test_an_outlier_among_sound_runs_is_named_and_ignored():
    sound = [timed(training(**layout), factor=1.1) for layout in LAYOUTS]
    found = calibrate([*sound, timed(training(tp=4), factor=2, name="slow node")], shipped())
    assert [one.observation.name for one in found.outliers] == ["slow node"]
    assert change(found.calibration) == pytest.approx(1.1, rel=0.03)


def test_runs_that_agree_are_believed_however_far_off():
    found = calibrate([timed(training(**layout), factor=3) for layout in LAYOUTS], shipped())
    assert change(found.calibration) == pytest.approx(3, rel=0.1)
    assert not found.outliers


def test_a_noisy_run_counts_for_less():
    one = timed(training(tp=2), factor=1.15)
    assert 1 < change(fitted([replace(one, noise=0.3)])) < 1.05 < change(fitted([one]))


def test_generation_is_fitted_with_its_first_and_later_tokens():
    cluster = cluster_with(memory_speed=0.8, slowdown=1.1)

    def serving(batch, input_len):
        return spec_of("llama3-8b", workload="generate", batch=batch, input_len=input_len, output_len=128)

    def run(spec):
        found = under(cluster, spec)
        return Observation(
            Run(spec, measured={"latency_s": found.time_s, "ttft_s": found.ttft_s, "tpot_s": found.tpot_s})
        )

    found = fitted([run(serving(*case)) for case in ((1, 128), (8, 2048), (64, 512), (2, 4096))])
    ours, true = under(found, serving(16, 1024)), under(cluster, serving(16, 1024))
    assert (ours.ttft_s, ours.tpot_s) == pytest.approx((true.ttft_s, true.tpot_s), rel=0.05)


def test_memory_is_fitted():
    cluster, specs = cluster_with(kept_activations=1.3), [training(tp=tp, micro_batch=2) for tp in (2, 4, 8)]
    found = fitted([Observation(Run(s, measured={"peak_memory_gib": under(cluster, s).allocated_gib})) for s in specs])
    unseen = training(tp=4, micro_batch=4)
    assert under(found, unseen).allocated_gib == pytest.approx(under(cluster, unseen).allocated_gib, rel=0.03)
    assert change(found) == pytest.approx(1)


def test_an_out_of_memory_run_is_a_bound():
    needed_gib = under(shipped(), training(tp=4, micro_batch=4)).device_gib

    def failed_in(memory_gib):
        spec = training(tp=4, micro_batch=4, changed={"memory_gib": memory_gib})
        return under(fitted([Observation(Run(spec, status="oom"))]), spec)

    assert not failed_in(needed_gib * 1.04).fits
    assert failed_in(needed_gib / 2).allocated_gib == under(shipped(), training(tp=4, micro_batch=4)).allocated_gib
    assert failed_in(needed_gib * 5).device_gib < needed_gib * 1.05


def generation(batch, memory_share):
    engine = {"memory_share": memory_share}
    return spec_of("llama3-8b", workload="generate", batch=batch, input_len=2048, output_len=128, engine=engine)


@pytest.mark.parametrize("memory_share", [0.5, 0.92, 1.0])
def test_the_memory_load_passes_one_where_a_batch_stops_fitting(memory_share):
    largest = int(under(shipped(), generation(1, memory_share)).largest_batch)
    specs = [generation(batch, memory_share) for batch in (largest, largest + 1)]
    fitting, too_large = (memory_load(Setting.of(s), Layouts.of(s), under(shipped(), s)) for s in specs)
    assert fitting <= 1 < too_large


def test_a_batch_whose_cache_did_not_fit_the_device_is_a_bound():
    def serving(batch):  # short requests, so that a tenth of a GiB holds several
        return generation(batch, memory_share=1.0).model_copy(update={"input_len": 128, "output_len": 32})

    largest = int(under(shipped(), serving(1)).largest_batch)
    found = fitted([Observation(Run(serving(largest), status="oom"))])
    assert 0.8 * largest < under(found, serving(1)).largest_batch < largest


def test_cross_validation_never_sees_the_run_or_its_repeats():
    faster, slower = timed(training(tp=2), factor=0.9), timed(training(tp=2, micro_batch=2), factor=1.1)
    check = calibrate([faster] * 4 + [slower] * 4, shipped()).checks["step_time_s"]
    assert check.before == pytest.approx(0.101, abs=0.001)
    assert check.after > 0.17
    assert calibrate([faster] * 3, shipped()).checks["step_time_s"].after is None


def test_intervals_follow_the_errors_of_unseen_runs():
    specs = [training(tp=tp, micro_batch=size, global_batch=512) for tp in (1, 2, 4, 8) for size in (1, 2, 4)]
    steady = fitted([timed(spec) for spec in specs])
    erratic = fitted([timed(spec, factor=1.5 ** (-1) ** n) for n, spec in enumerate(specs)])
    before = shipped().interval_scale
    assert 0.7 * before["train"] < steady.interval_scale["train"] < before["train"] < erratic.interval_scale["train"]
    assert steady.interval_scale["generate"] == before["generate"]
    assert steady.memory_scales == shipped().memory_scales


def test_measured_peaks_narrow_or_widen_the_memory_interval():
    specs = [training(tp=tp, micro_batch=size, global_batch=512) for tp in (1, 2, 4, 8) for size in (1, 2, 4)]

    def width_gib(factors):
        peaks = [under(shipped(), spec).allocated_gib * factor for spec, factor in zip(specs, factors, strict=True)]
        runs = [Run(spec, measured={"peak_memory_gib": gib}) for spec, gib in zip(specs, peaks, strict=True)]
        found = under(fitted([Observation(run) for run in runs]), UNSEEN)
        return found.peak_high_gib - found.peak_low_gib

    before = under(shipped(), UNSEEN)
    before_gib = before.peak_high_gib - before.peak_low_gib
    assert 0.7 * before_gib < width_gib([1] * 12) < 0.8 * before_gib
    assert width_gib([1.6, 0.6] * 6) > 1.5 * before_gib
