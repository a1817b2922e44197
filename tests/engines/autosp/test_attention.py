import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.engines.autosp.worker_attention import deal_heads

pytestmark = pytest.mark.engine


def test_28_heads_on_8_ranks_read_one_kv_head_each():
    dealt = deal_heads(28, 4, 8)
    assert [len(heads) for heads, _ in dealt] == [4, 3] * 4
    assert [list(kv_heads) for _, kv_heads in dealt] == [[0], [0], [1], [1], [2], [2], [3], [3]]


@given(st.integers(1, 16), st.integers(1, 16), st.integers(1, 64))
def test_every_head_is_dealt_with_its_kv_head_and_no_rank_has_more_than_it_must(kv_heads, group, sp):
    heads = kv_heads * group
    dealt = deal_heads(heads, kv_heads, sp)
    assert {head for own, _ in dealt for head in own} == set(range(heads))
    assert all({head // group for head in own} == set(own_kv) for own, own_kv in dealt)
    assert all(0 < len(own) < heads / sp + 1 for own, _ in dealt)
