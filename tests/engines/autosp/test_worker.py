"""Whole runs, through the command line."""

import itertools
import os
import statistics
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from runner.core.batches import Batches

pytestmark = pytest.mark.engine

TINY = ("device=cpu", "arch.layers=1", "arch.vocab=256", "seq_len=48", "visual_tokens=16", "iters=2", "warmup=1")


def test_layouts_of_one_seed_train_alike(meshrunner):
    alone = meshrunner("arch=qwen2vl", *TINY, "images=2", "global_batch=4")
    wide = meshrunner(
        "arch=qwen2vl", *TINY, "images=2", "global_batch=4", "micro_batch=1", "sp=2", "dp=2", "zero=3", "recompute=full"
    )
    assert (alone.code, wide.code) == (0, 0), alone.text + wide.text
    for name in ("first_loss", "first_grad_norm", "loss", "grad_norm"):
        assert wide.result["metrics"][name] == pytest.approx(alone.result["metrics"][name], rel=1e-5)
    assert wide.result["metrics"]["loss"] < wide.result["metrics"]["first_loss"]
    assert alone.result["method"]["attention_kernel"] == "flash_attention"


def test_a_dataset_gives_each_step_its_own_batch_and_every_layout_the_same(meshrunner, tmp_path):
    (tmp_path / "rows.csv").write_text("length\n" + "\n".join(str(5 + 37 * row % 60) for row in range(40)))
    work = (
        "arch=llama",
        *TINY[:4],
        "iters=4",
        "warmup=2",
        f"dataset={tmp_path / 'rows.csv'}",
        "global_batch=4",
        "peft=lora",
    )
    alone, wide = meshrunner(*work, "micro_batch=4"), meshrunner(*work, "micro_batch=1", "dp=2", "zero=3")
    assert (alone.code, wide.code) == (0, 0), alone.text + wide.text
    assert wide.result["samples"]["loss"] == pytest.approx(alone.result["samples"]["loss"], abs=1e-5)
    batches, metrics = Batches.of(alone.result["spec"]), alone.result["metrics"]
    tokens = [batches.step(number, 4, 1, 4)[0][0].tokens for number in range(4)]
    assert alone.result["samples"]["step_tokens"] == tokens and len(set(tokens)) > 1
    lengths = [min(5 + 37 * row % 60, 48) for row in range(40)]
    epoch_tokens, mean_longest = sum(lengths), statistics.fmean(map(max, itertools.combinations(lengths, 4)))
    timed_longest = sum(batches.step(number, 4, 1, 4)[0][0].length for number in range(4))
    token_s = sum(alone.result["samples"]["step_time_s"]) / timed_longest
    assert metrics["step_time_s"] == pytest.approx(token_s * mean_longest, rel=0.01)
    assert metrics["epoch_hours"] * 3600 == pytest.approx(epoch_tokens / metrics["tokens_per_s"])
    assert metrics["padding_share"] > wide.result["metrics"]["padding_share"] == 0


def test_a_nan_in_fp16_is_a_divergence_and_not_a_skipped_step(meshrunner):
    result = meshrunner("arch=qwen2vl", *TINY, "precision=fp16", "zero=2", "engine.lr=1e30").result
    assert result["status"] == "diverged"
    assert "loss is nan" in result["reason"]


def test_stock_reports_the_skeleton_and_not_the_real_model(meshrunner):
    ran = meshrunner("arch=qwen2vl-72b", "engine.strategy=stock", "device=cpu", "sp=2", "arch.hidden=64")
    result = ran.result
    assert result["status"] == "ok", ran.text
    assert (result["model"]["name"], result["model"]["parameters"]) == ("qwen2vl-skeleton", 4 * 64 * 64)
    assert result["predicted"] == {}
    assert len(result["samples"]["step_time_s"]) == 50
    rank_flops = 2 * 64 * 64 * 2 * (2 * 256 + 2 * 512) / 2
    assert result["metrics"]["tflops_per_gpu"] * 1e12 * result["metrics"]["step_time_s"] == pytest.approx(rank_flops)
    assert result["method"]["unmodelled"] == ["engine.strategy=stock"]


BUILD_ONE_RANK = """
import torch
from runner.core.model import Model
from runner.core.spec import RunSpec
from runner.engines.autosp.ulysses import job
from runner.engines.autosp.worker_step import TrainingStep
from runner.engines.autosp.worker_trace import fake_ranks
from runner.engines.worker_cpu_memory import cpu_peak_bytes

arch = Model(layers=32, hidden=256, ffn_hidden=1024, heads=8, vocab=256)
work = job(RunSpec(arch=arch, engine={{"name": "autosp"}}, seq_len=64, **{keys}))
with fake_ranks(work, torch.device("cpu")) as place:
    print(cpu_peak_bytes(lambda: TrainingStep(work, place)))
"""


@pytest.mark.parametrize(
    ("keys", "most_share"),
    [
        ({"sp": 8, "dp": 8, "zero": 3, "workload": "forward"}, 1 / 8),
        ({"peft": "qlora", "lora_rank": 1}, 1 / 2),  # 4 bits are a quarter, and one matrix is being packed
    ],
)
def test_a_sharded_or_quantised_model_is_never_whole_in_16_bits(keys, most_share):
    env = {**os.environ, "DS_ACCELERATOR": "cpu", "LOCAL_RANK": "0", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    peak_bytes = int(
        subprocess.check_output([sys.executable, "-c", BUILD_ONE_RANK.format(keys=keys)], env=env).split()[-1]
    )
    bf16_weight_bytes = 2 * 32 * (4 * 256 * 256 + 3 * 256 * 1024)
    assert 0 < peak_bytes < most_share * bf16_weight_bytes


def test_a_rank_waits_for_its_group_through_a_suspension(monkeypatch):
    from runner.engines import worker_device
    from runner.engines.autosp import worker, worker_ranks

    monkeypatch.setattr(worker, "gc", Mock())
    monkeypatch.setattr(worker_device, "join_ranks", Mock())
    monkeypatch.setattr(worker_ranks, "take_place", take_place := Mock(side_effect=StopIteration))
    with pytest.raises(StopIteration):
        worker.main(SimpleNamespace(phase=id, job={}, spec={"time_limit_s": 60, "sp": 2}))
    assert take_place.call_args.args[2].days >= 1
