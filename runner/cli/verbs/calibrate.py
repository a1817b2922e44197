"""`calibrate`: fits the estimator's constants to measured runs."""

import shlex
from pathlib import Path

from runner.calibration.calibrate import calibrate, hardware_of
from runner.calibration.observations import gather
from runner.cli.verbs.parser import add_ignore_option, parser_for
from runner.core.errors import BadInput
from runner.core.overrides import format_value
from runner.core.progress import progress_shown
from runner.estimate.constants import load_calibration
from runner.reporting.calibration_table import show_calibration, skipped_lines
from runner.reporting.console import console, printable
from runner.tables.summary import assumed_lines, ignored_lines


def main(argv: list[str]) -> int:
    parser = parser_for("calibrate")
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUNS.csv|DIR", help="tables, sweeps, runs or imports")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="to use as calibration=FILE")
    parser.add_argument("--calibration", type=Path, metavar="FILE", help="the prior; by default the shipped constants")
    add_ignore_option(parser)
    arguments = parser.parse_intermixed_args(argv)
    _refuse_to_replace(arguments.out)

    base, runs = load_calibration(arguments.calibration), gather(arguments.runs, arguments.ignore)
    if not runs.observations:
        reasons = skipped_lines(runs.skipped) or ["  The table has a header and no rows."]
        raise BadInput("\n".join(["There is no measured run to calibrate on.", *reasons]))
    if others := [name for name in hardware_of(runs.observations) if not base.covers(name)]:
        raise BadInput(
            f"--calibration {arguments.calibration} was fitted on {', '.join(base.hardware)}, and these runs are on "
            f"{', '.join(others)}. Leave it out."
        )
    with progress_shown():
        calibrated = calibrate(runs.observations, base)
        calibration = calibrated.calibration  # it fits again without each fold of the runs
    show_calibration(calibrated, runs.skipped)
    assumed = (observation.run.assumed for observation in runs.observations)
    lines = ignored_lines(runs.rows, arguments.ignore)
    lines += assumed_lines({key: format_value(value) for key, value in values.items()} for values in assumed)
    if lines:
        console.print("\n".join(["", *map(printable, lines)]))
    try:
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        calibration.write(arguments.out)
    except OSError as error:
        raise BadInput(f"{arguments.out} cannot be written: {error.strerror}.") from None
    console.print(printable(f"\nUse it with {shlex.quote(f'calibration={arguments.out}')}"))
    return 0


def _refuse_to_replace(out: Path) -> None:
    """Anything but an earlier calibration, or an empty file."""
    try:
        if out.exists() and (out.is_dir() or out.stat().st_size):
            load_calibration(out)
    except BadInput:
        raise BadInput(f"--out {out} exists, and is not a calibration. Give another name.") from None
