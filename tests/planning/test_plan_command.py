import csv
import shlex
import shutil
from pathlib import Path

import pytest

from runner.planning.plan import OWN_COLUMNS
from runner.rlhf.planning.plan import read_any_plan


@pytest.mark.parametrize(
    "line",
    [
        "arch=qwen2vl-7b hardware=h100-80gb gpus=16 seq_len=16384 hardware.internode_gbps_per_node=400",
        "arch=mixtral-8x7b hardware=h200 workload=generate engine.kv_precision=fp8 max_tpot_s=0.05",
        "arch=llama3-8b hardware=l40s workload=serve rate=30 max_ttft_s=1 seed=3",
        "arch=qwen3-32b hardware=h100-80gb gpus=8 seq_len=4096",
    ],
)
def test_predict_gives_a_plans_table_back(meshrunner, tmp_path, line):
    ran = meshrunner("plan", *line.split(), env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert ran.code == 0, ran.text
    assert "not measurements" in ran.text
    assert " torch\n" not in ran.text and " wandb\n" not in ran.text
    speeds = [float(row["predicted_tokens_per_s_per_gpu"]) for row in ran.rows]
    assert "rate=" in line or speeds == sorted(speeds, reverse=True)
    best = read_any_plan(ran.out).best[0].layout
    assert all(ran.rows[0][key.removeprefix("engine.")] == str(value).lower() for key, value in best.items())

    assert meshrunner("predict", ran.out / "results.csv", "--out", tmp_path / "again.csv").code == 0
    with (tmp_path / "again.csv").open(newline="") as file:
        again = list(csv.DictReader(file))
    figures = [key for key in ran.rows[0] if key.startswith("predicted_") and key != "predicted_fits"]
    own = list(filter(OWN_COLUMNS.fullmatch, ran.rows[0]))
    assert own and not any(other[key] for other in again for key in own)
    figures = [key for key in figures if "highest" not in key and key not in own]  # which only a search finds
    for row, other in zip(ran.rows, again, strict=True):
        assert [float(other[key]) for key in figures] == pytest.approx([float(row[key]) for key in figures], rel=1e-12)


@pytest.mark.engine
def test_the_printed_sweep_measures_the_best_few(meshrunner):
    words = ["engine=autosp", "arch=llama", "device=cpu", "gpus=1", "global_batch=2", "seq_len=32", "iters=1"]
    planned = meshrunner("plan", *words, "warmup=0", "top=2", out="a plan")
    sweep = next(line for line in (planned.out / "report.md").read_text().splitlines() if "points=" in line)
    ran = meshrunner(*shlex.split(sweep)[3:])
    assert ran.statuses == ["ok", "ok"], ran.text
    for pick, result in zip(read_any_plan(planned.out).best, ran.results, strict=True):
        assert {key: result["spec"][key] for key in pick.layout} == pick.layout
        assert result["predicted"]["step_time_s"] == pytest.approx(pick.predicted["step_time_s"])


def test_a_used_folder_and_a_list_of_values_are_refused(meshrunner):
    words = ["plan", "arch=llama3-405b", "hardware=h100-80gb", "gpus=8"]
    first = meshrunner(*words, out="plan")
    assert first.code == 0 and "No layout fits" in first.text and first.rows == []
    assert "holds results already" in meshrunner(*words, out="plan").text
    several = meshrunner(*words, "tp=2,4")
    assert several.code == 2 and "tp=2,4 has several values" in several.text


def test_one_estimate_shows_its_parts_its_fit_and_its_bottleneck(meshrunner):
    work = ["engine=estimator", "arch=llama3-70b", "hardware=h100-80gb"]
    stalled = meshrunner(*work, "tp=8", "pp=8", "global_batch=2", "micro_batch=1")
    assert stalled.code == 0
    for told in ("not a measurement", "90% interval", "activations", "It fits", "Bottleneck: pipeline bubble"):
        assert told in stalled.text
    assert "It does not fit" in meshrunner(*work).text
    assert "in waves" in meshrunner(*work, "workload=generate", "tp=4", "batch=4096").text


def test_a_script_is_planned_only_over_the_keys_that_it_is_told(meshrunner):
    script = ("engine=command", "engine.runs_arch=true", "engine.argv=train --tp {tp}")
    rows = meshrunner("plan", *script, "arch=llama3.2-1b", "hardware=h100-80gb", "gpus=8").rows
    assert len({row["tp"] for row in rows}) > 1
    assert {(row["pp"], row["zero"], row["recompute"], row["micro_batch"]) for row in rows} == {("1", "0", "none", "1")}


def test_a_served_plan_of_format_1_opens_as_a_served_load(in_process, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("served-format-1"), tmp_path / "plan")
    plan = read_any_plan(folder)
    assert (plan.spec["workload"], plan.spec["concurrency"], plan.spec["batch"]) == ("serve", 6, None)
    code, text = in_process("report", "plan")
    assert code == 0, text
    assert "concurrency=6" in (folder / "report.md").read_text()
