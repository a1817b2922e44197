import itertools
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runner.core.errors import BadInput
from runner.core.record import PluginConfig
from runner.core.spec import CallPlacement
from runner.estimate.predict import predict
from runner.resolve.spec import resolve
from runner.rlhf.cost.iteration import Iteration
from runner.rlhf.cost.placement import given_placement
from runner.rlhf.cost.predict import predicted
from runner.rlhf.planning import options
from runner.rlhf.planning.make_plan import make_plan

SHARES = (0.3, 0.8)


def every_way(spec, position, held):
    """Each mesh and layout of one call, costed as engine=estimator costs a given one."""
    call, is_home = spec.algorithm.calls[position], spec.algorithm.home(spec.algorithm.calls[position].role) == position
    axes = {"first_gpu": range(spec.gpus), "gpus": range(1, spec.gpus + 1), "tp": (1, 2, 4), "pp": (1, 2, 3, 4)}
    axes |= {"memory_share": SHARES} if call.does == "generate" else {"micro_batch": (1, 2)}
    axes |= {"recompute": ("none", "full")} if call.does == "train" else {}
    axes |= {"offload": (False, True)} if is_home else {}
    axes |= {key: [value] for key, value in held.items() if key in axes}
    graph = spec.algorithm.model_copy(update={"calls": (call.model_copy(update={"after": ()}),)})
    work = Iteration(spec).works[position]
    spec = spec.model_copy(update={"engine": PluginConfig(name=spec.engine.name)})  # a switch may be another call's
    for values in itertools.product(*axes.values()):
        place = CallPlacement(**dict(zip(axes, values, strict=True)))
        if place.first_gpu + place.gpus <= spec.gpus and place.gpus % (place.tp * place.pp) == 0:
            alone = Iteration(spec.model_copy(update={"algorithm": graph, "placement": {call.name: place}}))
            alone.works = [work]  # what it does with its logits depends on the other calls
            try:
                yield given_placement(alone)[0]
            except BadInput:
                continue


@pytest.mark.parametrize(
    "line",
    [
        "gpus=2 hardware.memory_gib=26 algorithm=grpo roles.reward=none pp=1 micro_batch=1",
        "gpus=4 hardware.memory_gib=40 algorithm=grpo roles.reward=none roles.reference=none asynchronous=true "
        "pp=1 tp=1 micro_batch=2",
        "gpus=4 hardware.gpus_per_node=2 hardware.memory_gib=16 algorithm=dpo",
        "gpus=2 hardware.memory_gib=60 roles.reward=none roles.reference=none pp=1 tp=1 micro_batch=2 recompute=none",
    ],
)
def test_the_search_equals_brute_force(rlhf, monkeypatch, line):
    monkeypatch.setattr(options, "MEMORY_SHARES", SHARES)
    work = "arch=llama3.2-1b input_len=1024 output_len=1024 engine.optimizer_offload=false cp=1"
    space = rlhf(f"{work} {'global_batch=1' if 'dpo' in line else 'global_batch=8 samples=1'} {line}")
    spec, iteration, least_s = space.spec, Iteration(space.spec), math.inf
    held = {key: value for key, value in space.fixed.items() if key != "gpus"}
    ways = [list(every_way(spec, position, held)) for position in range(len(iteration.works))]
    for placed in itertools.product(*ways):
        block = predicted(iteration, placed)
        if block["fits"] and not block["tight"]:
            least_s = min(least_s, block["step_time_s"])
    plan = make_plan(space)
    assert plan.placements[0].predicted["step_time_s"] == pytest.approx(least_s, rel=1e-8)
    assert plan.lower_bound_s == pytest.approx(least_s, rel=1e-8)


@settings(max_examples=settings().max_examples // 5, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    arch=st.sampled_from(["llama3.2-1b", "llama3-8b", "qwen3-32b", "mixtral-8x7b"]),
    gpus=st.sampled_from([4, 8, 12, 24]),
    algorithm=st.sampled_from(["ppo", "dpo", "grpo", "grpo asynchronous=true", "ppo roles.critic=llama3.2-1b"]),
    output_len=st.sampled_from([1, 200, 3000]),
)
def test_every_placement_of_a_plan_could_run(rlhf, asked, arch, gpus, algorithm, output_len):
    plan = make_plan(
        rlhf(f"arch={arch} gpus={gpus} algorithm={algorithm} output_len={output_len} global_batch=48 cp=1")
    )
    may_not_fit = gpus < 24 and not arch.startswith("llama")
    assert plan.placements or (may_not_fit and plan.ways_out)
    for placement in plan.placements:
        block = placement.predicted
        calls = {call["name"]: call for call in block["calls"]}
        for call in calls.values():
            assert call["resident_gib"] + call["active_gib"] <= 0.9 * 80
            assert all(calls[name]["end_s"] <= call["start_s"] for name in call["after"])
            assert call["first_gpu"] + call["gpus"] <= gpus
        for one, other in itertools.combinations(calls.values(), 2):
            own, others = (set(range(call["first_gpu"], call["first_gpu"] + call["gpus"])) for call in (one, other))
            assert not own & others or one["end_s"] <= other["start_s"] or other["end_s"] <= one["start_s"]
        assert sum(block["breakdown_s"].values()) == pytest.approx(block["step_time_s"])
        assert (
            plan.lower_bound_s
            <= plan.placements[0].predicted["step_time_s"] * (1 + 1e-9)
            <= block["step_time_s"] * 1.001
        )
        again = predict(resolve(asked(" ".join(placement.overrides)).request.values))
        assert again["step_time_s"] == pytest.approx(block["step_time_s"])
        assert again["peak_memory_gib"] == pytest.approx(block["peak_memory_gib"])


def test_given_keys_are_held(rlhf):
    held = "pp=2 placement.actor_generate.tp=2 placement.actor_train.first_gpu=8 placement.reference_score.offload=true"
    plan = make_plan(rlhf(f"arch=llama3-8b gpus=16 algorithm=grpo {held}"))
    calls = {call["name"]: call for call in plan.placements[0].predicted["calls"]}
    assert {call["layout"]["pp"] for call in calls.values()} == {2}
    assert calls["actor_generate"]["layout"]["tp"] == 2 and calls["actor_train"]["first_gpu"] == 8
    assert calls["reference_score"]["offload"]
    with pytest.raises(BadInput, match="actor_train has no valid layout with tp=3"):
        make_plan(rlhf("arch=llama3-8b gpus=16 algorithm=grpo placement.actor_train.tp=3"))


@pytest.mark.parametrize(
    "held", ["parallelism=fsdp", "zero=0 sequence_parallel=false tp=2", "recompute=full engine.optimizer_offload=true"]
)
def test_the_overrides_of_a_placement_keep_what_was_held(rlhf, asked, held):
    best = make_plan(rlhf(f"arch=llama3.2-1b gpus=8 algorithm=grpo global_batch=16 cp=1 {held}")).placements[0]
    again = predict(resolve(asked(" ".join(best.overrides)).request.values))
    for key in ("step_time_s", "peak_memory_gib"):
        assert again[key] == pytest.approx(best.predicted[key])


def test_when_nothing_fits_it_names_the_calls_and_the_gpus_that_would_do(rlhf):
    plan = make_plan(rlhf("arch=llama3-70b gpus=2 algorithm=dpo cp=1"))
    assert not plan.placements and "cannot hold actor_train" in plan.ways_out[0]
    assert make_plan(rlhf(f"arch=llama3-70b algorithm=dpo cp=1 {plan.ways_out[1].rpartition(' ')[2]}")).placements


def test_a_plan_offloads_no_more_than_the_host_may_hold(rlhf):
    def best(limit=""):
        plan = make_plan(rlhf(f"arch=llama3-8b gpus=4 hardware.memory_gib=80 global_batch=16 output_len=256 {limit}"))
        return plan.placements[0].predicted if plan.placements else plan.ways_out

    free = best()
    limit_gib = free["host_memory_gib"] - 5
    held = best(f"launcher.memory_gib={limit_gib}")
    assert held["fits"] and held["host_memory_gib"] <= limit_gib
    assert "launcher.memory_gib" in best("launcher.memory_gib=10")[0]
