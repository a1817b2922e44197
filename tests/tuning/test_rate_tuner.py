"""`tune workload=serve`, on vLLM's CPU build."""

import json

import pytest

TUNE = "tune engine=vllm arch=llama device=cpu workload=serve input_len=32 output_len=8 requests=12 max_seqs=4 warmup=1"
SLOW = "hardware.host_speed=0.01"
"""So that the search starts at a rate which even a busy machine keeps."""


def outcome(ran):
    return json.loads((ran.out / "tune.json").read_text())["outcome"]


@pytest.mark.engine
def test_it_measures_rates_on_one_loaded_model_and_goes_on_when_resumed(meshrunner):
    ran = meshrunner(*TUNE.split(), SLOW, "max_ttft_s=60", "max_runs=2", "margin=0.001")
    assert (ran.code, ran.statuses, outcome(ran)["stop"]) == (0, ["ok", "ok"], "runs"), ran.text
    assert [(ran.out / point / "ranks").exists() for point in "01"] == [True, False]
    first, second = (result["spec"]["rate"] for result in ran.results)
    assert first == outcome(ran)["rates"]["predicted"] != second
    assert all(result["predicted"]["ttft_s"] and result["metrics"]["ttft_s"] for result in ran.results)
    assert ran.results[outcome(ran)["winner"]]["spec"]["rate"] == outcome(ran)["rates"]["kept"]
    assert (ran.out / "calibration.json").exists() and "vllm" in " ".join(outcome(ran)["exports"])

    assert meshrunner("resume", ran.out, "max_runs=3").code == 0
    assert len({result["spec"]["rate"] for result in ran.results}) == outcome(ran)["runs"] == 3


def test_a_dry_run_starts_from_the_plans_rate(meshrunner):
    job = "engine=vllm arch=llama3-8b hardware=h100-80gb workload=serve max_tpot_s=0.02 gpus=1"
    planned = meshrunner("plan", *job.split(), "engine.api_server=false").rows[0]
    ran = meshrunner("tune", *job.split(), "launcher=slurm", "dry_run=true")
    assert ran.code == 0, ran.text
    assert float(ran.text.partition("rate=")[2].split()[0]) == pytest.approx(float(planned["rate"]), rel=0.05)


def test_too_few_requests_to_prove_a_rate_are_refused(in_process):
    code, text = in_process(*TUNE.split(), "requests=5")
    assert code == 2 and "requests=5 would be one burst" in text and "requests=12" in text
