"""Rehearsals of the real engines. On a GPU's hardware, each also runs the worker's GPU path on the meta device."""

import subprocess
import sys

import pytest
import yaml
from commands import ROOT

pytestmark = pytest.mark.engine
GPU = ("hardware=h100-80gb", "micro_batch=1", "seq_len=1024")
MIB = 2**20

PATCHED_PYTHON = """#!{python}
import os, runpy, sys
if not sys.argv[-1].endswith("worker_rehearsal"):
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
{patch}
runpy.run_module(sys.argv[-1], run_name="__main__")
"""
WITHOUT_SHORTCUTS = """
from dataclasses import replace
from runner.engines.trace.worker_job import TraceJob
parse = TraceJob.parse
def whole(stored):
    job = parse(stored)
    ranks = [(rank, rank) for rank in range(job.world_size)] if job.ranks[-1][0] else job.ranks
    return replace(job, ranks=ranks, enough=job.micro_batches)
TraceJob.parse = whole
"""
POSITIONS_LEFT_ON_THE_HOST = """
from runner.engines.trace import worker_steps
report_ranks = worker_steps.report_ranks
def planted(*args):
    from runner.engines.autosp.worker_model import _Rotation
    _Rotation.__call__ = lambda self, *_, **__: self.tables[None]
    report_ranks(*args)
worker_steps.report_ranks = planted
"""


def python_with(folder, patch):
    script = folder / "python"
    script.write_text(PATCHED_PYTHON.format(python=sys.executable, patch=patch))
    script.chmod(0o755)
    return f"engine.python={script}"


def listed(folder, *layouts):
    points = [{key: yaml.safe_load(text) for key, text in (w.split("=") for w in line.split())} for line in layouts]
    (folder / "points.yaml").write_text(yaml.safe_dump(points))
    return f"points={folder / 'points.yaml'}"


def traces(ran):
    assert all(result.get("traced") for result in ran.results), ran.text
    return [result["traced"] for result in ran.results]


def sent(traced):
    return {(row["group"], row["kind"]): (row["calls"], row["bytes"]) for row in traced["collectives"]}


def test_megatron_holds_computes_and_sends_what_a_hand_calculation_gives(meshrunner):
    layout = ("arch=llama3-8b", "arch.layers=4", "gpus=16", "tp=2", "pp=2", "zero=1", "sequence_parallel=true")
    ran = meshrunner("rehearse", "engine=megatron", *GPU, *layout, "global_batch=400")
    traced, micro_batches = ran.result["traced"], 100
    assert (ran.code, ran.result["metrics"], ran.result["rehearsal"]["fit"]) == (0, {}, "yes")
    assert "nothing was measured" in ran.text and "Transformer Engine" in ran.text

    layers, table = 2 * (4096 * (4096 + 2048 + 4096) + 3 * 4096 * 14336) // 2, 128_256 * 4096 // 2
    state = {part: gib * 2**30 / (layers + table) for part, gib in traced["memory_gib"].items()}
    assert [state[part] for part in ("weights", "gradients", "optimizer")] == pytest.approx([2, 4, 12 / 4], rel=0.01)
    attention = 2 * 16 * 1024 * 128  # for a token: two layers of 16 heads, half of whose pairs are masked
    first, last = (stage["flops"] / (6 * 1024 * micro_batches) for stage in traced["stages"])
    assert (first, last) == pytest.approx((layers + attention, layers + attention + table), rel=1e-3)
    assert sent(traced)["pp", "send"] == (micro_batches, micro_batches * 4 * MIB)
    assert sent(traced)["dp", "reduce_scatter"][1] == pytest.approx(4 * (layers + table), rel=0.01)
    assert sent(traced)["dp", "all_gather"][1] == pytest.approx(2 * (layers + table), rel=0.01)


def test_experts_get_even_shares_of_the_tokens(meshrunner):
    ran = meshrunner("rehearse", "engine=megatron", *GPU, "arch=mixtral-8x7b", "arch.layers=1", "gpus=8", "ep=4")
    # Each token's two copies go out and come back, forward and backward. Their weights go too.
    assert sent(ran.result["traced"])["ep", "all_to_all"][1] == pytest.approx(4 * 2 * 8 * MIB, rel=1e-3)
    assert ran.result["predicted"]["peak_memory_gib"] == pytest.approx(
        ran.result["traced"]["peak_memory_gib"], rel=0.02
    )


def test_experts_with_biases_and_unfused_latent_attention_are_traced(meshrunner, tmp_path):
    biased = "arch=gpt-oss-20b arch.window_layers=0"
    layouts = (biased, f"{biased} arch.gated_mlp=false", "arch=deepseek-v3 arch.dense_layers=0 hardware=v100-32gb")
    words = ("rehearse", "-m", "engine=megatron", *GPU, "arch.layers=1", "arch.experts=8", "arch.top_k=2")
    assert len(traces(meshrunner(*words, listed(tmp_path, *layouts)))) == 3


@pytest.mark.parametrize(
    ("engine", "layouts"),
    [
        ("megatron", ("pp=4 arch.layers=4", "pp=2 vpp=2 arch.layers=4", "dp=2 zero=1 precision=fp16", "dp=2 zero=3")),
        ("autosp", ("dp=2 zero=0", "sp=2 zero=1", "dp=2 zero=2 precision=fp16", "sp=2 zero=3 recompute=full")),
    ],
)
def test_the_shortcuts_over_micro_batches_and_stages_are_exact(meshrunner, tmp_path, engine, layouts):
    words = ("rehearse", "-m", f"engine={engine}", *GPU, "arch=llama3.2-1b", "arch.layers=2", "arch.vocab=512")
    words = (*words, "global_batch=24", listed(tmp_path, *layouts))
    short, whole = traces(meshrunner(*words)), traces(meshrunner(*words, python_with(tmp_path, WITHOUT_SHORTCUTS)))
    for ours, reference in zip(short, whole, strict=True):
        assert ours["peak_memory_gib"] == pytest.approx(reference["peak_memory_gib"], rel=1e-4)
        assert (ours["flops"], sent(ours)) == (reference["flops"], sent(reference))
    assert engine == "autosp" or (len(short[0]["stages"]), len(whole[0]["stages"])) == (3, 4)


def test_every_tower_and_decoder_of_autosp_keeps_its_tensors_on_the_gpu(meshrunner, tmp_path):
    archs = ("qwen2vl", "qwen2.5vl", "internvl", "gpt", "qwen")
    points = listed(tmp_path, *(f"arch={arch} zero={number % 4}" for number, arch in enumerate(archs)))
    ran = meshrunner("rehearse", "-m", "engine=autosp", "hardware=h100-80gb", "sp=3", points)
    for traced in traces(ran):
        assert traced["host_memory_gib"] < 0.01 * traced["peak_memory_gib"]
        assert ("sp", "all_to_all") in sent(traced)


def test_a_tensor_left_on_the_host_fails(meshrunner, tmp_path):
    patched = python_with(tmp_path, POSITIONS_LEFT_ON_THE_HOST)
    result = meshrunner("rehearse", "engine=autosp", "arch=llama", "hardware=h100-80gb", patched).result
    assert result["status"] == "crashed" and "Expected all tensors to be on the same device" in result["reason"]


def test_megatrons_own_error_ends_it(meshrunner):
    flags = "engine.extra_args=[--lr-warmup-iters,5,--lr-warmup-fraction,0.1]"
    ran = meshrunner("rehearse", "engine=megatron", *GPU, "arch=llama3-8b", "gpus=8", "zero=1", flags)
    assert (ran.code, ran.result["status"]) == (1, "crashed")
    assert "can only specify one of lr-warmup-fraction and lr-warmup-iters" in ran.text


def test_a_real_jobs_flags_neither_write_its_files_nor_ask_the_trace_for_gpu_kernels(meshrunner, tmp_path):
    flags = f"--save {tmp_path / 'saved'} --save-interval 1 --moe-grouped-gemm --moe-router-fusion --adam-eps 1e-6"
    job = ("arch=qwen3-30b-a3b", "arch.layers=1", "gpus=8", "ep=8", f"engine.extra_args='{flags}'")
    result = meshrunner("rehearse", "engine=megatron", *GPU, *job).result
    assert result["status"] == "traced" and not (tmp_path / "saved").exists()
    assert "--moe-router-fusion" in result["rehearsal"]["lacks"] and "--adam-eps" in result["method"]["flags"]


def test_a_job_whose_steps_would_fit_but_whose_start_would_not(meshrunner):
    """Megatron has two copies of the weights while it moves them into its buffer: 8 bytes a parameter in all."""
    job = ("arch=llama3-70b", "arch.layers=11", "hardware=h100-80gb", "gpus=1024", "zero=1", "recompute=full")
    ran = meshrunner("rehearse", "engine=megatron", *job, "seq_len=256", "micro_batch=1")
    traced, parameters = ran.result["traced"], 11 * 855_654_400 + 2 * 128_256 * 8192
    assert traced["startup_memory_gib"] == pytest.approx(8 * parameters / 2**30, rel=0.01)
    assert traced["peak_memory_gib"] < 70 and ran.result["status"] == "oom"
    assert "It would not fit, by" in ran.text and "While the model is built" in ran.text
    assert ran.result["predicted"]["device_memory_gib"] > traced["startup_memory_gib"]


@pytest.mark.parametrize(
    "words", [("trace_against_cpu.py", "--layouts", "1"), ("memory_against_trace.py", "--layouts", "6")]
)
def test_a_sample_of_each_benchmark_keeps_its_target(words):
    ran = subprocess.run([sys.executable, *words], cwd=ROOT / "benchmarks", capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
