"""Turns the ranks' events into a measurement, the same way for every engine."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from runner.core.examples import Epoch
from runner.core.flops import CONVENTION, step_flops
from runner.core.result import Measurement
from runner.core.spec import RunSpec
from runner.core.statistics import median_interval, summary
from runner.engines.kineto.breakdown import with_breakdown
from runner.engines.ragged_steps import for_the_mean_step
from runner.engines.worker_protocol import RunFailed, read_events

Events = Mapping[int, Sequence[Mapping[str, Any]]]
SHORTEST_ENERGY_WINDOW_S = 2.0  # NVML's counter moves about ten times a second
_FROM_FLOPS = ("tflops_per_gpu", "mfu", "flop_convention")


def reported(events: Events) -> Measurement:
    """What the workers reported besides their steps. Where ranks differ about the run, the lowest counts."""
    sections: dict[str, dict[str, Any]] = {"metrics": {}, "method": {}, "model": {}, "environment": {}}
    ranks: dict[int, dict[str, Any]] = {rank: {"rank": rank} for rank in events}
    for rank in sorted(events, reverse=True):
        for report in (event for event in events[rank] if event["event"] == "report"):
            ranks[rank] |= report.get("rank", {})
            for name, section in sections.items():
                section |= report.get(name, {})
    if hosts := list(dict.fromkeys(rank["host"] for rank in ranks.values() if "host" in rank)):
        sections["environment"]["hosts"] = hosts
    sections["method"] |= machine_of(events)
    return Measurement(ranks=list(ranks.values()), **sections)


def machine_of(events: Events) -> dict[str, Any]:
    """The `machine` of a result's method, if the ranks left evidence. A step waits for its slowest rank."""
    if not (seen := [event for written in events.values() for event in written if event["event"] == "machine"]):
        return {}
    machine = {name: value for name, value in seen[0].items() if name not in ("event", "at")}
    for name in (name for name, value in machine.items() if isinstance(value, list)):
        machine[name] = [max(at_once) for at_once in zip(*(event[name] for event in seen), strict=False)]
    return {"machine": machine}


def with_times(measured: Measurement, series: Mapping[str, Sequence[float]]) -> Measurement:
    """Adds named series of times: each one's samples, statistics, interval, and median as its metric."""
    statistics = {name: summary(samples) for name, samples in series.items()}
    intervals = {name: interval for name, samples in series.items() if (interval := median_interval(samples))}
    return measured.model_copy(
        update={
            "metrics": {name: figures["median"] for name, figures in statistics.items()} | measured.metrics,
            "intervals": measured.intervals | intervals,
            "statistics": measured.statistics | statistics,
            "samples": measured.samples | {name: list(samples) for name, samples in series.items()},
        }
    )


def with_throughput(measured: Measurement, spec: RunSpec, flops: float | None) -> Measurement:
    """Adds the rates that follow from the step time."""
    if spec.global_batch is None or spec.seq_len is None:
        return measured
    samples, tokens = 1.0 * spec.global_batch, 1.0 * spec.global_batch * spec.seq_len
    if spec.examples and (epoch := Epoch.of(spec)):
        measured, steps = for_the_mean_step(measured, spec), epoch.sequences / spec.global_batch
        samples, tokens = spec.examples.rows / steps, epoch.tokens / steps
    work = {"tokens_per_s": tokens, "tokens_per_s_per_gpu": tokens / spec.gpus, "samples_per_s": samples}
    if flops:
        work["tflops_per_gpu"] = flops / spec.gpus / 1e12
        if peak := _peak_tflops(spec, measured):
            work["mfu"] = work["tflops_per_gpu"] / peak
    rates = {name: amount / measured.metrics["step_time_s"] for name, amount in work.items()}
    intervals = dict(measured.intervals)
    if "step_time_s" in intervals:
        fast_s, slow_s = intervals["step_time_s"]
        intervals |= {name: (amount / slow_s, amount / fast_s) for name, amount in work.items()}
    method = measured.method | ({"flop_convention": CONVENTION} if flops else {})
    return measured.model_copy(update={"metrics": measured.metrics | rates, "intervals": intervals, "method": method})


def with_unmodelled(measured: Measurement, settings: Sequence[str], *, own_flops: bool = False) -> Measurement:
    """Names the settings that the spec does not describe. With any, the FLOPs that follow from it are not the job's."""
    if not settings:
        return measured
    untrue = () if own_flops else _FROM_FLOPS
    kept = {
        section: {name: value for name, value in getattr(measured, section).items() if name not in untrue}
        for section in ("metrics", "intervals", "method")
    }
    return measured.model_copy(update=kept | {"method": kept["method"] | {"unmodelled": list(settings)}})


def ran_on_its_hardware(spec: RunSpec, measured: Measurement) -> bool:
    """Whether the device that the workers saw is the one that the spec describes."""
    if spec.hardware is None or spec.device != "cuda":
        return False
    return spec.hardware.describes(
        measured.environment.get("device_name", ""), measured.environment.get("device_memory_gib")
    )


def _peak_tflops(spec: RunSpec, measured: Measurement) -> float | None:
    if spec.hardware is None or not ran_on_its_hardware(spec, measured):
        return None
    return next((peak for precision, peak in spec.hardware.peak_tflops.items() if precision == spec.precision), None)


def with_rank_totals(measured: Measurement, steps: Sequence[float]) -> Measurement:
    """Adds the worst rank's memory, and the energy of all ranks."""
    metrics, ranks = dict(measured.metrics), measured.ranks
    for name in ("peak_memory_gib", "peak_reserved_gib"):
        if peaks := [rank[name] for rank in ranks if name in rank]:
            metrics[name] = max(peaks)
    if ranks and all("energy_j" in rank for rank in ranks) and sum(steps) >= SHORTEST_ENERGY_WINDOW_S:
        metrics["energy_j_per_step"] = sum(rank["energy_j"] for rank in ranks) / len(steps)
    kind = measured.memory_kind or ("allocated" if "peak_memory_gib" in metrics else None)
    return measured.model_copy(update={"metrics": metrics, "memory_kind": kind})


def collect_steps(spec: RunSpec, folder: Path, flops: float | Literal["model"] | None = "model") -> Measurement:
    """The measurement of a run whose workers used StepTimer. `flops` are those of one whole step."""
    events = read_events(folder)
    steps = {rank: [event for event in written if event["event"] == "step"] for rank, written in events.items()}
    timed = {rank: [step for step in taken if step["kind"] == "timed"] for rank, taken in steps.items()}
    counts = {len(taken) for taken in timed.values()}
    if counts <= {0}:
        raise RunFailed("crashed", "The run ended with no timed step.")
    if len(counts) > 1:
        raise RunFailed("crashed", f"The ranks disagree on the count of timed steps: {sorted(counts)}.")
    if spec.iters and min(counts) < spec.iters:
        raise RunFailed("crashed", f"The run ended after {min(counts)} timed steps, and {spec.iters} were expected.")

    rank_times = {rank: [step["seconds"] for step in taken] for rank, taken in timed.items()}
    times = [max(step) for step in zip(*rank_times.values(), strict=True)]
    measured = reported(events)
    for rank in measured.ranks:
        rank["step_time_s"] = summary(rank_times[rank["rank"]])["median"]
    # Under a pipeline only the last stage knows the loss.
    loss_rank = next((rank for rank in reversed(timed) if timed[rank][-1]["values"]), min(timed))
    first = next(step["values"] for step in steps[loss_rank] if step["kind"] != "skipped")
    last = timed[loss_rank][-1]["values"]
    kinds = [step["kind"] for step in steps[loss_rank]]
    measured.metrics.update(last | {f"first_{name}": value for name, value in first.items()})
    measured.samples.update(
        {name: [step["values"][name] for step in timed[loss_rank] if name in step["values"]] for name in last}
    )
    measured.method.update({f"{kind}_steps": kinds.count(kind) for kind in ("warmup", "timed", "skipped")})
    measured = with_rank_totals(with_times(measured, {"step_time_s": times}), times)
    if profiled := {rank: event for rank in events for event in events[rank] if event["event"] == "profiled"}:
        measured = with_breakdown(measured, profiled, spec.pp)
    return with_throughput(measured, spec, step_flops(spec) if flops == "model" else flops)
