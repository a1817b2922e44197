"""A served load, against the laws of queues and the batch that it is built on."""

import numpy as np
import pytest
from estimate_specs import spec_of

from runner.estimate.cost import estimate
from runner.estimate.layouts import Layouts
from runner.estimate.predict import predict
from runner.estimate.setting import Setting

LENGTHS = {"input_len": 1000, "output_len": 200}


def served(**load):
    return predict(spec_of("llama3-8b", workload="serve", **LENGTHS | load))


def batch(size):
    return predict(spec_of("llama3-8b", workload="generate", batch=size, **LENGTHS))


@pytest.mark.parametrize("clients", [1, 8, 64, 2000])
def test_clients_that_wait_for_each_answer_obey_littles_law(clients):
    load = served(concurrency=clients)
    assert load["requests_per_s"] * load["latency_s"] == pytest.approx(clients)
    assert load["tokens_per_s"] == pytest.approx(200 * load["requests_per_s"])
    assert load["latency_s"] == pytest.approx(load["ttft_s"] + 199 * load["tpot_s"])
    assert sum(load["breakdown_s"].values()) == pytest.approx(load["latency_s"])


def test_one_client_waits_as_long_as_a_batch_of_one():
    load, alone = served(concurrency=1), batch(1)
    for name in ("latency_s", "ttft_s", "tpot_s"):
        assert load[name] == pytest.approx(alone[name])


def test_with_no_load_given_there_are_as_many_clients_as_in_a_measured_run():
    measured = spec_of("llama3-8b", workload="serve", engine={"name": "vllm"}, device="cuda", **LENGTHS)
    assert predict(measured)["latency_s"] == pytest.approx(served()["latency_s"])


def test_others_prompts_interrupt_decoding_and_spare_the_first_token_the_whole_batchs_wait():
    load, together = served(concurrency=64), batch(64)
    assert load["ttft_s"] < load["ttft_mean_s"] < together["ttft_s"] / 10
    assert load["tpot_s"] > together["tpot_s"]


def test_clients_beyond_the_kv_cache_wait_and_add_no_throughput():
    room = served()["largest_batch"]
    full, crowded = served(concurrency=room), served(concurrency=3 * room)
    assert (full["fits"], crowded["fits"], crowded["would_prune"]) == (True, False, False)
    assert crowded["tokens_per_s"] == pytest.approx(full["tokens_per_s"])
    assert crowded["ttft_s"] - full["ttft_s"] == pytest.approx(2 * full["latency_s"])


@pytest.mark.parametrize("rate", [0.01, 3, 12])
def test_at_a_rate_as_many_are_in_flight_as_littles_law_says(rate):
    load = served(rate=rate)
    assert load["keeps_up"] and load["requests_per_s"] == rate and "queue" not in load["breakdown_s"]
    assert load["latency_s"] == pytest.approx(batch(int(np.ceil(rate * load["latency_s"])))["latency_s"])


def test_a_rate_that_is_too_high_is_told_and_its_wait_grows_with_the_requests():
    most_per_s = served(concurrency=served()["largest_batch"])["requests_per_s"]
    assert served(rate=0.99 * most_per_s)["keeps_up"]
    short, long = (served(rate=2 * most_per_s, requests=count) for count in (10_000, 20_000))
    assert not short["keeps_up"] and short["bottleneck"] == "queue"
    assert short["requests_per_s"] == pytest.approx(most_per_s, rel=0.03)
    # The median request is 5,000 places further back, and each place costs half of what an answer takes.
    assert long["ttft_s"] - short["ttft_s"] == pytest.approx(5000 / (2 * most_per_s))


def test_a_limit_on_requests_in_flight_matters_only_where_the_rate_reaches_it():
    assert served(rate=10, concurrency=500) == served(rate=10)
    limited = served(rate=10, concurrency=4)
    assert not limited["keeps_up"]
    assert limited["requests_per_s"] == pytest.approx(served(concurrency=4)["requests_per_s"])


def test_a_short_load_counts_the_time_of_its_last_answer():
    load = served(rate=1, requests=11)
    assert load["requests_per_s"] == pytest.approx(11 / (10 + load["latency_s"]))


def test_fewer_requests_than_clients_are_one_batch():
    load, together = served(concurrency=500, requests=64), batch(64)
    assert load["latency_s"] == pytest.approx(together["latency_s"])
    assert load["ttft_s"] == pytest.approx(together["ttft_s"] / 2)


def test_replicas_share_the_rate():
    assert served(rate=40, dp=4)["latency_s"] == pytest.approx(served(rate=10)["latency_s"])


def test_its_interval_is_much_wider_than_a_batchs():
    load, together = served(concurrency=16), batch(16)
    assert load["latency_s_high"] / load["latency_s"] > 1.7 > 1.3 > together["latency_s_high"] / together["latency_s"]


def test_an_array_of_loads_gives_what_each_gives_alone():
    spec = spec_of("llama3-70b", workload="serve", **LENGTHS)
    layouts = Layouts.of(
        spec,
        tp=np.array([1, 2, 4, 8, 8, 4]),
        rate=np.array([1, np.inf, 3, 500, np.inf, 2]),
        concurrency=np.array([np.inf, 9, np.inf, np.inf, 5000, 3]),
        requests=np.array([np.inf, np.inf, 100, np.inf, 6000, np.inf]),
    )
    with np.errstate(all="raise"):
        together = estimate(Setting.of(spec), layouts)
    for index in range(len(layouts)):
        alone = estimate(Setting.of(spec), layouts.take(index))
        assert together.take(index).metrics == pytest.approx(alone.metrics)
        assert together.high_s[index] == pytest.approx(alone.high_s)
