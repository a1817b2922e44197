"""The runs of `compare --interleave`."""

import os
from collections.abc import Sequence

from runner.cli.command_options import CommandOptions
from runner.cli.finish import Detached, Interrupted
from runner.cli.session import run_sweep
from runner.comparing.comparison import Pair
from runner.comparing.interleaving import SIDES, changed_versions, turns, why_unrepeatable
from runner.core.errors import BadInput
from runner.core.result import Result
from runner.core.sweep import Sweep, refuse_used
from runner.launch import drive


def run_in_turn(
    sides: Sequence[Sequence[Result]], pairs: Sequence[Pair], rounds: int, out: str | None
) -> tuple[list[Result], list[Result]]:
    """Both sides' runs, with new ones in place of those of the pairs."""
    if reason := next(filter(None, map(why_unrepeatable, pairs)), None):
        raise BadInput(f"--interleave cannot run these again: {reason}.")
    refuse_used(folder := CommandOptions(out=out).folder())
    replaced = {id(result) for pair in pairs for side in pair for result in side.results}
    base, new = ([result for result in side if id(result) not in replaced] for side in sides)
    for name, number, points in turns(pairs, rounds, os.urandom(4).hex()):
        side, sweep = SIDES.index(name), Sweep.create(folder / name / str(number), points)
        try:
            run_sweep(sweep, drive.launcher_of(sweep), wait=True)
        except (Detached, Interrupted):
            raise KeyboardInterrupt from None
        for place, result in sweep.results().items():
            if changed := changed_versions(pairs[place][side].good[0], result):
                raise BadInput(f"{name.upper()} cannot be run as it was: its environment now has another {changed}.")
            (base, new)[side].append(result)
    return base, new
