"""Which of a Megatron log's iterations are timed, and how the run ended."""

import math
from dataclasses import replace

from runner.core.result import Measurement
from runner.core.secrets import scrub
from runner.engines.collect import with_rank_totals
from runner.engines.logs.megatron import MegatronLog
from runner.engines.logs.steps import measure_steps, through_timed
from runner.engines.worker_protocol import RunFailed

MOST_UNREAD_SHARE = 0.1


def cut_short(log: MegatronLog, warmup: int, iters: int | None) -> MegatronLog:
    """The log as it stood after so many timed lines."""
    count = len(through_timed(log.iterations, warmup, iters))
    timed = sum(not iteration.skipped for iteration in log.iterations) - warmup
    if iters is None or timed < iters:
        return log
    unread = [line for line in log.unread if line.after < count]
    return replace(log, iterations=log.iterations[:count], unread=unread, error=None)


def unreadable(log: MegatronLog) -> str | None:
    """Why the lines that were read cannot stand for the run. Other output may break a few of them."""
    if len(log.unread) <= (max(1, MOST_UNREAD_SHARE * len(log.iterations)) if log.iterations else 0):
        return None
    return f"{_unread_note(log)} A step's line needs `elapsed time per iteration (ms): 1234.5 |`, or NeMo's time."


def _unread_note(log: MegatronLog) -> str:
    lines = len(log.unread) + len(log.iterations)
    return scrub(
        f"No time can be read in {len(log.unread)} of {lines} steps' lines, the first being `{log.unread[0].text}`."
    )


def measure_log(log: MegatronLog, warmup: int) -> Measurement:
    """Raises RunFailed for a run that failed."""
    _judge(log, warmup)
    if fault := unreadable(log):
        raise RunFailed("crashed", fault)
    # While a batch size ramps up, steps do less work. The first at the full size are warm-up.
    size = next((it.global_batch for it in reversed(log.iterations) if it.global_batch), None)
    measured = measure_steps([it for it in log.iterations if it.global_batch in (size, None)], warmup)
    if log.unread:
        measured.method.update(unread_lines=len(log.unread), note=_unread_note(log))
    if timers := log.timers.usual(len(log.iterations) - warmup):
        measured.method["timers"] = timers
    ranks = [{"rank": rank, **peaks} for rank, peaks in sorted(log.memory.items())]
    return with_rank_totals(measured.model_copy(update={"ranks": ranks}), ())


def _judge(log: MegatronLog, warmup: int) -> None:
    if log.error and log.error[0] in ("oom", "diverged"):
        raise RunFailed(log.error[0], f"The log ends with {log.error[1]}")
    with_loss = [iteration for iteration in log.iterations if iteration.loss is not None]
    if with_loss and not math.isfinite(with_loss[-1].loss or 0):
        raise RunFailed("diverged", f"At iteration {with_loss[-1].number} the loss is not a number, or is left out.")
    scales = [iteration.loss_scale for iteration in log.iterations if iteration.loss_scale]
    if scales and scales[-1] <= 1 < max(scales):
        raise RunFailed("diverged", f"The loss scale fell from {max(scales):g} to {scales[-1]:g}: steps overflow.")
    if log.error:
        timed = sum(not it.skipped for it in log.iterations) - warmup
        advice = f" To take the steps before it, give iters={timed}." * (timed > 0)
        raise RunFailed(log.error[0], f"The log ends with {log.error[1].rstrip('.')}.{advice}")
