"""`compare BASE NEW`"""

import argparse
from pathlib import Path

from runner.cli.verbs.parser import parser_for
from runner.comparing.comparison import compare
from runner.comparing.matching import read_runs
from runner.comparing.noise import ASSUMED_NOISE, THRESHOLD
from runner.core.errors import BadInput
from runner.reporting.comparison_table import comparison_markdown, show_comparison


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
    given = parser.parse_args(argv)
    comparison = compare(
        read_runs(given.base),
        read_runs(given.new),
        metrics=given.metric,
        threshold=given.threshold,
        noise=given.noise,
        ignored=given.ignore,
    )
    show_comparison(comparison)
    if given.markdown:
        try:
            given.markdown.write_text(comparison_markdown(comparison), encoding="utf-8")
        except OSError as error:
            raise BadInput(f"--markdown {given.markdown} cannot be written: {error.strerror}.") from None
    return 1 if comparison.regressed else 0 if comparison.series else 2


def _share(text: str) -> float:
    """A bare 5 could be 5% or 500%, and the wrong guess would pass every regression."""
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = -1
    if not 0 <= share < (100 if text.endswith("%") else 1):
        raise argparse.ArgumentTypeError(f"{text} is not a share. Write it as 5% or 0.05.")
    return share
