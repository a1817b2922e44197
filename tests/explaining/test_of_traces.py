import gzip
import json
import math

import pytest
from commands import SHARED

from runner import api

# What HolisticTraceAnalysis 0.5.0 gives for its own test files: span, idle and compute in microseconds, and overlap.
REFERENCE = {
    "nccl_data": (435_586, 338_781, 75_169, 0.1431),
    "sampled_rank-0": (600_058, 321_378, 106_252, 0.1181),
    "sampled_rank-1": (600_674, 328_671, 135_548, 0.2005),
}


@pytest.mark.skipif(not (SHARED / "traces").is_dir(), reason="the GPU traces are not here")
@pytest.mark.parametrize("name", REFERENCE)
def test_real_gpu_traces_agree_with_holistic_trace_analysis(name, tmp_path):
    """It cuts each event down to whole microseconds, which loses 2% of short kernels' time. So this does too."""
    trace = json.loads(gzip.decompress((SHARED / "traces" / f"{name}.json.gz").read_bytes()))
    for one in (one for one in trace["traceEvents"] if one.get("ph") == "X"):
        start, end = math.ceil(one["ts"]), math.floor(one["ts"] + one["dur"])
        one |= {"ts": start, "dur": max(end - start, 0)}
    (tmp_path / "trace.json").write_text(json.dumps(trace))
    measured = api.explain(tmp_path / "trace.json", out=tmp_path)["measured"]
    (span_us, idle_us, compute_us, overlap), use = REFERENCE[name], measured["gpu_use"]
    steps = round(span_us / 1e6 / measured["step_time_s"])
    ours = [steps * 1e6 * seconds for seconds in (measured["step_time_s"], use["idle_s"], use["compute_s"])]
    assert [*ours, use["overlap_share"]] == pytest.approx([span_us, idle_us, compute_us, overlap], rel=0.005)


def event(kind, name, start, end, **args):
    return {
        "ph": "X",
        "cat": kind,
        "name": name,
        "ts": start * 1000,
        "dur": (end - start) * 1000,
        "tid": 1,
        "args": args,
    }


def test_each_moment_of_a_gpu_belongs_to_one_part(explain):
    tensor_parallel = {"Process Group Description": "TENSOR_MODEL_PARALLEL_GROUP"}
    events = [
        event("user_annotation", "meshrunner::step", 0, 100),
        event("user_annotation", "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", 0, 10),
        event("kernel", "gemm", 10, 40),
        event("kernel", "ncclDevKernel_AllReduce", 30, 50, **tensor_parallel),
        event("cuda_runtime", "cudaLaunchKernel", 54, 55, correlation=1),
        event("user_annotation", "meshrunner::dp", 53, 56),
        event("kernel", "ncclDevKernel_ReduceScatter", 60, 80, correlation=1),
        event("user_annotation", "meshrunner::optimizer", 57, 59),
        event("cuda_runtime", "cudaLaunchKernel", 58, 59, correlation=2),
        event("kernel", "adam", 80, 100, correlation=2),
    ]
    measured = explain(json.dumps({"traceEvents": events}), name="trace.json")["measured"]
    parts_ms = {"data": 10, "compute": 30, "tp": 10, "host": 5, "idle": 3, "dp": 20, "optimizer": 22}
    assert measured["breakdown_s"] == pytest.approx({part: ms / 1000 for part, ms in parts_ms.items()})
    assert measured["gpu_use"] == pytest.approx({"compute_s": 0.05, "idle_s": 0.02, "overlap_share": 0.25})


@pytest.mark.parametrize("events", [[], [{"ph": "X"}], 7])
def test_what_is_no_trace_is_refused(explain, events):
    assert "trace of torch.profiler's" in " ".join(explain(json.dumps({"traceEvents": events}), name="t.json").split())
