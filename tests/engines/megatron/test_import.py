import pytest
from megatron_logs import arguments, line, memory, nemo_line

from runner.calibration.observations import of_result
from runner.core.errors import BadInput
from runner.core.spec import KNOBS
from runner.tables.columns import result_row
from runner.tables.runs import run_of

STEPS = (line(1, 9000), memory(0, 10240), memory(4, 20480), line(2, 2000), line(3, 2000))
LLAMA2_7B = {
    "num_layers": 32,
    "hidden_size": 4096,
    "ffn_hidden_size": 11008,
    "num_attention_heads": 32,
    "swiglu": True,
    "normalization": "RMSNorm",
    "add_bias_linear": False,
    "position_embedding_type": "rope",
    "untie_embeddings_and_output_weights": True,
    "vocab_size": 32000,
    "num_query_groups": 1,
    "num_experts": None,
    "world_size": 8,
    "tensor_model_parallel_size": 2,
    "pipeline_model_parallel_size": 2,
    "micro_batch_size": 1,
    "seq_length": 4096,
    "fp16": False,
    "bf16": True,
    "use_distributed_optimizer": True,
    "recompute_granularity": None,
}
MIXTURE = LLAMA2_7B | {"num_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 1024}
DEALT_OUT = MIXTURE | {"expert_model_parallel_size": 2}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
FOUR_STAGES = {"pipeline_model_parallel_size": 4}
LAYOUT = "pipeline_model_parallel_layout"
MAMBA = {"hybrid_override_pattern": "M-M*" * 8, "mamba_head_dim": 64, "mamba_state_dim": 128, "mamba_num_groups": 8}
FLEX = {"moe_token_dispatcher_type": "flex"}


def test_a_bare_log_gives_its_own_figures_and_no_others(meshrunner, tmp_path):
    (tmp_path / "train.log").write_text("\n".join(STEPS))
    ran = meshrunner("import", "train.log")
    assert ran.code == 0
    assert "nothing ran here" in ran.text
    assert "arch= hardware= gpus= seq_len=" in ran.text
    assert ran.result["environment"] == {"imported_from": str(tmp_path / "train.log")}
    assert ran.result["spec"] == {"engine": {"name": "megatron"}, "workload": "train", "global_batch": 16, "warmup": 1}
    figures = {"step_time_s": 2, "samples_per_s": 8, "loss": 7.5, "grad_norm": 1.25}
    assert ran.result["metrics"] == figures | {"peak_memory_gib": 20, "peak_reserved_gib": 40}
    assert ran.result["method"]["unstated"] == ["arch", "hardware", "gpus", "seq_len"]
    assert ran.result["model"] == ran.result["predicted"] == {}


def test_the_logs_arguments_give_the_model_and_layout(imported):
    result = imported([arguments(**LLAMA2_7B), *STEPS], "hardware=a100-80gb")
    assert result.model["parameters"] == 6_738_415_616  # Llama 2 7B, as transformers counts
    assert [result.spec[key] for key in ("tp", "pp", "dp", "zero", "precision")] == [2, 2, 2, 1, "bf16"]
    assert result.metrics["tokens_per_s"] == 16 * 4096 / 2
    assert result.metrics["mfu"] == pytest.approx(result.metrics["tflops_per_gpu"] / 312)
    assert result.predicted["step_time_s"] > 0


def test_overrides_make_a_row_that_the_estimator_can_learn_from(imported):
    result = imported(STEPS, "arch=gpt3-6.7b", "hardware=a100-80gb", "gpus=8", "tp=4", "seq_len=2048")
    run = run_of({name: str(cell) for name, cell in result_row(result).items() if cell is not None})
    assert (run.spec.dp, run.spec.global_batch, run.measured["step_time_s"]) == (2, 16, 2)
    assert not {"micro_batch", "precision", "zero"} & result.spec.keys()
    assert not result.predicted


def test_a_failed_run_keeps_its_times_out_of_the_metrics(imported):
    result = imported([*STEPS, line(4, 2000, loss=None)])
    assert (result.status, result.metrics) == ("diverged", {})
    assert result.samples["logged_step_time_s"] == [9, 2, 2, 2]


@pytest.mark.parametrize(
    ("lines", "words", "told"),
    [
        (STEPS, ["global_batch=32"], "global_batch=32 was given, and the file says 16"),
        ([arguments(**LLAMA2_7B), *STEPS], ["arch=llama3-70b"], "arch.heads=64 was given, and the file says 32"),
        ([arguments(**LLAMA2_7B, decoder_first_pipeline_num_layers=9), *STEPS], ["last_stage_layers=9"], "says 23"),
        ([arguments(**LLAMA2_7B | MAMBA), *STEPS], ["arch=llama2-7b"], "mixers=A was given, and the file says M_MA"),
        (STEPS, ["hardware=a100-80gb"], "Give gpus=N"),
        (STEPS, ["gpus=6", "tp=4"], "gpus=6 is not a multiple"),
        (STEPS, ["arch.layers=4"], "arch.hidden is needed"),
        (STEPS, ["input_len=4"], "means nothing"),
        ([step.replace("000.0", "000,0") for step in STEPS], [], "No time can be read in 3 of 3"),
        ([arguments(**MIXTURE), *STEPS], ["engine.balanced_routing=true"], "was given, and the file says false"),
        ([arguments(**LLAMA2_7B, apply_rope_fusion=True), *STEPS], ["engine.fusions.rotary=false"], "file says true"),
        (["a shopping list"], [], "has no line with"),
    ],
)
def test_what_cannot_be_right_is_refused(imported, tmp_path, lines, words, told):
    with pytest.raises(BadInput, match=told):
        imported(lines, *words)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("forced", "routing"), [(True, "balanced"), (False, "router")])
def test_a_real_job_is_learnt_from_whichever_routing_its_log_tells(imported, forced, routing):
    result = imported([arguments(**MIXTURE, moe_router_force_load_balancing=forced), *STEPS], "hardware=a100-80gb")
    assert result.method["routing"] == routing
    assert result.predicted
    assert of_result(result).run.measured["step_time_s"] == 2


def test_a_host_that_ran_out_of_memory_teaches_nothing_of_the_gpus(imported):
    result = imported([arguments(**LLAMA2_7B), *STEPS, "srun: error: a: task 0: Out Of Memory"], "hardware=a100-80gb")
    assert (result.status, result.metrics) == ("oom", {})
    with pytest.raises(BadInput, match="host's memory"):
        of_result(result)


def test_nemo_is_taken_for_nemo_and_a_typed_fusion_is_kept(imported):
    engine = imported([nemo_line(0, 9), nemo_line(1, 2)], "engine.fusions.rotary=false").spec["engine"]
    assert (engine["framework"], engine["fusions"]["rotary"]) == ("nemo", False)


def test_a_log_from_a_cpu_cannot_pass_for_one_from_a_gpu(imported):
    with pytest.raises(BadInput, match="Give only one"):
        imported([arguments(**LLAMA2_7B), *STEPS], "hardware=h100-80gb", "device=cpu")


def test_it_takes_the_users_own_hardware(imported, tmp_path, monkeypatch):
    monkeypatch.setenv("MESHRUNNER_CONF", "")
    (tmp_path / "hardware").mkdir()
    (tmp_path / "hardware" / "ours.yaml").write_text("{defaults: [h100-80gb, _self_], name: ours}")
    result = imported([arguments(**LLAMA2_7B), *STEPS], "--config-dir", str(tmp_path), "hardware=ours")
    assert result.spec["hardware"]["name"] == "ours"


@pytest.mark.parametrize(
    ("listed", "named", "untrue"),
    [
        ({"fp4": "e2m1", "fp4_recipe": "custom"}, ["fp4_recipe=custom"], "precision"),
        (FULL | {"recompute_num_layers": 4}, ["recompute_num_layers=4"], "recompute"),
        ({"recompute_granularity": "selective", "recompute_modules": ["gdn"]}, ["recompute_modules=gdn"], "recompute"),
        ({"linear_attention_freq": 4, "linear_num_key_heads": 8}, ["linear_attention_freq=4"], "arch"),
        ({"mtp_num_layers": 2, "mtp_use_repeated_layer": True}, ["mtp_use_repeated_layer=true"], "arch"),
        ({"experimental_attention_variant": "dsa"}, ["experimental_attention_variant=dsa"], "arch"),
        (MAMBA | {"hybrid_override_pattern": "M+" * 16}, ["hybrid_override_pattern"], "arch"),
        (MAMBA | {"spec": ["a_fork.specs", "stack"]}, ["spec=a_fork.specs stack"], "arch"),
        (MAMBA | {"disable_mamba_mem_eff_path": True}, ["disable_mamba_mem_eff_path=true"], None),
        ({"window_size": (64, 64)}, ["window_size=64 64"], "arch"),
        ({"num_experts": [4, 8]}, ["num_experts=4 8"], "arch"),
        ({"train_type": "lora", "lora_rank": 4}, ["train_type=lora", "lora_rank=4"], None),
        (FOUR_STAGES | {LAYOUT: "Et*8|t*2|t*14|t*8,L"}, [LAYOUT], None),
        (FOUR_STAGES | {LAYOUT: "Et*11|t*11|t*10,m|L", "mtp_num_layers": 1}, [LAYOUT], None),
        (FOUR_STAGES | {LAYOUT: "E(t*9999|)*9999,L"}, [LAYOUT], None),
        ({"account_for_loss_in_pipeline_split": True}, ["account_for_loss_in_pipeline_split=true"], None),
        ({"use_torch_fsdp2": True}, ["use_torch_fsdp2=true"], None),
        ({"use_megatron_fsdp": True, "data_parallel_sharding_strategy": "optim"}, ["use_megatron_fsdp=true"], None),
        ({"optimizer": "sgd", "sgd_momentum": 0.9}, ["optimizer=sgd"], None),
        ({"optimizer": "muon", "muon_num_ns_steps": 9}, ["muon_num_ns_steps=9"], None),
        ({"exp_avg_dtype": "torch.bfloat16"}, ["exp_avg_dtype=torch.bfloat16"], None),
        ({"cuda_graph_impl": "local", "cuda_graph_modules": ["attn"]}, ["cuda_graph_modules=attn"], None),
        ({"cpu_offloading": True, "cpu_offloading_num_layers": 4}, ["cpu_offloading_num_layers=4"], None),
        ({"optimizer_cpu_offload": True, "optimizer_offload_fraction": 0.5}, ["optimizer_offload_fraction=0.5"], None),
        ({"overlap_grad_reduce": True, "overlap_param_gather": False}, ["overlap_param_gather=false"], None),
        ({"fp8": "hybrid", "fp8_recipe": "custom"}, ["fp8_recipe=custom"], None),
        (DEALT_OUT | {"moe_token_dispatcher_type": "allgather"}, ["moe_token_dispatcher_type=allgather"], None),
        (
            DEALT_OUT | FLEX | {"moe_flex_dispatcher_backend": "hybridep"},
            ["moe_flex_dispatcher_backend=hybridep"],
            None,
        ),
        *(({"x" * length: 1}, ["x" * length + "=1"], None) for length in (45, 46, 47, 60)),
        ({"hub_password": "hunter2", "remote": "AKIA" + "Q7" * 20}, ["hub_password", "remote"], None),
    ],
)
def test_a_job_that_our_keys_cannot_say_keeps_only_its_own_figures(imported, capsys, listed, named, untrue):
    result = imported([arguments(**LLAMA2_7B | listed), *STEPS], "hardware=h100-80gb")
    assert result.method["unmodelled"] == named
    assert result.predicted == result.model == {}
    assert not {"mfu", "tflops_per_gpu"} & result.metrics.keys()
    assert result.metrics["tokens_per_s"] == 16 * 4096 / 2
    assert {"arch", "precision", "recompute"} - result.spec.keys() == ({untrue} if untrue else set())
    assert "unstated" not in result.method
    assert named[0] in "".join(capsys.readouterr().out.split("\n")).replace("  ", " ")
    row = {name: str(cell) for name, cell in result_row(result).items() if cell is not None}
    assert named[0] in row["unpredicted"]
    for learn_from, source in ((of_result, result), (run_of, row)):
        with pytest.raises(BadInput, match=named[0]):
            learn_from(source)


def test_a_typed_model_does_not_make_a_job_plain(imported):
    result = imported(
        [arguments(**LLAMA2_7B, softmax_type="learnable"), *STEPS], "hardware=h100-80gb", "arch=llama2-7b"
    )
    assert result.predicted == result.model == {}
    assert "mfu" not in result.metrics


def test_a_typed_model_gets_the_multi_token_prediction_that_the_job_trained(imported):
    result = imported([arguments(**LLAMA2_7B, mtp_num_layers=1), *STEPS], "hardware=h100-80gb", "arch=llama2-7b")
    assert result.spec["arch"]["mtp_layers"] == 1
    assert result.model["parameters"] > 6_738_415_616


@pytest.mark.parametrize(
    ("listed", "keys"),
    [
        ({"decoder_last_pipeline_num_layers": 14}, {"last_stage_layers": 14}),
        (FOUR_STAGES | {LAYOUT: "Et*5|(t*9|)*2,t*9,L"}, {"first_stage_layers": 5}),
        ({LAYOUT: [["embedding", *["decoder"] * 20], [*["decoder"] * 12, "loss"]]}, {"last_stage_layers": 12}),
        (FULL | {"recompute_method": "block", "recompute_num_layers": 3}, {"recompute_layers": 3}),
        (
            {"recompute_granularity": "selective", "recompute_modules": ["moe_act", "mlp", "layernorm"]},
            {"recompute_modules": "layernorm+mlp"},  # it has no experts
        ),
        ({"world_size": 16, "num_distributed_optimizer_instances": 2}, {"shard_group": 2}),
        ({"use_custom_fsdp": True, "data_parallel_sharding_strategy": "optim_grads"}, {"zero": 2}),
        ({"optimizer": "dist_muon", "use_distributed_optimizer": False}, {"zero": 1, "engine.optimizer": "muon"}),
        ({"fp8": "e4m3", "fp8_recipe": "Fp8Recipe.blockwise"}, {"engine.fp8_recipe": "blockwise"}),
        ({"fp4": "e2m1", "fp4_recipe": "Fp4Recipe.nvfp4"}, {"precision": "fp4"}),
        ({"external_cuda_graph": True, "cuda_graph_scope": "full"}, {"engine.eager": False}),
        (DEALT_OUT | {"expert_tensor_parallel_size": 2}, {"expert_tp": 2}),
        (DEALT_OUT | FLEX | {"moe_enable_deepep": True}, {"engine.dispatcher": "deepep"}),
    ],
)
def test_a_recipe_is_read_as_other_launchers_and_older_releases_spell_it(imported, listed, keys):
    """test_round_trip.py has the spellings of our own exports."""
    result = imported([arguments(**LLAMA2_7B | listed), *STEPS], "hardware=b200")
    assert {key: KNOBS[key].of(result.spec) for key in keys} == keys
    assert result.predicted


NET = {"experimental_attention_variant": "gated_delta_net", "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16}
NET |= {"linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}


@pytest.mark.parametrize(
    ("listed", "mixers", "mlps", "scan"),
    [
        (MIXTURE | {"moe_layer_freq": 2}, None, "EP", None),
        (MIXTURE | {"expert_interval": 2}, None, "PE", None),  # Megatron-DeepSpeed counts its layers from 1
        (NET | {"linear_attention_freq": 4}, "DDDA", None, None),
        (MAMBA | {"mamba_num_heads": None}, "M_MA", "_P__", 2 * 4096),
    ],
)
def test_the_order_of_the_layers_is_read_from_a_frequency_or_an_older_pattern(imported, listed, mixers, mlps, scan):
    arch = imported([arguments(**LLAMA2_7B | listed), *STEPS]).spec["arch"]
    assert (arch["mixers"], arch["mlps"], arch["mamba"] and arch["mamba"]["width"]) == (mixers, mlps, scan)


def test_flags_that_the_user_adds_count_as_if_they_were_listed(imported):
    result = imported([arguments(**LLAMA2_7B), *STEPS], "hardware=h100-80gb", "engine.extra_args='--optimizer sgd'")
    assert result.method["unmodelled"] == ["optimizer=sgd"]


@pytest.mark.parametrize(
    "listed",
    [
        {"lora_rank": None, "a_forks_switch": False, "a_forks_list": [], "wandb_project": "x", "lr": 3e-4},
        {
            "fp8_recipe": "mxfp8",
            "recompute_method": "block",
            "moe_token_dispatcher_type": "flex",
        },  # with nothing to act on
        FULL | {"recompute_method": "block", "recompute_num_layers": 16},  # all of a stage's
        DEALT_OUT | {"expert_tensor_parallel_size": 1},
    ],
)
def test_what_changes_nothing_keeps_the_prediction(imported, listed):
    noise = [
        "cpu_adam ............... [NO] ....... [OKAY]",
        "torch version ........ 2.1",
        "> setting up optimizer ... ok",
    ]
    result = imported([arguments(**LLAMA2_7B | listed), *noise, *STEPS], "hardware=h100-80gb")
    assert "unmodelled" not in result.method
    assert result.predicted


@pytest.mark.parametrize(
    ("switch", "listed", "slower"),
    [
        ("optimizer_offload", {"optimizer_cpu_offload": True, "use_precision_aware_optimizer": True}, True),
        ("tp_overlap", {"tp_comm_overlap": True}, False),
        ("overlap", {"overlap_grad_reduce": False, "overlap_param_gather": False}, True),
        ("transformer_engine", {"transformer_impl": "local"}, True),
        (
            "flash_attention",
            {"transformer_impl": "transformer_engine", "attention_backend": "AttnBackend.unfused"},
            True,
        ),
        ("fusions", {"bias_swiglu_fusion": False, "bias_gelu_fusion": True}, True),
    ],
)
def test_a_switch_in_the_log_reaches_the_prediction(imported, switch, listed, slower):
    plain, switched = (
        imported([arguments(**LLAMA2_7B | more, sequence_parallel=True), *STEPS], "hardware=h100-80gb", out=out)
        for out, more in (("plain", {}), ("switched", listed))
    )
    assert switch in switched.spec["engine"]
    assert switched.predicted["step_time_s"] != plain.predicted["step_time_s"]
    assert (switched.predicted["step_time_s"] > plain.predicted["step_time_s"]) == slower


def of_deepspeed(**config):
    return [f"[INFO] [config.py:964:print]   {name} {'.' * (29 - len(name))} {value}" for name, value in config.items()]


ON_THE_HOST = "DeepSpeedZeroOffloadOptimizerConfig(device='cpu', nvme_path=None, ratio=1.0)"
AS_JSON = '{{\n    "offload_param": {}, \n    "offload_optimizer": {}, \n    "stage": 3\n}}'
DEVICE_AS_JSON = '{{\n        "device": "{}", \n        "buffer_count": 4\n    }}'


@pytest.mark.parametrize(
    ("zero_config", "offload", "unmodelled"),
    [
        ("stage=3 offload_param=None offload_optimizer=None cpu_offload=None", False, None),
        (f"stage=3 offload_param=None offload_optimizer={ON_THE_HOST}", True, None),
        (
            f"offload_param=Config(device=<OffloadDeviceEnum.cpu: 'cpu'>) offload_optimizer={ON_THE_HOST}",
            True,
            None,
        ),
        ("stage=3 offload_optimizer=None zero_hpz_partition_size=8", False, "size=8"),
        (AS_JSON.format("null", DEVICE_AS_JSON.format("cpu")), True, None),
        (AS_JSON.format(DEVICE_AS_JSON.format("none"), DEVICE_AS_JSON.format("nvme")), True, "optimizer=nvme"),
    ],
)
def test_deepspeeds_config_says_what_is_offloaded(imported, zero_config, offload, unmodelled):
    listed = LLAMA2_7B | {"deepspeed": True, "pipeline_model_parallel_size": 1}
    config = of_deepspeed(train_batch_size=16, world_size=4, zero_config=zero_config, zero_optimization_stage=3)
    result = imported([arguments(**listed), *config, *STEPS], "hardware=a100-80gb")
    assert (result.spec["gpus"], result.spec["zero"], result.spec["engine"]["optimizer_offload"]) == (8, 3, offload)
    assert [name.endswith(unmodelled) for name in result.method.get("unmodelled", ())] == [True] * bool(unmodelled)
    assert bool(result.predicted) == (not unmodelled)
    assert result.spec["engine"].get("param_offload", False) == zero_config.startswith("offload_param=Config")
