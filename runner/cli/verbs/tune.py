"""`tune`: plans, measures the most promising layouts, calibrates, and repeats."""

from runner.cli.argv import config_flags
from runner.cli.verbs.one_point import showed_help, unswept_request
from runner.core.sweep import Sweep
from runner.resolve.freeze import Cluster


def main(argv: list[str]) -> int:
    if showed_help("tune", argv, overrides="as for a run; a layout key that is given is held fixed", page="tune"):
        return 0
    request, options, folder = unswept_request("tune", argv)

    # Late: a refusal should not wait for numpy.
    from runner.cli.session import dry_run_sweep
    from runner.cli.tuning_session import run_tuning
    from runner.reporting.tune_table import show_round, show_start
    from runner.tuning.loop import tuner_of
    from runner.tuning.space import new_tuning

    cluster = Cluster.of([request])
    tuner = tuner_of(folder, new_tuning(request, cluster, config_flags(argv)), cluster)
    first = tuner.first_round(dry_run=options.dry_run)
    sweep = Sweep.create(folder, first.points)
    tuner.tuning.write(folder)
    options.tracking.remember(folder)
    show_start(tuner.tuning)
    show_round(first, 0)
    if options.dry_run:
        dry_run_sweep(sweep, cluster.launcher)
        return 0
    return run_tuning(sweep, tuner, cluster.launcher)
