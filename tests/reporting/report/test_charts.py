import itertools

import plotly.graph_objects as go
import pytest
from hypothesis import given
from hypothesis import strategies as st
from report_results import load, result

from runner.estimate.schedules import schedule
from runner.reporting.report.charts.marks import TEMPLATE
from runner.reporting.report.markdown import markdown
from runner.reporting.report.of_results import of_results
from runner.reporting.report.points import details, points_table


def charts(*results):
    """By title. Plotly itself checks each."""
    document = of_results("sweep", results)
    found = [*document.sections[0].charts, *document.charts, *details(document)[0][0].charts]
    for chart in found:
        go.Figure(chart.figure["data"], chart.figure["layout"] | {"template": TEMPLATE})
    return {chart.title: chart for chart in found}


def trace(chart, name):
    return next(one for one in chart.figure["data"] if one.get("name") == name)


def test_a_training_sweep_gets_every_chart_that_it_supports():
    grid = [result(8 / (tp * pp) ** 0.5, tp=tp, pp=pp) for tp in (1, 2, 4) for pp in (1, 2, 4) if tp * pp > 1]
    assert list(charts(*grid, result(status="oom", tp=1, pp=1))) == [
        *("Ranking", "Scaling", "Speed against memory", "Speed by tp and pp"),
        *("Where the time goes", "Where the memory goes", "Pipeline schedule"),
        *("What fits in memory", "Predicted against measured"),
        *("Samples", "Step time of each rank", "Memory of each rank"),
    ]


def test_a_cpu_run_is_not_drawn_beside_a_prediction_for_a_gpu():
    assert list(charts(result(1.0, device="cpu"), result(2.0, device="cpu", zero=1))) == ["Ranking", "Samples"]


def test_scaling_is_drawn_against_the_ideal_with_its_errors():
    chart = charts(result(4.0, tp=1), result(2.0, tp=4, spread=0.25))["Scaling"]
    best = trace(chart, "best layout")
    assert (best["x"], best["y"], trace(chart, "ideal")["y"]) == ([1, 4], [2000, 4000], [2000, 8000])
    assert (best["error_y"]["array"][1], best["error_y"]["arrayminus"][1]) == pytest.approx((8000 / 1.5 - 4000, 800))
    assert "tp=4, reaches 50% of it" in chart.caption


def test_a_missing_interval_is_not_drawn_as_an_exact_one():
    bars = charts(result(1.0, tp=2), result(2.0, tp=1, spread=0))["Ranking"].figure["data"][0]
    assert bars["error_x"]["array"][1] == "NaN"


def test_the_front_holds_what_nothing_beats_on_both_counts():
    points = [(1.0, 30), (2.0, 10), (4.0, 20)]
    results = [result(time_s, seed=n, metrics={"peak_memory_gib": gib}) for n, (time_s, gib) in enumerate(points)]
    chart = charts(*results)["Speed against memory"]
    assert (trace(chart, "the front")["x"], trace(chart, "beaten")["x"]) == ([10, 30], [20])


def test_the_map_is_over_the_keys_that_decide_what_fits():
    grid = itertools.product((0, 1), (1, 2), (1000, 9000))
    status = {(1, 9000): "oom", (2, 9000): "pruned"}
    results = [result(1.0, seed=seed, tp=tp, seq_len=n, status=status.get((tp, n), "ok")) for seed, tp, n in grid]
    results[3] = result(1.0, seed=0, tp=2, seq_len=9000)
    results[7] = result(status="pruned", seed=1, tp=2, seq_len=9000)
    results += [result(1.0, seed=seed, tp=4, seq_len=n) for seed in (0, 1) for n in (1000, 9000)]
    figure = charts(*results)["What fits in memory"].figure
    assert [figure["layout"][axis]["title"]["text"] for axis in ("xaxis", "yaxis")] == ["seq_len", "tp"]
    assert [row[1] for row in figure["data"][0]["text"]] == ["ran out", "1 of 2 fit", "all 2 fit"]


def test_speed_is_followed_across_lengths():
    chart = charts(*(result(n / tp / 1000, tp=tp, seq_len=n) for tp in (1, 2) for n in (1000, 4000)))
    curve = trace(chart["Speed against seq_len"], "tp=2")
    assert (curve["x"], curve["y"]) == ([1000, 4000], [16000, 16000])


def test_generation_gets_its_front_and_a_load_its_waits():
    batches = [result(1 + n / 10, workload="generate", batch=n, metrics={"ttft_s": 0.25}) for n in (1, 10)]
    found = charts(*batches)
    assert trace(found["Latency and throughput"], "the front")["x"] == [1.1, 2]
    assert trace(found["Where the time goes"], "decode")["x"] == [1.75, pytest.approx(0.85)]
    waits = trace(charts(load(1, 100, 0.1, 1), load(8, 400, 1, 0.5))["Wait for the first token"], "measured")
    assert (waits["x"], waits["y"]) == ([1, 8], [0.2, 2])


def test_a_slow_node_is_named():
    results = [result(time_s) for time_s in (1.0, 1.01, 0.99, 1.5, 1.0)]
    for number, one in enumerate(results):
        one.spec["launcher"] = {"name": "slurm", "nodelist": f"n{number}"}
        one.overrides.append(f"launcher.nodelist=n{number}")
    assert of_results("sweep", results).warnings == ["Slow nodes: n3."]
    assert charts(*results)["Nodes"].figure["layout"]["yaxis"]["ticktext"][0] == "n3 (slow)"


def test_many_points_are_thinned_and_that_is_said():
    one = result(1.0)
    many = [
        one.model_copy(update={"overrides": [f"seed={n}"], "metrics": one.metrics | {"peak_memory_gib": 1 + n / 100}})
        for n in range(2501)
    ]
    chart = charts(*many)["Speed against memory"]
    assert len(trace(chart, "beaten")["x"]) == 1250
    assert "1,251 of 2,501 points are drawn" in chart.caption


@given(st.integers(2, 8), st.integers(1, 4), st.integers(1, 3), st.sampled_from((0, 2, 3)))
def test_the_schedule_has_the_bubble_of_the_paper(pp, vpp, rounds, backward):
    micro_batches = pp * rounds
    passes = schedule(pp, vpp, micro_batches, backward)
    assert len({one[:4] for one in passes}) == len(passes) == pp * vpp * micro_batches * (1 + bool(backward))
    # Narayanan et al. 2021, section 2.2.2: the bubble is (p - 1) (t_f + t_b) / v.
    assert max(one.start + one.length for one in passes) == (vpp * micro_batches + pp - 1) * (1 + backward)


@given(
    st.lists(
        st.fixed_dictionaries(
            {"time_s": st.sampled_from((0.001, 1.0, 1.001, 900.0))},
            optional={
                "status": st.sampled_from(("estimated", "oom", "pruned", "crashed")),
                "device": st.just("cpu"),
                "workload": st.just("generate"),
                "arch": st.just("other"),
                "spread": st.just(0),
                "repeat": st.just(1),
                **dict.fromkeys(("tp", "pp"), st.sampled_from((1, 2))),
            },
        ),
        min_size=1,
        max_size=8,
    )
)
def test_any_mix_of_results_has_a_row_for_each(points):
    document = of_results("sweep", [result(**point) for point in points])
    assert sum(len(entry.results) for entry in document.entries) == len(points)
    assert {len(column.texts) for column in points_table(document.entries).cells} == {len(details(document)[0])}
    assert document.sections[0].answer.lead in markdown(document)
