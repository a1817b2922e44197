"""How near five runs of a source bring the predictions of its other runs, with constants that never saw that source.

python benchmarks/calibrate_five.py [--data ../shared] [--runs 5] [--seeds 20]

An error is the median of |predicted / measured - 1|, as in score.py. A row of hardware that none of the five ran on
keeps the constants from before, as it does under `predict`. The last column is the error of a row when nine tenths of
its source are fitted: what is left then is not in the table's columns, or not in the cost model.
"""

import random
from collections.abc import Sequence
from statistics import mean, median

from estimator_refit import TABLES
from left_out import left_out, parser_with_data

from runner.calibration.calibrate import calibrate
from runner.estimate.constants import Calibration
from runner.estimate.fit import Observation
from runner.tables.csv_files import Row
from runner.tables.predict import predict_rows
from runner.tables.runs import run_of


def errors(rows: Sequence[Row], time: str, fitted: Calibration, base: Calibration) -> list[float]:
    covered = [fitted.covers(row["gpu"]) for row in rows]
    misses = []
    for calibration, wanted in ((fitted, True), (base, False)):
        part = [row for row, covers in zip(rows, covered, strict=True) if covers == wanted]
        pairs = zip(part, predict_rows(part, calibration), strict=True)
        misses += [abs(cells[f"predicted_{time}"] / float(row[time]) - 1) for row, cells in pairs]
    return misses


def main() -> None:
    parser = parser_with_data(__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    print(f"{'':20}{'rows':>6}{'before':>9}{'after':>9}{'nine tenths':>13}")
    lines: dict[str, list[tuple[float, ...]]] = {workload: [] for workload in TABLES}
    for workload, source, all_rows, base in left_out(arguments):
        time = TABLES[workload][1]
        rows = [row for row in all_rows if row[time]]
        observations, after = [Observation(run_of(row)) for row in rows], []
        for seed in range(arguments.seeds):
            given = random.Random(seed).sample(range(len(rows)), arguments.runs)
            fitted = calibrate([observations[index] for index in given], base).calibration
            after.append(median(errors([row for i, row in enumerate(rows) if i not in given], time, fitted, base)))
        floor = calibrate(observations, base).checks[time].after
        lines[workload].append(line := (median(errors(rows, time, base, base)), mean(after), floor))
        print(f"{source:20}{len(rows):6}{line[0]:9.1%}{line[1]:9.1%}{line[2]:13.1%}", flush=True)
    for workload, scores in lines.items():
        before, after_five, floor = map(mean, zip(*scores, strict=True))
        print(f"{f'mean, {TABLES[workload][0]}':26}{before:9.1%}{after_five:9.1%}{floor:13.1%}")


if __name__ == "__main__":
    main()
