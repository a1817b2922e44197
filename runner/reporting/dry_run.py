"""What a sweep would ask for."""

from runner.core.point import Point
from runner.core.spec import RunSpec
from runner.core.sweep import Sweep
from runner.launch.base import Launcher
from runner.launch.duration import expected_s
from runner.reporting.console import (
    command,
    console,
    figure,
    gibibytes,
    labels,
    outcome,
    seconds,
    table,
)

MOST_ROWS = 100


def show_dry_run(sweep: Sweep, launcher: Launcher) -> None:
    rows = table(
        "#",
        "point",
        "nodes",
        "GPUs",
        "CPUs",
        "time limit",
        "predicted time",
        "predicted memory",
        "predicted GPU-hours",
        left=2,
    )
    names = labels([point.overrides for point in sweep.points])
    expected_hours, most_hours, unknown, left_out = 0.0, 0.0, 0, []
    for number, point in enumerate(sweep.points):
        if point.status:
            left_out.append(outcome(point.status, point.reason or "needs no run", names[number]))
            continue
        spec = point.run_spec()
        given = launcher.allocation(spec)
        gpus, hours = given.nodes * given.gpus_per_node, _hours(point, spec)
        expected_hours += gpus * (hours or 0)
        most_hours += gpus * given.time_s / 3600
        unknown += hours is None
        if rows.row_count < MOST_ROWS:
            time_s, memory = (
                point.predicted.get("step_time_s") or point.predicted.get("latency_s"),
                point.predicted.get("peak_memory_gib"),
            )
            resources = (given.nodes, gpus, given.nodes * given.cpus_per_node, f"{given.time_s / 60:.0f} min")
            predictions = (
                seconds(time_s) if time_s else "",
                gibibytes(memory) if memory else "",
                figure(gpus * hours) if hours else "",
            )
            rows.add_row(str(number), names[number], *map(str, resources), *predictions)
    if rows.row_count:
        console.print(rows)
    for line in left_out[:MOST_ROWS]:
        console.print(line)
    if not (count := len(sweep.points) - len(left_out)):
        console.print("No point would run, and nothing was started.")
        return
    lacking = f" ({unknown} points have no prediction)" if unknown else ""
    cost = f"{figure(expected_hours)} GPU-hours predicted{lacking}, and {figure(most_hours)} at the time limits"
    if unknown and unknown == count:
        cost = f"{figure(most_hours)} GPU-hours at the time limits, with no prediction"
    console.print(f"{count} of {len(sweep.points)} points would run: {cost}.")
    if any(not (point.status or point.spec.get("hardware")) for point in sweep.points):
        console.print("No known GPU was found. For predictions, name one, such as hardware=h100-80gb.")
    console.print(f"Nothing was started. To run exactly these points: {command(['resume', str(sweep.folder)])}")


def _hours(point: Point, spec: RunSpec) -> float | None:
    step_s = point.predicted.get("step_time_s") or point.predicted.get("latency_s")
    return expected_s(spec, step_s) / 3600 if step_s else None
