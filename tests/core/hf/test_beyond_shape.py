import json

import pytest

from runner.core.errors import BadInput
from runner.core.hf import load, read, to_config
from runner.core.presets import read_preset
from runner.engines.base import load_engine, unmodelled_settings
from runner.engines.vllm import installed
from runner.estimate.predict import predict
from runner.resolve.spec import resolve

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True, "damp_percent": 0.1}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INT8 = {"num_bits": 8, "type": "int"}
INT4 = {"num_bits": 4, "type": "int", "group_size": 128}


@pytest.fixture(autouse=True)
def no_probe(monkeypatch):
    monkeypatch.setattr(installed, "_versions", lambda python: {})


def described(config, **edits):
    return read.from_config(load.describable(config), edits)


def compressed(*groups, **keys):
    listed = {f"group_{index}": {"targets": ["Linear"], **group} for index, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": listed, "ignore": ["lm_head"], **keys}


def run(config, engine="vllm", options=None, **keys):
    """Of Llama-2-7B, which is what transformers takes a bare llama for."""
    arch = described({"model_type": "llama", **config}, source="config.json").model_dump()
    values = {"arch": arch, "engine": {"name": engine, **(options or {})}, "device": "cuda"}
    return resolve(values | {"hardware": read_preset("hardware", "h100-80gb")} | keys)


@pytest.mark.parametrize(
    ("stored", "precision"),
    [
        (GPTQ, "int4"),
        (FP8 | {"modules_to_not_convert": ["model.layers.0.input_layernorm", "model.layers.0.mlp.gate"]}, "fp8"),
        (compressed({"weights": INT8, "input_activations": INT8}), "int8"),
        (compressed({"weights": INT4, "input_activations": None}, kv_cache_scheme=None), "int4"),
    ],
)
def test_a_server_takes_a_quantised_checkpoints_own_precision(stored, precision):
    spec = run({"quantization_config": stored})
    assert (spec.precision, unmodelled_settings(spec)) == (precision, [])
    assert "left_out" not in load_engine("vllm").describe(spec)


def test_four_bit_weights_are_predicted_at_their_size():
    # The blocks have 6.48B weights of 4 bits and their scales, and the embedding and head 0.26B of 16 bits: 3.9 GB.
    spec = run({"quantization_config": GPTQ}, input_len=1, output_len=1)
    assert predict(spec)["memory_gib"]["weights"] == pytest.approx(3.9e9 / 2**30, rel=0.02)


ATTENTION, MLP, ENDS = 32 * 4 * 4096**2, 32 * 3 * 4096 * 11008, 2 * 32000 * 4096
BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_use_double_quant": True}


@pytest.mark.parametrize(
    ("stored", "precision", "attention_bits", "mlp_bits"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}, "int4", *[4 + 20 / 128] * 2),
        (GPTQ | {"group_size": 32}, "int4", 4.5, 4.5),
        (GPTQ | {"bits": 8}, "int8", 8.125, 8.125),
        (GPTQ | {"modules_to_not_convert": ["lm_head", "self_attn"]}, "int4", 16, 4.125),
        (FP8 | {"ignored_layers": ["model.layers.3.mlp.down_proj"]}, "fp8", 8, 8 + 8 / 96),
        (compressed({"weights": INT8}, ignore=["lm_head", "re:.*down_proj"]), "int8", 8, 8 + 8 / 3),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "fp4", 4.5, 4.5),
        (BITSANDBYTES, "int4", 4.127, 4.127),
    ],
)
def test_a_checkpoint_is_served_at_the_size_of_its_tensors(stored, precision, attention_bits, mlp_bits):
    spec = run({"quantization_config": stored}, "estimator", workload="generate")
    expected_bytes = (ATTENTION * attention_bits + MLP * mlp_bits) / 8 + 2 * ENDS
    assert spec.precision == precision
    assert predict(spec)["memory_gib"]["weights"] * 2**30 == pytest.approx(expected_bytes, rel=0.005)


def test_mxfp4_narrows_the_routed_experts_alone():
    """vLLM logged 64.4 GiB for gpt-oss-120b on one H100 (its issue 33155)."""
    spec = run({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}})
    assert (spec.precision, spec.quantized, unmodelled_settings(spec)) == ("fp4", "experts", [])
    assert predict(spec)["memory_gib"]["weights"] == pytest.approx(64.4, rel=0.05) and predict(spec)["fits"]


@pytest.mark.parametrize(
    ("stored", "setting"),
    [
        ({"quant_method": "hqq", "bits": 4}, "quant_method=hqq"),
        (GPTQ | {"lm_head": True}, "lm_head=true"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit=true"),
        (
            compressed({"weights": INT4, "input_activations": INT8}),
            "config_groups.group_0.input_activations.num_bits=8",
        ),
        (
            compressed({"weights": INT4}, {"weights": INT8}),
            'config_groups.group_1.weights={"num_bits": 8, "type": "int"}',
        ),
        (compressed({"weights": INT4}, kv_cache_scheme={"num_bits": 8}), 'kv_cache_scheme={"num_bits": 8}'),
    ],
)
def test_a_format_that_no_precision_describes_has_no_prediction(stored, setting):
    spec = run({"quantization_config": stored})
    assert unmodelled_settings(spec) == [f"the checkpoint's quantization_config.{setting}"]
    assert unmodelled_settings(run({"quantization_config": stored}, precision="bf16")) == []


def test_weights_of_an_unknown_width_are_never_taken_for_16_bits():
    config = {"quantization_config": GPTQ | {"bits": 3}}
    with pytest.raises(BadInput, match="bits=3, whose weights no precision describes"):
        run(config)
    assert unmodelled_settings(run(config, precision="int4"))


def test_what_a_run_does_not_build_is_named_in_its_result():
    spec = run({"quantization_config": FP8, "num_nextn_predict_layers": 1}, "estimator")
    assert (spec.workload, spec.precision) == ("train", "bf16")
    left_out = ["num_nextn_predict_layers=1", "quantization_config.quant_method=fp8"]
    assert load_engine("estimator").describe(spec)["left_out"] == left_out


def test_the_older_name_of_the_quantisation_is_read(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "compression_config": GPTQ}))
    assert described(load.parse(tmp_path / "config.json")).hf_config["quantization_config"] == GPTQ


@pytest.mark.parametrize("stored", ["awq", compressed() | {"config_groups": [1]}, FP8 | {"ignore": 3}])
def test_a_quantisation_that_cannot_be_read_is_refused(stored):
    with pytest.raises(BadInput, match=r"quantization_config|not a valid config"):
        described({"model_type": "llama", "quantization_config": stored})


@pytest.mark.parametrize(("key", "value"), [("attention_sinks_per_head", 4), ("n_layer", 8), ("moe_layer_freq", 2)])
def test_an_unknown_key_lets_a_run_go_ahead_with_no_prediction(key, value):
    spec = run({key: value})
    assert unmodelled_settings(spec) == [f"the checkpoint's {key}={value}"]
    assert not [name for name in to_config(spec.arch) if name.startswith("_")]
    with pytest.raises(BadInput, match=f"There is no prediction.*{key}={value}"):
        run({key: value}, "estimator")


def test_notes_and_keys_that_are_off_or_agree_do_not_matter():
    assert unmodelled_settings(run({"unsloth_version": "1", "sparse": None, "n_layer": 32, "top_p": 0.9})) == []


@pytest.mark.parametrize("verb", [["plan", "gpus=8"], ["engine=estimator"]])
def test_a_heading_says_what_of_the_checkpoint_is_not_built(in_process, tmp_path, verb):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_nextn_predict_layers": 1}))
    code, text = in_process(*verb, "arch=hf", "arch.source=config.json", "hardware=h200")
    assert (code, "(6.74B, without num_nextn_predict_layers=1)" in text) == (0, True), text
