from runner.engines.vllm.capacity import GIB, Cache, Demand, cpu_cache_bytes, over_limits, sized

USUAL = {"max_num_seqs": 256, "max_num_batched_tokens": 8192}
CHUNKED = {"enable_chunked_prefill": True}


def demand(batch, input_len, output_len, **options):
    engine = {"n": 1, "beam_search": False, "chunked_prefill": True} | options
    work = {"batch": batch, "input_len": input_len, "output_len": output_len, "length_spread": None}
    return Demand.of({"workload": "generate", "engine": engine, **work})


def test_usual_limits_stand_where_every_case_fits_them():
    limits = sized([demand(8, 512, 128), demand(64, 2048, 128)], CHUNKED, USUAL)
    assert limits == {"max_model_len": 2176, "max_num_seqs": 256, "max_num_batched_tokens": 8192}


def test_limits_grow_for_the_case_that_needs_most_of_each():
    limits = sized([demand(150, 16, 64, n=2), demand(8, 2048, 1), demand(1, 4000, 96)], CHUNKED, USUAL)
    assert limits == {"max_model_len": 4096, "max_num_seqs": 300, "max_num_batched_tokens": 8 * 2048}


def test_with_no_chunks_all_prompts_fit_one_step():
    limits = sized([demand(64, 2048, 128, chunked_prefill=False)], {"enable_chunked_prefill": False}, USUAL)
    assert limits["max_num_batched_tokens"] == 64 * 2048


def test_beams_need_room_for_all_their_tokens_in_one_step():
    assert demand(2, 10, 5, n=3, beam_search=True).step_tokens == 2 * 3 * 14


def test_given_limits_are_kept():
    given = CHUNKED | {"max_model_len": 999, "max_num_batched_tokens": 64}
    assert sized([demand(2, 8, 8)], given, USUAL) == {
        "max_model_len": 999,
        "max_num_seqs": 64,
        "max_num_batched_tokens": 64,
    }


def test_the_setting_that_a_refusal_names_makes_the_case_fit():
    case = demand(8, 512, 4)
    fault = over_limits(case, {"max_num_batched_tokens": 1024})
    assert "1,032 more than max_num_batched_tokens=1024" in fault
    assert fault.endswith("engine.args.max_num_batched_tokens=2056.")
    assert over_limits(case, {"max_num_batched_tokens": 2056}) is None


def test_a_cpu_cache_holds_the_largest_case_and_never_passes_its_share():
    limits = {"max_model_len": 256, "max_num_seqs": 256}
    assert cpu_cache_bytes([demand(4, 100, 29), demand(1, 8, 8)], limits, 10, GIB) == (4 * 3 + 1) * 128 * 10
    assert cpu_cache_bytes([demand(200, 200, 56)], limits, 10, 10_000) <= 10_000


def test_a_gpu_shortage_names_the_share_that_would_do_or_more_gpus():
    cache = Cache(blocks=1001, block_tokens=16, block_bytes=GIB // 100, device_bytes=100 * GIB, memory_share=0.9)
    assert cache.shortage(10, 100) is None
    assert "250 too few (2.5 GiB a rank)" in cache.shortage(25, 50)
    assert "memory_share=0.93, or with at most 20 of these" in cache.shortage(25, 50)
    assert "a larger tp or pp" in cache.shortage(100, 50)
