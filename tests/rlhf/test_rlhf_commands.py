import csv
import shlex

import pytest

from runner import api
from runner.cli.compose import one_request
from runner.core.sweep import Sweep
from runner.resolve.freeze import Cluster, freeze
from runner.rlhf.planning.make_plan import make_plan
from runner.rlhf.planning.plan import read_any_plan

WORK = "workload=rlhf arch=llama3-8b hardware=h100-80gb gpus=16 global_batch=128 input_len=1024 output_len=1024"


def test_a_row_keeps_the_servers_limits_and_the_correlation(meshrunner, tmp_path):
    job = ["-m", "engine=estimator", *WORK.split(), "algorithm=grpo", "placement.actor_generate.tp=2", "tp=4"]
    plain, limited = (meshrunner(*job, *more) for more in ([], ["max_seqs=8", "group_correlation=0.5"]))
    assert (time_s := float(limited.rows[0]["predicted_step_time_s"])) > 1.2 * float(
        plain.rows[0]["predicted_step_time_s"]
    )
    assert meshrunner("predict", limited.out / "results.csv", "--out", tmp_path / "again.csv").code == 0
    with (tmp_path / "again.csv").open(newline="") as file:
        assert float(next(csv.DictReader(file))["predicted_step_time_s"]) == pytest.approx(time_s)


def test_a_plan_is_shown_stored_and_given_back(meshrunner, tmp_path):
    ran = meshrunner("plan", *WORK.split(), "roles.critic=llama3.2-1b", "launcher=local")
    assert ran.code == 0, ran.text
    for told in ("not a measurement", "actor_generate", "idle", "winner/verl.sh"):
        assert told in ran.text
    assert "one layout for everything" in (ran.out / "report.md").read_text()
    script = (ran.out / "winner" / "verl.sh").read_text().replace("\\\n", "")
    assert shlex.split(script, comments=True) == ["python", "-m", *read_any_plan(ran.out).verl, "$@"]
    plan, times_s = read_any_plan(ran.out), [float(row["predicted_step_time_s"]) for row in ran.rows]
    assert times_s == sorted(times_s) and plan.gain_over_one_layout == pytest.approx(times_s[-1] / times_s[0] - 1)

    again = meshrunner(*plan.placements[0].overrides)
    assert (again.code, again.result["status"], again.result["metrics"]) == (0, "estimated", {})
    assert again.result["predicted"]["step_time_s"] == pytest.approx(times_s[0]) and "It fits" in again.text

    assert meshrunner("predict", ran.out / "results.csv", "--out", tmp_path / "again.csv").code == 0
    with (tmp_path / "again.csv").open(newline="") as file:
        assert [float(row["predicted_step_time_s"]) for row in csv.DictReader(file)] == pytest.approx(times_s)

    for check, call in zip(plan.measuring, plan.placements[0].predicted["calls"], strict=True):
        request, _ = one_request(check.overrides)
        (point,) = freeze([request], Cluster.of([request]), dry_run=True)
        assert point.status is None, point.reason
        assert point.spec["engine"]["name"] == ("megatron" if call["does"] == "train" else "vllm")
        assert (point.spec["arch"]["name"], point.spec["tp"]) == (call["arch"], call["layout"]["tp"])
        assert check.expected_s == pytest.approx(point.predicted.get("step_time_s") or point.predicted["latency_s"])


@pytest.mark.parametrize("framework", ["pytorch-fsdp", "deepspeed"])
def test_a_plan_is_given_back_under_a_framework_that_lacks_a_usual_choice(rlhf, framework):
    plan = make_plan(rlhf(f"arch=llama3-8b gpus=8 algorithm=grpo engine.framework={framework}"))
    assert plan.placements
    for placement in plan.placements:
        assert api.estimate(*placement.overrides)["step_time_s"] == pytest.approx(placement.predicted["step_time_s"])


@pytest.mark.parametrize("words", ["--config-name=job", f"{WORK} algorithm=grpo parallelism=ours"])
def test_each_call_can_be_measured_though_a_config_file_describes_the_iteration(meshrunner, tmp_path, words):
    (tmp_path / "conf" / "parallelism").mkdir(parents=True)
    (tmp_path / "conf" / "parallelism" / "ours.yaml").write_text("{tp: 2, zero: 1}")
    (tmp_path / "conf" / "job.yaml").write_text(
        "{defaults: [config, override arch: llama3-8b, override hardware: h100-80gb, _self_], workload: rlhf, "
        "algorithm: grpo, gpus: 8, global_batch: 64, output_len: 512, zero: 1, roles: {reward: llama3.2-1b}}"
    )
    plan = read_any_plan(meshrunner("plan", "--config-dir", "conf", *words.split()).out)
    for check in plan.measuring:
        ran = meshrunner("--config-dir", "conf", *check.overrides, "dry_run=true")
        assert ran.code == 0, ran.text
        predicted = Sweep.open(ran.out).points[0].predicted
        assert check.expected_s == pytest.approx(predicted.get("step_time_s") or predicted["latency_s"])


def test_a_plan_names_the_settings_that_verls_command_lacks(meshrunner):
    given = ("precision=fp8", "recompute_layers=4", "engine.optimizer=adam_8bit")
    carried = ("algorithm=grpo", "recompute=full", "max_seqs=64", "engine.memory_share=0.5")
    ran = meshrunner("plan", *WORK.split(), *carried, *given)
    for text in (ran.text, (ran.out / "report.md").read_text()):
        assert f"verl's command leaves out {' '.join(given)}, which" in " ".join(text.split())
