"""`tune`: plans, measures the most promising layouts, calibrates, and repeats."""

from runner.cli.overrides import config_flags
from runner.cli.verbs.one_point import showed_help, unswept_request
from runner.core.sweep import Sweep, refuse_used
from runner.resolve.freeze import Cluster


def main(words: list[str]) -> int:
    if showed_help(
        "tune",
        words,
        overrides="as for a run; a layout key that is given is held fixed",
        epilog="It also takes margin, chance, max_runs, max_gpu_hours and runs_a_round. See docs/tune.md.",
    ):
        return 0
    request, controls = unswept_request(
        "tune", words, way_out="Give one, or leave a layout key out and `tune` chooses."
    )
    refuse_used(folder := controls.folder())

    # Late: a refusal should not wait for numpy.
    from runner.cli.session import dry_run_sweep
    from runner.cli.tuning_session import run_tuning
    from runner.reporting.tune_table import show_round, show_start
    from runner.tuning.space import new_tuning
    from runner.tuning.tuner import Tuner

    site = Cluster.of([request])
    tuner = Tuner(folder, new_tuning(request, site, config_flags(words)), site)
    first = tuner.first_round(dry_run=controls.dry_run)
    sweep = Sweep.create(folder, first.points)
    tuner.tuning.write(folder)
    controls.tracking.remember(folder)
    show_start(tuner.tuning)
    show_round(first, 0)
    if controls.dry_run:
        dry_run_sweep(sweep, site.launcher)
        return 0
    return run_tuning(sweep, tuner)
