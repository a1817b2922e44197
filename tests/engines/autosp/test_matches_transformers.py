"""The measured step, on real ranks, against unmodified transformers in one process."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from runner.core.model import Model
from runner.core.record import PluginConfig
from runner.core.spec import RunSpec
from runner.engines.autosp import ulysses

pytestmark = pytest.mark.engine

DECODER = {"layers": 2, "hidden": 64, "ffn_hidden": 48, "heads": 8, "kv_heads": 2, "vocab": 97}
TOWER = {"layers": 2, "hidden": 32, "ffn_hidden": 64, "heads": 4, "patch_size": 2}
QWEN = {**DECODER, "qkv_bias": True}
ARCHS = {
    "qwen2vl": {**QWEN, "family": "qwen2_vl", "vision": {**TOWER, "frames": 2}},
    "qwen2.5vl": {
        **QWEN,
        "family": "qwen2_5_vl",
        "vision": {**TOWER, "frames": 2, "gated_mlp": True, "norm": "rms", "window": 4},
    },
    "internvl": {
        **QWEN,
        "family": "internvl",
        "vision": {**TOWER, "image_size": 12, "class_token": True, "projector": "mlp"},
    },
    "llama": {**DECODER, "family": "llama"},
    "qwen2": {**QWEN, "family": "qwen2"},
    "qwen3": {**DECODER, "family": "qwen3", "qk_norm": True, "head_dim": 16},
    "mistral": {**DECODER, "family": "mistral", "window": 64},
    "phi3": {**DECODER, "family": "phi3", "hf_config": {"model_type": "phi3", "pad_token_id": 0}},
    "gpt2": {
        **QWEN,
        "family": "gpt2",
        "kv_heads": 8,
        "gated_mlp": False,
        "norm": "layer",
        "tied_embeddings": True,
        "positions": "learned",
        "context": 64,
        "out_bias": True,
        "mlp_bias": True,
    },
}
MULTIMODAL = ("qwen2vl", "qwen2.5vl", "internvl")
GRADIENT_TOLERANCES = {"fp32": 1e-5, "fp16": 2e-2, "bf16": 0.16}
"""As a share of each parameter's own largest gradient. In 16 bits, twenty times the spacing of the format."""
VALUE_TOLERANCES = {"fp32": 1e-5, "fp16": 5e-3, "bf16": 4e-2}


def job(arch, shape=None, loss_tile=5, config=None, **keys):
    """53 tokens divide by no sp, and the images have 9, 12 and 15 tokens (InternVL: 4 tiles of 9)."""
    model = Model.parse({**ARCHS[arch], **(shape or {})})
    images = {"visual_tokens": 36, "images": 3} if model.vision else {}
    work = {"seq_len": 53, "micro_batch": 2, "precision": "fp32", **images, **keys}
    engine = PluginConfig(name="autosp", loss_tile=loss_tile, lr=1e-3)
    spec = RunSpec(arch=model, engine=engine, gpus=work.get("sp", 1) * work.get("dp", 1), **work)
    ulysses.check(spec)
    described = asdict(ulysses.job(spec))
    described["config"].update(config or {})
    return described


TIED = {"tied_embeddings": True}
WIDE = {"sp": 2, "dp": 2, "global_batch": 12}  # three micro-batches a rank
DYNAMIC_ROPE = {
    "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
    "max_position_embeddings": 32,
}
JOBS = {
    **{f"{arch}-sp{sp}": job(arch, sp=sp) for arch in ARCHS for sp in (2, 3, 4)},
    **{f"{arch}-sp2-dp2": job(arch, sp=2, dp=2) for arch in ARCHS},
    **{f"{arch}-alone": job(arch) for arch in MULTIMODAL},
    **{f"{arch}-zero{zero}-accumulated": job(arch, zero=zero, **WIDE) for arch in MULTIMODAL[::2] for zero in range(4)},
    **{f"{arch}-zero3-recompute": job(arch, zero=3, recompute="full", sp=2) for arch in (*MULTIMODAL, "gpt2")},
    **{f"tied-zero{zero}-recompute": job("qwen2vl", TIED, zero=zero, recompute="full", **WIDE) for zero in range(4)},
    **{f"no-images-zero{zero}": job("qwen2vl", zero=zero, sp=2, visual_tokens=0, images=None) for zero in range(4)},
    **{
        f"{precision}-zero{zero}": job("qwen2vl", precision=precision, zero=zero, **WIDE)
        for precision in ("fp16", "bf16")
        for zero in range(4)
    },
    **{f"forward-zero{zero}": job("internvl", workload="forward", zero=zero, **WIDE) for zero in (0, 3)},
    **{f"untiled-zero{zero}": job("llama", TIED, loss_tile=0, zero=zero, **WIDE) for zero in (0, 3)},
    **{
        f"ranks-with-only-padding-zero{zero}": job("qwen2vl", sp=4, zero=zero, seq_len=5, visual_tokens=1, images=1)
        for zero in (0, 2, 3)
    },
    "fp16-alone": job("llama", precision="fp16", global_batch=4),
    "one-tile-four-ranks": job("internvl", sp=4, zero=3, visual_tokens=9, images=1, micro_batch=1),
    "dynamic-rope": job("llama", config=DYNAMIC_ROPE, sp=2),
    "fp16-overflows-at-first": job("llama", precision="fp16", zero=2, sp=2, seq_len=2, micro_batch=1),
    # Qwen2-VL-7B's heads. The tower has fewer heads than there are ranks.
    "28-heads-sp8": job("qwen2vl", {"heads": 28, "kv_heads": 4, "hidden": 224}, sp=8),
    "28-heads-sp3": job("qwen2vl", {"heads": 28, "kv_heads": 4, "hidden": 224}, sp=3),
}


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "jobs.json").write_text(json.dumps(JOBS))
    ended = subprocess.run(
        [sys.executable, Path(__file__).with_name("compare_ranks.py"), folder / "jobs.json"],
        env={**os.environ, "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr[-5000:]
    return {name: json.loads((folder / f"{name}.json").read_text()) for name in JOBS}


@pytest.mark.parametrize("name", [name for name in JOBS if JOBS[name]["train"]])
def test_every_gradient_matches(compared, name):
    gradients = compared[name]["gradients"]
    # A bias on keys that are not rotated shifts all scores alike, so its true gradient is zero.
    largest = max(found["size"] for found in gradients.values())
    sizes = {
        key: found["size"] if found["size"] > 1e-8 * largest else 1e-3 * largest for key, found in gradients.items()
    }
    errors = {key: found["error"] / sizes[key] for key, found in gradients.items()}
    assert {
        key: error for key, error in errors.items() if not error <= GRADIENT_TOLERANCES[JOBS[name]["precision"]]
    } == {}


@pytest.mark.parametrize("name", JOBS)
def test_loss_and_norm_follow_transformers_under_adam(compared, name):
    tolerance = VALUE_TOLERANCES[JOBS[name]["precision"]]
    for found, expected in zip(compared[name]["values"], compared[name]["expected_values"], strict=True):
        assert found["loss"] == pytest.approx(expected["loss"], abs=tolerance)
        if JOBS[name]["train"]:
            assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=tolerance)


def test_every_family_that_is_accepted_is_compared():
    assert {arch["family"] for arch in ARCHS.values()} == set(ulysses.FAMILIES)


def test_a_step_that_overflows_in_fp16_has_no_values(compared):
    assert compared["fp16-overflows-at-first"]["skipped"] > 0


@pytest.mark.parametrize("name", ["qwen2vl-zero3-accumulated", "forward-zero3"])
def test_zero_3_shards_the_weights_over_sp_and_dp(compared, name):
    assert compared[name]["share_of_weights"] == pytest.approx(1 / 4, rel=0.01)
