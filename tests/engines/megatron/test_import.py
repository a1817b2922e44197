import pytest
from megatron_logs import arguments, line, memory, nemo_line

from runner.calibration.observations import of_result
from runner.cli.main import dispatch
from runner.core.errors import BadInput
from runner.core.store import read_result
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


@pytest.fixture
def imported(tmp_path):
    def of(lines, *words):
        (tmp_path / "train.log").write_text("\n".join(lines))
        dispatch(["import", str(tmp_path / "train.log"), *words, f"out={tmp_path / 'out'}"])
        return read_result(tmp_path / "out")

    return of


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
        (STEPS, ["global_batch=32"], "global_batch=32 was given, and the log says 16"),
        ([arguments(**LLAMA2_7B), *STEPS], ["arch=llama3-70b"], "arch.heads=64 was given, and the log says 32"),
        (STEPS, ["hardware=a100-80gb"], "Give gpus=N"),
        (STEPS, ["gpus=6", "tp=4"], "gpus=6 is not a multiple"),
        (STEPS, ["arch.layers=4"], "arch.hidden is needed"),
        (STEPS, ["input_len=4"], "means nothing"),
        ([step.replace("000.0", "000,0") for step in STEPS], [], "No time can be read in 3 of 3"),
        ([arguments(**MIXTURE), *STEPS], ["engine.balanced_routing=true"], "was given, and the log says False"),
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
