import pytest

from runner.engines.vllm.worker_requests import Requests, TimedRequest, batch_times, request_times
from runner.engines.worker_protocol import RunFailed

SPEC = {
    "seed": 0,
    "input_len": 100,
    "output_len": 10,
    "arch": {"vocab": 50},
    "engine": {"n": 1, "detokenize": False},
}


def answered(*times, **facts):
    return TimedRequest([1, 2], len(times), [times], **facts)


def drawn(count, **changes):
    source = Requests(SPEC | changes)
    return [source.draw() for _ in range(count)]


def test_prompts_differ_and_cover_the_vocabulary_and_no_more():
    requests = drawn(200)
    assert len({tuple(request.prompt) for request in requests}) == 200
    assert {token for request in requests for token in request.prompt} == set(range(50))


def test_prompts_share_their_prefix_and_no_more():
    first, second = drawn(2, prefix_len=60)
    assert len(first.prompt) == 100 and first.prompt[:60] == second.prompt[:60] and first.prompt != second.prompt


def test_the_seed_decides_the_prompts():
    assert drawn(5) == drawn(5) != drawn(5, seed=1)


def test_decoding_is_timed_only_while_the_whole_batch_runs():
    early, late = answered(1, 11, 13, 15), answered(11, 13, 15, 15.5)
    assert batch_times([early, late]) == {"latency_s": 15.5, "ttft_s": 11, "tpot_s": 2}


def test_one_token_has_no_time_for_later_ones():
    assert batch_times([answered(3)]) == request_times(answered(3)) == {"latency_s": 3, "ttft_s": 3}


def test_a_batch_that_ran_in_turns_is_refused():
    with pytest.raises(RunFailed, match="queued 1 of the 2"):
        batch_times([answered(1, 2), answered(3, 4)])


def test_a_batch_that_was_preempted_is_refused():
    with pytest.raises(RunFailed, match="preempted") as raised:
        batch_times([answered(1, 2), answered(1, 5, preemptions=1)])
    assert raised.value.status == "oom"


def test_a_served_request_is_timed_from_its_arrival():
    assert request_times(answered(5, 6, 9, arrival_s=1)) == {"latency_s": 8, "ttft_s": 4, "tpot_s": 2}


def test_a_short_answer_is_a_failure():
    with pytest.raises(RunFailed, match="generated 2 tokens where 3"):
        TimedRequest([1], 3, [[0.1, 0.2]]).check()
