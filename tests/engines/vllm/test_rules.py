import contextlib
import json

import pytest
from vllm_specs import BLOCK_FP8, ask_vllm, preset, spec

from runner.core.errors import BadInput
from runner.core.hf import read_model, to_config
from runner.resolve.spec import complete

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
OSS = {"window_layers": 1}
LAYOUTS = {
    "int4, whole": ("qwen2.5-72b", {}, {"precision": "int4"}, None),
    "int4, a group across ranks": ("qwen2.5-72b", {}, {"precision": "int4", "tp": 2}, "divisible by group_size=128"),
    "int4, groups of 64": ("llama2-7b", {"quantised": AWQ | {"group_size": 64}}, {"precision": "int4", "tp": 4}, None),
    "int4, groups of 128": ("llama2-7b", {}, {"precision": "int4", "tp": 4}, "divisible by group_size=128"),
    "int4, cut experts": ("qwen3-30b-a3b", {}, {"precision": "int4", "tp": 4}, "(192) to be divisible"),
    "int4, whole experts": ("qwen3-30b-a3b", {}, {"precision": "int4", "tp": 4, "ep": 4}, None),
    "int4, a width of 2,880": ("gpt-oss-20b", OSS, {"precision": "int4"}, "not divisible by group_size=128"),
    "mxfp4": ("gpt-oss-20b", OSS | {"quantised": {"quant_method": "mxfp4"}}, {"precision": "fp4", "tp": 8}, None),
    "fp8 by tensor": ("qwen2.5-72b", {}, {"precision": "fp8", "tp": 2}, None),
    "fp8 by block": (
        "qwen2.5-72b",
        {"quantised": BLOCK_FP8},
        {"precision": "fp8", "tp": 2},
        "weight quantization block_k",
    ),
    "finer expert blocks": ("qwen3-30b-a3b", {"quantised": BLOCK_FP8}, {"precision": "fp8", "tp": 8}, None),
    "too fine expert blocks": (
        "qwen3-30b-a3b",
        {"quantised": BLOCK_FP8},
        {"precision": "fp8", "tp": 16},
        "weight = 48 is not divisible",
    ),
    "a shared expert's blocks": (
        *("deepseek-v3", {"quantised": BLOCK_FP8, "dense_layers": 0}),
        *({"precision": "fp8", "tp": 32, "ep": 32}, "= 64 is not divisible"),
    ),
    "an MLP's width": ("llama", {"ffn_hidden": 702}, {"tp": 4}, "output_size % self.tp_size"),
    "the vocabulary": ("gpt3-175b", {"vocab": 50_000}, {"tp": 3}, "50048 is not divisible"),
    "copied KV heads": ("llama3-8b", {}, {"tp": 16}, None),
    "gpt-oss's KV heads": ("gpt-oss-20b", OSS, {"tp": 16}, "num_heads % num_kv_heads"),
    "gpt-oss's ranks": ("gpt-oss-20b", OSS | {"layers": 7}, {"pp": 7}, "% self.world_size"),
}
"""A preset, edits to it, a layout, and words of vLLM's error if it has one."""


def layout(name, **more):
    model, edits, keys, _ = LAYOUTS[name]
    return spec(preset(model, **{"layers": 1} | edits), **keys, **more)


@pytest.fixture(scope="module")
def built():
    return ask_vllm("build_rank.py", {name: layout(name, make=complete) for name in LAYOUTS})


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_rules_refuse_what_vllm_does(built, name):
    error, refusal = LAYOUTS[name][-1], built[name]["refusal"]
    assert error in refusal if error else refusal is None, refusal
    with pytest.raises(BadInput, match=r"vLLM|does not divide") if error else contextlib.nullcontext():
        layout(name)


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("int4, groups of 128", "tp=4 does not cut ffn_hidden=11008 into multiples of 128. Try tp=2."),
        ("int4, cut experts", "With ep=4 each expert stays whole. Try tp=2."),
        ("int4, a width of 2,880", "hidden=2880 is not a multiple of 128. Try precision=fp8"),
    ],
)
def test_a_refusal_names_the_width_and_a_way_out(name, told):
    with pytest.raises(BadInput, match=told):
        layout(name)


def real(tmp_path, model, quantised, **keys):
    config = to_config(read_model(preset(model, layers=2))) | {"quantization_config": quantised}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    return spec({"name": "hf", "source": str(tmp_path)}, {"weights": "real"}, precision="int4", **keys)


def test_a_real_checkpoint_is_held_to_its_own_groups(tmp_path):
    assert real(tmp_path, "llama2-7b", AWQ, tp=2).tp == 2
    with pytest.raises(BadInput, match="ffn_hidden=11008 into multiples of 128"):
        real(tmp_path, "llama2-7b", AWQ, tp=4)


def test_a_real_awq_checkpoint_may_have_its_experts_cut_finer(tmp_path):
    assert real(tmp_path, "qwen3-30b-a3b", AWQ, tp=4).tp == 4


def test_layers_that_a_checkpoint_exempts_have_no_groups(tmp_path):
    assert real(tmp_path, "llama2-7b", AWQ | {"modules_to_not_convert": ["mlp.down_proj"]}, tp=4).tp == 4


@pytest.mark.parametrize(
    "damage",
    [
        {"group_size": "large"},
        {"quant_method": "fp8", "weight_block_size": [0, 128]},
        {"quant_method": "compressed-tensors", "config_groups": [1]},
    ],
)
def test_a_damaged_quantization_config_is_bad_input(damage):
    with pytest.raises(BadInput, match=r"quantization_config .* cannot be read"):
        spec(preset("llama", AWQ | damage), precision="int4")


def test_a_plan_offers_only_layouts_that_load(meshrunner):
    ran = meshrunner("plan", "engine=vllm", "arch=llama2-7b", "precision=int4", "hardware=l4", "gpus=4", "top=100")
    assert {row["tp"] for row in ran.rows} == {"1", "2"}, ran.text
