import csv
import math
import random
import re
import subprocess

import pytest
import yaml

from runner import api
from runner.core.errors import BadInput
from runner.planning.bill import checkpoints
from runner.planning.make_plan import make_plan
from runner.rlhf.planning.plan import read_any_plan

JOB = "arch=llama3-8b seq_len=4096 global_batch=256 total_tokens=300B engine=megatron"


def planned(in_process, tmp_path, line):
    code, text = in_process("plan", *line.split(), "out=plan")
    assert code == 0, text
    with (tmp_path / "plan" / "results.csv").open(newline="") as file:
        return read_any_plan(tmp_path / "plan"), list(csv.DictReader(file)), text


@pytest.mark.parametrize(("mtbf_hours", "save_s", "restart_s"), [(50_700, 60, 600), (8000, 300, 1200)])
def test_the_time_lost_is_that_of_a_simulated_job(asked, mtbf_hours, save_s, restart_s):
    keys = f"gpu_mtbf_hours={mtbf_hours} checkpoint_s={save_s} restart_s={restart_s}"
    found = checkpoints(asked(f"{JOB} hardware=h100-80gb gpus=8192 {keys}"))

    def stretch(interval_s):
        chance, wall_s, segments = random.Random(0), 0.0, 40_000
        for _ in range(segments):
            needed_s = interval_s + save_s
            while (lasted_s := chance.expovariate(8192 / (mtbf_hours * 3600))) < needed_s:
                wall_s, needed_s = wall_s + lasted_s, restart_s + interval_s + save_s
            wall_s += needed_s
        return wall_s / (segments * interval_s)

    assert found.interval_s == pytest.approx(math.sqrt(2 * save_s * found.failure_s), rel=0.15)  # Young's
    assert found.stretch == pytest.approx(stretch(found.interval_s), rel=0.05)
    assert stretch(found.interval_s) < min(stretch(found.interval_s / 2), stretch(found.interval_s * 2))


def test_the_cheapest_in_time_comes_first_and_each_row_is_its_own_plan(in_process, tmp_path, asked):
    clusters = "hardware=a100-80gb,h100-80gb price_per_gpu_hour=1,3 gpus=32,128 deadline_days=10"
    plan, rows, text = planned(in_process, tmp_path, f"{JOB} {clusters}")
    days, costs = ([float(row[f"predicted_{name}"]) for row in rows] for name in ("days", "cost"))
    in_time = [cost for cost, own in zip(costs, days, strict=True) if own <= 10]
    assert (len(rows), costs[: len(in_time)]) == (4, sorted(in_time))
    assert 0 < len(in_time) < 4 and min(costs) < costs[0]  # the cheapest of all is late
    for row, pick in zip(rows, plan.best, strict=True):
        alone = make_plan(asked(" ".join(pick.cluster.overrides)))[0].best[0]
        price = {"a100-80gb": 1, "h100-80gb": 3}[pick.cluster.spec["hardware"]["name"]]
        assert (pick.layout, pick.days) == (alone.layout, alone.days)
        assert pick.cost == pytest.approx(pick.days * 24 * pick.layout["gpus"] * price)
        assert float(row["predicted_cost_low"]) < pick.cost < float(row["predicted_cost_high"])
        assert api.spec(*pick.overrides).hardware.name == pick.cluster.spec["hardware"]["name"]
    first = yaml.safe_load((tmp_path / "plan" / "points.yaml").read_text())[0]
    assert text.startswith(f"Cheapest within 10 days: {first['gpus']} x {first['hardware']}\n")
    assert (tmp_path / "plan" / "winner" / "job.sbatch").exists()
    assert in_process("predict", "plan/results.csv", "--out", "again.csv")[0] == 0


def test_with_no_gpus_it_finds_the_fewest_that_keep_the_deadline(in_process, tmp_path, asked):
    job = f"{JOB} hardware=h100-80gb"
    (best,) = planned(in_process, tmp_path, f"{job} deadline_days=8")[0].best
    assert best.days <= 8
    for gpus in range(8, best.layout["gpus"], 8):
        assert make_plan(asked(f"{job} gpus={gpus}"))[0].best[0].days > 8


def test_a_deadline_that_the_batch_cannot_keep_is_said_with_the_quickest(in_process, tmp_path):
    plan, rows, text = planned(in_process, tmp_path, f"{JOB} hardware=h100-80gb global_batch=8 deadline_days=0.5")
    assert text.startswith("No cluster keeps the deadline of 0.5 days. The quickest: ")
    assert (rows[0]["predicted_keeps_deadline"], "larger global_batch" in text) == ("false", True)
    assert plan.best[0].layout["gpus"] >= 32


def test_a_kind_that_cannot_do_the_work_is_named_and_the_others_are_ranked(in_process, tmp_path):
    _, rows, text = planned(in_process, tmp_path, f"{JOB} precision=fp8 gpus=16 hardware=a100-80gb,h100-80gb")
    assert (len(rows), "16 x a100-80gb is left out" in text) == (1, True)


def test_serving_plans_are_ranked_by_the_cost_of_their_tokens(tmp_path):
    load = {"arch": "llama3-8b", "workload": "serve", "rate": 30, "max_tpot_s": 0.05}
    frame = api.plan(**load, hardware=["h100-80gb", "l40s"], price_per_gpu_hour=[100, 1], out=tmp_path / "plan")
    assert list(frame["predicted_cost"] / frame["predicted_gpu_hours"]) == pytest.approx([1, 100])
    assert "vllm serve" in (tmp_path / "plan" / "report.md").read_text()


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("hardware=h100-80gb,b200 price_per_gpu_hour=1,2,3", "has 3 values, and hardware has 2"),
        ("hardware=h100-80gb deadline_days=9", "Give total_tokens="),
        ("hardware=h100-80gb restart_s=10m", "restart_s is for the days"),
        ("hardware=h100-80gb workload=serve total_tokens=1B deadline_days=9", "means nothing to workload=serve"),
        ("hardware=h100-80gb,b200 workload=rlhf", "takes one hardware"),
        ("hardware=h100-80gb,b200 top=3", "top means nothing"),
        ("hardware=h100-80gb,h1000", "h1000"),
    ],
)
def test_what_cannot_be_compared_is_refused(tmp_path, words, told):
    with pytest.raises(BadInput, match=told):
        api.plan("arch=llama3-8b", *words.split(), out=tmp_path / "plan")


@pytest.mark.parametrize(
    "line",
    [
        "arch=deepseek-v3 hardware=h100-80gb gpus=1024 total_tokens=14.8T price_per_gpu_hour=2",
        f"{JOB} hardware=h100-80gb,mi300x deadline_days=5 price_per_gpu_hour=2.5,2",
        "arch=llama3-8b hardware=l40s workload=serve rate=30 max_ttft_s=1 price_per_gpu_hour=1",
        "arch=llama3-8b hardware=h100-80gb workload=generate",
        "arch=llama3.2-1b hardware=h100-80gb gpus=8 workload=rlhf algorithm=grpo",
    ],
    ids=["train", "clusters", "serve", "generate", "rlhf"],
)
def test_a_plan_leads_with_its_answer_and_a_command_that_a_shell_reads_whole(in_process, tmp_path, line):
    plan, _, text = planned(in_process, tmp_path, line)
    lines = text.splitlines()
    assert re.match("Predicted best: |Cheapest", lines[0])
    assert (max(map(len, lines)) <= 100, len(lines) < 40) == (True, True), text
    assert any(line.startswith("    ") for line in lines[:12])
    if typed := re.search(r"To measure it:\n((?:.*\\\n)*.*)", text):
        words = subprocess.run(["sh", "-c", f"printf '%s\\n' {typed[1]}"], capture_output=True, text=True).stdout
        assert words.split("\n")[3:-1] == plan.best[0].overrides


def test_a_larger_cluster_that_costs_less_is_named(in_process, tmp_path):
    job = "arch=llama3-70b engine=megatron total_tokens=15T deadline_days=60 global_batch=2048 seq_len=8192"
    plan, _, text = planned(in_process, tmp_path, f"{job} hardware=h100-80gb price_per_gpu_hour=2.5")
    cheapest = min((one for one in plan.other_sizes if one.days <= 60), key=lambda one: one.cost)
    assert cheapest.cost < plan.best[0].cost and cheapest.layout["gpus"] > plan.best[0].layout["gpus"]
    assert not text.startswith("Cheapest") and f"{cheapest.layout['gpus']:,} x h100-80gb would cost" in text


@pytest.mark.parametrize(
    ("typed", "told"),
    [("deadline_day=3", "Did you mean deadline_days?"), ("repeat=2", "repeats"), ("gpus=8,", "ends in a comma")],
)
def test_a_slip_of_typing_is_named(in_process, typed, told):
    code, text = in_process("plan", "arch=llama3-8b", "hardware=h100-80gb", typed)
    assert (code, told in text) == (2, True), text
