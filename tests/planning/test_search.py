import itertools

import numpy as np
import pytest

from runner.core.errors import BadInput
from runner.estimate.predict import predict
from runner.planning import candidates
from runner.planning import search as searching
from runner.planning.make_plan import make_plan
from runner.planning.search import search
from runner.planning.shortlist import distinct, pareto_front
from runner.resolve.spec import resolve

H100 = "hardware=h100-80gb"
OFFLOAD = "engine.optimizer_offload"


def rows(ranked):
    return [ranked.layout(position) for position in range(len(ranked))]


def test_it_finds_what_trying_each_layout_as_a_run_finds(asked):
    space = asked(f"arch=moe {H100} gpus=4 global_batch=4 vpp=1")
    degrees = (1, 2, 4)
    axes = dict.fromkeys(("tp", "pp", "cp", "sp", "ep", "micro_batch"), degrees)
    axes |= {"zero": range(4), "sequence_parallel": (False, True), "recompute": ("none", "selective", "full")}
    times = {}
    for values in itertools.product(*axes.values()):
        layout = dict(zip(axes, values, strict=True))
        split = layout["tp"] * layout["pp"]
        idle_switch = (layout["sequence_parallel"] and layout["tp"] == 1) or (layout["zero"] and split == 4)
        if idle_switch or split * layout["cp"] * layout["sp"] > 4:
            continue
        try:
            times[values] = predict(resolve(space.request.values | layout))["step_time_s"]
        except BadInput:
            continue
    ranked = search(space.barring(set(space.free_keys) - set(axes))).ranked
    found = dict(zip((tuple(row[key] for key in axes) for row in rows(ranked)), ranked.estimate.time_s, strict=True))
    assert found == pytest.approx(times, rel=1e-9)
    assert (np.diff(ranked.estimate.time_s) >= -1e-12).all()


def test_small_blocks_and_a_short_list_keep_the_same_best(asked, monkeypatch):
    space = asked(f"arch=llama3-8b {H100} gpus=16 global_batch=64 sp=1")
    whole = search(space)
    monkeypatch.setattr(candidates, "BLOCK", 500)
    monkeypatch.setattr(searching, "MOST_KEPT", 600)
    pieces = search(space)
    assert rows(pieces.ranked) == rows(whole.ranked.take(slice(600)))
    assert (pieces.dropped, pieces.considered) == (whole.dropped, whole.considered)
    assert whole.considered == len(whole.ranked) + whole.dropped.total()


@pytest.mark.parametrize(
    "held", [{"tp": 2}, {"dp": 4}, {"pp": 2, "vpp": 2}, {"zero": 0, "recompute": "full"}, {"micro_batch": 2}, {"sp": 2}]
)
def test_a_given_key_is_held_and_so_is_the_global_batch(asked, held):
    words = " ".join(f"{key}={value}" for key, value in held.items())
    _, found = make_plan(asked(f"arch=llama3-8b {H100} gpus=16 {words}"))
    columns = found.lead.ranked.columns()
    assert len(found.ranked) > 10
    assert {key: set(columns[key].tolist()) for key in held} == {key: {value} for key, value in held.items()}
    assert set(columns["gpus"].tolist()) == {16}
    assert len(set(columns["global_batch"].tolist())) == 1


def test_a_chosen_engine_gets_only_what_it_can_run(asked):
    space = asked(f"engine=autosp arch=qwen2vl-7b {H100} gpus=8 seq_len=16384 global_batch=8")
    found = search(space)
    assert {row["sp"] for row in rows(found.ranked)} == {1, 2, 4, 8}
    assert {row["tp"] for row in rows(found.ranked)} == {1}
    for row in rows(found.ranked):
        assert resolve(space.request.values | row).engine.name == "autosp"


def test_what_barely_fits_is_not_ranked_with_what_is_safe(asked):
    plan, ranking = make_plan(asked(f"arch=llama3-70b {H100} gpus=32 global_batch=128"))
    found = ranking.lead
    used_gib = found.ranked.estimate.allocated_gib + found.ranked.estimate.memory_gib["context"]
    assert used_gib.max() <= 0.9 * 80
    assert len(found.tight) and not any(pick.tight for pick in plan.best)

    tight = " ".join(f"{key}={value}" for key, value in found.tight.layout(0).items())
    plan, _ = make_plan(asked(f"arch=llama3-70b {H100} {tight} engine.optimizer_offload=false"))
    assert [pick.tight for pick in plan.best] == [True]


def test_the_best_few_split_the_model_in_different_ways(asked):
    ranked = search(asked("arch=gpt3-175b hardware=a100-80gb gpus=256 global_batch=512")).ranked
    chosen = distinct(ranked, 5)
    assert chosen[0] == 0
    assert len({(row["tp"], row["pp"]) for row in rows(ranked.take(chosen))}) == 5
    assert all(row["tp"] <= 8 for row in rows(ranked.take(chosen)))


def test_with_no_gpus_it_takes_a_node_or_the_fewest_that_fit(asked):
    small, _ = make_plan(asked(f"arch=llama3-8b {H100}"))
    large, _ = make_plan(asked(f"arch=llama3-70b {H100}"))
    assert small.best[0].layout["gpus"] == 8
    assert large.best[0].layout["gpus"] in (24, 32)  # 18 bytes for each of 70.6B parameters fill 15 GPUs
    assert "gpus=8" in small.assumptions[0] and "global_batch" in small.assumptions[1]


def test_when_nothing_fits_it_names_the_least_that_would(asked):
    line = f"arch=gpt3-175b {H100} global_batch=96 launcher.memory_gib=512"  # a boundless host could hold it all
    plan, _ = make_plan(asked(f"{line} gpus=8"))
    assert not plan.best and not plan.limited
    enough = plan.ways_out[1].rpartition(" ")[2]
    assert make_plan(asked(f"{line} {enough}"))[0].best

    plan, _ = make_plan(asked(f"arch=llama3-8b {H100} gpus=8 tp=1 pp=1 zero=0"))
    assert not plan.best and any("zero=0 were left out" in way for way in plan.ways_out)


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("gpus=6 tp=3", "tp=3 does not divide heads=32"),
        ("gpus=8 tp=16", "gpus=8 is not a multiple of tp=16"),
        ("gpus=8 dp=3", "dp=3"),
        ("gpus=8 dp=8 global_batch=12", "global_batch=12"),
        ("gpus=8 engine=autosp pp=2", "pp=2"),
        ("gpus=2000000", "at most 1,048,576 GPUs"),
        ("gpus=8 top=0", "top=0"),
        ("gpus=8 max_tpot_s=1", "means nothing to workload=train"),
    ],
)
def test_fixed_keys_that_leave_no_layout_are_bad_input(asked, words, told):
    with pytest.raises(BadInput, match=told):
        make_plan(asked(f"arch=llama3-8b {H100} {words}"))


def test_generation_searches_the_batch_within_the_limits(asked):
    line = f"arch=llama3-70b {H100} workload=generate"
    free, (limited, found) = make_plan(asked(line))[0], make_plan(asked(f"{line} max_tpot_s=0.03 max_ttft_s=2"))
    found = found.lead
    assert found.ranked.estimate.tpot_s.max() <= 0.03 and found.ranked.estimate.ttft_s.max() <= 2
    assert limited.best[0].gpu_hours > free.best[0].gpu_hours
    assert limited.best[0].layout["dp"] == 1 and limited.best[0].layout["batch"] > 1

    latency, cost = found.ranked.estimate.time_s, found.ranked.gpu_s_per_token
    chosen = pareto_front(latency, cost)
    assert chosen[0] == latency.argmin() and chosen[-1] == cost.argmin()
    assert not any(((latency < latency[one]) & (cost < cost[one] / 1.02)).any() for one in chosen)

    hopeless, _ = make_plan(asked(f"{line} max_tpot_s=0.001"))
    assert not hopeless.best and hopeless.limited and "quickest later token" in hopeless.ways_out[0]


def test_a_served_load_is_no_search_over_arrays(asked):
    with pytest.raises(BadInput, match=r"workload=serve is simulated.*api\.plan"):
        search(asked(f"arch=llama3-8b {H100} workload=serve"))


def test_gpu_hours_and_cost_follow_from_the_step_time(asked):
    plan, _ = make_plan(
        asked(
            f"arch=llama3-8b {H100} gpus=8 global_batch=64 total_tokens=2e12 price_per_gpu_hour=2.5 "
            "checkpoint_s=0 restart_s=0"
        )
    )
    best = plan.best[0]
    hours = 2e12 / (64 * 4096) * best.predicted["step_time_s"] * 8 / 3600
    assert (best.gpu_hours, best.cost) == pytest.approx((hours, 2.5 * hours))


@pytest.mark.parametrize("engine", ["", "engine=megatron"])
def test_offload_is_searched_where_nothing_else_fits_well(asked, engine):
    line = f"arch=qwen3-32b {H100} seq_len=4096 {engine}"  # 16 bytes for each of 32.8B parameters fill 8 GPUs
    plan, found = make_plan(asked(f"{line} gpus=8"))
    best = plan.best[0]
    assert best.layout[OFFLOAD] and not best.tight
    assert f"{OFFLOAD}=true" in next(pick for pick in plan.best if pick.overrides).overrides
    assert plan.points[0][OFFLOAD]
    assert plan.considered == len(found.ranked) + sum(plan.dropped.values())
    assert any(OFFLOAD in sentence for sentence in plan.assumptions)
    assert OFFLOAD not in make_plan(asked(f"{line} {plan.ways_out[-1].rpartition(' ')[2]}"))[0].best[0].layout

    held, _ = make_plan(asked(f"arch=qwen3-32b {H100} seq_len=4096 engine=megatron gpus=8 {OFFLOAD}=false"))
    assert not any(pick.layout[OFFLOAD] or not pick.tight for pick in held.best)
    assert f"A layout would do if {OFFLOAD}=false were left out." in held.ways_out


@pytest.mark.parametrize(
    "line",
    ["arch=gpt3-175b launcher.memory_gib=512", f"arch=llama3-70b {OFFLOAD}=false", "arch=gpt3-175b engine=megatron"],
)
def test_the_keys_of_the_leanest_layout_need_the_memory_that_is_stated(asked, line):
    space = asked(f"{line} {H100} gpus=8 seq_len=2048")
    needs, _, keys = make_plan(space)[0].ways_out[0].removesuffix(").").partition(" (")
    run = asked(f"{line} {H100} seq_len=2048 {keys}").request
    assert f"needs {predict(resolve(run.values, run.explicit_keys))['device_memory_gib']:,.1f} GiB" in needs


def test_a_setting_that_the_estimator_does_not_know_is_refused_by_name(asked):
    with pytest.raises(BadInput, match=r"does not know what .*--mtp-num-layers"):
        asked(f"engine=megatron arch=llama3-8b {H100} gpus=8 engine.extra_args='--mtp-num-layers=1'")
