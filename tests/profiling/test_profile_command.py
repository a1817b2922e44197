"""`profile` on this machine's CPU, with the real engines."""

import json

import pytest
from commands import Meshrunner

from runner.calibration.one_rank import run_of_rank
from runner.core.result import Result
from runner.estimate.measured import store

SMALL = ("arch=llama", "arch.hidden=64", "arch.vocab=512", "seq_len=32", "device=cpu")
PROFILE = ("profile", *SMALL, "engine=autosp", "gpus=1")
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def stored(root):
    (folder,) = root.glob("*/*")
    return list(store.load(store.newest_pin(folder)).timings.values())


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    """A first try with next to no budget, and then the rest."""
    folder = tmp_path_factory.mktemp("profile")
    with Meshrunner(folder, env=ONE_THREAD | {"MESHRUNNER_PROFILES": str(folder / "store")}) as meshrunner:
        brief = meshrunner(*PROFILE, "parts=operators", "budget_s=0.0001")
        first = stored(folder / "store")
        yield meshrunner, brief, first, meshrunner(*PROFILE, "warmup=1", "iters=2")


def test_a_small_budget_goes_to_the_shape_that_takes_most_of_the_step(profiled):
    _, brief, (first,), _ = profiled
    assert brief.code == 0 and "the budget ended before" in brief.text
    assert first.kind in ("linear", "attention") and first.seconds.keys() == {"forward", "backward"}
    assert 32 in (first.shape.get("rows"), first.shape.get("length"))


def test_profiling_again_times_only_what_is_missing(profiled):
    meshrunner, _, (first,), rest = profiled
    assert rest.code == 0, rest.text
    wanted = [one["shape"] for one in rest.results[0]["spec"]["engine"]["wanted"]]
    assert len(wanted) > 20 and first.shape not in wanted
    again = meshrunner(*PROFILE)
    assert again.code == 0 and "Nothing is missing" in again.text and not again.out.exists()


def test_operators_and_the_engines_layers_are_stored_and_no_step_time_is_claimed(profiled):
    meshrunner, _, _, rest = profiled
    timings = stored(meshrunner.folder / "store")
    assert {timing.kind for timing in timings} == {"linear", "attention", "stream", "adam", "layers"}
    layers = [timing.seconds.keys() for timing in timings if timing.kind == "layers"]
    assert layers == [{"block", "embedding", "head", "optimizer"}] * 2
    assert all(result["metrics"] == {} for result in rest.results)
    assert "the CPU, not on GPUs" in rest.text


def test_an_estimate_of_another_shape_then_rests_on_them(profiled):
    ran = profiled[0](*SMALL, "engine=estimator", "engine.framework=autosp", "seq_len=48", "arch.layers=3")
    assert ran.result["predicted"]["profiled_share"] > 0.9
    assert "of the time rests on measured operators" in ran.text


@pytest.mark.engine
def test_prefill_and_decode_are_timed_for_generation(meshrunner, tmp_path):
    words = ("workload=generate", "arch=moe", "arch.hidden=64", "arch.vocab=256", "gpus=1", "batch=2", "input_len=16")
    ran = meshrunner("profile", *words, "device=cpu", "profile=store", "engine=estimator", env=ONE_THREAD)
    assert ran.code == 0, ran.text
    timings = stored(tmp_path / "store")
    assert {timing.kind for timing in timings} == {"linear", "attention", "decode", "stream"}
    assert any(timing.shape.get("groups", 1) > 1 for timing in timings)
    assert all(timing.seconds.keys() == {"forward"} for timing in timings)


def test_collectives_are_timed_within_and_across_slurm_nodes(on_slurm, tmp_path):
    ran = on_slurm("profile", *SMALL, "launcher=slurm", "parts=collectives", "profile=store", "budget_s=4")
    assert ran.statuses == ["ok", "ok"], ran.text
    assert len(ran.results[1]["environment"]["hosts"]) == 2
    timed = {(one.kind, one.shape["size"], one.shape["local"]) for one in stored(tmp_path / "store")}
    kinds = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send")
    assert timed >= {(kind, 2, 2) for kind in kinds} | {("all_reduce", 4, 2)}


@pytest.mark.engine
def test_one_rank_of_a_wide_layout_runs_alone_and_is_no_step_time(meshrunner):
    layout = ("tp=4", "pp=2", "dp=8", "zero=1", "global_batch=16", "micro_batch=1")
    ran = meshrunner("profile", "one_rank=true", "engine=megatron", *SMALL, *layout, "iters=2", env=ONE_THREAD)
    assert ran.code == 0, ran.text
    assert ran.result["metrics"].keys() == {"rank_compute_s", "peak_memory_gib"}
    assert "step_time_s" not in json.dumps(ran.result) and "is no step time" in ran.text
    assert len(list(ran.out.glob("ranks/*.jsonl"))) == 1
    run = run_of_rank(Result.model_validate(ran.result))
    assert (run.spec.gpus, run.spec.engine.name, list(run.measured)) == (64, "megatron", ["peak_memory_gib"])


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (("profile", "profile=none"), "no place to keep timings"),
        (("profile", "parts=kernels"), "parts"),
        (("profile", "device=cpu", "hardware=h100-80gb"), "holds only for the hardware"),
        (("profile", "one_rank=true", "engine=estimator"), "engine=megatron"),
        (("engine=estimator", "hardware=h100-80gb", "profile=nowhere"), "holds no timings"),
        (("engine=profile",), "is not an option"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(meshrunner, words, told):
    ran = meshrunner(*words)
    assert (ran.code, told in ran.text, "Traceback" in ran.text) == (2, True, False), ran.text
