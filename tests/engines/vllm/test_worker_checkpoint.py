import pytest

from runner.engines.vllm.worker_checkpoint import quantisation_for
from runner.engines.worker_protocol import RunFailed


def compressed(bits, kind):
    weights = {"num_bits": bits, "type": kind}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("stored", "precision"),
    [
        ({"quant_method": "awq", "bits": 4}, "int4"),
        ({"quant_method": "gptq", "bits": 8}, "int8"),
        ({"quant_method": "fp8"}, "fp8"),
        ({"quant_method": "mxfp4"}, "fp4"),
        (compressed(8, "float"), "fp8"),
        (compressed(8, "int"), "int8"),
    ],
)
def test_a_quantised_checkpoint_runs_only_under_its_own_precision(stored, precision):
    config = {"quantization_config": stored}
    assert quantisation_for(precision, config, {}) == {}
    for other in {"bf16", "fp8", "int8", "int4"} - {precision}:
        with pytest.raises(RunFailed, match=f"Give precision={precision}"):
            quantisation_for(other, config, {})


def test_a_plain_checkpoint_is_quantised_while_loading_only_to_fp8():
    assert quantisation_for("bf16", {}, {}) == {}
    assert quantisation_for("fp8", {}, {}) == {"quantization": "fp8_per_tensor"}
    with pytest.raises(RunFailed, match="not quantised"):
        quantisation_for("int4", {}, {})
