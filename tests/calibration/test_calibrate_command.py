import json

import pytest
from megatron_logs import arguments, line
from planted_runs import timed, training

from runner.core.hardware import cpu_hardware
from runner.core.result import Result
from runner.core.store import write_result
from runner.estimate.predict import predict
from runner.tables.columns import result_row
from runner.tables.csv_files import write_table

ESTIMATE = (
    "engine=estimator",
    "arch=llama3-8b",
    "gpus=64",
    "seq_len=4096",
    "global_batch=128",
    "micro_batch=1",
    "zero=1",
)


def result_of(spec, status="ok", factor=1.2, **fields):
    metrics = timed(spec, factor=factor).run.measured if status == "ok" else {}
    stated = {"status": status, "spec": spec.model_dump(mode="json"), "metrics": metrics, "predicted": predict(spec)}
    return Result(**stated | fields)


@pytest.fixture
def sweep(tmp_path):
    results = [result_of(training(tp=tp)) for tp in (1, 2, 4, 8)]
    for number, result in enumerate(results):
        write_result(tmp_path / "sweep" / str(number), result)
    write_table(tmp_path / "runs.csv", [result_row(result) for result in results])
    return tmp_path / "sweep"


def stored(tmp_path, name="fit.json"):
    return json.loads((tmp_path / name).read_text())


def test_a_calibration_is_used_on_its_hardware_and_refused_on_other(in_process, sweep, tmp_path):
    code, text = in_process("calibrate", sweep, "--out", "fit.json")
    assert code == 0
    before, after, _ = next(row for row in text.splitlines() if row.startswith("step_time_s")).split()[2:]
    assert before == "16.7%"
    assert float(after.rstrip("%")) < 3

    assert in_process(*ESTIMATE, "tp=2", "hardware=h100-80gb", "calibration=fit.json", "out=same")[0] == 0
    measured_s = stored(sweep, "1/result.json")["metrics"]["step_time_s"]
    assert stored(tmp_path, "same/result.json")["predicted"]["step_time_s"] == pytest.approx(measured_s, rel=0.03)
    code, text = in_process(*ESTIMATE, "hardware=a100-80gb", "calibration=fit.json", "out=other")
    assert code == 2
    assert "fitted on h100-80gb" in text


def test_a_folder_and_its_table_give_the_same_and_together_count_once(in_process, sweep, tmp_path):
    in_process("calibrate", sweep, "--out", "folder.json")
    in_process("calibrate", "runs.csv", "--out", "table.json")
    _, text = in_process("calibrate", sweep, "runs.csv", "--out", "both.json")
    assert stored(tmp_path, "folder.json") == stored(tmp_path, "table.json") == stored(tmp_path, "both.json")
    assert "given twice" in text


def test_an_imported_log_is_calibrated_on_once_it_says_enough(in_process, tmp_path):
    listed = arguments(world_size=8, tensor_model_parallel_size=2, pipeline_model_parallel_size=1, seq_length=4096)
    (tmp_path / "train.log").write_text("\n".join([listed, line(1, 9000), line(2, 1200), line(3, 1200)]))
    in_process("import", "train.log", "out=bare")
    in_process("import", "train.log", "arch=llama3-8b", "hardware=h100-80gb", "out=whole")
    code, text = in_process("calibrate", "bare", "whole", "--out", "fit.json")
    assert (code, stored(tmp_path)["runs"]) == (0, 1)
    assert "import it again with arch= hardware=" in text
    assert "goes through `import`" in in_process("calibrate", "train.log", "--out", "fit.json")[1]


def test_an_outlier_is_named_by_its_line(in_process, tmp_path):
    results = [result_of(training(tp=tp), factor=1000 if tp == 4 else 1) for tp in (1, 2, 4, 8)]
    write_table(tmp_path / "runs.csv", [result_row(result) for result in results])
    assert "runs.csv line 4: step_time_s is" in in_process("calibrate", "runs.csv", "--out", "fit.json")[1]


SPEC = training(tp=2)


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (result_of(SPEC, "estimated"), "a prediction, not a measurement"),
        (result_of(SPEC, "pruned"), "never ran"),
        (result_of(SPEC, "crashed"), "says nothing of speed"),
        (result_of(SPEC, "oom", reason="The ranks on n1 held 99 GiB of host memory"), "host's memory"),
        (result_of(training(device="cpu")), "ran on a CPU"),
        (result_of(training(device="cuda"), environment={"device_name": "NVIDIA A10G"}), "not hardware=h100-80gb"),
        (result_of(SPEC, predicted={}), "does not describe"),
    ],
)
def test_what_is_no_measurement_of_that_hardware_calibrates_nothing(in_process, tmp_path, result, reason):
    write_result(tmp_path / "run", result)
    code, text = in_process("calibrate", "run", "--out", "fit.json")
    assert code == 2
    assert reason in text
    assert not (tmp_path / "fit.json").exists()


def test_one_rank_of_a_wide_layout_calibrates_its_compute(in_process, tmp_path):
    parts_s = predict(SPEC)["breakdown_s"]
    engine = {"name": "profile", "part": "rank", "run": {"engine": {"name": "estimator"}}}
    metrics = {"rank_compute_s": 1.25 * (parts_s["compute"] + parts_s.get("host", 0) + parts_s["optimizer"])}
    rank = Result(status="ok", spec=SPEC.model_dump(mode="json") | {"engine": engine}, metrics=metrics)
    write_result(tmp_path / "rank", rank)
    code, text = in_process("calibrate", "rank", "--out", "fit.json")
    assert (code, "rank_compute_s" in text, "step_time_s" in text) == (0, True, False)
    after = predict(SPEC.model_copy(update={"calibration": str(tmp_path / "fit.json")}))["breakdown_s"]
    assert after["compute"] == pytest.approx(1.25 * parts_s["compute"], rel=0.05)


def test_runs_on_a_cpu_are_left_out_beside_those_on_gpus(in_process, sweep, tmp_path):
    on_cpu = SPEC.model_copy(update={"hardware": cpu_hardware(64, 4096), "device": "cpu"})
    write_result(tmp_path / "cpu", result_of(on_cpu, factor=6))
    assert "ran on a CPU" in in_process("calibrate", sweep, "cpu", "--out", "fit.json")[1]
    assert stored(tmp_path)["hardware"] == ["h100-80gb"]
    assert "Outliers" not in in_process("calibrate", "cpu", "--out", "fit.json")[1]
    assert stored(tmp_path)["hardware"] == ["cpu"]


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["nowhere", "--out", "fit.json"], "does not exist"),
        (["empty", "--out", "fit.json"], "holds no result.json"),
        (["header.csv", "--out", "fit.json"], "no rows"),
        (["runs.csv", "--out", "runs.csv"], "is not a calibration"),
        (["runs.csv", "--out", "empty"], "is not a calibration"),
        (["runs.csv", "--out", "runs.csv/fit.json"], "cannot be written"),
    ],
)
def test_bad_input_is_told_and_loses_nothing(in_process, sweep, tmp_path, words, told):
    table = (tmp_path / "runs.csv").read_text()
    (tmp_path / "empty").mkdir()
    (tmp_path / "header.csv").write_text(table.splitlines()[0])
    code, text = in_process("calibrate", *words)
    assert (code, (tmp_path / "runs.csv").read_text()) == (2, table)
    assert told in text


@pytest.mark.parametrize(("device", "name"), [("cpu", "a CPU"), ("cuda", "NVIDIA A10G")])
def test_a_run_on_another_device_is_no_measurement_of_the_preset_in_a_table_either(in_process, tmp_path, device, name):
    result = result_of(training(device=device), environment={"device_name": name})
    write_table(tmp_path / "runs.csv", [result_row(result)])
    code, text = in_process("predict", "runs.csv", "--out", "predicted.csv")
    assert (code, f"ran on {name}" in text, "median error" in text) == (0, True, False)
    code, text = in_process("calibrate", "predicted.csv", "--out", "fit.json")
    assert (code, f"ran on {name}" in text) == (2, True)


def test_units_are_read_and_a_run_with_a_time_that_is_not_is_named(in_process, sweep, tmp_path):
    rows = [result_row(result_of(training(tp=tp))) for tp in (1, 2, 4, 8)]
    spelled = [row | {"step_time_s": f"{row['step_time_s'] * 1000} ms", "rack": "r7", "zero": ""} for row in rows]
    write_table(tmp_path / "ms.csv", [*spelled, rows[0] | {"step_time_s": "about 2", "peak_memory_gib": 50}])
    assert "rack=r7" in in_process("calibrate", "ms.csv", "--out", "ms.json")[1]
    text = " ".join(in_process("calibrate", "ms.csv", "--out", "ms.json", "--ignore", "rack")[1].split())
    in_process("calibrate", "runs.csv", "--out", "fit.json")
    assert stored(tmp_path, "ms.json")["constants"] == pytest.approx(stored(tmp_path)["constants"], rel=1e-3)
    assert "line 6: step_time_s=about 2 cannot be read" in text
    assert "Ignored columns: model, rack" in text
    assert "Assumed in 4 runs: zero=1" in text
