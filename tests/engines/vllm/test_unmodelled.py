import subprocess
from pathlib import Path

import pytest
from commands import ROOT
from vllm_specs import spec

from runner.core.errors import BadInput
from runner.core.presets import read_preset
from runner.core.software import SERVER_ARGS
from runner.engines.base import default_interpreter, unmodelled_settings
from runner.engines.vllm import arguments, installed, unmodelled
from runner.engines.vllm.adapter import Vllm
from runner.estimate.predict import predict

HARMLESS = {name for names in unmodelled.HARMLESS.values() for name in names}
LIMITS = {*unmodelled.SEQUENCE_LIMITS, *SERVER_ARGS, "max_num_scheduled_tokens"}


@pytest.fixture(autouse=True)
def no_probe(monkeypatch):
    monkeypatch.setattr(installed, "_versions", lambda python: {})


@pytest.fixture(scope="module")
def vllm_source():
    asked = [default_interpreter("vllm"), "-P", "-c", installed._WHERE]
    return Path(subprocess.run(asked, capture_output=True, check=True, text=True).stdout.strip()).parent


def test_every_real_engine_argument_is_acted_on_harmless_refused_or_unmodelled(vllm_source):
    real = installed.argument_names((vllm_source / "engine/arg_utils.py").read_bytes())
    outcomes = {}
    for name in real:
        try:
            made = spec(args={name: 1}, input_len=1, output_len=1)
        except BadInput as refusal:
            assert name in str(refusal)
            outcomes[name] = "refused"
        else:
            assert Vllm().command(made, ROOT).job["arguments"][name] == 1
            outcomes[name] = "unmodelled" if unmodelled_settings(made) == [f"engine.args.{name}=1"] else "predicted"
    predicted = {name for name, outcome in outcomes.items() if outcome == "predicted"}
    assert predicted <= HARMLESS | LIMITS | {"gpu_memory_utilization"}
    assert {*HARMLESS, *LIMITS, *arguments._HAS_A_KEY} <= real
    changing = ("speculative_config", "cpu_offload_gb", "enable_lora", "decode_context_parallel_size", "watermark")
    assert {outcomes[name] for name in (*changing, "compilation_config")} == {"unmodelled"}
    assert {outcomes[name] for name in arguments._HAS_A_KEY} == {"refused"}


def test_the_variables_are_vllms(vllm_source):
    declared = (vllm_source / "envs.py").read_text()
    assert [name for name in unmodelled.VARIABLES if f'"{name}"' not in declared] == []


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        ({"args": {"of_a_later_release": True, "download_dir": "/data"}}, ["engine.args.of_a_later_release=true"]),
        ({"engine": {"n": 2, "beam_search": True}}, ["engine.n=2", "engine.beam_search=true"]),
        ({"arch": "moe", "engine": {"balanced_routing": False}}, ["engine.balanced_routing=false"]),
        ({"args": {"max_num_seqs": 8, "max_num_batched_tokens": 16384}, "batch": 8}, []),
        ({"args": {"max_num_batched_tokens": 512, "kv_cache_memory_bytes": 2**30}}, []),
        ({"args": {"max_num_seqs": 8}, "workload": "serve", "concurrency": 9}, []),
        ({"args": {"max_num_scheduled_tokens": 512}}, ["engine.args.max_num_scheduled_tokens=512"]),
        ({"args": {"max_num_active_seqs": 8}, "workload": "serve", "concurrency": 8}, []),
        ({"args": {"max_num_active_seqs": 8}, "workload": "serve", "rate": 2}, ["engine.args.max_num_active_seqs=8"]),
        ({"engine": {"chunked_prefill": False}, "workload": "serve"}, ["engine.chunked_prefill=false"]),
        ({"args": {"dtype": "float32"}, "precision": "fp8"}, ["engine.args.dtype=float32"]),
        ({"env": {"VLLM_MLA_DISABLE": "1", "VLLM_BATCH_INVARIANT": "0", "A": "1"}}, ["env.VLLM_MLA_DISABLE=1"]),
        ({"env": {"TORCH_COMPILE_DISABLE": "1"}}, ["env.TORCH_COMPILE_DISABLE=1"]),
        ({"env": {"TORCH_COMPILE_DISABLE": "1"}, "engine": {"eager": True}}, []),
    ],
)
def test_what_the_estimator_does_not_know_is_named(keys, settings):
    assert unmodelled_settings(spec(**keys)) == settings


def test_the_share_of_memory_reaches_vllm_and_the_estimator_under_either_name():
    work = {"hardware": read_preset("hardware", "h100-80gb"), "input_len": 8000, "output_len": 192, "batch": 32}
    ours, theirs = (
        spec("llama3-8b", {"memory_share": 0.5}, **work),
        spec("llama3-8b", args={"gpu-memory-utilization": 0.5}, **work),
    )
    assert ours == theirs
    assert Vllm().command(ours, ROOT).job["arguments"]["gpu_memory_utilization"] == 0.5
    # 15 GiB of weights, and 1 GiB of cache for each request, against 40 GiB and 73 GiB.
    assert (predict(ours)["fits"], predict(spec("llama3-8b", **work))["fits"]) == (False, True)
    with pytest.raises(BadInput, match=r"contradicts engine\.memory_share=0\.5"):
        spec(engine={"memory_share": 0.5}, args={"gpu_memory_utilization": 0.6})
    with pytest.raises(BadInput, match=r"engine\.memory_share=90"):
        spec(args={"gpu_memory_utilization": 90})
