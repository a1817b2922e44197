"""One step of a server, against hand calculations and what must hold of any server."""

from dataclasses import replace

import numpy as np
import pytest
from estimate_specs import spec_of

from runner.core.hardware import cpu_hardware, load_preset
from runner.estimate.constants import Constants, priors
from runner.estimate.layouts import Layouts
from runner.estimate.predict import predict
from runner.estimate.server_step import Batch, ServerStep
from runner.estimate.setting import Setting

H200 = load_preset("h200")
DECODING = Batch(decodes=16.0, context=1000.0)
KINDS = ["llama3-8b", "deepseek-v3", "deepseek-v3.2", "gpt-oss-20b", "gemma4-31b", "qwen3-next-80b-a3b"]


def server(arch="llama3-8b", hardware=H200, constants=None, **keys):
    spec = spec_of(arch, workload="generate", **keys).model_copy(update={"hardware": hardware})
    setting = Setting.of(spec, priors())
    setting = replace(setting, constants=Constants(**priors().constants | (constants or {})))
    return ServerStep(setting, Layouts.of(spec).as_floats())


def waited_s(step, batch):
    return step.time(batch).parts_s["host"]


def experts_read(step, tokens):
    work = step.work(tokens, tokens)
    operators = (op for cost, _ in step.shape.served_blocks for op in cost.operators(work))
    return next(op.groups for op in operators if op.name.startswith("expert"))


def test_one_request_takes_a_little_longer_than_reading_the_weights():
    read_s = 2 * (70_553_706_496 - 128_256 * 8192) / 4.8e12  # the embedding is only looked up
    assert read_s < server("llama3-70b").time(Batch(decodes=1.0, context=100.0)).total_s < 1.4 * read_s


def test_decoding_reads_the_whole_cache():
    cache_s = 64 * 8000 * (32 * 2 * 8 * 128 * 2) / 4.8e12
    assert cache_s < server().time(Batch(decodes=64.0, context=8000.0)).decode_attention_s < 1.5 * cache_s


def test_a_long_prompt_runs_below_the_peak_and_above_half_of_it():
    flops = 8192 * 2 * 6_979_321_856 + 32 * 4 * 4096 * 8192**2 / 2
    assert flops / 989e12 < server().time(Batch(1.0, 8192.0)).total_s < 2 * flops / 989e12


@pytest.mark.parametrize("arch", KINDS)
def test_a_mixed_step_reads_the_weights_once_and_attends_for_both(arch):
    step = server(arch, tp=4)
    prompt, decoding, both = (step.time(b) for b in (Batch(1.0, 256.0), DECODING, Batch(1.0, 256.0, 0.0, 16.0, 1000.0)))
    assert prompt.decode_attention_s == decoding.prompt_attention_s == 0
    assert both.prompt_attention_s == pytest.approx(prompt.prompt_attention_s)
    assert both.decode_attention_s == pytest.approx(decoding.decode_attention_s)
    prompt_s, decoding_s, both_s = (sum(one.device_s.values()) for one in (prompt, decoding, both))
    assert max(prompt_s, decoding_s) < both_s < prompt_s + 0.5 * decoding_s


@pytest.mark.parametrize("arch", KINDS)
def test_the_chunks_of_a_prompt_attend_to_as_much_as_the_whole(arch):
    step = server(arch)
    chunks_s = sum(step.time(Batch(1.0, 8192.0, cached=8192.0 * n)).prompt_attention_s for n in range(4))
    assert chunks_s == pytest.approx(step.time(Batch(1.0, 32768.0)).prompt_attention_s, rel=0.15)


@pytest.mark.parametrize("arch", KINDS)
def test_an_array_of_batches_is_timed_as_each_alone(arch):
    step, batches = server(arch, tp=2), [DECODING, Batch(2.0, 3000.0), Batch(1.0, 100.0, 4000.0, 600.0, 50.0)]
    together = step.time(Batch(*np.array([batch[:5] for batch in batches]).T))
    assert together.total_s == pytest.approx([step.time(batch).total_s for batch in batches])


def test_a_recurrence_decodes_in_the_same_time_at_any_length():
    def growth_s(arch):
        short, long = (server(arch).time(Batch(decodes=32.0, context=n)).total_s for n in (20_000.0, 100_000.0))
        return long - short

    # Of Nemotron-H's 118 layers 10 attend, and of Llama's 80 all do. Each has 8 KV heads of 128.
    assert growth_s("nemotron-h-56b") / growth_s("llama3-70b") == pytest.approx(10 / 80, rel=0.05)


def test_the_device_waits_for_a_scheduler_unless_it_overlaps_the_step():
    constants = {"persistent_step_s": 5e-4, "persistent_request_s": 1e-5}
    serial, overlapped = (server(constants=constants, engine={"year": year}) for year in (2025, 2026))
    assert waited_s(serial, DECODING) == pytest.approx(5e-4 + 16 * 1e-5)
    assert waited_s(overlapped, DECODING) < 1e-6


def test_an_overlapped_scheduler_that_is_slower_than_the_device_sets_the_pace():
    step = server("qwen2.5-0.5b", constants={"persistent_step_s": 0.01, "persistent_request_s": 1e-4})
    assert step.time(DECODING).total_s == pytest.approx(0.01 + 16 * 1e-4, rel=0.01)


def test_a_cpu_does_the_hosts_work_and_the_kernels_in_turn():
    slow = {"persistent_step_s": 0.002}
    steps = [server("qwen2.5-0.5b", cpu_hardware(8, 32.0), slow | {"inference_dispatch_s": s}) for s in (0.0, 4e-5)]
    assert waited_s(steps[0], DECODING) >= 0.002 / steps[0].setting.device.host_speed
    more_s = [waited_s(steps[1], batch) - waited_s(steps[0], batch) for batch in (DECODING, Batch(decodes=256.0))]
    assert more_s[0] == pytest.approx(more_s[1]) and more_s[0] > 24 * 8 * 4e-5 / steps[0].setting.device.host_speed


def test_only_decoding_up_to_the_largest_captured_size_is_one_graph():
    batches = Batch(decodes=512.0), Batch(decodes=513.0), Batch(1.0, 8.0, decodes=8.0)
    assert [server().time(batch).replayed for batch in batches] == [1, 0, 0]
    assert not server(engine={"eager": True}).time(DECODING).replayed


def test_a_short_prompt_on_many_gpus_waits_for_launches_once_it_is_past_the_piecewise_graphs():
    step = server(tp=8)
    piecewise, eager, longer = (step.time(Batch(1.0, tokens)) for tokens in (512.0, 513.0, 700.0))
    assert piecewise.host.launch_s < eager.host.launch_s / 2
    assert longer.total_s == pytest.approx(eager.total_s, rel=0.1)


@pytest.mark.parametrize("skew", [1e-6, 0.5, 2.0])
@pytest.mark.parametrize("ep", [1, 8])
@pytest.mark.parametrize("tokens", [1, 4, 32, 256])
def test_a_step_reads_as_many_experts_as_a_drawn_routing_does(skew, ep, tokens):
    """Of Qwen3's 128 experts a token takes 8, here by Gumbel's trick. The busiest rank counts."""
    random, draws = np.random.default_rng(0), 200
    popularity = np.log(random.gamma(1 / skew, size=(draws, 1, 128)))
    chosen = np.argsort(popularity + random.gumbel(size=(draws, tokens, 128)))[..., -8:].reshape(draws, -1)
    drawn = np.mean([np.bincount(np.unique(experts) // (128 // ep)).max() for experts in chosen])
    step = server("qwen3-30b-a3b", constants={"routing_skew": skew}, tp=8, ep=ep)
    assert experts_read(step, float(tokens)) == pytest.approx(drawn, rel=0.1 if ep == 1 else 0.15)


def test_replicas_that_share_experts_read_them_for_all_their_tokens():
    shared, one = server("deepseek-v3", dp=8, ep=8), server("deepseek-v3", tp=8, ep=8)
    assert (shared.sharers, one.sharers) == (8, 1)
    assert experts_read(shared, 4.0) == pytest.approx(experts_read(one, 32.0))
    assert shared.time(DECODING).device_s["tp"] == one.time(DECODING).device_s["ep"] == 0
    gather_s = shared.network.all_gather(shared.network.group(8.0), 8 * 16 * 7168 * 2)
    assert shared.time(DECODING).device_s["ep"] == pytest.approx(58 * 2 * gather_s)


def test_data_parallel_attention_spares_each_rank_the_other_ranks_latent_cache():
    whole = server("deepseek-v3", tp=8, ep=8).time(Batch(decodes=256.0, context=16000.0))
    own = server("deepseek-v3", dp=8, ep=8).time(Batch(decodes=32.0, context=16000.0))
    assert own.decode_attention_s < whole.decode_attention_s / 2


def test_a_prompt_on_one_replica_loads_the_experts_less_than_one_on_each():
    step, prompt = server("deepseek-v3", dp=8, ep=8), Batch(1.0, 8192.0)
    alone, all_eight = step.time(prompt._replace(mean_tokens=1024.0)), step.time(prompt)
    assert alone.prompt_attention_s == all_eight.prompt_attention_s
    assert alone.device_s["compute"] < 0.9 * all_eight.device_s["compute"]


def test_dp_attention_splits_each_expert_over_all_replicas():
    work = {"workload": "generate", "precision": "fp8", "dp": 8, "batch": 64}
    split, whole = (
        spec_of("deepseek-v3", "h200", engine={"dp_attention": True}, **work),
        spec_of("deepseek-v3", "h200", ep=8, **work),
    )
    assert predict(split)["memory_gib"]["weights"] == pytest.approx(predict(whole)["memory_gib"]["weights"], rel=1e-3)
    assert not predict(spec_of("deepseek-v3", "h200", **work))["fits"]
    assert server(dp=8, engine={"dp_attention": True}).sharers == 1  # a dense model has nothing to share


def test_sending_tokens_beats_gathering_them_over_many_nodes():
    steps = (server("deepseek-v3", dp=64, ep=64, engine={"all_to_all": choice}) for choice in (False, True))
    gathered_s, sent_s = (step.time(Batch(decodes=128.0, context=100.0)).device_s["ep"] for step in steps)
    assert sent_s < gathered_s
