"""A result made of a log from elsewhere. It holds what the log and the user state, and assumes nothing."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, cast

from runner.core.errors import BadInput
from runner.core.flops import step_flops
from runner.core.knobs import with_keys
from runner.core.parameters import describe
from runner.core.result import Measurement, Result, Status
from runner.core.secrets import scrub
from runner.core.spec import RunSpec
from runner.engines.collect import with_throughput
from runner.engines.logs.megatron import MegatronLog
from runner.engines.logs.megatron_steps import cut_short, measure_log, unreadable
from runner.engines.megatron.described import ENGINE, agreed, described, given_keys, typed_options
from runner.engines.megatron.logged_spec import (
    logged_arguments,
    logged_routing,
)
from runner.engines.megatron.options import MegatronOptions
from runner.engines.worker_protocol import RunFailed

_FOR_CALIBRATION = ("arch", "hardware", "gpus", "seq_len", "global_batch")
FOR_PREDICTION = (*_FOR_CALIBRATION, "micro_batch", "precision", "zero", "recompute")
_RATES_NEED = {"tokens_per_s": {"seq_len"}, "tokens_per_s_per_gpu": {"seq_len", "gpus"}}


def import_log(path: Path, log: MegatronLog, values: Mapping[str, Any], typed: Collection[str]) -> Result:
    """`values` is a composed config, null where nothing was given; `typed` has the keys of the command line."""
    given = given_keys(values)
    if not (log.iterations or log.unread or log.error or "num_layers" in log.listing.arguments):
        raise BadInput(
            f"{path} has no line with `iteration N/M | ... elapsed time per iteration`, and no error. Give a log in "
            "UTF-8 with the output of Megatron's last rank, which prints those lines. For a launch script, use "
            "`explain`, which takes one that is named .sh or starts with #!."
        )
    warmup = given.get("warmup", _warmup(log))
    log = cut_short(log, warmup, given.get("iters"))
    if not log.error and (fault := unreadable(log)):
        raise BadInput(f"{path}: {fault}")
    options = MegatronOptions.parse(with_keys({"name": ENGINE}, typed_options(values, typed)), "engine.")
    args = logged_arguments(log, options.extra_args)
    spec, stated, unmodelled = described(log, args, {**values, "warmup": warmup}, typed, agreed)
    untrue = set(unmodelled.values())
    known_model = "arch" in stated and not unmodelled
    status, reason = "ok", None
    try:
        measured = _with_rates(measure_log(log, warmup), spec, stated, known_model)
    except RunFailed as failure:
        status, reason, measured = failure.status, scrub(f"{failure}\nLog: {path}"), Measurement()
    if measured.metrics and not warmup:
        cold = "No line was left out as warm-up, so the time may hold the start's one-off costs."
        measured.method["note"] = f"{measured.method.get('note', '')} {cold}".lstrip()
    logged = {
        "logged_step_time_s": [line.seconds for line in log.iterations],
        "logged_tflops_per_gpu": [line.tflops for line in log.iterations if line.tflops],
    }
    measured.samples.update({name: series for name, series in logged.items() if series})
    measured.method.update({"earlier_starts": log.earlier_starts} if log.earlier_starts else {})
    measured.method.update({"routing": routing} if (routing := logged_routing(args)) else {})
    measured.method.update({"unmodelled": list(unmodelled)} if unmodelled else {})
    unstated = [key for key in _FOR_CALIBRATION if key not in stated and key not in untrue]
    measured.method.update({"unstated": unstated} if unstated else {})
    measured.environment["imported_from"] = str(path.absolute())
    measured.model.update(describe(spec.arch) if known_model else {})
    predicted = _predicted(spec) if known_model and stated.keys() >= set(FOR_PREDICTION) else {}
    result = Result(
        status=cast(Status, status),
        reason=reason,
        spec=spec.model_dump(mode="json", include=set(stated)),
        predicted=predicted,
        **dict(measured),
    )
    result.prediction_error.update(result.errors_of_prediction())
    return result


def _warmup(log: MegatronLog) -> int:
    """The first line holds the start's compilation and allocation. A log of one line has nothing better."""
    size = log.iterations[-1].global_batch if log.iterations else None
    return int(sum(not line.skipped and line.global_batch == size for line in log.iterations) > 1)


def _with_rates(measured: Measurement, spec: RunSpec, stated: Collection[str], known_model: bool) -> Measurement:
    flops = step_flops(spec) if known_model and set(stated) >= {"gpus", "seq_len"} else None
    measured = with_throughput(measured, spec.model_copy(update={"seq_len": spec.seq_len or 1}), flops)
    for name, needs in _RATES_NEED.items():
        if not needs <= set(stated):
            measured.metrics.pop(name, None)
            measured.intervals.pop(name, None)
    peaks: Mapping[Any, float] = spec.hardware.peak_tflops if spec.hardware and "precision" in stated else {}
    if "tflops_per_gpu" in measured.metrics and spec.precision in peaks:
        measured.metrics["mfu"] = measured.metrics["tflops_per_gpu"] / peaks[spec.precision]
    return measured


def _predicted(spec: RunSpec) -> dict[str, Any]:
    from runner.estimate.predict import predict  # late: most imports need no numpy

    return {} if spec.arch.experts and MegatronOptions.of(spec).balanced_routing is False else predict(spec)
