import json

import pytest
from commands import ROOT
from vllm_specs import spec

from runner.core.errors import BadInput
from runner.core.hf import to_config
from runner.engines.vllm.adapter import Vllm

PRESETS = sorted(path.stem for path in (ROOT / "conf/arch").glob("*.yaml") if path.stem != "hf")


def job(*arguments, **keys):
    return Vllm().command(spec(*arguments, **keys), ROOT).job


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_is_a_text_model_with_dummy_weights(preset):
    made = job(preset)
    assert made["arguments"]["load_format"] == "dummy"
    assert "vision_config" not in made["config"]


def test_a_gpu_gets_graphs_and_no_prefix_cache():
    command = Vllm().command(spec("llama3-8b", tp=2), ROOT)
    wanted = {"enforce_eager": False, "enable_prefix_caching": False, "dtype": "bfloat16", "tensor_parallel_size": 2}
    assert wanted.items() <= command.job["arguments"].items()
    assert command.env["VLLM_NO_USAGE_STATS"] == "1"
    assert "TORCHDYNAMO_DISABLE" not in command.env
    assert command.env["VLLM_USE_FLASHINFER_SAMPLER"] == "0"


def test_vllm_sets_its_own_threads_on_a_gpu_alone():
    assert [Vllm().resources(spec(device=device)).own_threads for device in ("cuda", "cpu")] == [True, False]


def test_expert_parallelism_brings_its_tensor_group():
    arguments = job("moe", ep=4)["arguments"]
    assert (arguments["tensor_parallel_size"], arguments["enable_expert_parallel"]) == (4, True)


def test_an_exported_server_has_room_for_every_sequence_of_the_batch():
    assert "--max-num-seqs 32 " in Vllm().server_command(spec(engine={"n": 4}, batch=8))


def test_dummy_weights_may_pass_the_trained_context():
    assert job("gpt", input_len=3000, output_len=10)["config"]["n_positions"] == 3010


def test_arguments_pass_through_as_vllm_spells_them_on_its_command_line():
    assert job(args={"gpu-memory-utilization": 0.5})["arguments"]["gpu_memory_utilization"] == 0.5


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        pytest.param(
            {"args": {"max_num_seq": 4}},
            "max_num_seq is not an engine argument of vLLM .* max_num_seqs",
            marks=pytest.mark.engine,
        ),
        ({"args": {"tensor_parallel_size": 2}}, "Use tp="),
        ({"args": {"stream_interval": 4}}, "the measurement relies on it"),
        ({"args": {"max_num_seqs": "8k"}}, "whole number"),
        ({"args": {"dtype": "float16"}}, "would overrule precision=bf16"),
        ({"args": {"quantization": "fp8_per_block"}, "precision": "int4"}, "contradicts precision=int4"),
        ({"args": {"kv_cache_dtype": "fp8_e5m2"}}, "Give engine.kv_precision"),
        ({"args": {"kv_cache_dtype": "fp8_e4m3"}, "engine": {"kv_precision": "int4"}}, "cache of its width"),
        ({"args": {"hf_overrides": {"num_hidden_layers": 1}}}, "Use arch.KEY"),
        ({"args": {"load_format": "auto"}}, "contradicts engine.weights=dummy"),
        ({"args": {"max_model_len": 70}}, "80 tokens, 10 more than max_model_len=70.*max_model_len=80"),
        ({"args": {"max_num_seqs": 5}, "batch": 3, "engine": {"n": 2}}, "1 more than max_num_seqs=5"),
        ({"engine": {"kv_precision": "fp32"}}, "nor that of the activations"),
        ({"engine": {"weights": "real"}}, "only a shape"),
        ({"arch": "moe", "ep": 2, "device": "cpu"}, "ep=2 needs GPUs"),
        ({"arch": "deepseek-v3.2", "device": "cpu"}, "has no sparse attention"),
        ({"arch": "nemotron3-nano-30b-a3b", "device": "cpu"}, "only gated experts"),
        ({"arch": "hybrid", "device": "cpu", "precision": "fp32"}, "only in bf16"),
        ({"precision": "int8", "device": "cpu"}, "precision=int8 needs a GPU"),
        ({"arch": "deepseek-v3", "engine": {"kv_precision": "int8"}}, "no kernel for latent attention"),
        ({"arch": "moe", "engine": {"weights": "real", "balanced_routing": True}}, "needs engine.weights=dummy"),
        ({"arch": "moe", "env": {"VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random"}}, "kernels ignore it"),
        ({"args": {"model_loader_extra_config": {"only_quantised": True}}}, "means nothing to engine.weights=dummy"),
        ({"gpus": 2}, "one replica"),
        ({"arch": "moe", "tp": 4, "ep": 2}, "ep=2 is not tp=4"),
        ({"batch": 10**6, "input_len": 10**5}, "at most 1,000,000,000"),
        ({"rate": 3}, "rate=3.0 means nothing to workload=generate"),
        ({"workload": "serve", "batch": 3}, "batch=3 means nothing to workload=serve"),
        ({"workload": "serve", "iters": 3}, "requests=3"),
        ({"workload": "serve", "engine": {"beam_search": True}}, "cannot be served"),
    ],
)
def test_what_cannot_run_as_it_would_be_recorded_is_refused(keys, told):
    with pytest.raises(BadInput, match=told):
        spec(**keys)


def test_real_weights_are_found_from_any_folder_and_keep_their_shape(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(to_config(spec().arch)))
    monkeypatch.chdir(tmp_path)
    arch, real = {"name": "hf", "source": "./config.json"}, {"weights": "real"}
    with pytest.raises(BadInput, match="finds no weights"):
        spec(arch, real)
    (tmp_path / "model.safetensors").touch()
    assert spec(arch, real).arch.source == str(tmp_path)
    with pytest.raises(BadInput, match=r"arch\.layers is edited"):
        spec(arch | {"layers": 2}, real)
    with pytest.raises(BadInput, match="128 more than the 8,192"):
        spec(arch, real, input_len=8192)


def test_points_share_an_engine_only_if_they_differ_in_their_requests():
    def key(**keys):
        return Vllm().sharing_key(spec(**keys))

    assert key() == key(batch=64, input_len=2048, output_len=128, iters=3) == key(engine={"n": 2, "profile": True})
    assert key(workload="serve", rate=1) == key(workload="serve", concurrency=4)
    apart = [
        *({}, {"tp": 2}, {"precision": "fp8"}, {"seed": 1}, {"env": {"A": "1"}}, {"workload": "serve"}),
        *({"engine": {"eager": True}}, {"args": {"block_size": 32}}, {"batch": 64, "input_len": 2048, "output_len": 1}),
    ]
    assert len({key(**keys) for keys in apart}) == len(apart)


def test_the_estimator_is_not_asked_about_beams_or_samples():
    assert Vllm().predictable(spec())
    assert not Vllm().predictable(spec(engine={"n": 2}))


def test_a_router_left_to_collapse_has_no_prediction_and_its_own_engine():
    usual, asked, collapsed = (spec("moe", {"balanced_routing": value}) for value in (None, True, False))
    assert [Vllm().predictable(one) for one in (usual, asked, collapsed)] == [True, True, False]
    assert Vllm().sharing_key(usual) == Vllm().sharing_key(asked) != Vllm().sharing_key(collapsed)


def test_routing_does_not_matter_to_a_dense_model():
    told = spec(engine={"balanced_routing": False})
    assert Vllm().predictable(told)
    assert Vllm().command(told, ROOT) == Vllm().command(spec(), ROOT)


@pytest.mark.engine
def test_an_unknown_argument_ends_the_command_before_anything_starts(meshrunner):
    ran = meshrunner("engine=vllm", "arch=llama", "engine.args.no_such_thing=1")
    assert ran.code == 2
    assert "engine.args.no_such_thing is not an engine argument" in ran.text
    assert not ran.out.exists()


@pytest.mark.parametrize(
    "words", [["cases=[8,512,128]"], ["cases=[]"], ["cases=[[1,2]]"], ["cases=[[1,2,3]]", "batch=2"]]
)
def test_a_malformed_case_list_is_bad_input(meshrunner, words):
    ran = meshrunner("engine=vllm", "arch=llama", *words)
    assert ran.code == 2
    assert "cases" in ran.text
