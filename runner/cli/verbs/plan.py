"""`plan`: ranks every valid layout by prediction, and says how to measure the best."""

from pathlib import Path

from runner.cli.overrides import config_flags
from runner.cli.verbs.one_point import showed_help, unswept_request
from runner.core.sweep import refuse_used
from runner.planning.space import SearchSpace, search_space


def main(words: list[str]) -> int:
    if showed_help(
        "plan",
        words,
        overrides="as for a run; a layout key that is given is held fixed",
        epilog="A plan also takes top=N, total_tokens=N and price_per_gpu_hour=X. See docs/planning.md.",
    ):
        return 0
    request, controls = unswept_request(
        "plan", words, way_out="Give one, or leave a layout key out and the plan tries all."
    )
    folder = controls.folder()
    refuse_used(folder)
    space = search_space(request)

    # Late: a refusal should not wait for numpy.
    from runner.reporting.report.write import as_an_extra, report_plan
    from runner.tracking.process import publish_if_tracked

    (_plan_rlhf if space.spec.workload == "rlhf" else _plan_layouts)(space, folder, config_flags(words))
    with as_an_extra():
        report_plan(folder)
    publish_if_tracked(folder, controls.tracking)
    return 0


def _plan_layouts(space: SearchSpace, folder: Path, flags: list[str]) -> None:
    from runner.planning.make_plan import make_plan, write_files
    from runner.reporting.plan_table import show_plan

    plan, found = make_plan(space)
    write_files(folder, plan, found)
    show_plan(plan, folder, flags)


def _plan_rlhf(space: SearchSpace, folder: Path, flags: list[str]) -> None:
    from runner.reporting.rlhf_table import show_rlhf_plan
    from runner.rlhf.planning.make_plan import make_plan, write_files

    plan = make_plan(space)
    write_files(folder, plan)
    show_rlhf_plan(plan, folder, flags)
