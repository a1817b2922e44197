"""Made-up results for the report's tests, since CI has no GPU to measure on."""

from runner.core.hardware import load_preset
from runner.core.model import Model
from runner.core.record import PluginConfig
from runner.core.result import Result
from runner.core.spec import RunSpec
from runner.core.store import write_result
from runner.estimate.predict import predict

SEQUENCES = {"seq_len": 1000, "global_batch": 8, "micro_batch": 1}
REQUESTS = {"batch": 1, "input_len": 64, "output_len": 100}


def result(time_s=None, *, spread=0.01, status="ok", metrics=(), repeat=0, device="cuda", arch="toy", **keys):
    """With 8,000 tokens in a training step. `keys` are both typed and in the spec."""
    workload, gpus = keys.get("workload", "train"), keys.get("tp", 1) * keys.get("pp", 1) * keys.get("dp", 1)
    spec = RunSpec(
        arch=Model(name=arch, layers=8, hidden=512, heads=8, vocab=1024),
        engine=PluginConfig(name="estimator" if status == "estimated" else "megatron"),
        hardware=load_preset("h100-80gb"),
        device=None if status == "estimated" else device,
        **(SEQUENCES if workload == "train" else REQUESTS) | {"gpus": gpus} | keys,
    )
    made = {
        "status": status,
        "reason": None if status in ("ok", "estimated") else f"It ended as {status}.\nLog: 0.log",
        "overrides": [f"arch={arch}", *(f"{key}={value}" for key, value in keys.items())],
        "spec": spec.model_dump(mode="json"),
        "repeat": repeat,
        "predicted": {} if workload == "serve" and status == "ok" else predict(spec),
    }
    if status != "ok":
        return Result(**made)
    key, tokens = ("step_time_s", 8 * spec.seq_len) if workload == "train" else ("latency_s", spec.batch * 100)
    on_its_hardware = device == "cuda" and made["predicted"]
    return Result(
        **made,
        metrics={key: time_s, "tokens_per_s": tokens / time_s, "peak_memory_gib": 16 / gpus, **dict(metrics)},
        memory_kind="allocated",
        intervals={key: (time_s * (1 - spread), time_s * (1 + spread))} if spread else {},
        samples={key: [time_s * (1 + spread * step) for step in (-1, 0, 1)]},
        ranks=[{"rank": rank, "host": "n1", key: time_s, "peak_memory_gib": 16 / gpus} for rank in range(gpus)],
        prediction_error={key: made["predicted"][key] / time_s - 1} if on_its_hardware else {},
    )


def load(concurrency, tokens_per_s, ttft_s, within=None):
    metrics = {"tokens_per_s": tokens_per_s, "ttft_s": ttft_s, "ttft_p99_s": 2 * ttft_s}
    if within is None:
        return result(1.0, workload="serve", concurrency=concurrency, metrics=metrics)
    metrics |= {"within_limits_share": within, "goodput_per_s": within * tokens_per_s / 100}
    return result(1.0, workload="serve", concurrency=concurrency, max_ttft_s=0.5, metrics=metrics)


def stored(folder, results):
    for number, one in enumerate(results):
        write_result(folder / str(number), one)
    return folder
