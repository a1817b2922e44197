import json
import shutil
from pathlib import Path

import pytest

from runner.core.errors import BadInput
from runner.core.sweep import Sweep
from runner.reporting.folder import open_folder
from runner.reporting.plan_rows import listed_entries
from runner.reporting.report.of_plan import of_plan
from runner.reporting.summarize import summarize

STORED = Path(__file__).parents[1] / "stored" / "format-1"


def copied(name, tmp_path):
    return Path(shutil.copytree(STORED / name, tmp_path / name))


@pytest.mark.parametrize(
    ("name", "kind", "shown"),
    [
        ("sweep/0", "run", "Result: "),
        ("sweep", "sweep", "Results: "),
        ("plan", "plan", "To measure"),
        ("rlhf", "plan", "An iteration takes"),
        ("tune", "tuning", "Winner, #"),
    ],
)
def test_each_kind_of_folder_is_known_and_summarized(name, kind, shown, tmp_path, capsys):
    folder = open_folder(copied(name, tmp_path))
    assert (folder.kind, summarize(folder)) == (kind, 0)
    assert shown in capsys.readouterr().out
    assert (folder.path / "report.html").exists() == (kind != "run")


def test_a_served_plan_is_numbered_in_its_own_order_and_not_by_throughput():
    plan = open_folder(STORED / "plan").plan
    slow, fast = (
        plan.best[0].model_copy(
            update={"layout": {"gpus": 8, "tp": tp}, "predicted": plan.best[0].predicted | {"tokens_per_s": speed}}
        )
        for tp, speed in ((2, 100.0), (4, 900.0))
    )
    served = plan.model_copy(update={"best": [slow, fast], "load": {"rate": 5}})
    assert [(entry.place, entry.name) for entry in of_plan("p", STORED, served).entries] == [(1, "tp=2"), (2, "tp=4")]


def test_a_folder_with_nothing_of_ours_is_refused(tmp_path):
    with pytest.raises(BadInput, match="holds no run or sweep, and no plan"):
        open_folder(tmp_path)


def test_points_are_counted_without_parsing_them(tmp_path, monkeypatch):
    points = Sweep.open(STORED / "sweep").points
    Sweep.create(tmp_path, points)
    monkeypatch.delattr(Sweep, "open")
    assert open_folder(tmp_path).point_count == len(points) > 1


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_points_are_counted_in_a_file_that_was_laid_out_anew(indent, tmp_path):
    stored = json.loads((STORED / "sweep" / "sweep.json").read_text())
    (tmp_path / "sweep.json").write_text(json.dumps(stored, indent=indent))
    assert open_folder(tmp_path).point_count == len(stored["points"])


def test_a_plans_table_with_a_layout_cell_emptied_is_refused(tmp_path):
    folder = open_folder(copied("plan", tmp_path))
    assert "recompute=selective" in listed_entries(folder.plan, folder.path)[0].name
    table = folder.path / "results.csv"
    table.write_text(table.read_text().replace(",selective,", ",,"))
    with pytest.raises(BadInput, match="a row has no recompute"):
        listed_entries(folder.plan, folder.path)
