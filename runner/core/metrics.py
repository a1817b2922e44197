"""The figures of a run. Each is declared once, for every table, chart, comparison and fit."""

from dataclasses import dataclass
from typing import Literal

from runner.core.workloads import WORKLOADS, Trait

Unit = Literal["s", "ms", "gib", "j", "per_s", "share", "count", "exact"]
"""A `share` is shown as a percentage, a `count` with three digits, and an `exact` figure, such as a loss, with six."""
COMMUNICATION_PARTS = ("tp", "sp", "cp", "ep", "pp", "dp")
"""Those of a step's breakdown that make up `communication_s`."""
RANK_PARTS = ("compute", "host", "optimizer")
"""Those that make up `rank_compute_s`."""


@dataclass(frozen=True)
class Metric:
    name: str
    """Its key in a result's `metrics` and `predicted`, and its column in a table."""
    label: str
    unit: Unit
    higher_is_better: bool | None = False
    """None where neither is, or it is not known."""
    predicted: bool = False
    """Whether the estimator gives it."""
    fitted: bool = False
    """Whether a calibration is fitted to it."""
    needs: Trait | None = None
    """No workload that lacks this has it."""
    shown: Literal["column", "row", "file"] = "row"
    """As a `column` of the tables of many runs, too; as a `row` of one run's table; or only in the `file`."""
    tail_of: str | None = None
    """The metric whose 99th percentile it is."""

    def serves(self, workload: str) -> bool:
        return self.needs is None or WORKLOADS[workload].has(self.needs)


METRICS = {
    metric.name: metric
    for metric in (
        Metric("step_time_s", "step time", "s", predicted=True, fitted=True, needs="passes", shown="column"),
        Metric("profiled_step_s", "profiled step", "s", needs="passes"),
        Metric("communication_s", "exposed communication", "s", needs="passes"),
        Metric("data_wait_s", "waiting for data", "s", needs="passes"),
        Metric("rank_compute_s", "one rank's compute", "s", needs="passes"),
        Metric("latency_s", "latency", "s", predicted=True, fitted=True, needs="latency", shown="column"),
        Metric("ttft_s", "TTFT", "s", predicted=True, fitted=True, needs="latency", shown="column"),
        Metric("ttft_p99_s", "TTFT p99", "s", predicted=True, needs="load", tail_of="ttft_s"),
        Metric("ttft_percentile_s", "TTFT at the percentile", "s", predicted=True, needs="load"),
        Metric("ttft_mean_s", "mean TTFT", "s", predicted=True, fitted=True, needs="load", shown="file"),
        Metric("tpot_s", "TPOT", "s", predicted=True, fitted=True, needs="latency", shown="column"),
        Metric("tpot_p99_s", "TPOT p99", "s", predicted=True, needs="load", tail_of="tpot_s"),
        Metric("tpot_percentile_s", "TPOT at the percentile", "s", predicted=True, needs="load"),
        Metric("tpot_mean_s", "mean TPOT", "s", predicted=True, fitted=True, needs="load", shown="file"),
        Metric("tokens_per_s", "tokens/s", "per_s", True, predicted=True),
        Metric("tokens_per_s_per_gpu", "tokens/s a GPU", "per_s", True, shown="file"),
        Metric("samples_per_s", "samples/s", "per_s", True, needs="passes", shown="file"),
        Metric("prefill_tokens_per_s", "prefill tokens/s", "per_s", True, needs="batch"),
        Metric("decode_tokens_per_s", "decode tokens/s", "per_s", True, needs="batch"),
        Metric("requests_per_s", "requests/s", "per_s", True, predicted=True, needs="load"),
        Metric("within_limits_share", "within limits", "share", True, predicted=True, needs="latency", shown="column"),
        Metric("goodput_per_s", "requests/s within limits", "per_s", True, predicted=True, needs="load"),
        Metric("highest_rate_per_s", "highest rate", "per_s", True, predicted=True, needs="load"),
        Metric("highest_concurrency", "most clients", "count", True, predicted=True, needs="load"),
        Metric("utilisation", "rate over saturation", "share", None, predicted=True, needs="load"),
        Metric("largest_batch", "largest batch", "count", True, predicted=True, needs="latency", shown="file"),
        Metric("cached_tokens", "tokens a KV cache holds", "count", True, predicted=True, needs="latency"),
        Metric("weights_gib", "weights a GPU", "gib"),
        Metric("kv_cache_gib", "KV cache a GPU", "gib", None, needs="decoding"),
        Metric("startup_s", "start-up", "s"),
        Metric("tflops_per_gpu", "TFLOP/s a GPU", "per_s", True, needs="passes"),
        Metric("megatron_tflops_per_gpu", "Megatron's TFLOP/s", "per_s", True, needs="passes"),
        Metric("mfu", "MFU", "share", True, needs="passes", shown="column"),
        Metric("epoch_hours", "hours an epoch", "count", predicted=True, needs="sequences", shown="column"),
        Metric("epoch_gpu_hours", "GPU-hours an epoch", "count", predicted=True, needs="sequences"),
        Metric("epoch_cost", "cost of an epoch", "count", predicted=True, needs="sequences", shown="column"),
        Metric("padding_share", "padding", "share", predicted=True, needs="sequences", shown="column"),
        Metric("imbalance_share", "waiting for longer examples", "share", predicted=True, needs="sequences"),
        Metric("cut_share", "tokens cut off", "share", predicted=True, needs="sequences"),
        Metric("idle_gpu_s", "idle GPU time", "s", predicted=True, needs="graph", shown="file"),
        Metric("idle_share", "idle", "share", predicted=True, needs="graph", shown="file"),
        Metric("peak_memory_gib", "peak memory", "gib", predicted=True, fitted=True, shown="column"),
        Metric("peak_reserved_gib", "peak reserved memory", "gib", shown="file"),
        Metric("reserved_memory_gib", "reserved memory", "gib", predicted=True, shown="file"),
        Metric("device_memory_gib", "device memory", "gib", predicted=True, shown="file"),
        Metric("host_memory_gib", "host memory a node", "gib", predicted=True, shown="file"),
        Metric("profiled_share", "profiled", "share", None, predicted=True, shown="file"),
        Metric("energy_j_per_step", "joules a step", "j", needs="passes"),
        Metric("loss", "loss", "exact"),
        Metric("first_loss", "first loss", "exact", None, shown="file"),
        Metric("grad_norm", "gradient norm", "exact", None, needs="backward"),
        Metric("first_grad_norm", "first gradient norm", "exact", None, needs="backward", shown="file"),
    )
}
"""In the order in which they are shown."""

_SUFFIXES: tuple[tuple[tuple[str, ...], Unit, bool | None], ...] = (
    (("_per_s", "_per_s_per_gpu", "_tflops", "_tflops_per_gpu"), "per_s", True),
    (("_s", "_s_per_step"), "s", False),
    (("_ms",), "ms", False),
    (("_gib",), "gib", False),
    (("_j", "_j_per_step"), "j", False),
    (("_mfu",), "share", True),
    (("_share",), "share", None),
    (("_loss",), "exact", False),
    (("_grad_norm",), "exact", None),
)
"""The first that matches gives the unit and the direction."""


def metric_of(name: str) -> Metric:
    """Its declaration. Of a metric that a script or a plugin made up, only what its suffix says is known."""
    if name in METRICS:
        return METRICS[name]
    matches = (Metric(name, name, unit, higher) for ends, unit, higher in _SUFFIXES if f"_{name}".endswith(ends))
    return next(matches, Metric(name, name, "count", None))


def fitted_metrics(workload: str) -> tuple[str, ...]:
    """Never a server's memory, which it takes in advance whatever the work needs."""
    serves_requests = WORKLOADS[workload].has("latency")
    return tuple(
        name
        for name, metric in METRICS.items()
        if metric.fitted and metric.serves(workload) and not (serves_requests and metric.unit == "gib")
    )
