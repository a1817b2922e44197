"""How near five runs of a source bring the predictions of its other runs, with constants that never saw that source.

python benchmarks/calibrate_five.py [--data ../shared] [--runs 5] [--seeds 20] [TABLE...]

An error is the median of |predicted / measured - 1|, as in score.py. A row of hardware that none of the five ran on
keeps the constants from before, as it does under `predict`. The last column is the error of a row when nine tenths of
its source are fitted: what is left then is not in the table's columns, or not in the cost model. A source needs
FEWEST_OTHERS more runs than are given. It exits 1 on a missed target.
"""

import random
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import mean, median

from left_out import left_out
from published import parser_with_data

from runner.calibration.calibrate import calibrate
from runner.core.errors import BadInput
from runner.core.workloads import WORKLOADS
from runner.estimate.constants import Calibration
from runner.estimate.cost import estimate
from runner.estimate.fit import Observation
from runner.estimate.layouts import Layouts
from runner.estimate.runs import Run
from runner.tables.csv_files import Row
from runner.tables.runs import run_of

TABLES = ("training.csv", "long-context.csv", "recipes.csv", "fine-tuning.csv", "inference.csv")
TARGETS = {"training.csv": 0.045}
FEWEST_OTHERS = 3


def time_metric(run: Run) -> str:
    return WORKLOADS[run.spec.workload].time_metric


def timed_runs(rows: Iterable[Row], base: Calibration) -> Iterator[Run]:
    for row in rows:
        try:
            (run := run_of(row)).setting(base)
        except BadInput:
            continue
        if run.status == "ok" and time_metric(run) in run.measured:
            yield run


def error(run: Run, fitted: Calibration, base: Calibration) -> float:
    assert run.spec.hardware
    setting = run.setting(fitted if fitted.covers(run.spec.hardware.name) else base)
    return float(abs(estimate(setting, Layouts.of(run.spec)).time_s / run.measured[time_metric(run)] - 1))


def scores(runs: Sequence[Run], base: Calibration, count: int, seeds: int) -> tuple[float, float, float]:
    """Before, after so many runs, and after nine tenths."""
    observations, after = [Observation(run) for run in runs], []
    for seed in range(seeds):
        given = random.Random(seed).sample(range(len(runs)), count)
        fitted = calibrate([observations[index] for index in given], base).calibration
        after.append(median(error(run, fitted, base) for index, run in enumerate(runs) if index not in given))
    check = calibrate(observations, base).checks[time_metric(runs[0])]
    return check.before, mean(after), check.fitted if check.after is None else check.after


def main() -> None:
    parser = parser_with_data(__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("tables", nargs="*", default=TABLES, help="those to score")
    arguments = parser.parse_args()
    print(f"{'':36}{'rows':>6}{'before':>9}{'after':>9}{'nine tenths':>13}")
    lines, missed = defaultdict(list), []
    for table, source, rows, base in left_out(arguments):
        runs = list(timed_runs(rows, base)) if table in arguments.tables else []
        if len(runs) >= arguments.runs + FEWEST_OTHERS:
            lines[table].append(line := scores(runs, base, arguments.runs, arguments.seeds))
            print(f"{table:18}{source:18}{len(runs):6}{line[0]:9.1%}{line[1]:9.1%}{line[2]:13.1%}", flush=True)
    for table, of_sources in lines.items():
        before, after, floor = map(mean, zip(*of_sources, strict=True))
        print(f"{table:18}{f'mean of {len(of_sources)}':24}{before:9.1%}{after:9.1%}{floor:13.1%}")
        if after > TARGETS.get(table, after):
            missed.append(f"Missed: {table} has {after:.1%}, and its target is {TARGETS[table]:.1%}")
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
