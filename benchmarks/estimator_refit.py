"""Fits the estimator to the published runs, and scores it as fitted and with each source left out.

python benchmarks/estimator_refit.py [--data ../shared] [--write] [TABLE...]

benchmarks/left_out.py says what leaving a source out takes away. It exits 1 on a missed target.
"""

import json
import math
import sys
from collections import defaultdict

from left_out import Refit
from published import parser_with_data, scorer

from runner.estimate.checked import CHECKED
from runner.estimate.constants import SHIPPED, definitions

INSIDE = {"answered": (1, 1), "in_interval": (0.85, 0.95)}
TARGETS = {
    "training.csv": INSIDE | {"time": (0, 0.07)},
    "long-context.csv": INSIDE | {"time": (0, 0.12)},
    "recipes.csv": INSIDE | {"time": (0, 0.10)},
    "fine-tuning.csv": INSIDE | {"time": (0, 0.12), "memory": (0, 0.08), "wrong_prune": (0, 0.01)},
    "inference.csv": INSIDE | {"time": (0, 0.10)},
    "serving.csv": {
        "answered": (1, 1),
        "tpot": (0, 0.10),
        "ttft": (0, 0.25),
        "throughput": (0, 0.12),
        **dict.fromkeys(("tpot_p99", "ttft_p99"), (0, 0.30)),
    },
}
"""The least and the most of the means over a table's sources, each left out."""


def show_fit(refit: Refit) -> None:
    (calibration, checked), sources = refit.fitted(None), refit.sources_of_constants()
    for name, value in calibration.constants.items():
        definition = definitions()[name]
        at_bound = any(math.isclose(value, bound, rel_tol=0.005) for bound in definition.bounds)
        prior = f"prior {definition.prior:g}{', at its bound' * at_bound}"
        print(f"{name:32}{value:10.4g}   {prior:30}{' '.join(sources[name])}")
    print(*(f"{name}={value:g}" for name, value in (checked.sigmas | calibration.interval_scale).items()))
    print("\nFacts of frameworks that one source alone uses, and that are left out with it")
    for authors in sorted({one.authors for one in refit.runs}):
        facts = defaultdict(list)
        for statement in refit.users.written_for(authors):
            facts[statement.entry].append(statement.fact)
        for entry, names in facts.items():
            whole = refit.users.of_entries[entry] == {authors}
            print(f"{authors:20}{entry}: {'the whole entry' if whole else ' '.join(names)}")


def main() -> None:
    parser = parser_with_data(__doc__)
    parser.add_argument("--write", action="store_true", help="replace the shipped constants and what has been checked")
    parser.add_argument("tables", nargs="*", default=list(TARGETS), help="those to score; all are fitted")
    arguments = parser.parse_args()

    refit, missed = Refit(arguments.data), []
    if arguments.write:
        calibration, checked = refit.fitted(None)
        calibration.write(SHIPPED)
        CHECKED.write_text(json.dumps(checked._asdict(), indent=1) + "\n", encoding="utf-8")
    show_fit(refit)
    for table in arguments.tables:
        for left_out in (False, True):
            print(f"\n{table}, {'each source left out' if left_out else 'fitted to all sources'}")
            scorer(arguments.data)["show"](scores := refit.scores(table, left_out=left_out))
        for name, (least, most) in TARGETS[table].items():
            if not least <= (score := scores["mean"][name] or 0) <= most:
                missed.append(f"{table}: {name} is {score:.1%}, and its target is {least:.0%} to {most:.0%}")
    sys.exit("\n".join(["Missed:", *missed]) if missed else 0)


if __name__ == "__main__":
    main()
