"""Whether a plan offers the layout that ran, at each rate that a published server sustained.

python benchmarks/serve_published_rates.py [--data ../shared] exits 1 if any has no layout.
"""

import sys

from published import parser_with_data, published

from runner.cli.compose import one_request
from runner.core.overrides import format_overrides
from runner.planning.serving.make_plan import make_plan
from runner.planning.space import search_space

PRESETS = {"llama-3-8b": "llama3-8b"}
KEYS = ("gpus", "precision", "input_len", "output_len", "rate", "arrivals", "max_seqs", "max_batched_tokens")


def main() -> int:
    runs = [one for one in published(parser_with_data(__doc__).parse_args().data) if one.run.spec.rate]
    missed = 0
    for one in runs:
        spec = one.run.spec
        keys = {key: getattr(spec, key) for key in KEYS} | {"arch": PRESETS[one.row["model"]], "workload": "serve"}
        overrides = format_overrides(keys | {"hardware": one.row["gpu"]})
        best = make_plan(search_space(one_request(overrides, "plan")[0]))[0].best
        if not any((pick.layout["tp"], pick.layout["pp"]) == (spec.tp, spec.pp) for pick in best):
            missed += 1
            print("No such layout:", *overrides)
    print(f"{len(runs) - missed} of {len(runs)} rates get the layout that ran")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
