import pytest

from runner.core.errors import BadInput
from runner.core.hardware import load_preset
from runner.core.software import Software
from runner.engines.base import load_engine, why_unpredicted
from runner.engines.megatron.arguments import declared, parse_flags
from runner.engines.megatron.flags import megatron_flags
from runner.engines.megatron.options import MegatronOptions
from runner.estimate.predict import predict

ENGINE = load_engine("megatron")


@pytest.fixture
def run_with(spec_of):
    def of(**options):
        layout = {"tp": 2, "dp": 2, "zero": 1, "sequence_parallel": True}
        return spec_of("llama3-8b", None, options, "cuda", hardware=load_preset("h100-80gb"), **layout)

    return of


@pytest.mark.parametrize(
    "flags",
    [
        "--adam-eps 1e-6 --lr-decay-iters=10 --no-save-optim --norm-epsilon 1e-6",
        "--wandb-exp-name 'a b' --profile-ranks 0 1",
        "--optimizer muon --optimizer=adam",
        "--attention-backend fused --overlap-grad-reduce",  # as its keys have it
    ],
)
def test_a_harmless_flag_keeps_the_prediction(run_with, flags):
    spec = run_with(extra_args=flags)
    assert why_unpredicted(spec) is None
    assert ENGINE.describe(spec)["parameters"] == 8_030_261_248


@pytest.mark.parametrize(
    "flags",
    [
        "--mtp-num-layers 1",
        "--mtp-num-layers=1",
        "--mtp-num 1",
        "--decoder-first-pipeline-num-layers 3",
        "--fp8-param-gather",
        "--no-fp8-wgrad",
        "--optimizer muon",
        "--moe-token-dispatcher-type flex",
        "--moe-enable-deepep",
        "--recompute-modules core_attn mlp",
        "--use-checkpoint-args",
        "--make-vocab-size-divisible-by 65536",
        "--a-forks-flag 0",
    ],
)
def test_any_other_flag_leaves_no_prediction_or_model_and_is_named(run_with, flags):
    spec = run_with(extra_args=f"--optimizer adam --adam-eps 1e-6 {flags}")
    assert ENGINE.unmodelled(spec) == [flags]
    assert flags in why_unpredicted(spec)
    assert not ENGINE.predictable(spec)
    assert ENGINE.describe(spec) == {}


@pytest.mark.parametrize(
    ("flags", "way_out"),
    [
        ("--no-rope-fusion", "engine.fusions.rotary=false"),
        ("--transformer-impl=local", "engine.transformer_engine=false"),
        ("--attention-backend unfused", "engine.flash_attention=false"),
        ("--optimizer-cpu-offload", "engine.optimizer_offload="),
        ("--fp8-format hybrid", "precision="),
        ("--disable-bias-linear", "a key under arch"),
        ("--use-megatron-fsdp", "zero="),
        ("--deepspeed_config mine.json", "engine.code_base="),
        ("--yaml-cfg job.yaml", "ignores every flag"),
        ("adam-eps 1e-6", "is no flag"),
    ],
)
def test_a_flag_that_goes_against_a_key_is_refused_for_that_key(run_with, flags, way_out):
    with pytest.raises(BadInput, match=way_out):
        run_with(extra_args=flags)


def test_each_flag_that_we_give_is_known(spec_of, deepspeed):
    specs = [spec_of(arch, None, options, "cuda") for arch in ("gpt", "moe") for options in ({}, deepspeed)]
    assert [name for spec in specs for name in parse_flags(megatron_flags(spec)) if not declared(name)] == []


def test_the_flag_for_tp_overlap_becomes_its_key(run_with):
    spec = run_with(extra_args="--tp-comm-overlap")
    assert spec == run_with(tp_overlap=True)
    assert megatron_flags(spec).count("--tp-comm-overlap") == 1
    assert predict(spec)["step_time_s"] < predict(run_with())["step_time_s"]
    with pytest.raises(BadInput, match=r"engine\.tp_overlap=true"):
        run_with(extra_args="--tp-comm-overlap", tp_overlap=False)


@pytest.mark.parametrize("flag", ["--tp-comm-overlap", "--no-rope-fusion"])
def test_a_stored_run_whose_keys_miss_a_flag_is_unmodelled(run_with, flag):
    spec = run_with()
    stored = spec.model_copy(update={"engine": spec.engine.model_copy(update={"extra_args": [flag]})})
    assert ENGINE.unmodelled(stored) == [flag]
    assert flag in megatron_flags(stored)


@pytest.mark.parametrize(
    ("device", "keys", "told"),
    [("cuda", {}, "Try sequence_parallel=true"), ("cpu", {"sequence_parallel": True}, "needs Transformer Engine")],
)
def test_tp_overlap_is_refused_where_it_cannot_run(spec_of, device, keys, told):
    with pytest.raises(BadInput, match=told):
        spec_of("llama", None, {"tp_overlap": True}, device, tp=2, **keys)


def test_each_option_reaches_the_estimator_or_costs_nothing_or_is_unmodelled(run_with):
    costless = {
        *("name", "python", "lr", "min_lr", "lr_decay_style", "lr_warmup_iters", "weight_decay", "clip_grad"),
        *("init_std", "loss_scale", "initial_scale_power", "prescale_gradients"),
        *("data", "text_key", "tokenizer", "cache", "download_limit_s", "profile"),
    }
    through_other_keys = {"code_base", "kernels_off", "ends_as_layers", "extra_args"}
    left = MegatronOptions.model_fields.keys() - Software.model_fields.keys() - costless - through_other_keys
    assert left == {"dropout"}
    assert ENGINE.unmodelled(run_with(dropout=0.1)) == ["engine.dropout=0.1"]
