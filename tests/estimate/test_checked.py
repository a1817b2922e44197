"""Intervals widen as a job moves away from the published runs, and a plan says so."""

import pytest
from estimate_specs import spec_of

from runner.estimate.checked import beyond_checks, checked
from runner.estimate.layouts import Layouts
from runner.estimate.predict import predict
from runner.estimate.setting import Setting
from runner.planning.make_plan import make_plan

JOB = {"gpus": 8, "zero": 1, "recompute": "full", "micro_batch": 1}


def reach(spec):
    predicted = predict(spec)
    return predicted["step_time_s_high"] / predicted["step_time_s"]


def remark(spec):
    return beyond_checks(Setting.of(spec), Layouts.of(spec))


def test_a_usual_job_gets_no_remark():
    assert remark(spec_of("llama3-8b", **JOB)) is None


def test_each_doubling_past_the_longest_run_widens_the_interval():
    longest = int(checked().largest["train"]["dense"]["seq_len"])
    specs = [spec_of("llama3-8b", **JOB, seq_len=longest * factor) for factor in (1, 2, 4)]
    assert reach(specs[0]) < reach(specs[1]) < reach(specs[2])
    assert f"seq_len={2 * longest} (those reach {longest})" in remark(specs[1])


def test_a_gpu_with_no_run_and_no_timings_has_a_wider_interval():
    timed, relative = (spec_of("llama3.2-1b", gpu, seq_len=4096) for gpu in ("a100-80gb", "a10g"))
    assert reach(relative) > 1.05 * reach(timed) and "hardware=a10g" in remark(relative)


def test_a_plan_says_it_in_one_line(asked):
    plan, _ = make_plan(asked("arch=llama3.2-1b hardware=a10g gpus=2"))
    assert sum("no published run checks hardware=a10g" in line for line in plan.assumptions) == 1


def test_transformers_experts_have_an_interval_that_reaches_their_loop():
    """Before version 5, and in a checkpoint's own code, the experts run one after another."""

    def predicted(**engine):
        job = {"gpus": 8, "zero": 3, "seq_len": 2048, "micro_batch": 1}
        return predict(spec_of("qwen3-30b-a3b", engine={"framework": "transformers-deepspeed", **engine}, **job))

    unstated, looped = predicted(), predicted(fusions={"grouped_experts": False})
    assert looped["step_time_s"] > 1.5 * unstated["step_time_s"]
    assert unstated["step_time_s_high"] == pytest.approx(looped["step_time_s_high"], rel=0.05)
