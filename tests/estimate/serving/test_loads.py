"""A served load, against the laws of queues and the batch that it is built on."""

import math

import numpy as np
import pytest
from estimate_specs import spec_of

from runner.estimate.cost import estimate
from runner.estimate.layouts import Layouts
from runner.estimate.predict import predict
from runner.estimate.server_step import Batch
from runner.estimate.serving.server import Load, Server
from runner.estimate.setting import Setting

LENGTHS = {"input_len": 1000, "output_len": 200}
DIRECT = {"api_server": False}


def served(arch="llama3-8b", engine=DIRECT, **load):
    return predict(spec_of(arch, workload="serve", engine=engine, **LENGTHS | load))


def server(arch="llama3-8b", **keys):
    spec = spec_of(arch, workload="serve", **LENGTHS | keys)
    return Server(Setting.of(spec), Layouts.of(spec).as_floats())


def batch(size):
    return predict(spec_of("llama3-8b", workload="generate", batch=size, **LENGTHS))


@pytest.mark.parametrize("clients", [1, 8, 64, 2000])
def test_clients_that_wait_for_each_answer_obey_littles_law(clients):
    load = served(concurrency=clients)
    assert load["requests_per_s"] * (load["ttft_mean_s"] + 199 * load["tpot_mean_s"]) == pytest.approx(clients)
    assert load["tokens_per_s"] == pytest.approx(200 * load["requests_per_s"])
    assert sum(load["breakdown_s"].values()) == pytest.approx(load["latency_s"])


def test_one_client_waits_as_long_as_a_batch_of_one_and_longer_behind_an_api_server():
    load, alone = served(concurrency=1), batch(1)
    for name in ("latency_s", "ttft_s", "tpot_s"):
        assert load[name] == pytest.approx(alone[name], rel=0.02)
    assert 0.002 < served(concurrency=1, engine=None)["ttft_s"] - load["ttft_s"] < 0.02


def test_a_burst_is_one_batch():
    load, together = served(concurrency=500, requests=64), batch(64)
    assert load["latency_s"] == pytest.approx(together["latency_s"], rel=0.03)
    assert load["ttft_s"] == pytest.approx(together["ttft_s"] / 2, rel=0.2)


def test_prompts_alone_queue_as_in_m_d_1():
    """Pollaczek and Khinchine: the mean wait is rho / (2 (1 - rho)) of the service time."""
    alone = {"input_len": 4000, "output_len": 1, "max_seqs": 1, "engine": DIRECT | {"year": 2025}}
    service_s = served(concurrency=1, **alone)["ttft_s"]
    poisson, even = (served(rate=0.6 / service_s, requests=4000, arrivals=kind, **alone) for kind in (None, "even"))
    assert poisson["ttft_mean_s"] / service_s - 1 == pytest.approx(0.6 / 0.8, rel=0.15)
    assert even["ttft_p99_s"] == pytest.approx(service_s)
    assert poisson["utilisation"] == pytest.approx(0.6, rel=0.02)


def test_the_seed_decides_the_figures():
    assert served(rate=10) == served(rate=10) != served(rate=10, seed=1)


def test_clients_beyond_the_kv_cache_wait_and_add_no_throughput():
    room = 2 * served()["largest_batch"]
    full, crowded = (served(concurrency=clients, length_spread=0.5) for clients in (room, 2 * room))
    assert crowded["fits"] and crowded["bottleneck"] == "queue"
    assert crowded["tokens_per_s"] == pytest.approx(full["tokens_per_s"], rel=0.03)


def test_a_rate_that_is_too_high_is_told_and_its_wait_grows_with_the_requests():
    most_per_s = served(concurrency=served()["largest_batch"], length_spread=0.5)["requests_per_s"]
    assert served(rate=0.93 * most_per_s)["keeps_up"]
    short, long = (served(rate=2 * most_per_s, requests=count) for count in (3000, 6000))
    assert not short["keeps_up"] and short["bottleneck"] == "queue"
    # The median request is 1,500 places further back, and each place costs half of what an answer takes.
    assert long["ttft_s"] - short["ttft_s"] == pytest.approx(1500 / (2 * most_per_s), rel=0.12)


@pytest.mark.parametrize("budget", [1024, 8192])
@pytest.mark.parametrize(
    ("arch", "keys"),
    [
        ("llama3-8b", {}),
        ("llama3-8b", {"input_len": 8000, "output_len": 20}),
        ("llama3-70b", {"tp": 4, "pp": 2}),
        ("qwen3-30b-a3b", {"dp": 4, "ep": 4}),
        ("llama3-8b", {"engine": {"framework": "sglang"}}),
        ("llama3-8b", {"engine": {"framework": "trtllm"}}),
    ],
)
def test_the_fluids_saturation_is_what_an_overloaded_simulation_answers(arch, keys, budget):
    one = server(arch, max_batched_tokens=budget, max_seqs=128, length_spread=0.3, **keys)
    count, per_s = 1000 * one.schedulers, one.saturation_per_s()
    ends_s = np.sort(one.run(Load(2 * per_s, math.inf, count))._served.last_token_s)
    assert count / 2 / (ends_s[count * 8 // 10] - ends_s[count * 3 // 10]) == pytest.approx(per_s, rel=0.12)


@pytest.mark.parametrize("arch", ["llama3-8b", "gpt-oss-20b", "qwen3-30b-a3b"])
def test_the_table_gives_the_cost_models_time_of_a_step(arch):
    one = server(arch, tp=2)
    for decodes, new, before in ((1, 0, 0), (100, 0, 0), (0, 1000, 0), (37, 700, 300), (200, 1000, 0)):
        costed_s = one.step.time(Batch(1.0 * (new > 0), 1.0 * new, 1.0 * before, 1.0 * decodes, 1100.0)).total_s
        chunks = [(0, new, before)] * (new > 0)
        assert one.table.seconds(decodes, decodes * 1100, chunks) == pytest.approx(costed_s, rel=0.04)


def test_a_smaller_budget_spreads_a_prompt_over_more_steps():
    whole, cut = (served(rate=2, input_len=4000, max_batched_tokens=budget) for budget in (8192, 256))
    assert cut["ttft_s"] > 1.2 * whole["ttft_s"]


def test_a_limit_on_sequences_trades_the_first_token_for_the_later_ones():
    free, limited = (served(concurrency=64, length_spread=0.5, max_seqs=seqs) for seqs in (None, 16))
    assert limited["tpot_s"] < 0.7 * free["tpot_s"] and limited["ttft_s"] > 10 * free["ttft_s"]


def test_a_shared_prefix_is_computed_once():
    shared, short = served(concurrency=1, input_len=8000, prefix_len=7680), served(concurrency=1, input_len=320)
    assert short["ttft_s"] <= shared["ttft_s"] < 2 * short["ttft_s"]
    uncached = served(
        concurrency=1, input_len=8000, prefix_len=7680, engine=DIRECT | {"args": {"enable_prefix_caching": False}}
    )
    assert uncached["ttft_s"] == pytest.approx(served(concurrency=1, input_len=8000)["ttft_s"])


def test_a_prompt_in_one_batch_of_a_pipeline_holds_up_the_others():
    replicas, pipeline = (served(rate=8, input_len=4000, **{key: 4}) for key in ("dp", "pp"))
    assert pipeline["tpot_s"] > 1.5 * replicas["tpot_s"]


def test_a_short_load_counts_the_time_of_its_last_answer():
    load = served(rate=0.1, requests=11, arrivals="even")
    assert load["requests_per_s"] == pytest.approx(11 / (100 + load["latency_s"]))


def test_replicas_share_the_rate():
    assert served(rate=40, dp=4)["latency_s"] == pytest.approx(served(rate=10)["latency_s"])


def test_the_share_within_the_limits_agrees_with_the_percentile():
    limit_s = served(rate=15, max_ttft_s=1, percentile=80)["ttft_percentile_s"]
    assert served(rate=15, max_ttft_s=limit_s)["within_limits_share"] == pytest.approx(0.8, abs=0.005)


def test_every_figure_has_an_interval_which_widens_towards_saturation():
    light, heavy = served(rate=2), served(rate=18)
    for name in ("ttft_s", "ttft_mean_s", "ttft_p99_s", "tpot_s", "tpot_mean_s", "tpot_p99_s", "utilisation"):
        assert light[f"{name}_low"] < light[name] < light[f"{name}_high"]
    assert heavy["tpot_s_high"] / heavy["tpot_s"] > 1.3 * light["tpot_s_high"] / light["tpot_s"]


def test_limits_of_any_size_cost_no_more_memory():
    assert served(max_seqs=10**6, max_batched_tokens=10**7)["tpot_s"] == pytest.approx(served()["tpot_s"], rel=0.02)


def test_an_array_of_loads_gives_what_each_gives_alone():
    spec = spec_of("llama3-70b", workload="serve", **LENGTHS)
    layouts = Layouts.of(
        spec,
        tp=np.array([1, 2, 4, 8]),
        rate=np.array([1, np.inf, 3, 50]),
        concurrency=np.array([np.inf, 9, np.inf, 3]),
        requests=np.array([np.inf, np.inf, 100, 50]),
    )
    together = estimate(Setting.of(spec), layouts)
    for index in range(len(layouts)):
        alone = estimate(Setting.of(spec), layouts.take(index))
        assert {name: together.metrics[name][index] for name in alone.metrics} == pytest.approx(alone.metrics)
        assert together.high_s[index] == pytest.approx(alone.high_s)
