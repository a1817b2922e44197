"""`profile`: times operators, layers and collectives on this hardware, and keeps the timings for the estimator."""

from runner.cli.finish import finish
from runner.cli.session import dry_run_sweep, run_sweep
from runner.cli.verbs.one_point import showed_help, unswept_request
from runner.core.secrets import refuse_secrets
from runner.core.sweep import Sweep
from runner.profiling.options import split_options
from runner.profiling.points import missing_points, one_rank_point
from runner.profiling.work import work_for
from runner.reporting.console import console, printable
from runner.reporting.profile_table import show_store
from runner.resolve.freeze import Cluster
from runner.resolve.profile_snapshot import forget_snapshots


def main(argv: list[str]) -> int:
    first = "as for a plan: the shapes of its best layouts are timed first, for budget_s seconds in all"
    if showed_help("profile", argv, overrides=first, page="profile"):
        return 0
    request, command, folder = unswept_request("profile", argv)
    refuse_secrets(request.values)
    options, request = split_options(request)
    cluster = Cluster.of([request])
    if options.one_rank:
        points = [one_rank_point(request, cluster, dry_run=command.dry_run)]
    else:
        work = work_for(request, options, cluster)
        points = missing_points(work, options, cluster.launcher, dry_run=command.dry_run)
        for remark in work.remarks:
            console.print(printable(remark), style="dim")
        if not points:
            console.print("Nothing is missing. refresh=true times it all again.")
            show_store(work.folder)
            return 0
        if not command.dry_run:
            work.make_folder()
    sweep = Sweep.create(folder, points, single=options.one_rank)
    if command.dry_run:
        dry_run_sweep(sweep, cluster.launcher)
        return 0

    def time_them() -> None:
        try:
            run_sweep(sweep, cluster.launcher)
        finally:
            forget_snapshots()

    asked_to_track = "name" in command.tracking.model_fields_set  # WANDB_PROJECT alone publishes no timings
    return finish(folder, time_them, tracking=command.tracking if asked_to_track else None)
