"""One node of a vLLM run: it loads the engine once, and measures each case on it."""

import gc
import os
import time

from runner.engines.vllm.worker_faults import VllmError, cause_of, fail_to_start
from runner.engines.worker_protocol import ADDRESS_VARIABLE, RunFailed, Worker, log_path, run_worker


def main(worker: Worker) -> None:
    started_s = time.perf_counter()
    # Left alone, vLLM listens on whichever address leads to the internet.
    os.environ.setdefault("VLLM_HOST_IP", os.environ[ADDRESS_VARIABLE])
    # Imported here, so that a broken installation is recorded like any other failure.
    # The collector would spend seconds on the libraries' objects, none of which is garbage.
    worker.phase("loading vLLM")
    gc.disable()
    from runner.engines.vllm.worker_batch import measure_batch
    from runner.engines.vllm.worker_engine import LoadedEngine
    from runner.engines.vllm.worker_serve import measure_load
    from runner.engines.vllm.worker_start import follow, start

    gc.freeze()
    gc.enable()

    cases = worker.cases()
    worker.phase("starting the engine")
    if worker.rank > 0:
        follow(worker)
        return
    try:
        engine = LoadedEngine(*start(worker, cases))
    except (RuntimeError, ValueError) as error:
        fail_to_start(cause_of(error, _logged(worker, 0)), error)
    startup_s = time.perf_counter() - started_s
    for case in cases:
        logged_bytes = _log_size(worker)
        with case.case():
            case.report(metrics={"startup_s": startup_s}, method={"cases_on_this_engine": len(cases)})
            engine.admit(case)
            try:
                (measure_load if case.spec["workload"] == "serve" else measure_batch)(case, engine)
            except RunFailed:
                raise
            except Exception as error:
                raise VllmError(cause_of(error, _logged(worker, logged_bytes))) from error


def _log_size(worker: Worker) -> int:
    log = log_path(worker.folder, worker.rank)
    return log.stat().st_size if log.exists() else 0


def _logged(worker: Worker, since_bytes: int) -> str:
    logged = log_path(worker.folder, worker.rank).read_bytes()[since_bytes:] if _log_size(worker) else b""
    return logged.decode(errors="replace")


if __name__ == "__main__":
    run_worker(main)
