"""The switches of kernels and routing, from the options to the prediction and through a table."""

import pytest
from estimate_specs import spec_of

from runner.core.errors import BadInput
from runner.core.result import Result
from runner.core.software import FUSIONS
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
        ("llama3-8b", {"fusions": {"rotary": False}}, {"workload": "generate"}, "engine.fusions.rotary means nothing"),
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
