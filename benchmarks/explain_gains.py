"""How well `explain`'s gains hold, on pairs of published runs of one job that differ in their layouts.

python benchmarks/explain_gains.py

The shipped constants were fitted to these runs, so expect more error on others. A source counts for 8 pairs at most.
"""

import math
import sys
from collections import defaultdict
from itertools import combinations

import numpy as np
from published import parser_with_data, published, quantile

from runner.core.spec import LAYOUT_KNOBS
from runner.estimate.constants import shipped
from runner.estimate.cost import estimate
from runner.estimate.intervals import ratio_interval
from runner.estimate.layouts import Layouts

INSIDE = (0.85, 0.95)
CLEAR_GAIN = 0.05
KEYS = [knob for knob in LAYOUT_KNOBS if knob.key != "dp"]


def main() -> int:
    jobs, pairs = defaultdict(list), defaultdict(list)
    for one in published(parser_with_data(__doc__).parse_args().data):
        if (spec := one.run.spec).workload == "train" and one.time_s:
            job = spec.model_dump_json(exclude={"dp": True, "engine": True} | {knob.key: True for knob in KEYS})
            jobs[one.source, one.row.get("framework"), job].append(one)
    for (source, *_), runs in jobs.items():
        costs = [estimate(one.run.setting(shipped()), Layouts.of(one.run.spec)) for one in runs]
        for (old, before), (new, after) in combinations(zip(runs, costs, strict=True), 2):
            moved = sum(knob.of(old.run.spec) != knob.of(new.run.spec) for knob in KEYS)
            if moved and after.time_s != before.time_s:
                low, high = ratio_interval(old.run.setting(shipped()), before.breakdown_s, after.breakdown_s)
                real, ratio = new.time_s / old.time_s, after.time_s / before.time_s
                clear = abs(math.log(ratio)) > CLEAR_GAIN
                pairs[source].append(
                    (moved == 1, abs(ratio / real - 1), low <= real <= high, clear, (real < 1) == (ratio < 1))
                )
    shares = []
    for title, single in (("One key differs", True), ("Several differ", False)):
        groups = [np.array(rows) for own in pairs.values() if (rows := [row[1:] for row in own if row[0] == single])]
        weights = np.concatenate([np.full(len(rows), min(8 / len(rows), 1)) for rows in groups])
        errors, inside, clear, right = np.concatenate(groups).T
        shares.append(np.average(inside, weights=weights))
        print(
            f"{title}: {len(errors):,} pairs of {len(groups)} sources; "
            f"median error {quantile(errors, weights, 0.5):.1%}; "
            f"{shares[-1]:.0%} inside the interval; of gains over {CLEAR_GAIN:.0%}, "
            f"{np.average(right, weights=weights * clear):.0%} are real gains"
        )
    return int(not all(INSIDE[0] <= share <= INSIDE[1] for share in shares))


if __name__ == "__main__":
    sys.exit(main())
