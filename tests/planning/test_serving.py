"""Plans for a served load."""

import json
import shlex

import pytest

from runner import api
from runner.estimate.predict import predict
from runner.planning.serving.make_plan import make_plan
from runner.reporting.served_plan import tuning_overrides

LOAD = "hardware=h100-80gb workload=serve input_len=1000 output_len=200"
LIMITS = "max_ttft_s=0.5 max_tpot_s=0.02"


@pytest.fixture
def planned(asked):
    return lambda line: make_plan(asked(f"{LOAD} {line}"))[0]


def estimated(line, layout, **changes):
    return predict(api.spec("engine=estimator", *f"{LOAD} {line}".split(), **layout | changes))


@pytest.mark.parametrize("percentile", [50, 99])
def test_the_highest_rate_keeps_the_limits_at_the_percentile_and_a_tenth_more_does_not(planned, percentile):
    line = f"arch=llama3-8b {LIMITS} percentile={percentile}"
    best = planned(f"{line} gpus=1").best[0]
    rate = best.predicted["highest_rate_per_s"]
    assert (
        best.predicted["highest_rate_per_s_low"]
        < rate
        == best.layout["rate"]
        < best.predicted["highest_rate_per_s_high"]
    )
    kept, broken = (estimated(line, best.layout, rate=each)["within_limits_share"] for each in (rate, 1.1 * rate))
    assert kept >= percentile / 100 > broken


def test_a_rate_gets_the_fewest_replicas_that_keep_the_limits_and_their_cost(planned):
    line = f"arch=llama3-70b {LIMITS.replace('0.02', '0.04')}"
    best = planned(f"{line} rate=40 price_per_gpu_hour=2").best[0]
    gpus, replicas = best.layout["gpus"], best.layout["dp"]
    assert replicas > 1 and best.predicted["within_limits_share"] >= 0.95
    fewer = {"dp": replicas - 1, "gpus": gpus - gpus // replicas}
    assert estimated(line, best.layout | fewer)["within_limits_share"] < 0.95
    assert best.cost == pytest.approx(2 * gpus / 3600 / (40 * 200) * 1e6)
    one = api.spec(*best.overrides)
    assert (one.engine.name, one.dp, one.rate) == ("vllm", 1, pytest.approx(40 / replicas, rel=0.01))


def test_the_commands_have_the_planned_limits(planned):
    plan = planned(f"arch=llama3-8b {LIMITS}")
    words, layout = shlex.split(plan.server_command), plan.best[0].layout
    assert words[:2] == ["vllm", "serve"]
    for flag, key in (("--max-num-seqs", "max_seqs"), ("--max-num-batched-tokens", "max_batched_tokens")):
        assert words[words.index(flag) + 1] == str(layout[key])
    tuned = api.spec(*tuning_overrides(plan))
    assert (tuned.rate, tuned.max_seqs, tuned.max_batched_tokens) == (None, None, layout["max_batched_tokens"])


def test_given_limits_are_held(planned):
    layout = planned(f"arch=llama3-8b {LIMITS} max_seqs=24 max_batched_tokens=700").best[0].layout
    assert (layout["max_seqs"], layout["max_batched_tokens"]) == (24, 700)


def test_clients_queue_only_where_a_limit_bounds_their_wait(planned):
    best = planned("arch=llama3-8b concurrency=500 max_tpot_s=0.03").best[0]
    assert best.layout["max_seqs"] * best.layout["dp"] >= 500 and best.predicted["ttft_s"] < 2


def test_too_few_gpus_are_told_how_many_would_do(planned):
    plan = planned(f"arch=llama3-8b {LIMITS} gpus=1 rate=200")
    assert not plan.best
    gpus = int(plan.ways_out[0].rpartition("gpus=")[2].rstrip("."))
    assert planned(f"arch=llama3-8b {LIMITS} gpus={gpus} tp=1 pp=1 rate=200").best


def test_limits_that_one_request_breaks_are_told(planned):
    plan = planned("arch=llama3-70b max_tpot_s=0.001")
    assert not plan.best and "With one request at a time" in plan.ways_out[0]


def test_ranks_that_share_experts_are_one_replica_whose_command_estimates(planned):
    plan = planned("arch=qwen3-30b-a3b gpus=4 tp=1 ep=4 max_tpot_s=0.05")
    (best,) = plan.best
    assert "--data-parallel-size 4" in plan.server_command and tuning_overrides(plan) is None
    assert predict(api.spec(*best.overrides))["tpot_s"] == pytest.approx(best.predicted["tpot_s"])


def test_a_rate_that_a_real_server_sustained_gets_its_one_gpu(planned):
    """The llm-inferno project served Llama-3.1-8B on an H100 at such rates."""
    assert planned("arch=llama3-8b rate=18 arrivals=even").best[0].layout["gpus"] == 1


def test_the_report_draws_latency_against_load_with_the_limits(meshrunner):
    ran = meshrunner("plan", *f"arch=llama3-8b {LOAD} {LIMITS}".split())
    assert ran.code == 0 and "python -m runner tune " in ran.text, ran.text
    data = json.loads((ran.out / "report.html").read_text().partition('id="data">')[2].partition("</script>")[0])
    charts = {chart["title"]: chart["figure"]["data"] for chart in data["sections"][0]}
    curve, limit = charts["Time for each later token"]
    assert curve["y"] == sorted(curve["y"]) and curve["y"][0] < limit["y"][0] == 20 < curve["y"][-1]


def test_a_recording_is_planned_for_the_engine_that_replays_it(asked, tmp_path):
    rows = [f"{row * 0.1 + row % 3 * 0.03},{200 + 37 * (row % 50)},{20 + row % 90}" for row in range(400)]
    (path := tmp_path / "trace.csv").write_text("\n".join(["arrival_s,input_len,output_len", *rows]))
    plan, _ = make_plan(asked(f"arch=llama3-8b hardware=h100-80gb workload=serve dataset={path} rate=60 {LIMITS}"))
    best = plan.best[0]
    assert (best.engine, best.layout["rate"]) == ("vllm", 60) and best.layout["dp"] > 1
    assert api.spec(*best.overrides).arrivals == api.spec(*tuning_overrides(plan)).arrivals == "recorded"
