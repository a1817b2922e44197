"""Reads what a user's command printed on its ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from runner.core.result import Measurement
from runner.core.spec import RunSpec
from runner.engines.command.options import DEFAULT_ITERS, ScriptOptions
from runner.engines.command.ranks import Length, steps_of_ranks
from runner.engines.logs.custom import json_records, pattern_records
from runner.engines.logs.megatron import read_megatron_log
from runner.engines.logs.megatron_steps import cut_short, measure_log
from runner.engines.logs.steps import Step, last_values, measure_steps, refuse_diverged, through_timed
from runner.engines.worker_protocol import RunFailed
from runner.engines.worker_timing import FEWEST_WHEN_SLOW


def read_output(spec: RunSpec, logs: Mapping[int, Path], *, lost: bool = False) -> Measurement:
    """By the patterns where there are any; else as lines of JSON or, failing those, as Megatron's log.

    `lost` says that some of the output could not be written.
    """
    options, length = ScriptOptions.of(spec), _length(spec)
    shared = options.per == "node" and spec.gpus > 1
    records = [
        list(pattern_records(log, options.patterns, shared=shared))
        if options.patterns
        else list(json_records(log, options.json_keys))
        for log in logs.values()
    ]
    timed = [log_records for log_records in records if any(record.timed for record in log_records)]
    if lost:
        seen = sum(record.timed for record in (timed or [[]])[0])
        seen = seen or max((len(read_megatron_log(log).iterations) for log in logs.values()), default=0)
        raise RunFailed(
            "crashed",
            f"Some of the output could not be written, as when a disk is full: {seen} steps were seen, and "
            f"{_expected(length)} were expected. Make room, and run it again.",
        )
    # A launcher such as mpirun brings every node's lines to the first.
    each = spec.gpus // (len(logs) if len(timed) > 1 else 1) if shared else 1
    if ranks := [steps for log_records in timed for steps in steps_of_ranks(log_records, each, length)]:
        for log_records in (log_records for log_records in records if all(log_records is not other for other in timed)):
            refuse_diverged({name: v for record in log_records for name, v in record.values.items() if v is not None})
        form, measured = "patterns" if options.patterns else "json", _of_ranks(ranks, length)
    elif options.patterns:
        raise RunFailed("crashed", "No line of the output matches the pattern for the time. Check engine.patterns.")
    else:
        form, measured = "megatron", _of_megatron(list(logs.values()), length)
    measured.method.update(read_as=form, timed_by="the script")
    return measured


def _length(spec: RunSpec) -> Length:
    placeholders = ScriptOptions.of(spec).placeholders
    if spec.iters is None or not placeholders & {"steps", "iters"}:
        return Length(spec.warmup, spec.iters)
    # Told {iters} alone, a script may count its warm-up among them.
    return Length(spec.warmup, spec.iters, (*[spec.iters] * ("steps" not in placeholders), spec.warmup + spec.iters))


def _expected(length: Length) -> int:
    return length.warmup + (length.iters or DEFAULT_ITERS)


def _refuse_short(seen: int, length: Length) -> None:
    """With no `iters` the script chooses its length, but one that ends just after its warm-up was cut short."""
    warmup, iters = length.warmup, length.iters
    fewest = warmup + (iters or max(min(warmup, FEWEST_WHEN_SLOW), 1))
    if seen < fewest and seen not in length.expected_steps:
        enough = "" if iters else f" With no iters given, {fewest} would do."
        advice = f"give iters={seen - warmup}" if seen > warmup else f"lower the warm-up. Try warmup={max(seen - 1, 0)}"
        raise RunFailed(
            "crashed",
            f"The script ended after {seen} step{'s' * (seen != 1)}, and {_expected(length)} were expected: "
            f"warmup={warmup}, then {iters or DEFAULT_ITERS} timed.{enough} If it is meant to end there, {advice}.",
        )


def _of_ranks(printed: Sequence[Sequence[Step]], length: Length) -> Measurement:
    """A step takes as long as the slowest rank that printed it. Under a pipeline only the last stage knows the loss."""
    for rank_steps in printed:
        counted = [step for step in through_timed(rank_steps, length.warmup, length.iters) if not step.skipped]
        refuse_diverged(last_values(counted))
        for step in counted[length.warmup :]:  # fp16 recovers from a gradient that overflows, and not from this
            refuse_diverged({name: value for name, value in step.values.items() if name != "grad_norm"})
    counts = sorted(set(map(len, printed)))
    _refuse_short(counts[0], length)
    if len(counts) > 1:
        raise RunFailed("crashed", f"The ranks disagree on the count of steps: {counts}. Print each once.")
    steps = []
    for same in zip(*printed, strict=True):
        values: dict[str, float] = {}
        for name, value in (item for step in same for item in step.values.items()):
            values[name] = max(value, values.get(name, value)) if name.endswith("_gib") else value
        steps.append(Step(max(step.seconds for step in same), values, any(step.skipped for step in same)))
    measured = measure_steps(through_timed(steps, length.warmup, length.iters), length.warmup)
    # A script prints its peak at any time, often only at the end.
    peaks = [step.values["peak_memory_gib"] for step in steps if 0 < step.values.get("peak_memory_gib", 0) < 1e9]
    if not peaks:
        return measured
    return measured.model_copy(
        update={"metrics": measured.metrics | {"peak_memory_gib": max(peaks)}, "memory_kind": "allocated"}
    )


def _of_megatron(paths: Sequence[Path], length: Length) -> Measurement:
    logs = [read_megatron_log(path) for path in paths]
    if not any(log.iterations for log in logs):
        raise RunFailed(
            "crashed",
            'The command printed no step. Print a line like {"step_time_s": 0.4} for each, or give engine.patterns.',
        )
    memory = {rank: peaks for log in logs for rank, peaks in log.memory.items()}
    # It exited with 0, so whatever error it printed did not end it.
    whole = replace(max(logs, key=lambda log: len(log.iterations)), memory=memory, error=None)
    measured = measure_log(cut_short(whole, length.warmup, length.iters), length.warmup)
    numbers = [iteration.number for iteration in whole.iterations]
    interval = numbers[-1] - numbers[-2] if length.expected_steps and len(numbers) > 1 else 1
    # Told its steps, Megatron prints a line for each --log-interval of them, and none for the rest.
    _refuse_short((len(numbers) + 1) * max(interval, 1) - 1, length)
    return measured
