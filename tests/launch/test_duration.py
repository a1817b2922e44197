from estimate_specs import spec_of

from runner.estimate.predict import predict
from runner.launch.duration import SHORTEST_TIME_LIMIT_S, time_limit_s


def limit_s(**load):
    spec = spec_of("llama3-8b", workload="serve", input_len=2000, output_len=500, **load)
    predicted = predict(spec)
    return time_limit_s(spec, predicted), predicted


def test_a_light_load_gets_the_shortest_limit():
    assert limit_s(rate=1.0, requests=50)[0] == SHORTEST_TIME_LIMIT_S


def test_a_saturated_server_has_time_to_answer_every_request_and_little_more():
    limit, predicted = limit_s(rate=200.0, requests=20_000)
    assert not predicted["keeps_up"]
    assert 2 < limit / (20_000 / predicted["requests_per_s"]) < 12
