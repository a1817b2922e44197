"""`profile`: times operators, layers and collectives on this hardware, and keeps the timings for the estimator."""

from runner.cli.session import Detached, Interrupted, dry_run_sweep, run_sweep
from runner.cli.verbs.one_point import showed_help, unswept_request
from runner.core.secrets import refuse_secrets
from runner.core.sweep import Sweep, refuse_used
from runner.profiling.options import split_options
from runner.profiling.points import missing_points, one_rank_point
from runner.profiling.work import work_for
from runner.reporting.console import console, printable
from runner.reporting.profile_table import show_store
from runner.reporting.summarize import summarize
from runner.resolve.freeze import Cluster
from runner.resolve.profile_snapshot import forget_snapshots


def main(words: list[str]) -> int:
    if showed_help(
        "profile",
        words,
        overrides="as for a plan: the shapes of its best layouts are timed first",
        epilog="It also takes parts=[...], budget_s=N, refresh=true and one_rank=true. See docs/profile.md.",
    ):
        return 0
    request, controls = unswept_request("profile", words, way_out="Give one; `profile` times the shapes around it too.")
    refuse_secrets(request.values)
    refuse_used(folder := controls.folder())
    options, request = split_options(request)
    site = Cluster.of([request])
    if options.one_rank:
        points = [one_rank_point(request, site, dry_run=controls.dry_run)]
    else:
        work = work_for(request, options, site)
        points = missing_points(work, options, site.launcher, dry_run=controls.dry_run)
        for remark in work.remarks:
            console.print(printable(remark), style="dim")
        if not points:
            console.print("Nothing is missing. refresh=true times it all again.")
            show_store(work.folder)
            return 0
        if not controls.dry_run:
            work.make_folder()
    sweep = Sweep.create(folder, points, single=options.one_rank)
    if controls.dry_run:
        dry_run_sweep(sweep, site.launcher)
        return 0
    try:
        run_sweep(sweep, site.launcher)
    except Detached as left:
        return left.code
    except Interrupted:
        pass
    forget_snapshots()
    return summarize(folder)
