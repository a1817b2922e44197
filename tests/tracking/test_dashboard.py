from dataclasses import replace
from pathlib import Path

from made_results import made
from report_results import result
from wandb_workspaces.workspaces.internal import WorkspaceViewspec

from runner.tracking.charts import front, overview
from runner.tracking.dashboard import dashboard
from runner.tracking.source import read_source


def served(tp, batch, latency_s, **changes):
    metrics = {"latency_s": latency_s, "tokens_per_s": batch / latency_s, "peak_memory_gib": 8.0 / tp}
    result = made(metrics=metrics, workload="generate", tp=tp, gpus=tp, batch=batch)
    return result.model_copy(update={"predicted": {"latency_s": 1.0}, "prediction_error": {"latency_s": 0.1}} | changes)


def test_the_dashboard_passes_validation_with_each_kind_of_panel():
    seen = overview([served(1, 1, 1.0), served(2, 8, 2.0), made(status="oom", pp=2)], set())
    view = dashboard(seen, "team", "ours", "o'ut=1+1 \N{ROCKET}")._to_model()
    section = WorkspaceViewspec.model_validate_json(view.spec.model_dump_json(by_alias=True, exclude_none=True)).section
    panels = {one.name: one.panels for one in section.panel_bank_config.sections}

    def axes(name):
        return [(panel.config.x_axis, panel.config.y_axis) for panel in panels[name]]

    assert ("config:tp.value", "summary:tokens_per_s") in axes("Throughput")
    assert ("config:tp.value", "summary:peak_memory_gib") in axes("Memory")
    assert axes("Predicted against measured") == [("summary:latency_s", "summary:predicted/latency_s")]
    assert ("summary:latency_s", "summary:tokens_per_s_per_gpu") in axes("Latency and throughput")
    assert [column.accessor for column in panels["Layouts"][0].config.columns] == [
        *(f"config:{key}.value" for key in ("tp", "gpus", "batch")),
        *("summary:peak_memory_gib", "summary:tokens_per_s"),
    ]
    assert "o'ut=1+1" in view.spec.model_dump_json()


def test_the_front_leaves_out_what_is_slower_and_yields_less():
    seen = overview([served(1, 1, 1.0), served(1, 2, 3.0), served(1, 8, 2.0)], set())
    [chart] = [chart for chart in seen.charts if chart.x == "latency_s" and chart.y == "tokens_per_s_per_gpu"]
    assert [row["batch"] for row in front(chart)] == [1, 8]


def test_a_prediction_for_other_hardware_is_not_drawn_against_a_measurement():
    seen = overview([served(1, 1, 1.0, prediction_error={}), served(2, 1, 1.0, prediction_error={})], set())
    assert "Predicted against measured" not in [chart.section for chart in seen.charts]


def sections(seen):
    view = dashboard(seen, "team", "ours", "sweep")._to_model()
    section = WorkspaceViewspec.model_validate_json(view.spec.model_dump_json(by_alias=True, exclude_none=True)).section
    return {one.name: one.panels for one in section.panel_bank_config.sections}


def test_a_profiled_steps_parts_are_drawn_against_their_predictions():
    parts = {"breakdown_s": {"compute": 0.75, "tp": 0.25}}
    runs = [result(1.0, tp=tp).model_copy(update=parts) for tp in (2, 4)]
    seen = overview(runs, set())
    axes = [(panel.config.x_axis, panel.config.y_axis) for panel in sections(seen)["Parts of a profiled step"]]
    assert ("summary:breakdown_s/tp", "summary:predicted/breakdown_s/tp") in axes
    assert [row["breakdown_s/tp"] for row in seen.rows] == [0.25, 0.25]


def test_served_loads_are_drawn_against_their_rate():
    metrics = {"ttft_percentile_s": 0.2, "tpot_percentile_s": 0.02, "within_limits_share": 0.9}
    runs = [result(1.0, workload="serve", rate=rate, metrics=metrics) for rate in (2.0, 4.0)]
    axes = [(panel.config.x_axis, panel.config.y_axis) for panel in sections(overview(runs, set()))["Served loads"]]
    assert axes == [("config:rate.value", f"summary:{name}") for name in metrics]


def test_a_tuning_shows_its_progress_and_its_lead():
    stored = read_source(Path(__file__).parents[1] / "stored" / "format-1" / "tune")
    tuning = stored.tuning.model_copy(update={"outcome": stored.tuning.outcome.model_copy(update={"lead": 0.25})})
    runs = {str(number): result(time_s, micro_batch=2**number) for number, time_s in enumerate((2.0, 1.0, 1.25))}
    source = replace(stored, results=runs, tuning=tuning)
    seen = overview(list(runs.values()), set(), list(source.tuned.values()), source.summary)
    assert [(row["tune/rate"], row["tune/best"]) for row in seen.rows] == [(4000, 4000), (8000, 8000), (6400, 8000)]
    assert seen.summary["tune/lead"] == 0.25
    assert "tune/lead" in str(sections(seen)["Tuning"])
