"""Recurrences, sparse and chunked attention, and layers in any order."""

import pytest
from estimate_specs import spec_of

from runner.core.block import Example, attended_pairs
from runner.core.errors import BadInput
from runner.core.model import Model
from runner.core.parameters import count
from runner.estimate.cost import estimate
from runner.estimate.layouts import Layouts
from runner.estimate.setting import Setting

GIB = 2**30
SMALL = {"layers": 8, "hidden": 1024, "heads": 8, "vocab": 8}


def estimated(arch, **keys):
    spec = spec_of(arch, **keys)
    return estimate(Setting.of(spec), Layouts.of(spec))


def block_of(arch, kind):
    return next(block for block, _ in spec_of(arch).arch.blocks if block.kind == kind)


def cache_bytes(arch, tokens, **keys):
    work = {"workload": "generate", "batch": 1, "input_len": tokens - 1, "output_len": 1}
    return estimated(arch, **work, **keys).memory_gib["kv_cache"] * GIB


@pytest.mark.parametrize(
    ("arch", "kind", "tp", "state_bytes"),
    [
        # The shapes of vLLM's MambaStateShapeCalculator: the convolution's last inputs, and the state.
        ("qwen3-next-80b-a3b", "delta_net", 2, 2 * 3 * (2 * 16 * 128 + 32 * 128) // 2 + 2 * 16 * 128 * 128),
        ("nemotron-h-56b", "mamba2", 8, 2 * 3 * (16384 + 2 * 8 * 256) // 8 + 4 * 32 * 64 * 256),
        (SMALL | {"mamba": {"state": 16, "heads": 8}}, "mamba2", 4, 2 * 3 * (512 + 2 * 16) + 2 * 512 * 16),
        (SMALL | {"mamba": {"state": 16}}, "mamba", 4, 2 * 3 * 512 + 2 * 512 * 16),
    ],
)
def test_a_state_has_one_size_whatever_the_tokens_and_the_kv_precision(arch, kind, tp, state_bytes):
    block = block_of(arch, kind)
    assert block.cache_bytes(1, tp, 2) == block.cache_bytes(10**6, tp, 1) == state_bytes


def test_keys_beside_a_recurrence_take_whole_pages_of_its_size():
    """A state is as large as the keys of 536 tokens, which vLLM rounds up to blocks of 16."""
    page = 544 * 2 * 2 * 256 * 2
    assert block_of("qwen3-next-80b-a3b", "delta_net").cache_bytes(0, 1, 2) == 536 * page / 544
    assert cache_bytes("qwen3-next-80b-a3b", 545) == (36 + 12) * page  # the last token is never cached
    assert cache_bytes("qwen3-next-80b-a3b", 546) == (36 + 2 * 12) * page


@pytest.mark.parametrize(
    ("arch", "expected"),
    [
        ("llama4-scout", (36 * 8192 + 12 * 32768) * 2 * 8 * 128 * 2),
        ("gemma4-31b", (50 * 1024 * 16 * 256 + 10 * 32768 * 4 * 512) * 2 * 2),
        ("deepseek-v3.2", 61 * 32768 * (576 * 2 + 132)),
        (SMALL | {"shared_kv_layers": 6}, 2 * 32768 * 2 * 1024 * 2),
    ],
)
def test_each_layer_caches_what_it_attends_to(arch, expected):
    assert cache_bytes(arch, 32768) == pytest.approx(expected, rel=0.005)  # a window straddles a block


def test_chunks_and_an_indexer_have_the_pairs_that_a_query_sees():
    """But for the half of a pair that lies above the diagonal."""
    tokens, chunked = 20_000, spec_of(SMALL | {"chunk": 8192}).arch.architecture.masks
    assert attended_pairs(chunked, tokens) == sum(query % 8192 + 0.5 for query in range(tokens))
    chosen = sum(min(query + 0.5, 2048) for query in range(tokens))
    flops = block_of("deepseek-v3.2", "sparse_attention").mixing_flops(Example(tokens))
    assert flops == 2 * chosen * 128 * (192 + 128)


@pytest.mark.parametrize(
    ("arch", "dense"), [("deepseek-v3.2", "deepseek-v3"), ("qwen3.5-27b", "qwen3-32b"), ("llama4-scout", "llama3-70b")]
)
def test_a_long_sequence_slows_it_far_less_than_full_attention(arch, dense):
    def growth(arch):
        return estimated(arch, seq_len=2**18, global_batch=1).time_s / estimated(arch, global_batch=64).time_s

    assert 1 < growth(arch) < 0.7 * growth(dense)


def test_the_stage_with_the_heavy_layers_sets_the_pace_and_the_memory():
    """Of four stages, the third has both layers with an MLP."""
    arch, job = (
        SMALL | {"ffn_hidden": 65536, "mamba": {"state": 16, "heads": 8}},
        {"pp": 4, "global_batch": 256, "micro_batch": 1},
    )
    together, apart, everywhere = (estimated(arch | {"mlps": mlps}, **job) for mlps in ("____PP__", "P___P___", "P"))
    assert together.time_s == pytest.approx(everywhere.time_s, rel=0.05)
    assert apart.time_s < 0.6 * together.time_s
    by_kind = count(spec_of(arch | {"mlps": "____PP__"}).arch).by_kind
    expected = by_kind["mlp"] + by_kind["mamba2"] / 4
    assert together.memory_gib["weights"] * GIB == pytest.approx(2 * expected, rel=1e-4)


def test_the_stage_with_the_attention_has_the_cache():
    arch = SMALL | {"mamba": {"state": 16}}
    together, apart = (cache_bytes(arch | {"mixers": mixers}, 65536, pp=4) for mixers in ("MMAAMMMM", "MMAMAMMM"))
    assert (together, apart) == pytest.approx((2 * 65536 * 4096, 65536 * 4096), rel=0.005)


@pytest.mark.parametrize(
    ("arch", "layout", "fault"),
    [
        ("nemotron-h-56b", {"tp": 16}, "does not divide arch.mamba.groups=8"),
        ("nemotron3-nano-30b-a3b", {"tp": 2, "cp": 64}, "does not divide arch.mamba.heads=64"),
        (SMALL | {"mamba": {"state": 16, "width": 96, "heads": 12, "groups": 3}}, {"cp": 2}, "or be a multiple of it"),
        ("qwen3-next-80b-a3b", {"tp": 4, "cp": 8}, "does not divide arch.delta_net.key_heads=16"),
        ("deepseek-v3.2", {"sp": 2}, "Split the sequence with cp"),
        (SMALL | {"shared_kv_layers": 2}, {"pp": 2}, "from the keys that they read"),
    ],
)
def test_a_layout_that_cannot_split_a_block_is_refused(arch, layout, fault):
    with pytest.raises(BadInput, match=fault):
        spec_of(arch, **layout)


@pytest.mark.parametrize(
    ("keys", "fault"),
    [
        ({"mixers": "AX"}, "needs a letter for each layer"),
        ({"mixers": "AM"}, "Give the keys of arch.mamba"),
        ({"mixers": "A", "delta_net": {"heads": 4}}, "No layer has arch.delta_net"),
        ({"mixers": "A_", "mlps": "P_"}, "leave layer . empty"),
        ({"mlps": "PE"}, "needs an E if there are experts"),
        ({"indexer": {"heads": 4}}, "Give arch.kv_lora_rank"),
        ({"window": 8, "chunk": 8}, "both narrow attention"),
    ],
)
def test_an_order_that_makes_no_model_is_refused(keys, fault):
    with pytest.raises(BadInput, match=fault):
        Model.parse({"name": "mine", **SMALL, **keys})
