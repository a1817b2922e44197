"""Runs that measured something other than what the estimator describes are left out of a calibration."""

import pytest
from estimate_specs import spec_of

from runner.calibration.observations import gather
from runner.core.result import Result
from runner.core.store import write_result
from runner.estimate.predict import predict
from runner.tables.columns import result_row
from runner.tables.csv_files import write_table
from runner.tables.predict import predict_rows
from runner.tables.runs import read_runs

NEWER_KEYS = ("balanced_routing", "kernels_off", "unpredicted")
WORK = {"megatron": {"ep": 8, "zero": 1, "pp": 4, "device": "cuda"}, "vllm": {"tp": 2, "device": "cuda"}}


def measured(engine, method, *, arch="mixtral-8x7b", old=False, **options):
    """With `old`, as Meshrunner 0.1 stored it."""
    spec = spec_of(arch, engine={"name": engine}, **WORK[engine] | ({} if "mixtral" in arch else {"ep": 1}))
    dumped = spec.model_dump(mode="json")
    dumped["engine"] = {key: value for key, value in dumped["engine"].items() if not (old and key in NEWER_KEYS)}
    dumped["engine"] |= options
    metrics = {"step_time_s" if engine == "megatron" else "latency_s": 2.0}
    words = [f"engine={engine}", *(f"engine.{key}={value}" for key, value in options.items())]
    return Result(status="ok", spec=dumped, overrides=words, metrics=metrics, method=method, predicted=predict(spec))


def skipped(path):
    found = gather([path])
    assert len(found.observations) + len(found.skipped) == 1
    return "".join(found.skipped)


@pytest.mark.parametrize(
    ("engine", "method", "options", "collapsed"),
    [
        ("megatron", {"routing": "balanced"}, {}, False),
        ("megatron", {"routing": "balanced"}, {"old": True}, False),  # queued before an upgrade, and run after it
        ("megatron", {"routing": "router"}, {"balanced_routing": False}, True),
        ("megatron", {}, {"old": True}, True),
        ("megatron", {}, {"old": True, "extra_args": ["--moe-router-force-load-balancing"]}, False),
        ("megatron", {}, {"old": True, "arch": "llama3-8b"}, False),
        ("vllm", {"routing": "balanced"}, {}, False),
        ("vllm", {}, {"old": True}, True),
        ("vllm", {}, {"old": True, "weights": "real"}, False),
        ("vllm", {"routing": "router"}, {"weights": "real"}, False),
    ],
)
def test_a_collapsed_router_teaches_nothing_from_a_folder_or_a_table(tmp_path, engine, method, options, collapsed):
    result = measured(engine, method, **options)
    write_result(tmp_path / "run", result)
    row = result_row(result) | {"overrides": " ".join(result.overrides)}
    write_table(tmp_path / "runs.csv", [row], [key for key in row if not (options.get("old") and key in NEWER_KEYS)])
    assert ["routing" in skipped(tmp_path / name) for name in ("run", "runs.csv")] == [collapsed] * 2
    assert bool(skipped(tmp_path / "run")) == collapsed


def test_an_unfused_adam_on_a_gpu_teaches_nothing(tmp_path):
    kernels = {"transformer_engine": False, "optimizer": "torch.optim.adamw.AdamW"}
    write_result(tmp_path, measured("megatron", {"kernels": kernels}, arch="llama3-8b", old=True))
    assert "unfused Adam" in skipped(tmp_path)


@pytest.mark.parametrize(
    ("engine", "method", "options", "named"),
    [
        ("megatron", {"unmodelled": ["--use-a-new-kernel"]}, {}, "--use-a-new-kernel"),
        ("megatron", {"unstated": ["recompute"]}, {}, "recompute"),
        ("megatron", {}, {"old": True, "extra_args": ["--mtp-num-layers", "1"]}, "mtp"),
        ("vllm", {}, {"old": True, "args": {"speculative_config": {"method": "ngram"}}}, "speculative_config"),
    ],
)
def test_a_run_of_another_job_than_its_spec_is_neither_fitted_nor_predicted(tmp_path, engine, method, options, named):
    result = measured(engine, method, arch="llama3-8b", **options)
    write_result(tmp_path / "run", result)
    write_table(tmp_path / "runs.csv", [result_row(result)])
    (cells,) = predict_rows(rows := read_runs(tmp_path / "runs.csv").rows)
    assert named in skipped(tmp_path / "run")
    assert named in skipped(tmp_path / "runs.csv")
    assert named in cells["prediction_reason"]
    assert cells["would_prune"] is None
    assert not any(cell for column, cell in rows[0].items() if column.startswith("predicted"))


def test_an_old_table_cannot_vouch_for_what_was_passed_on_unread(tmp_path):
    row = result_row(measured("megatron", {}, arch="llama3-8b"))
    old = {key: value for key, value in row.items() if key not in NEWER_KEYS} | {"my_metric": 3.5}
    write_table(tmp_path / "plain.csv", [old | {"overrides": "engine=megatron"}])
    write_table(tmp_path / "flags.csv", [old | {"overrides": "engine=megatron engine.extra_args='--a-flag 1'"}])
    assert not skipped(tmp_path / "plain.csv")
    assert "engine.extra_args" in skipped(tmp_path / "flags.csv")


def test_a_result_is_observed_with_its_own_spec(tmp_path):
    write_result(tmp_path, result := measured("megatron", {}, arch="llama3-8b"))
    (observation,) = gather([tmp_path]).observations
    assert observation.run.spec.model_dump(mode="json") == result.spec
