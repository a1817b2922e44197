import pytest
from vllm_specs import spec

from runner.engines.vllm.measurement import caveats


@pytest.mark.parametrize(
    ("keys", "capability", "noted"),
    [({}, 9, False), ({"tp": 2}, 9, True), ({"arch": "moe"}, 9, True), ({"tp": 2}, 8, False), ({}, 10, True)],
)
def test_a_run_without_nvcc_says_so_where_vllm_would_have_used_it(keys, capability, noted):
    def notes(flashinfer):
        return " ".join(caveats(spec(**keys), {"capability": capability, "flashinfer": flashinfer}))

    assert ("found no nvcc" in notes(False), notes(True)) == (noted, "")


def test_an_integer_cache_names_the_attention_kernel_that_it_forced():
    (note,) = caveats(spec(engine={"kv_precision": "int8"}), {"attention": ["TRITON_ATTN"]})
    assert "TRITON_ATTN ran" in note
    assert not list(caveats(spec(engine={"kv_precision": "fp8"}), {"attention": ["FLASH_ATTN"]}))
