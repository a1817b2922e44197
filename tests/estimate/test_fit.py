"""Fitting, on runs made up from known constants; and the files that hold a fit."""

import json

import pytest
from estimate_specs import spec_of

from runner.core.errors import BadInput
from runner.estimate.constants import Calibration, definitions, load_calibration, shipped
from runner.estimate.cost import estimate
from runner.estimate.fit import fit
from runner.estimate.layouts import Layouts
from runner.estimate.predict import predict
from runner.estimate.runs import Run
from runner.estimate.setting import Setting

SLOW_LINKS = Calibration(constants=shipped().constants | {"link_speed": 0.77, "matmul_efficiency": 0.85})


def under(calibration, spec):
    return estimate(Setting.of(spec, calibration), Layouts.of(spec))


def layout(tp, micro_batch):
    return spec_of("llama3-8b", gpus=16, tp=tp, micro_batch=micro_batch, global_batch=64, zero=1)


def measured(spec, factor=1.0):
    return Run(spec, measured={"step_time_s": factor * under(SLOW_LINKS, spec).time_s})


def test_a_few_runs_predict_a_layout_that_was_not_run_despite_an_outlier():
    runs = [measured(layout(tp, size)) for tp in (1, 2, 8) for size in (1, 4)] + [measured(layout(4, 4), factor=5)]
    unseen = layout(4, 2)
    truth_s = under(SLOW_LINKS, unseen).time_s
    assert under(shipped(), unseen).time_s < 0.93 * truth_s
    assert under(fit(runs, shipped()), unseen).time_s == pytest.approx(truth_s, rel=0.03)


def test_one_absurd_run_cannot_wreck_the_constants():
    fitted = fit([measured(layout(2, 1), factor=1000)], shipped())
    assert fitted.constants == pytest.approx(shipped().constants, rel=0.05)


def test_an_out_of_memory_run_is_a_bound():
    spec = layout(2, 1)
    needed_gib = under(shipped(), spec).device_gib

    def after_failing_in(memory_gib):
        failed = spec.model_copy(update={"hardware": spec.hardware.model_copy(update={"memory_gib": memory_gib})})
        return under(fit([Run(failed, status="oom")], shipped()), spec).device_gib

    assert after_failing_in(needed_gib / 2) == pytest.approx(needed_gib)
    assert after_failing_in(needed_gib * 1.1) > needed_gib * 1.002


def test_only_the_free_constants_move():
    fitted = fit([measured(layout(8, 1))], shipped(), free=["link_speed"])
    assert {name for name, value in fitted.constants.items() if value != shipped().constants[name]} == {"link_speed"}


def test_runs_that_disagree_are_believed_by_their_weights():
    spec = layout(2, 1)
    before_s = under(shipped(), spec).time_s
    runs = [Run(spec, measured={"step_time_s": before_s * factor}) for factor in (0.97, 1.03)]

    def change(*weights):
        return under(fit(runs, shipped(), weights=weights), spec).time_s / before_s

    assert change(20, 0) == pytest.approx(0.97, abs=0.004)
    assert change(0, 20) == pytest.approx(1.03, abs=0.004)
    assert 0.985 < change(0.05, 0) < 1


def test_a_fit_stays_inside_the_physical_bounds():
    fitted = fit([measured(layout(tp, 1), factor=1.6) for tp in (1, 2, 4, 8)], shipped(), weights=[50] * 4)
    bounds = {name: definition.bounds for name, definition in definitions().items()}
    assert {
        name for name, value in fitted.constants.items() if not bounds[name][0] <= value <= bounds[name][1]
    } == set()
    assert fitted.constants["matmul_efficiency"] == pytest.approx(bounds["matmul_efficiency"][0])


def test_every_shipped_constant_is_defined_and_within_its_bounds():
    assert shipped().constants.keys() == definitions().keys()
    for name, definition in definitions().items():
        assert definition.bounds[0] <= shipped().constants[name] <= definition.bounds[1], name


def test_a_calibration_is_refused_on_other_hardware(tmp_path):
    Calibration(hardware=("h200",), constants={"matmul_efficiency": 0.5}).write(path := tmp_path / "ours.json")
    calibrated, plain = (predict(spec_of("llama3-8b", "h200", calibration=file)) for file in (str(path), None))
    assert calibrated["step_time_s"] > 1.3 * plain["step_time_s"]
    with pytest.raises(BadInput, match="was fitted on h200, not on hardware=h100-80gb"):
        predict(spec_of("llama3-8b", calibration=str(path)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"format": 3, "constants": {}}, "has format 3"),
        ({"format": 1, "status": "ok"}, "is not a calibration"),
        ({"format": 2, "constants": {"link_sped": 0.5}}, "Did you mean link_speed"),
        ({"format": 1, "constants": {"overlap_efficiency": 1.5}}, "overlap_efficiency=1.5, which must be from"),
    ],
)
def test_a_bad_calibration_is_refused_with_the_cause(tmp_path, content, message):
    (path := tmp_path / "bad.json").write_text(json.dumps(content))
    with pytest.raises(BadInput, match=message):
        load_calibration(path)
