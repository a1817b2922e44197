"""`compare BASE NEW`"""

import argparse
from pathlib import Path

from runner.cli.verbs.parser import parser_for
from runner.comparing.comparison import compare
from runner.comparing.interleaving import ROUNDS
from runner.comparing.matching import read_runs
from runner.comparing.noise import ASSUMED_NOISE, THRESHOLD
from runner.core.errors import BadInput
from runner.reporting.comparison_table import comparison_markdown, show_comparison

MOST_ROUNDS = 1000


def main(argv: list[str]) -> int:
    """Exits 1 on a regression or a point that began to fail, and 2 where nothing could be compared."""
    parser = parser_for("compare")
    parser.add_argument("base", type=Path, help="a run, a sweep, or a folder of them")
    parser.add_argument("new", type=Path)
    parser.add_argument(
        "--threshold", type=_share, default=THRESHOLD, help=f"the least change that counts ({THRESHOLD:.0%}%)"
    )
    parser.add_argument(
        "--noise",
        type=_share,
        default=ASSUMED_NOISE,
        help=f"run-to-run noise, where the runs cannot show it ({ASSUMED_NOISE:.0%}%)",
    )
    names = {"type": lambda text: text.split(","), "action": "extend", "default": []}
    parser.add_argument("--metric", **names, help="judge by these, and not by step time or latency")  # type: ignore[arg-type]
    parser.add_argument("--ignore", **names, metavar="KEY", help="match points that differ in these")  # type: ignore[arg-type]
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="also write it for a pull request")
    parser.add_argument(
        "--interleave",
        type=_rounds,
        metavar="ROUNDS",
        help="run both sides of the unclear points again, in turn, and judge them by those runs",
    )
    parser.add_argument("--out", metavar="DIR", help="where those runs go; by default a new folder under outputs/")
    given = parser.parse_args(argv)
    if given.out and not given.interleave:
        raise BadInput("--out is the folder of the runs that --interleave makes. Give both, or neither.")
    settings = {"metrics": given.metric, "threshold": given.threshold, "noise": given.noise, "ignored": given.ignore}
    sides = [read_runs(given.base), read_runs(given.new)]
    comparison = compare(*sides, **settings)
    if given.interleave and comparison.unclear:
        from runner.cli.interleaved import run_in_turn  # late: most comparisons start no run

        comparison = compare(*run_in_turn(sides, comparison.unclear, given.interleave, given.out), **settings)
    settling = _settling(argv, given.interleave)
    show_comparison(comparison, settling)
    if given.markdown:
        try:
            given.markdown.write_text(comparison_markdown(comparison, settling), encoding="utf-8")
        except OSError as error:
            raise BadInput(f"--markdown {given.markdown} cannot be written: {error.strerror}.") from None
    return 1 if comparison.regressed else 0 if comparison.series else 2


def _settling(argv: list[str], rounds: int | None) -> list[str]:
    """The same command with more rounds. Its runs need a new folder."""
    parser = argparse.ArgumentParser()
    for flag in ("--interleave", "--out"):
        parser.add_argument(flag)
    return ["compare", *parser.parse_known_args(argv)[1], "--interleave", str(2 * rounds if rounds else ROUNDS)]


def _rounds(text: str) -> int:
    if not (text.isdecimal() and 2 <= int(text) <= MOST_ROUNDS):
        raise argparse.ArgumentTypeError(f"{text} is not a count of rounds from 2 to {MOST_ROUNDS}.")
    return int(text)


def _share(text: str) -> float:
    """A bare 5 could be 5% or 500%, and the wrong guess would pass every regression."""
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = -1
    if not 0 <= share < (100 if text.endswith("%") else 1):
        raise argparse.ArgumentTypeError(f"{text} is not a share. Write it as 5% or 0.05.")
    return share
