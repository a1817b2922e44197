"""Measured runs out of folders and tables, and why each of the others teaches nothing."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runner.calibration.one_rank import run_of_rank
from runner.calibration.posterior import Observation
from runner.core.errors import BadInput
from runner.core.result import Result
from runner.core.software import KERNELS_OFF
from runner.core.statistics import Z_975
from runner.core.store import RESULT_FILE, read_result
from runner.core.sweep import load_results
from runner.engines.megatron.imported import FOR_CALIBRATION
from runner.engines.profile.one_rank import ENGINE as PROFILING
from runner.engines.profile.one_rank import RANK_TIME
from runner.estimate.constants import priors
from runner.tables.columns import other_device, result_row
from runner.tables.csv_files import Row
from runner.tables.routing import router_had_collapsed, routing_is_untold
from runner.tables.runs import Run, read_runs, run_of, unusable_measurements

MOST_RUNS = 5000
_HOST_MEMORY = re.compile(r"host memory|host ran out of memory|DefaultCPUAllocator|\bMemoryError")
_COLLAPSED = (
    "its routing was not balanced, and with random weights a router sends nearly all tokens to a few experts; "
    "run it again with engine.balanced_routing=true"
)
_UNMEASURED = {
    "estimated": "it is a prediction, not a measurement",
    **dict.fromkeys(("pruned", "invalid"), "it never ran"),
}


@dataclass
class Gathered:
    evidence: list[Observation] = field(default_factory=list)
    skipped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The names of the runs that were left out, by reason."""


def gather(paths: Sequence[Path]) -> Gathered:
    """Each path is a table of runs, a result, or a folder with results anywhere below it."""
    found, seen = Gathered(), dict[object, Path]()
    for path in dict.fromkeys(paths):
        for name, source in _sources(path):
            try:
                if isinstance(source, BadInput):
                    raise source
                one = of_result(source, name) if isinstance(source, Result) else Observation(_usable(source), name)
            except BadInput as error:
                found.skipped[" ".join(str(error).split()).rstrip(".")].append(name)
                continue
            # As when a sweep's folder and its table are both given.
            run = one.run
            if (
                seen.setdefault(
                    (run.spec.model_dump_json(exclude={"calibration"}), *sorted(run.measured.items())), path
                )
                != path
            ):
                found.skipped["it was given twice"].append(name)
            else:
                found.evidence.append(one)
            if len(found.evidence) > MOST_RUNS:
                raise BadInput(f"A calibration takes at most {MOST_RUNS:,} runs, and these are more. Give a sample.")
    if not all(map(_on_cpu, found.evidence)):
        for one in filter(_on_cpu, found.evidence):
            found.skipped["it ran on a CPU, and the other runs on GPUs"].append(one.name)
        found.evidence = [one for one in found.evidence if not _on_cpu(one)]
    return found


def of_result(result: Result, name: str = "") -> Observation:
    """Raises BadInput, with the reason, for a result that the estimator cannot learn from."""
    spec, seen = result.spec, result.environment
    _refuse_unmeasured(result.status)
    if router_had_collapsed(result):
        raise BadInput(_COLLAPSED)
    if _ran_unfused_adam(result):
        raise BadInput("Meshrunner 0.1 ran it with no Transformer Engine and an unfused Adam; run it again")
    of_one_rank = run_of_rank(result)
    if "imported_from" in seen:
        if missing := [f"{key}=" for key in FOR_CALIBRATION if key not in spec]:
            raise BadInput(f"its log does not say all; import it again with {' '.join(missing)}")
    elif not spec.get("hardware"):
        raise BadInput("its hardware is unknown; run it with hardware=PRESET")
    elif spec["engine"]["name"] == PROFILING and not of_one_rank:
        raise BadInput("it timed operators, which are in the profile")
    elif not (result.predicted or of_one_rank):
        raise BadInput("its engine ran something that the estimator does not describe")
    if of_one_rank:
        _refuse_misleading(of_one_rank, other_device(result), result.reason)
        return Observation(of_one_rank, name, noise_of(result, RANK_TIME))
    cells = result_row(result) | {"calibration": None}
    run = _usable({column: "" if cell is None else str(cell) for column, cell in cells.items()})
    return Observation(run, name, noise_of(result, result.time_key))


def noise_of(result: Result, metric: str) -> float:
    """The standard deviation of a metric's logarithm, from its 95% interval."""
    low, high = result.intervals.get(metric, (1.0, 1.0))
    return math.log(high / low) / (2 * Z_975) if 0 < low < high else 0.0


def host_ran_out(reason: str | None) -> bool:
    return bool(_HOST_MEMORY.search(reason or ""))


def _sources(path: Path) -> Iterator[tuple[str, Result | Row | BadInput]]:
    if not path.exists():
        raise BadInput(f"{path} does not exist. Give a table of runs, or the folder that was `out=`.")
    if path.is_dir():
        results, faults = load_results(path)
        if not (results or faults):
            raise BadInput(f"{path} holds no {RESULT_FILE}. Give the folder of a measured run or sweep, or a table.")
        yield from ((str(place), result) for place, result in results.items())
        yield from ((str(path), BadInput(fault)) for fault in faults)
    elif path.name == RESULT_FILE:
        yield str(path.parent), read_result(path.parent)
    else:
        try:
            table = read_runs(path)
        except BadInput as error:
            advice = "" if path.suffix.lower() in (".csv", ".tsv") else " A Megatron log goes through `import` first."
            raise BadInput(f"{error}{advice}") from None
        yield from ((f"{path} line {line}", row) for line, row in zip(table.lines, table.rows, strict=True))


def _usable(row: Row) -> Run:
    status = row.get("status", "").strip().lower() or "ok"
    _refuse_unmeasured(status)
    if row.get("overrides") and not (row.get("predicted_step_time_s") or row.get("predicted_latency_s")):
        raise BadInput("its sweep had no prediction for it, so the row may not describe what ran")
    run = run_of(row)
    if run.spec.arch.experts and routing_is_untold(row):
        raise BadInput(_COLLAPSED)
    _refuse_misleading(run, row.get("ran_on"), row.get("notes"))
    telling = (
        ("latency_s", "ttft_s", "tpot_s") if run.spec.workload == "generate" else ("step_time_s", "peak_memory_gib")
    )
    if status == "ok" and not run.measured.keys() & telling:
        raise BadInput(unusable_measurements(row) or f"it has no {telling[0]}")
    return run


def _ran_unfused_adam(result: Result) -> bool:
    """On a GPU that took 4 bytes more for each parameter, which the estimator does not describe."""
    kernels = result.method.get("kernels")
    unfused = isinstance(kernels, dict) and kernels.get("optimizer") == "torch.optim.adamw.AdamW"
    return unfused and result.spec.get("device") == "cuda" and KERNELS_OFF not in result.method


def _refuse_misleading(run: Run, ran_on: str | None, reason: str | None) -> None:
    if ran_on and run.spec.hardware:
        raise BadInput(f"it ran on {ran_on[:80]}, which is not hardware={run.spec.hardware.name}")
    run.setting(priors())  # refuses what the estimator cannot cost
    if run.status == "oom" and host_ran_out(reason):
        raise BadInput("it was the host's memory that ran out")


def _refuse_unmeasured(status: str) -> None:
    if status not in ("ok", "oom"):
        raise BadInput(_UNMEASURED.get(status, f"its status is {status[:40]}, which says nothing of speed or memory"))


def _on_cpu(evidence: Observation) -> bool:
    hardware = evidence.run.spec.hardware
    return hardware is not None and hardware.vendor == "cpu"
