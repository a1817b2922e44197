"""Generation's time, against the serving simulation over lengths that are drawn at random."""

from dataclasses import replace

import numpy as np
import pytest

from runner.core.errors import BadInput
from runner.core.traffic import Traffic
from runner.estimate.serving.scheduler import Scheduler
from runner.estimate.serving.server import Server
from runner.estimate.serving.simulation import Clients, simulate
from runner.resolve.spec import resolve
from runner.rlhf.cost.iteration import Iteration
from runner.rlhf.cost.placement import call_layouts, call_spec, given_placement
from runner.rlhf.cost.trainer import sampling_s
from runner.rlhf.planning.make_plan import make_plan

GRPO = "arch=llama3-8b algorithm=grpo roles.reward=none gpus=8 global_batch=64 samples=16 input_len=200"


def drawn_lengths(spec, rng):
    """A prompt's answers lie side by side."""
    shared = spec.group_correlation or 0.0
    own = rng.normal(size=(spec.global_batch, spec.samples))
    shape = np.exp(spec.output_spread * (shared**0.5 * rng.normal(size=(len(own), 1)) + (1 - shared) ** 0.5 * own))
    medians = np.geomspace(spec.output_len / 3, spec.output_len * 3, 400)
    means = [np.clip(median * shape, 1, spec.max_output_len).mean() for median in medians]
    median = np.interp(spec.output_len, means, medians)
    return np.clip(median * shape, 1, spec.max_output_len).round().astype(int).ravel()


def simulated_s(spec, work, placed, rng):
    lengths = drawn_lengths(spec, rng)
    framework = replace(work.setting.framework, memory_share=placed.layout["memory_share"])
    setting = replace(work.setting, framework=framework, traffic=Traffic(spec.input_len, int(lengths.max())))
    layout = call_layouts(call_spec(work, placed.mesh.gpus, dict(placed.layout)), placed.layout).as_floats()
    server, times_s = Server(setting, layout), []
    for own in np.array_split(lengths, int(layout.dp)):
        scheduler = Scheduler(server.policy, server.pool, [spec.input_len] * len(own), own.tolist())
        served = simulate([scheduler], server.table.timer(1.0, 1.0), Clients(None, len(own), [0.0] * len(own)))
        sampled_s = served.steps.repeats @ sampling_s(setting, layout.gpus, served.steps.decodes)
        times_s.append(served.last_token_s.max() + sampled_s)
    return max(times_s)


@pytest.mark.parametrize(
    ("line", "share", "waits"),
    [
        ("output_len=1000 max_output_len=4000", 0.9, False),
        ("output_len=1000 max_output_len=4000 group_correlation=0.8", 0.9, False),
        ("output_len=1000 max_output_len=4000 max_seqs=32", 0.9, True),
        ("output_len=3000 max_output_len=4000", 0.5, True),
        ("output_len=2000 output_spread=0", 0.5, True),
    ],
)
def test_generation_takes_what_a_simulated_scheduler_does(rlhf, line, share, waits):
    spec = resolve(rlhf(f"{GRPO} {line} placement.actor_generate.memory_share={share}").request.values)
    iteration, rng = Iteration(spec), np.random.default_rng(0)
    placed = given_placement(iteration)[0]
    expected_s = np.mean([simulated_s(spec, iteration.works[0], placed, rng) for _ in range(10)])
    assert (placed.cost.waves > 1) == waits
    assert placed.cost.run_s == pytest.approx(expected_s, rel=0.16 if waits else 0.09)


def test_a_plan_keeps_the_servers_limits_and_exports_them(rlhf):
    plan = make_plan(rlhf(f"{GRPO} output_len=500 max_seqs=32 max_batched_tokens=2048"))
    exported = {"actor_rollout_ref.rollout.max_num_seqs=32", "actor_rollout_ref.rollout.max_num_batched_tokens=2048"}
    assert exported <= set(plan.verl) and plan.placements[0].predicted["calls"][0]["waves"] >= 4
    assert {"max_seqs=32", "max_batched_tokens=2048"} <= set(plan.placements[0].overrides)
    assert all(command.overrides for command in plan.measuring) and "batch=32" in plan.measuring[0].overrides


@pytest.mark.parametrize(
    "line", ["algorithm=dpo max_seqs=8", "algorithm=dpo group_correlation=0.5", "algorithm=ppo group_correlation=0.5"]
)
def test_a_key_with_nothing_to_act_on_is_refused_by_name(costed, line):
    with pytest.raises(BadInput, match=line.split()[1].split("=")[0]):
        costed(f"arch=llama3-8b gpus=8 {line}")
