"""Runs that measured something other than what the estimator describes are left out of a calibration."""

import pytest
from estimate_specs import spec_of

from runner.calibration.observations import gather
from runner.core.result import Result
from runner.core.store import write_result
from runner.estimate.predict import predict
from runner.tables.columns import result_row
from runner.tables.csv_files import write_table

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
