"""One rank of an AutoSP run."""

import gc
import itertools
from datetime import timedelta
from typing import Any

from runner.engines.autosp.worker_job import AutoSpJob, StockJob, packages_for, ranks_that_differ
from runner.engines.kineto.timeline import OPTIMIZER
from runner.engines.worker_protocol import PEER_PATIENCE_S, Worker, run_worker
from runner.engines.worker_timing import time_steps


def main(worker: Worker) -> None:
    # Imported here, so that a broken installation is recorded like any other failure.
    # The collector would spend a second on the libraries' objects, none of which is garbage.
    worker.phase("loading torch, transformers and DeepSpeed")
    gc.disable()
    from runner.engines.autosp.worker_attention import causal_kernel
    from runner.engines.autosp.worker_ranks import take_place
    from runner.engines.autosp.worker_step import TrainingStep
    from runner.engines.autosp.worker_stock import StockStep
    from runner.engines.worker_device import TorchClock, join_ranks, report_peak_memory

    gc.freeze()
    gc.enable()

    device = join_ranks(worker, packages_for(worker.job.get("peft", "none"), worker.job.get("optimizer")))
    timeout = timedelta(seconds=worker.spec["time_limit_s"] + PEER_PATIENCE_S)
    place = take_place(device, worker.spec["sp"], timeout)
    worker.phase("building the model")
    if worker.spec["engine"]["strategy"] == "stock":
        stock_step = StockStep(StockJob(**worker.job), place)
        time_steps(worker, TorchClock(device), stock_step)
        _profile(worker, place, stock_step)
        report_peak_memory(worker, device, stock_step)
        return
    step = TrainingStep(AutoSpJob(**worker.job), place, timeout)
    kernel = causal_kernel(device, worker.spec["precision"], worker.spec["seq_len"], worker.spec["arch"]["head_dim"])
    worker.report(method={"attention": "sdpa", "attention_kernel": kernel, "deepspeed": step.config})
    upcoming = itertools.count(1 - worker.spec["warmup"])

    def values() -> dict[str, float] | None:
        """Off the clock, so it also readies the next step. Warm-up runs the first, and a skipped one runs again."""
        if (found := step.values()) is not None:
            step.load(max(next(upcoming), 0))
        return found

    time_steps(worker, TorchClock(device), step, values)
    _profile(worker, place, step)
    step.load(None)
    report_peak_memory(worker, device, step)


def _profile(worker: Worker, place: Any, step: Any) -> None:
    if worker.spec["engine"].get("profile"):
        from runner.engines.kineto.worker_step import marked, profile_step

        if engine := getattr(step, "engine", None):
            engine.step = marked(OPTIMIZER, engine.step)
        profile_step(worker, place.device, step, place.name_of, ranks_that_differ(worker.spec))


if __name__ == "__main__":
    run_worker(main)
