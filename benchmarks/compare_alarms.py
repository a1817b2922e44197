"""How often `compare` raises a false alarm on real pairs of identical runs, and how often it catches a real slowdown.

python benchmarks/compare_alarms.py [--pairs 40] [--folder DIR] [--minutes M] [OVERRIDES]

A round has four runs of AutoSP: a plain one, one whose DeepSpeed is 20% slower, a plain one, and one 10% slower.
Rounds that the folder has already are kept, so it can be stopped and started again.
"""

import argparse
import math
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from runner.comparing.comparison import Comparison, compare
from runner.comparing.matching import read_runs
from runner.core.result import Result

USUAL_RUN = ["arch=llama", "iters=20"]
MOST_FALSE_ALARMS, LEAST_CAUGHT = 1 / 40, 0.9
ROUND = {"plain": 0.0, "fifth": 0.2, "again": 0.0, "tenth": 0.1}
REPEATS = 3
SLOWER_LIBRARY = """
import os, sys, time

def slowed(method, share=float(os.environ["SLOWER_BY"])):
    def call(*args, **named):
        began = time.perf_counter()
        outcome = method(*args, **named)
        until = began + (time.perf_counter() - began) * (1 + share)
        while time.perf_counter() < until:
            pass
        return outcome
    return call

if sys.orig_argv[-1].endswith("autosp.worker"):
    from deepspeed import DeepSpeedEngine
    for name in ("forward", "backward", "step"):
        setattr(DeepSpeedEngine, name, slowed(getattr(DeepSpeedEngine, name)))
"""


def real_rounds(folder: Path, count: int, words: Sequence[str], deadline: float) -> list[dict[str, Result]]:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sitecustomize.py").write_text(SLOWER_LIBRARY)
    rounds = []
    for number in range(count):
        outs = {name: folder / f"{number}-{name}" for name in ROUND}
        if not all((out / "result.json").exists() and read_runs(out)[0].status == "ok" for out in outs.values()):
            if time.monotonic() > deadline:
                break
            for name, out in outs.items():  # all anew, so that a round is always made in one sitting
                shutil.rmtree(out, ignore_errors=True)
                slower = [f"env.PYTHONPATH={folder}", f"env.SLOWER_BY={ROUND[name]}"] * bool(ROUND[name])
                command = [sys.executable, "-m", "runner", *words, *slower, f"out={out}"]
                subprocess.run(command, check=True, capture_output=True)
        rounds.append({name: read_runs(out)[0] for name, out in outs.items()})
    return rounds


def with_repeats(rounds: Sequence[dict[str, Result]], name: str) -> list[Comparison]:
    """The base comes from three rounds in a row, and the other side from the next three."""
    return [
        compare(
            [one["plain"] for one in rounds[first : first + REPEATS]],
            [one[name] for one in rounds[first + REPEATS : first + 2 * REPEATS]],
        )
        for first in range(len(rounds) - 2 * REPEATS + 1)
    ]


def share_failed(title: str, comparisons: Sequence[Comparison], target: str) -> float:
    verdicts = Counter(one.series[0].rows[0].verdict for one in comparisons)
    share = verdicts["worse"] / max(len(comparisons), 1)
    print(f"{title}: {verdicts['worse']} of {len(comparisons)} ({share:.0%}{target}); {verdicts['unclear']} unclear")
    return share


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=USUAL_RUN)
    parser.add_argument("--pairs", type=int, default=40)
    parser.add_argument("--folder", type=Path, default=Path("outputs/alarms"))
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no round after this long")
    given = parser.parse_args()
    rounds = real_rounds(given.folder.absolute(), given.pairs, given.overrides, time.monotonic() + 60 * given.minutes)
    if not rounds:
        return 1
    alike, slower = ([compare([one["plain"]], [one[name]]) for one in rounds] for name in ("again", "fifth"))
    rows = [one.series[0].rows[0] for one in alike]
    for kind, ratios in (
        ("as measured", [row.new_value / row.old_value for row in rows]),
        ("as judged", [row.ratio.value for row in rows]),
    ):
        noise = math.sqrt(statistics.fmean(math.log(ratio) ** 2 for ratio in ratios) / 2)
        print(f"Run-to-run noise of identical runs, {kind}: {noise:.1%}")
    at_least = f", at least {LEAST_CAUGHT:.0%}"
    false = share_failed("False alarms, one run a side", alike, ", at most 1 in 40")
    caught = [share_failed("20% slower caught, one run a side", slower, at_least)]
    share_failed("False alarms, three repeats", with_repeats(rounds, "again"), "")
    caught.append(share_failed("10% slower caught, three repeats", with_repeats(rounds, "tenth"), at_least))
    return int(len(rounds) < given.pairs or false > MOST_FALSE_ALARMS or min(caught) < LEAST_CAUGHT)


if __name__ == "__main__":
    sys.exit(main())
