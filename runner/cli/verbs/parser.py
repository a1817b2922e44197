"""The argument parser of a verb, described by the table of verbs."""

import argparse

from runner.cli.verbs import VERBS


def parser_for(verb: str) -> argparse.ArgumentParser:
    does = VERBS[verb].does
    return argparse.ArgumentParser(f"meshrunner {verb}", description=f"{does[0].upper()}{does[1:]}.")


def add_ignore_option(
    parser: argparse.ArgumentParser,
    kind: str = "COLUMN",
    meaning: str = "columns of your own that do not change the job",
) -> None:
    parser.add_argument(
        "--ignore",
        type=lambda names: [name for name in names.split(",") if name.strip()],
        action="extend",
        default=[],
        metavar=f"{kind},...",
        help=meaning,
    )
