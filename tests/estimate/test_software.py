"""The switches of kernels and routing, from the options to the prediction and through a table."""

from types import SimpleNamespace

import numpy as np
import pytest
from estimate_specs import spec_of

from runner.core.errors import BadInput
from runner.core.knobs import Knob, with_keys
from runner.core.result import Result
from runner.core.software import FUSIONS, WEIGHT_FORMAT
from runner.core.spec import KNOBS
from runner.core.workloads import WORKLOADS
from runner.estimate import setting
from runner.estimate.frameworks import framework_for
from runner.estimate.predict import predict
from runner.tables.columns import REASON, result_row
from runner.tables.csv_files import write_table
from runner.tables.predict import predict_rows
from runner.tables.runs import read_runs

GIB = 2**30
LAYOUT = {"tp": 2, "dp": 8, "zero": 1, "sequence_parallel": True, "seq_len": 8192, "micro_batch": 1}
AFFECTED = {"bias_dropout": "gpt3-6.7b", "grouped_experts": "qwen3-30b-a3b", "expert_permutation": "qwen3-30b-a3b"}


def switched(name, value, engine="estimator"):
    options = {"fusions": {name: value}} if name in FUSIONS else {name: value}
    options |= {"flash_attention": False} if name == "masked_softmax" else {}
    return spec_of(AFFECTED.get(name, "llama3-8b"), engine={"name": engine} | options, device="cuda", **LAYOUT)


@pytest.mark.parametrize("engine", ["estimator", "megatron"])
@pytest.mark.parametrize("name", ["transformer_engine", "overlap", *FUSIONS])
def test_a_kernel_that_is_off_costs_time(name, engine):
    on, off = (predict(switched(name, value, engine))["step_time_s"] for value in (True, False))
    assert 1.001 * on < off


def test_expanded_keys_and_values_are_kept_for_the_backward_pass():
    def activations_bytes(has_it):
        spec = spec_of("llama3-8b", engine={"transformer_engine": has_it}, seq_len=8192, micro_batch=1)
        return predict(spec)["memory_gib"]["activations"] * GIB

    # In each of 32 layers, keys and values of 128 bf16 values for 32 heads in place of 8.
    assert activations_bytes(False) - activations_bytes(True) == pytest.approx(32 * 8192 * 2 * 24 * 128 * 2)


def test_each_switch_survives_a_table(tmp_path):
    specs = [switched(name, False, "megatron") for name in ("transformer_engine", "overlap", *FUSIONS)]
    results = [Result(status="estimated", spec=spec.model_dump(mode="json"), predicted=predict(spec)) for spec in specs]
    write_table(tmp_path / "runs.csv", [result_row(result) for result in results])
    again = [cells["predicted_step_time_s"] for cells in predict_rows(read_runs(tmp_path / "runs.csv").rows)]
    assert again == pytest.approx([result.predicted["step_time_s"] for result in results], rel=1e-9)


@pytest.mark.parametrize(
    ("arch", "engine", "keys", "told"),
    [
        ("mixtral-8x7b", {"balanced_routing": False}, {}, "engine.balanced_routing=false cannot be predicted"),
        ("llama3-8b", {"transformer_engine": False}, {"precision": "fp8"}, "fp8 needs Transformer Engine"),
        ("llama3-8b", {"transformer_engine": False}, {"cp": 2}, "cp=2 needs Transformer Engine"),
        ("llama3-8b", {"transformer_engine": True, "framework": "torchtitan"}, {}, "not for engine.framework=torch"),
        ("llama3-8b", {"fusions": {"rotary": False}}, {"workload": "generate"}, "rotary=false means nothing"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(arch, engine, keys, told):
    with pytest.raises(BadInput, match=told):
        predict(spec_of(arch, engine=engine, **keys))


def test_a_row_with_an_unbalanced_router_gets_the_reason_and_no_prediction():
    row = {"gpu": "h100-80gb", "layers": "2", "hidden": "512", "heads": "8", "vocab": "1000", "seq_len": "512"}
    row |= {"experts": "8", "top_k": "2", "expert_ffn_hidden": "512"}
    untold, even, uneven = predict_rows([row | {"balanced_routing": cell} for cell in ("", "true", "false")])
    assert untold == even
    assert uneven["predicted_step_time_s"] is None
    assert "balanced_routing" in uneven[REASON]


def test_vllm_takes_the_share_of_the_device_that_was_its_default_in_that_year():
    assert [framework_for("vllm", year, "bf16", "nvidia").memory_share for year in (2025, None)] == [0.9, 0.92]


UNUSUAL = {"loss_tile": [512], "kv_precision": ["fp8"], "memory_share": [0.5], "dispatcher": ["deepep"]}
UNUSUAL |= {"optimizer": ["muon"], "fp8_recipe": ["tensorwise"]}
UNUSUAL |= {"weight_bits": [4.25], "unquantized_share": [0.5], "unquantized_experts_share": [0.5]}
UNUSUAL |= {f"args_{name}": [640] for name in ("max_num_batched_tokens", "num_gpu_blocks_override", "block_size")}
UNUSUAL |= {"args_max_num_seqs": [4], "args_max_model_len": [4000, 10**6], "args_kv_cache_memory_bytes": [2**30]}
BESIDE = {"dispatcher": {"ep": 8}, "ends_as_layers": {"pp": 4, "gpus": 32}, "param_offload": {"zero": 3}}
BESIDE |= {"all_to_all": {"ep": 8}}
BESIDE |= {key: {"precision": "fp8"} for key in ("fp8_recipe", "fp8_params", "weight_only")}
BESIDE |= {key: {"precision": "int4"} for key in WEIGHT_FORMAT if key != "weight_only"}
BESIDE |= {"args_enable_prefix_caching": {"prefix_len": 256}}
SWITCHES = [knob for knob in KNOBS.values() if knob.role == "software"]


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("knob", SWITCHES, ids=lambda knob: knob.name)
def test_a_switch_moves_the_prediction_or_is_refused_by_name(knob, workload):
    """Among three models, with experts, with biases and with a vision tower, it has something to act on."""
    work = {"workload": workload, "tp": 2, "gpus": 16}
    work |= {"sequence_parallel": True, "zero": 1} if WORKLOADS[workload].has("passes") else {}
    usual = {"flash_attention": False} if knob.name == "fusions_masked_softmax" else {}
    usual |= {"framework": "unknown"} if knob.name in ("param_offload", "compile", "tiled_mlp") else {}
    work |= BESIDE.get(knob.name, {}) if knob.serves(workload) else {}

    def moves(arch, value):
        engine = with_keys({"engine": usual}, {knob.key: value})["engine"]
        return predict(spec_of(arch, engine=engine, **work)) != predict(spec_of(arch, engine=usual, **work))

    try:
        values = UNUSUAL.get(knob.name, [False, True])
        assert any(moves(arch, value) for arch in ("qwen3-30b-a3b", "gpt3-6.7b", "qwen2.5vl-7b") for value in values)
    except BadInput as error:
        assert knob.key in str(error)
        assert not knob.serves(workload) or knob.name == "balanced_routing"


def test_a_graph_with_no_generation_refuses_a_servers_switch():
    with pytest.raises(BadInput, match=r"engine\.eager means nothing to any call of algorithm=dpo"):
        predict(spec_of("llama3-8b", engine={"eager": True}, workload="rlhf", algorithm="dpo", gpus=8))


def test_a_servers_share_of_the_gpu_bounds_its_batch():
    spec = spec_of("llama3-8b", engine={"memory_share": 0.3}, workload="generate", input_len=4000, output_len=1000)
    predicted = predict(spec.model_copy(update={"batch": 80}))
    # 0.3 of 79.2 GiB, less 15 GiB of weights, holds 14 caches of 5,000 tokens at 128 KiB each. The profiling run of
    # 16,384 tokens and 1,024 sequences and the graphs take 2 to 3.5 GiB of that, and the context lies outside it.
    assert 9 <= predicted["largest_batch"] <= 11 and not predicted["fits"]
    assert predicted["peak_memory_gib"] <= 0.3 * spec.hardware.memory_gib


def test_a_new_switch_reaches_the_fact_of_its_name_also_as_an_array(monkeypatch):
    monkeypatch.setattr(setting, "_SEARCHED", {"pp_overlap": Knob("software", key="engine.pp_overlap")})
    usual, choices = setting.Setting.of(spec_of("llama3-8b")), np.array([0.0, 1.0])
    assert usual.switched(SimpleNamespace(pp_overlap=choices)).framework.pp_overlap is choices
    monkeypatch.setattr(setting, "_SEARCHED", {"warp_drive": Knob("software", key="engine.warp_drive")})
    with pytest.raises(BadInput, match=r"does not know what engine\.warp_drive does"):
        usual.switched(SimpleNamespace(warp_drive=choices))
