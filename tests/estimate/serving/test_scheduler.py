"""Where the rules of SGLang and TensorRT-LLM differ from vLLM's, on loads that can be worked by hand."""

from runner.estimate.serving.kv_pool import PoolShape
from runner.estimate.serving.scheduler import Policy, Scheduler
from runner.estimate.serving.simulation import Clients, simulate


def run(requests, blocks=1000, budget=64, pool=None, **rules):
    """Each request is when it is due, its prompt and its output. A step takes a second."""
    due, inputs, outputs = zip(*requests, strict=True)
    scheduler = Scheduler(Policy(8, budget, **rules), pool or PoolShape(blocks, caches=False), inputs, outputs)
    return simulate([scheduler], lambda *_: 1.0, Clients(due, len(due), [0.0] * len(due)))


def test_with_prompts_first_decoding_waits_for_each_chunk():
    requests = [(0, 16, 10), (2, 128, 1)]
    beside, first = run(requests), run(requests, prompts_first=True)
    assert beside.last_token_s.tolist() == [10, 5]  # 63, 63 and 2 tokens, each beside a decoding request
    assert first.last_token_s.tolist() == [12, 4]


def test_without_chunks_a_long_prompt_takes_one_step():
    assert run([(0, 200, 1)], chunks_prompts=False).first_token_s.tolist() == [1]
    assert run([(0, 200, 1)]).first_token_s.tolist() == [4]


def test_what_is_admitted_whole_is_never_preempted():
    requests = [(0, 16, 49)] * 2  # each grows from one block to four
    eager, whole = run(requests, blocks=6), run(requests, blocks=6, admission="whole")
    assert (eager.preemptions, eager.first_token_s.tolist()) == (1, [1, 1])
    assert (whole.preemptions, whole.first_token_s.tolist()) == (0, [1, 50])


def test_sglang_sets_aside_most_of_what_running_requests_will_generate():
    requests = [(0, 16, 161), (0, 16, 17)]  # they end with 11 blocks and 2, and 70% of 10 are set aside
    assert run(requests, blocks=11, admission="share").first_token_s.tolist() == [1, 1]
    assert run([*requests, requests[1]], blocks=11, admission="share").first_token_s[2] > 1
    assert run([*requests, requests[1]], blocks=11).first_token_s.tolist() == [1, 1, 1]


def test_a_hybrids_state_takes_its_blocks_however_short_the_request():
    served = run([(0, 8, 4)] * 3, pool=PoolShape(8, states=3, caches=False))
    assert served.first_token_s.tolist() == [1, 1, 5]
