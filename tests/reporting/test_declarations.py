"""A knob or a metric that is only declared reaches every view."""

import shutil
from pathlib import Path

import pytest
from made_results import made
from report_results import result

from runner.comparing.comparison import compare
from runner.comparing.ranking import rank
from runner.core.errors import BadInput
from runner.core.knobs import Knob
from runner.core.metrics import METRICS, Metric
from runner.core.spec import KNOBS
from runner.reporting.comparison_table import comparison_markdown
from runner.reporting.estimate_table import show_estimate
from runner.reporting.folder import open_folder
from runner.reporting.heading import heading, layout_name
from runner.reporting.report.markdown import markdown
from runner.reporting.report.of_results import of_results
from runner.reporting.run_table import show_run
from runner.reporting.summarize import summarize
from runner.reporting.sweep_table import show_sweep
from runner.tracking import content
from runner.tracking.charts import overview


@pytest.fixture
def adapter_rank(monkeypatch):
    monkeypatch.setitem(KNOBS, "adapter_rank", Knob("work", key="adapter_rank", off=0))


def with_method(run, **method):
    return run.model_copy(update={"method": method})


def test_a_new_metric_has_its_label_unit_and_direction_everywhere(monkeypatch, capsys):
    monkeypatch.setitem(METRICS, "hits", Metric("hits", "cache hits", "share", True, shown="column"))
    base, new = made(metrics={"hits": 0.5}), made(metrics={"hits": 0.25})
    show_run(base)
    assert ["cache", "hits", "50.0%"] in [line.split() for line in capsys.readouterr().out.splitlines()]
    show_sweep([base])
    for text in (capsys.readouterr().out, markdown(of_results("sweep", [base]))):
        assert "cache hits" in text
        assert "50.0%" in text
    comparison = compare([base], [new], metrics=["hits"])
    assert comparison.regressed
    assert "cache hits, measured on GPUs" in comparison_markdown(comparison)
    assert overview([base], set()).rows[0]["hits"] == 0.5


@pytest.mark.parametrize(("value", "verdict"), [(0.9, "changed"), (0.3, "changed"), (0.6, "same")])
def test_a_metric_with_no_direction_is_never_a_regression(value, verdict):
    base, new = (made(metrics={"acceptance_rate": rate}) for rate in (0.6, value))
    comparison = compare([base], [new], metrics=["acceptance_rate"])
    assert (comparison.series[0].rows[0].verdict, comparison.regressed) == (verdict, False)
    assert "no change is a regression" in comparison_markdown(comparison)


@pytest.mark.usefixtures("adapter_rank")
def test_a_new_knob_of_the_work_parts_the_ranking_and_is_shown():
    stored_before, off, on = made(1.0), made(2.0, adapter_rank=0), made(0.5, adapter_rank=16)
    assert [[entry.time_s for entry in group] for group in rank([stored_before, off, on])] == [[1, 2], [0.5]]
    assert "adapter_rank=16" in heading(on.spec, {}, {})
    assert "adapter_rank" not in heading(off.spec, {}, {})
    assert overview([off, on], set()).varied == ["adapter_rank"]


@pytest.mark.usefixtures("adapter_rank")
def test_a_result_from_before_a_knob_matches_only_one_that_has_it_off():
    comparison = compare([made(1.0)], [made(2.0, adapter_rank=16), made(1.0, adapter_rank=0)])
    assert ([row.verdict for row in comparison.series[0].rows], comparison.changes) == (["same"], {})
    with pytest.raises(BadInput, match=r"adapter_rank \(0 and 16\)"):
        compare([made()], [made(adapter_rank=16)])


def test_a_switch_that_one_side_lacks_parts_them_where_it_is_on():
    old = made()
    old.spec["engine"] = {"name": "autosp"}
    assert compare([old], [made(engine__optimizer_offload=False)]).series
    for switch in ("optimizer_offload", "tp_overlap"):
        with pytest.raises(BadInput, match=rf"--ignore engine\.{switch}"):
            compare([old], [made(**{f"engine__{switch}": True})])


def test_a_searched_switch_is_part_of_a_layout():
    on, off = (made(tp=2, engine__optimizer_offload=value) for value in (True, False))
    assert layout_name({"tp": 2, "engine.optimizer_offload": True}) == "tp=2 engine.optimizer_offload=true"
    assert [content.name(run, set()) for run in (on, off)] == ["llama tp=2 engine.optimizer_offload=true", "llama tp=2"]
    assert content.config(on)["optimizer_offload"] is True
    assert (len(rank([on, off])), overview([on, off], set()).varied) == (1, ["optimizer_offload"])


def test_unmodelled_settings_are_named_in_every_view_and_ranked_apart(capsys):
    plain, odd = made(2.0, seed=0), with_method(made(1.0, seed=1), unmodelled=["--spare 3"])
    assert [len(group) for group in rank([plain, odd])] == [1, 1]
    views = [markdown(of_results("sweep", [plain, odd])), comparison_markdown(compare([odd], [odd]))]
    views.append(content.summary(odd)["note"])
    for show, shown in ((show_run, odd), (show_sweep, [plain, odd])):
        show(shown)
        views.append(capsys.readouterr().out)
    for text in views:
        assert "no prediction or MFU: the estimator does not know what --spare 3 does." in text


def test_an_imported_log_with_unmodelled_settings_is_other_work():
    log = made(environment={"imported_from": "a.log"})
    with pytest.raises(BadInput, match="--ignore unmodelled"):
        compare([log], [with_method(log, unmodelled=["--spare 3"])])


def test_a_predicted_load_is_never_shown_as_measured(capsys):
    loads = [result(status="estimated", workload="serve", rate=rate) for rate in (1.0, 1e6)]
    show_sweep(loads)
    show_estimate(loads[0])
    terminal = capsys.readouterr().out
    for text in (terminal, markdown(of_results("sweep", loads))):
        assert "Predicted, not measured" in text
        assert "Measured" not in text
    assert "would not keep up with rate=1e+06" in terminal
    assert of_results("sweep", loads).sections[0].answer.layouts == ["rate=1.0"]


@pytest.mark.parametrize("name", ["plan", "rlhf"])
def test_a_plan_says_that_it_is_predicted_whatever_its_engine(name, tmp_path, capsys):
    folder = open_folder(Path(shutil.copytree(Path(__file__).parents[1] / "stored/format-1" / name, tmp_path / name)))
    folder.plan.spec["engine"] = {"name": "megatron"}
    summarize(folder)
    assert capsys.readouterr().out.startswith("Predicted best: ")
    assert "predicted for" in (folder.path / "report.md").read_text().lower()


def test_a_run_that_counts_its_own_flops_is_not_said_to_lack_its_mfu(capsys):
    show_run(with_method(made(metrics={"mfu": 0.4}), unmodelled=["--spare 3"]))
    assert "It has no prediction: the estimator" in capsys.readouterr().out
