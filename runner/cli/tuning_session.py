"""One command's work on a tuning run."""

import functools
from collections.abc import Sequence

from runner.cli.finish import finish
from runner.cli.overrides import in_grammar, parse, refuse_several_values
from runner.cli.session import run_sweep
from runner.core.overrides import key_of
from runner.core.sweep import Sweep
from runner.launch import drive
from runner.launch.base import Launcher
from runner.reporting.console import console
from runner.reporting.tune_table import show_round
from runner.resolve.freeze import Cluster
from runner.tuning.loop import run_rounds, tuner_of
from runner.tuning.options import TuneOptions
from runner.tuning.record import Tuning
from runner.tuning.rounds import Tuner


def run_tuning(sweep: Sweep, tuner: Tuner, launcher: Launcher, *, wait: bool | None = None) -> int:
    def work() -> None:
        run_rounds(sweep, tuner, launcher, functools.partial(run_sweep, wait=wait), show_round)
        console.print()

    return finish(sweep.folder, work)


def resume_tuning(sweep: Sweep, tuning: Tuning, overrides: Sequence[str], *, wait: bool) -> int:
    """`overrides` change the options, such as a budget that was spent. `~key` and `key=null` give the default back."""
    overrides = list(map(in_grammar, overrides))
    refuse_several_values(overrides, "Give one.")
    changes = {key_of(override): None if override[0] == "~" else parse(override).value() for override in overrides}
    given = tuning.options.model_dump() | changes
    kept = {key: value for key, value in given.items() if value is not None or key not in TuneOptions.model_fields}
    tuning = tuning.model_copy(update={"options": TuneOptions.parse(kept)})
    launcher = drive.launcher_of(sweep)
    return run_tuning(sweep, tuner_of(sweep.folder, tuning, Cluster(launcher)), launcher, wait=wait)
