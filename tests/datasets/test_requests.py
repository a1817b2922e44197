"""A dataset as the requests of a served load."""

import json

import pytest

from runner import api
from runner.core.errors import BadInput
from runner.core.traffic import Traffic
from runner.estimate.predict import predict

TRACE = "arrival_s,input_len,output_len\n10,100,5\n14,300,7\n11,200,0\n"


def spec_on(tmp_path, text, name="trace.csv", **keys):
    (path := tmp_path / name).write_text(text)
    return api.spec(
        arch="llama3-8b", hardware="h100-80gb", workload="serve", dataset=str(path), **{"engine": "estimator"} | keys
    )


def drawn(spec):
    return [part.tolist() for part in Traffic.of(spec.model_dump(mode="json")).requests(3)]


@pytest.mark.parametrize(
    "text",
    [
        TRACE,
        "Timestamp_ms;Prompt_Tokens;Completion_Tokens\r\n0;100;5\r\n1000;200;1\r\n\r\n4000;300;7\r\n",
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2023-11-16 18:15:46,100,5\n2023-11-16 18:15:47,200,1\n2023-11-16 18:15:50,300,7\n",
        "arrival_s,prompt_tokens,completion_tokens,total_tokens\n0,100,5,105\n1,200,1,201\n4,300,7,307\n",
        "timestamp,input_len,output_len\n1700000000000,100,5\n1700000001000,200,1\n1700000004000,300,7\n",
    ],
)
def test_a_recording_gives_its_lengths_its_order_and_its_rate(tmp_path, text):
    spec = spec_on(tmp_path, text)
    assert (spec.arrivals, spec.rate, spec.requests, spec.input_len) == ("recorded", 0.5, 3, 200)
    assert drawn(spec) == [[100, 200, 300], [5, 1, 7], [0, 0.5, 2]]


def test_a_given_rate_scales_the_recording_and_other_arrivals_keep_only_its_lengths(tmp_path):
    assert drawn(faster := spec_on(tmp_path, TRACE, rate=50))[2] == [0, 0.5, 2] and faster.rate == 50
    inputs, _, due = drawn(spec_on(tmp_path, TRACE, rate=50, arrivals="even"))
    assert (sorted(inputs), due) == ([100, 200, 300], [0, 1, 2])


def test_the_engine_and_the_estimator_get_the_same_requests(tmp_path):
    assert drawn(spec_on(tmp_path, TRACE, engine="vllm", device="cuda")) == drawn(spec_on(tmp_path, TRACE))


def test_a_few_long_prompts_show_in_the_tail_and_not_in_the_median(tmp_path):
    rows = [{"input_len": 8000 if row % 20 == 0 else 200, "output_len": 20} for row in range(200)]
    predicted = predict(spec_on(tmp_path, "".join(f"{json.dumps(row)}\n" for row in rows), "a.jsonl", rate=1))
    assert predicted["ttft_p99_s"] > 8 * predicted["ttft_s"]


@pytest.mark.parametrize(
    ("text", "keys", "told"),
    [
        (TRACE.replace("arrival_s", "timestamp"), {}, "could count seconds or milliseconds"),
        (TRACE.replace("14,", "20010,"), {}, "gives 0.0001 requests a second.* Give rate="),
        (TRACE.replace("14,", "soon,"), {}, "arrival_s"),
        ("arrival_s,input_len,output_len\n1,5,5\n1,6,6\n", {}, "Give concurrency=2 for a burst"),
        (TRACE.replace("300", "0"), {}, "its prompt has no tokens"),
        ("input_len,output_len\n5,5\n", {"rate": 1, "arrivals": "recorded"}, "needs times"),
        (TRACE, {"input_len": 999}, "contradicts dataset"),
        (TRACE, {"length_spread": 0.5}, "length_spread=0.5 means nothing"),
        (TRACE, {"prefix_len": 100}, "leaves nothing of a prompt"),
    ],
)
def test_what_cannot_be_replayed_is_refused_with_the_cause(tmp_path, text, keys, told):
    with pytest.raises(BadInput, match=told):
        spec_on(tmp_path, text, **keys)
