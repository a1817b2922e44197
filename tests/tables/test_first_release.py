"""What Meshrunner 0.1.0 stored keeps its meaning, where a key has since come to mean the same in every framework."""

import json

import pytest
from estimate_specs import spec_of

from runner.core.result import Result
from runner.estimate.predict import predict
from runner.tables.columns import result_row, spec_row
from runner.tables.csv_files import write_table
from runner.tables.predict import predict_rows
from runner.tables.runs import read_runs, run_of, run_of_result

JOB = {"gpus": 64, "tp": 2, "pp": 4, "zero": 0, "micro_batch": 1, "global_batch": 64, "sequence_parallel": True}
LATER_KEYS = ("quantized", "first_stage_layers", "last_stage_layers", "expert_tp", "shard_group")
LATER_KEYS += ("recompute_layers", "recompute_modules")
CALIBRATION = {"format": 1, "hardware": ["h100-80gb"], "runs": 12, "interval_scale": {"train": 1.0}}
CALIBRATION |= {"constants": {"matmul_efficiency": 0.8, "overlap_efficiency": 0.5}}


def stored(arch, engine, **keys):
    """An estimate as that release wrote it."""
    spec = spec_of(arch, **JOB).model_dump(mode="json") | {"recompute": "selective"} | keys
    spec = {key: value for key, value in spec.items() if key not in LATER_KEYS}
    return Result(status="estimated", spec=spec | {"engine": {"name": "estimator"} | engine}, predicted={"fits": True})


def stored_row(result):
    cells = spec_row(result.spec | {"recompute_modules": None}) | {"recompute_modules": None}
    row = {name: str(value) for name, value in cells.items() if value is not None}
    return row | {"status": "estimated", "overrides": "engine=estimator", "predicted_step_time_s": "1"}


def written_again(result):
    return {name: "" if value is None else str(value) for name, value in result_row(result).items()}


@pytest.mark.parametrize(
    ("arch", "framework", "step_time_s"),
    [
        ("llama3-8b", "megatron", 0.8441),
        ("llama3-8b", "megatron-core", 0.8607),
        ("llama3-8b", "torchtitan", 1.0011),
        ("mixtral-8x7b", "megatron", 1.5616),
        ("mixtral-8x7b", "megatron-core", 1.5698),
        ("mixtral-8x7b", "torchtitan", 1.9346),
    ],
)
def test_a_stored_run_and_calibration_give_about_the_time_that_they_gave(tmp_path, arch, framework, step_time_s):
    """The times are what 0.1.0 printed, with its own kernels and constants for all that the file leaves out."""
    (path := tmp_path / "calibration.json").write_text(json.dumps(CALIBRATION))
    result = stored(arch, {"framework": framework, "tp_overlap": False}, calibration=str(path))
    rows = predict_rows([stored_row(result), written_again(result)])
    spec = run_of_result(result).spec.model_copy(update={"calibration": str(path)})
    assert [row["predicted_step_time_s"] for row in rows] == pytest.approx([predict(spec)["step_time_s"]] * 2)
    assert predict(spec)["step_time_s"] == pytest.approx(step_time_s, rel=0.13 if "mixtral" in arch else 0.05)


@pytest.mark.parametrize(
    ("engine", "keys", "modules", "switches"),
    [
        ({"framework": "megatron"}, {"ep": 8}, "core_attn", {}),
        ({}, {}, "layernorm+moe_act", {}),
        ({}, {"ep": 8}, "layernorm+moe_act", {"dispatcher": "deepep"}),
        ({"year": 2024}, {"ep": 8}, "core_attn", {}),
        ({"flash_attention": False}, {}, "core_attn", {}),
        ({"framework": "torchtitan"}, {}, "alternate_gemms", {}),
        ({"tp_overlap": True, "eager": False}, {}, "layernorm+moe_act", {"tp_overlap": True}),
        ({"tp_overlap": True}, {"sequence_parallel": False}, "layernorm+moe_act", {}),
    ],
)
def test_what_a_framework_decided_becomes_a_key(engine, keys, modules, switches):
    result = stored("mixtral-8x7b", engine, **keys)
    for run in (run_of_result(result), run_of(stored_row(result)), run_of(written_again(result))):
        options = dict(run.spec.engine)
        assert (run.spec.recompute_modules or "core_attn") == modules
        assert {
            key: options[key] for key in ("dispatcher", "eager", "tp_overlap") if options.get(key) is not None
        } == switches


def test_a_result_of_today_is_left_as_it_is():
    spec = spec_of("mixtral-8x7b", engine={"eager": False}, recompute="selective", ep=8, **JOB)
    result = Result(status="estimated", spec=spec.model_dump(mode="json"), predicted=predict(spec))
    assert predict(run_of_result(result).spec) == result.predicted
    assert predict_rows([written_again(result)])[0]["predicted_step_time_s"] == pytest.approx(
        result.predicted["step_time_s"]
    )


def test_its_table_may_have_headers_in_capitals(tmp_path):
    row = stored_row(stored("llama3-8b", {"framework": "torchtitan"}))
    write_table(tmp_path / "results.csv", [{name.upper(): cell for name, cell in row.items()}])
    assert run_of(read_runs(tmp_path / "results.csv").rows[0]).spec.recompute_modules == "alternate_gemms"


def test_an_invalid_point_of_today_is_written_as_it_was_asked_for():
    asked = {
        "engine": {"name": "estimator"},
        "workload": "train",
        "ep": "many",
        "recompute": "selective",
        "time_limit_s": 9,
    }
    assert result_row(Result(status="invalid", spec=asked))["ep"] == "many"
