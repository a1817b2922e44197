import csv
import html
import json
import re
import shlex

import pytest
import yaml

from runner import api
from runner.cli.compose import one_request
from runner.core.knobs import with_keys
from runner.core.spec import KNOBS, RunSpec
from runner.engines.base import load_engine
from runner.estimate.predict import predict
from runner.planning.make_plan import make_plan
from runner.reporting.plan_rows import listed_entries, unsure
from runner.resolve.freeze import Cluster, freeze
from runner.rlhf.planning.plan import read_any_plan

H100 = "hardware=h100-80gb"


def frozen(overrides):
    request, _ = one_request(overrides)
    (point,) = freeze([request], Cluster.of([request]), dry_run=True)
    assert point.status in (None, "estimated"), point.reason
    return point


@pytest.mark.parametrize(
    ("line", "engines"),
    [
        ("arch=llama3-8b gpus=16", {"megatron", "autosp"}),
        ("arch=llama3-70b gpus=32 precision=fp8 engine.fusions.rotary=false", {"megatron"}),
        ("arch=qwen3-30b-a3b gpus=32 seq_len=16384", {"megatron"}),
        ("arch=qwen3-32b gpus=8 seq_len=4096", {"megatron", "autosp"}),
        ("arch=llama3-8b gpus=8 workload=forward", {"autosp"}),
        ("arch=llama3-8b gpus=8 engine.loss_tile=512", {"autosp"}),
        ("arch=qwen2vl-7b gpus=64 seq_len=65536", {"autosp"}),
        ("arch=qwen2vl-7b gpus=8 engine=autosp engine.loss_tile=512 parallelism=ulysses", {"autosp"}),
        ("arch=llama3-70b workload=generate max_tpot_s=0.04", {"vllm"}),
        ("arch=llama3-8b gpus=16 engine.framework=nanotron", {"estimator"}),
        ("arch=llama3-8b gpus=16 engine=estimator", {"estimator"}),
        ("arch=qwen2vl-7b gpus=8 tp=2", {"estimator"}),
    ],
)
def test_each_rows_command_runs_its_layout_and_gets_its_prediction(asked, line, engines):
    plan, _ = make_plan(asked(f"{line} {H100} launcher=local launcher.memory_gib=2000"))
    assert set(plan.engines) == engines and len(plan.best) == len(plan.points) == 5
    for pick in (*plan.best, *unsure(plan)):
        # The local launcher has one node, and a dry run asks only whether the engine takes the layout.
        spec = api.spec(*pick.overrides)
        assert (spec.engine.name, spec.workload) == (pick.engine, plan.spec["workload"])
        assert {key: KNOBS[key].of(spec) if key in KNOBS else spec.gpus for key in pick.layout} == pick.layout
        stored = RunSpec.parse(with_keys(plan.spec | {"engine": plan.engines[pick.engine]}, pick.layout))
        for predicted in (predict(spec), predict(stored)):
            for name in ("tokens_per_s", "device_memory_gib", "host_memory_gib"):
                assert predicted[name] == pytest.approx(pick.predicted[name], rel=1e-9)


@pytest.mark.parametrize(
    "line",
    [
        "arch=llama3-405b gpus=1024 global_batch=1536 seq_len=8192 precision=fp8",
        "arch=deepseek-v3 gpus=1024 global_batch=8192 seq_len=4096",
        "arch=qwen3-235b-a22b gpus=256 global_batch=2048 seq_len=4096",
        "arch=qwen3-32b gpus=8 seq_len=4096",
    ],
)
def test_the_winner_of_a_large_model_passes_a_dry_run(asked, line):
    space = asked(f"{line} {H100}")
    winner = make_plan(space)[0].best[0]
    point = frozen([*winner.overrides, "launcher.gpus_per_node=8"] if "gpus=8 " not in line else winner.overrides)
    assert point.spec["engine"]["name"] == "megatron" and point.predicted["fits"]
    assert point.predicted["step_time_s"] == pytest.approx(winner.predicted["step_time_s"])
    assert point.spec["precision"] == space.spec.precision and not point.spec["engine"].get("optimizer")


def test_one_line_says_why_no_engine_can_and_the_estimator_goes_on(asked):
    plan, _ = make_plan(asked(f"arch=qwen2vl-7b {H100} gpus=8 pp=2"))
    assert "\n" not in plan.assumptions[0]
    assert all(words in plan.assumptions[0] for words in ("No engine", "vision tower", "pp=2"))
    assert {pick.engine for pick in plan.best} == {"estimator"}


def test_another_framework_is_planned_within_its_rules(asked):
    _, ranking = make_plan(asked(f"arch=llama3-70b {H100} gpus=64 engine.framework=pytorch-fsdp"))
    columns = ranking.lead.ranked.columns()
    assert set(columns["pp"].tolist()) == {1} and 1 not in columns["zero"]


def test_a_knob_that_the_engine_refuses_for_this_work_is_in_no_row(asked):
    line = f"engine=megatron arch=llama3-8b {H100} gpus=16 seq_len=32768 global_batch=16"
    assert make_plan(asked(line))[1].lead.ranked.columns()["cp"].max() > 1
    plan, ranking = make_plan(asked(f"{line} arch.window=4096 arch.window_layers=32"))  # its ring has no window
    assert len(plan.best) == 5 and ranking.lead.ranked.columns()["cp"].max() == 1


def test_a_server_on_many_gpus_has_replicas_and_one_is_measured(asked):
    best = make_plan(asked(f"arch=llama3-8b {H100} workload=generate gpus=16"))[0].best[0]
    assert best.engine == "vllm" and best.layout["dp"] > 1
    assert predict(api.spec(*best.overrides))["latency_s"] == pytest.approx(best.predicted["latency_s"])


def test_what_may_fit_is_marked_and_does_not_win(in_process, tmp_path):
    words = ["arch=llama3-8b", H100, "gpus=8", "tp=1", "pp=1", "cp=1", "sp=1", "zero=1", "micro_batch=1"]
    need_gib = predict(api.spec("engine=megatron", *words[:5], *words[7:], "global_batch=64"))["device_memory_gib"]
    short = f"hardware.memory_gib={need_gib * 0.99:.2f}"
    code, text = in_process("plan", "engine=megatron", *words, "global_batch=64", short, "out=plan")
    plan = read_any_plan(tmp_path / "plan")
    assert code == 0 and "might run out of memory" in text
    assert plan.best[0].predicted["fits"] and plan.best[0].layout["recompute"] != "none"
    for pick in plan.may_fit:
        assert not pick.predicted["fits"] and not pick.predicted["would_prune"]
        assert pick.gpu_hours < plan.best[0].gpu_hours


def test_a_layout_that_outgrows_the_host_does_not_fit(asked):
    line = f"arch=qwen3-32b {H100} gpus=8 seq_len=4096"
    host_gib = make_plan(asked(line))[0].best[0].predicted["host_memory_gib"]
    assert host_gib > 12 * 32.8e9 / 2**30  # Adam's moments and the master weights
    plan, _ = make_plan(asked(f"{line} launcher.memory_gib=200"))
    assert any("host's memory" in reason for reason in plan.dropped)
    assert all(pick.predicted["host_memory_gib"] <= 200 for pick in (*plan.best, *unsure(plan)))


def test_the_hosts_limit_holds_where_the_plan_adds_a_launcher(asked):
    line = f"engine=autosp arch=llama3-70b {H100} gpus=16 seq_len=4096"
    assert make_plan(asked(line))[0].best[0].predicted["host_memory_gib"] > 100
    plan, _ = make_plan(asked(f"{line} launcher.memory_gib=100"))
    assert plan.spec["launcher"] == {"name": "slurm", "memory_gib": 100}
    assert any("host's memory" in reason for reason in plan.dropped)
    assert all(pick.predicted["host_memory_gib"] <= 100 for pick in plan.best)


def test_a_node_has_no_more_than_a_large_host_unless_told(asked):
    line = f"arch=llama3-405b {H100} gpus=8"
    assert not make_plan(asked(line))[0].best
    assert make_plan(asked(f"{line} launcher.memory_gib=16384"))[0].best[0].predicted["host_memory_gib"] > 2048


@pytest.mark.parametrize(
    ("line", "engines"),
    [("arch=qwen3-30b-a3b gpus=16 seq_len=16384", {"megatron"}), ("arch=llama3.2-1b gpus=4", {"megatron", "autosp"})],
)
def test_a_plans_files_agree_on_its_winner(in_process, tmp_path, line, engines):
    code, _ = in_process("plan", H100, *line.split(), "total_tokens=1T", "out=plan")
    folder = tmp_path / "plan"
    plan, points = read_any_plan(folder), yaml.safe_load((folder / "points.yaml").read_text())
    with (folder / "results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert code == 0 and rows[0]["framework"] == points[0].pop("engine") == plan.best[0].engine
    assert all(rows[0][key.removeprefix("engine.")] == str(value).lower() for key, value in points[0].items())
    tokens_per_day = int(rows[0]["global_batch"]) * int(rows[0]["seq_len"]) / float(rows[0]["predicted_step_time_s"])
    assert float(rows[0]["predicted_days"]) == pytest.approx(1e12 / (tokens_per_day * 86400), rel=0.005)
    assert {row["framework"] for row in rows} == engines

    names = [entry.name for entry in listed_entries(plan, folder)]
    assert len(set(names)) == len(rows)

    again = {path.name: path.read_text() for path in api.export(*plan.best[0].overrides, out=tmp_path / "job")}
    winner = {path.name: path.read_text() for path in (folder / "winner").iterdir()}
    assert again.keys() == winner.keys() and again["megatron_flags.txt"] == winner["megatron_flags.txt"]

    traces = load_engine(plan.best[0].engine).traceable(api.spec(*plan.best[0].overrides)) is not None
    assert ("runner rehearse -m" in (folder / "report.html").read_text()) == traces
    assert json.loads((folder / "plan.json").read_text())["best"][0]["days"] == pytest.approx(plan.best[0].days)


def test_where_nothing_is_likely_to_fit_it_offers_to_rehearse_what_may(in_process, tmp_path):
    words = ["engine=megatron", "arch=llama3-8b", H100, "gpus=8", "dp=8", "zero=1", "micro_batch=1", "recompute=none"]
    words += ["global_batch=64", "engine.optimizer_offload=false", "engine.activation_offload=false"]
    short = f"hardware.memory_gib={predict(api.spec(*words))['device_memory_gib'] * 0.99:.2f}"
    code, text = in_process("plan", *words, short, "out=plan")
    assert code == 0 and "No layout is likely to fit" in text and "python -m runner rehearse " in text
    assert "may fit, but is not likely to" in (tmp_path / "plan/report.md").read_text()
    assert not (tmp_path / "plan/winner").exists()


@pytest.mark.engine
def test_the_printed_rehearsal_traces_the_shortlist_under_each_rows_engine(meshrunner):
    words = ["arch=llama3.2-1b", "arch.layers=2", H100, "gpus=16", "dp=16", "seq_len=1024", "global_batch=32", "top=2"]
    planned = meshrunner("plan", *words)
    line = html.unescape(re.search("python -m runner rehearse -m [^<]*", (planned.out / "report.html").read_text())[0])
    ran, best = meshrunner(*shlex.split(line)[3:]), read_any_plan(planned.out).best
    assert ran.statuses == ["traced", "traced"], ran.text
    assert {pick.engine for pick in best} == {"megatron", "autosp"}
    for pick, result in zip(best, ran.results, strict=True):
        assert result["spec"]["engine"]["name"] == pick.engine
        assert {key: result["spec"][key] for key in pick.layout} == pick.layout


def test_where_full_training_is_short_of_memory_a_plan_says_what_adapters_need_and_picks_none(asked):
    job = "arch=llama3-70b hardware=a100-80gb gpus=1 global_batch=4 launcher.memory_gib=64"
    plan, _ = make_plan(asked(job))
    lora, qlora = plan.lighter_work[-2:]
    assert not plan.best and plan.spec["peft"] == "none"
    assert lora.startswith("peft=lora") and "it needs gpus=" in lora
    assert qlora.startswith("peft=qlora") and "would fit" in qlora
    point = frozen([*job.split(), *qlora.rpartition(": ")[2].split()])
    assert point.spec["peft"] == "qlora" and point.predicted["fits"]
    assert not make_plan(asked(f"arch=llama3-8b {H100} gpus=8"))[0].lighter_work


@pytest.mark.parametrize(("work", "stages"), [("arch=qwen3-8b", {2, 3}), ("arch=qwen3-32b peft=lora", {3})])
def test_one_gpu_gets_the_zero_stages_that_offload_gradients_and_weights(asked, work, stages):
    plan, _ = make_plan(asked(f"{work} hardware=rtx-5090 gpus=1 seq_len=2048 global_batch=16"))
    assert plan.best and {pick.layout["zero"] for pick in plan.best} <= stages
