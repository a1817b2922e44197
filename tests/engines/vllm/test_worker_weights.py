"""What the real engine does with our dummy weights."""

import numpy as np
import pytest
from vllm_specs import BLOCK_FP8, ask_vllm, preset, spec

pytestmark = pytest.mark.engine

EXPERTS = 64
SMALL = {"layers": 3, "hidden": 256, "heads": 4, "vocab": 8192, "ffn_hidden": 128}
MIXTURE = SMALL | {"experts": EXPERTS, "top_k": 4, "expert_ffn_hidden": 128}
BIASED_ROUTERS = {
    "gpt-oss": preset("gpt-oss-20b", **MIXTURE, kv_heads=2, window_layers=1),
    "deepseek": preset("deepseek-v3", **MIXTURE, dense_layers=1, shared_expert_ffn_hidden=128, q_lora_rank=64),
}


@pytest.fixture(scope="module")
def generated():
    """64 sequences each feed the model 16 tokens, so with even routing an expert gets 64 on average."""
    specs = {"tied fp16": spec(preset("llama", tied_embeddings=True), device="cpu", precision="fp16")}
    for name, arch in BIASED_ROUTERS.items():
        specs[name] = spec(arch, device="cpu", precision="bf16")
        specs[f"{name} unbalanced"] = spec(arch, {"balanced_routing": False}, device="cpu", precision="bf16")
    return ask_vllm("count_routing.py", specs)


@pytest.mark.parametrize("name", BIASED_ROUTERS)
def test_each_expert_gets_its_share_of_the_tokens(generated, name):
    counts = np.array(generated[name]["tokens_by_expert"])
    assert counts.mean() == 64
    assert counts.std() < 1.5 * 64**0.5  # chance alone gives the square root
    assert counts.min() > 0
    assert counts.reshape(len(counts), 8, -1).mean(axis=2).max() < 1.2 * 64  # the busiest rank at ep=8
    # 64 tokens that each pick 4 of 64 at random reach 64 * (1 - (60 / 64) ** 64) = 63 experts.
    assert np.mean(generated[name]["experts_a_decode_step"]) == pytest.approx(63, abs=1)


@pytest.mark.parametrize("name", BIASED_ROUTERS)
def test_with_vllms_own_values_the_same_router_collapses(generated, name):
    assert max(generated[f"{name} unbalanced"]["experts_a_decode_step"]) <= 8


@pytest.mark.parametrize("name", [*BIASED_ROUTERS, "tied fp16"])
def test_decoded_tokens_differ_and_activations_are_finite_and_not_zero(generated, name):
    seen = generated[name]
    assert seen["tokens_a_step"] > 55
    assert seen["tokens_a_sequence"] > 6
    assert seen["finite"]
    assert seen["zeros"] < 0.01


def test_deepseek_v3_runs_its_own_router(generated):
    assert (generated["deepseek"]["scoring"], generated["deepseek"]["biased"]) == (["sigmoid"], True)


@pytest.fixture(scope="module")
def loaded():
    shape = MIXTURE | {"layers": 1, "kv_heads": 2, "experts": 8}
    specs = {name: spec(preset("qwen3-30b-a3b", **shape), precision=name) for name in ("fp8", "int8", "int4")}
    specs["block fp8"] = spec(preset("qwen3-30b-a3b", BLOCK_FP8, **shape), precision="fp8")
    specs["unbalanced"] = spec(preset("qwen3-30b-a3b", **shape), {"balanced_routing": False}, precision="fp8")
    mxfp4 = preset("gpt-oss-20b", {"quant_method": "mxfp4"}, **shape, window_layers=1)
    return ask_vllm("build_rank.py", specs | {"mxfp4": spec(mxfp4, precision="fp4")})


@pytest.mark.parametrize(
    ("name", "dtype", "matrices"),
    [
        *((name, "float8_e4m3fn", 4) for name in ("fp8", "block fp8", "unbalanced")),
        ("int8", "int8", 4),
        ("int4", "int32", 4),
        ("mxfp4", "uint8", 2),
    ],
)
def test_quantised_weights_come_to_the_size_of_others_and_the_router_is_not_among_them(loaded, name, dtype, matrices):
    weights = loaded[name]["weights"]
    assert len(weights) == matrices
    assert not any(path.endswith(("gate.weight", "router.weight")) for path in weights)
    for found in weights.values():
        assert found["dtype"] == f"torch.{dtype}"
        assert found["zeros"] < 0.1
        assert found["std"] == pytest.approx(256**-0.5, rel=0.3)
        assert abs(found["mean"]) < 0.01 * found["std"]


def test_vllm_takes_the_integer_formats_for_w8a8_and_w4a16(loaded):
    assert loaded["int8"]["schemes"] == ["CompressedTensorsW8A8Int8"]
    assert loaded["int4"]["schemes"] == ["CompressedTensorsWNA16"]
