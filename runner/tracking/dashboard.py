"""A saved W&B workspace for one sweep."""

import re
from typing import Any

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from runner.tracking.charts import FRONT, TUNING, Overview, Panel, setting_names

TABLE_KEY = "results"
MOST_LINES = 50


def dashboard(seen: Overview, entity: str, project: str, group: str) -> workspaces.Workspace:
    axes = [panels.ParallelCoordinatesPlotColumn(_field(key)) for key in (*seen.varied, *seen.outcomes)]
    sections: dict[str, list[Any]] = {
        "Layouts": [
            panels.ParallelCoordinatesPlot(title="Each line is a layout", columns=axes),
            panels.WeavePanelSummaryTable(table_name=TABLE_KEY),
        ]
    }
    for chart in seen.charts:
        sections.setdefault(chart.section, []).append(_scatter(chart))
    for key, title in (("tune/lead", "The winner's lead"), ("tune/chance", "The chance that an untried layout gains")):
        if key in seen.summary:
            sections.setdefault(TUNING, []).append(panels.ScalarChart(title=title, metric=key))
    if seen.series:
        sections["Steps"] = [panels.LinePlot(title=key.partition("/")[2], y=[key]) for key in seen.series]
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="Meshrunner " + re.sub(r"[^\w.-]+", " ", group),  # it refuses symbols
        sections=[workspaces.Section(name=name, panels=drawn, is_open=True) for name, drawn in sections.items()],
        settings=workspaces.WorkspaceSettings(max_runs=MOST_LINES),
        runset_settings=workspaces.RunsetSettings(
            filters=f'Metric("Group") == "{_escaped(group)}"',
            order=[workspaces.Ordering(workspaces.Summary(key), ascending=False) for key in seen.outcomes[-1:]],
        ),
    )


def _escaped(text: str) -> str:
    """A filter is read as Python, after its operators have been rewritten even inside quotes."""
    return re.sub(r"[^\w.-]", lambda match: f"\\U{ord(match[0]):08x}", text)


def _field(key: str) -> panels.Config | panels.SummaryMetric:
    return panels.Config(key) if key in setting_names() else panels.SummaryMetric(key)


def _scatter(chart: Panel) -> panels.ScatterPlot:
    return panels.ScatterPlot(
        title=chart.title,
        x=_field(chart.x),
        y=_field(chart.y),
        log_x=chart.x in setting_names() and all(row[chart.x] > 0 for row in chart.rows),
        running_ymax=chart.section == FRONT,  # the best so far along x is the front
    )
