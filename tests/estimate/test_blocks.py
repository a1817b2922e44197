"""What holds for every kind of block, and what freezing a weight changes."""

from dataclasses import replace

import numpy as np
import pytest
from estimate_specs import spec_of
from flop_counter import FlopCounter

from runner.core import model
from runner.core.block import kinds
from runner.core.flops import step_flops
from runner.core.parameters import count
from runner.estimate.collectives import Network
from runner.estimate.cost import estimate, evaluate
from runner.estimate.layouts import Layouts
from runner.estimate.setting import Setting

GIB = 2**30
MODELS = ("gpt3-6.7b", "gemma2-9b", "gpt-oss-20b", "deepseek-v3", "qwen2.5vl-7b", "internvl3-8b", "llama3.2-1b")
MODELS += ("llama4-maverick", "qwen3-next-80b-a3b", "deepseek-v3.2", "nemotron3-super-120b-a12b", "gemma4-31b")
SMALL = {"layers": 8, "hidden": 512, "heads": 8, "vocab": 4096}
MODELS += (SMALL | {"mixers": "MMHA", "mamba": {"state": 16}},)
SHARING = SMALL | {"mixers": "AG", "window": 256, "shared_kv_layers": 4, "layer_embedding": 64}
PREDICTING = {"layers": 4, "hidden": 512, "heads": 8, "vocab": 4096, "experts": 4, "top_k": 2, "mtp_layers": 2}
TRAINED = (*MODELS, SHARING, PREDICTING, PREDICTING | {"tied_embeddings": True, "mtp_layers": 1})
LLAMA_LAYERS, LLAMA_DOWN = 32, 14336 * 4096


class ByteCounter(Network):
    """Takes a second for each byte that is gathered or reduce-scattered, and hides none."""

    def all_gather(self, group, whole_bytes, calls=1.0, halved=0.0):
        return (group.size > 1) * whole_bytes

    def all_reduce(self, group, whole_bytes, one_kernel=0.0, calls=1.0):
        return 2 * self.all_gather(group, whole_bytes)

    def exposed(self, communication_s, cover_s, *, sends=False):
        return communication_s


def estimated(spec, **replaced):
    return estimate(replace(Setting.of(spec), **replaced), Layouts.of(spec))


def operators_flops(spec):
    return estimated(spec, kernels=FlopCounter).breakdown_s["compute"]


@pytest.fixture
def freeze(monkeypatch):
    def frozen(kind, *names):
        """All its weights, unless some are named."""
        declared = kinds()[kind].of

        def of(arch):
            for block, place in declared(arch):
                yield replace(block, frozen=frozenset(names or (weight.name for weight in block.weights))), place

        monkeypatch.setattr(kinds()[kind], "of", of)
        monkeypatch.setattr(model, "_ARCHITECTURES", {})

    return frozen


def test_a_model_is_its_blocks_in_order():
    runs = [(block.kind, repeats) for block, repeats in spec_of("deepseek-v3").arch.blocks]
    assert runs == [("embedding", 1), ("residual", 61), ("mla", 61), ("mlp", 3), ("moe", 58), ("head", 1)]


def test_the_models_of_these_tests_have_every_kind():
    assert {block.kind for arch in TRAINED for block, _ in spec_of(arch).arch.blocks} == set(kinds())


@pytest.mark.parametrize("arch", TRAINED)
@pytest.mark.parametrize("workload", ["train", "forward"])
def test_the_operators_do_the_flops_that_the_weights_imply(arch, workload):
    spec = spec_of(arch, workload=workload, seq_len=8192, global_batch=2)
    assert operators_flops(spec) == pytest.approx(step_flops(spec), rel=1e-5)


@pytest.mark.parametrize("arch", TRAINED)
def test_one_rank_holds_every_parameter(arch):
    spec = spec_of(arch)
    of_blocks = sum(count(spec.arch).by_kind.values())
    assert estimated(spec).memory_gib["weights"] * GIB == pytest.approx(2 * of_blocks, rel=1e-12)


@pytest.mark.parametrize("workload", ["train", "generate"])
def test_models_of_different_blocks_are_estimated_together_as_they_are_apart(workload):
    models = TRAINED if workload == "train" else MODELS
    specs = [
        spec_of(arch, workload=workload, tp=2, pp=pp, dp=2)
        for arch in models
        for pp in (1, 4)
        if pp == 1 or arch != SHARING
    ]
    layouts = [vars(Layouts.of(spec)) for spec in specs]
    varied = {key: np.array([row[key] for row in layouts]) for key in layouts[0] if layouts[0][key] is not None}
    together = evaluate(Setting.gathered([Setting.of(spec) for spec in specs]), Layouts(**varied))
    apart = [estimated(spec) for spec in specs]
    assert together.time_s == pytest.approx([alone.time_s for alone in apart], rel=1e-9)
    assert together.device_gib == pytest.approx([alone.device_gib for alone in apart], rel=1e-9)


def test_a_stage_between_has_the_dense_layers_that_fall_to_it():
    """Of 6 layers in 3 stages, the middle stage has layers 2 and 3, and the others have little else."""
    arch = {"layers": 6, "hidden": 1024, "heads": 8, "vocab": 8, "ffn_hidden": 65536, "expert_ffn_hidden": 64}
    mixed = spec_of(arch | {"experts": 2, "top_k": 1, "dense_layers": 5}, pp=3, global_batch=64)
    dense = spec_of(arch | {"expert_ffn_hidden": 0}, pp=3, global_batch=64)
    assert estimated(mixed).breakdown_s["compute"] == pytest.approx(estimated(dense).breakdown_s["compute"], rel=0.01)


def test_layers_in_any_order_fall_to_their_stages(monkeypatch):
    """Only layers 2 and 3 have experts. They are the second stage of six, which is then the fullest."""
    declared = kinds()["moe"].of
    monkeypatch.setattr(kinds()["moe"], "of", lambda arch: [(block, (2, 3)) for block, _ in declared(arch)])
    monkeypatch.setattr(model, "_ARCHITECTURES", {})
    spec = spec_of({"layers": 12, "hidden": 1024, "heads": 8, "vocab": 8, "experts": 64, "top_k": 1}, pp=6)
    feed_forward = [(block.kind, repeats) for block, repeats in spec.arch.blocks if block.slot == "feed_forward"]
    assert feed_forward == [("mlp", 2), ("moe", 2), ("mlp", 8)]
    expected = count(spec.arch).by_kind["moe"] + 2 * 4 * 1024**2
    assert estimated(spec).memory_gib["weights"] * GIB == pytest.approx(2 * expected, rel=1e-4)
    depths = np.array([1, 2, 3, 5, 6, 12])
    together = estimate(Setting.of(spec), Layouts.of(spec, pp=depths))
    assert together.time_s == pytest.approx(
        [estimate(Setting.of(spec), Layouts.of(spec, pp=int(pp))).time_s for pp in depths]
    )


def test_a_frozen_weight_has_no_gradient_and_no_optimizer_state(freeze):
    spec = spec_of("llama3-8b")
    before = estimated(spec)
    freeze("mlp", "mlp_down")
    after, frozen = estimated(spec), LLAMA_LAYERS * LLAMA_DOWN
    assert count(spec.arch).total - count(spec.arch).trainable == frozen
    saved = {part: (before.memory_gib[part] - after.memory_gib[part]) * GIB for part in before.memory_gib}
    assert (saved["weights"], saved["gradients"], saved["optimizer"]) == pytest.approx((0, 4 * frozen, 12 * frozen))
    assert after.breakdown_s["optimizer"] < before.breakdown_s["optimizer"]
    assert after.breakdown_s["compute"] < before.breakdown_s["compute"]


@pytest.mark.parametrize(
    ("zero", "trained_bytes", "frozen_bytes"),
    # Two micro-batches, with weights of 2 bytes, and gradients of 4, or of 2 under Megatron's FSDP.
    [(0, 2 * 4, 0), (1, 4 + 2, 0), (2, 2 * 2 + 2, 0), (3, 2 * (2 + 2 * 2), 2 * 2 * 2)],
)
def test_data_parallelism_sends_a_frozen_weight_only_where_it_is_sharded(freeze, zero, trained_bytes, frozen_bytes):
    freeze("mlp", "mlp_down")
    spec = spec_of("llama3-8b", dp=8, zero=zero, global_batch=16, micro_batch=1)
    frozen = LLAMA_LAYERS * LLAMA_DOWN
    expected = trained_bytes * (count(spec.arch).total - frozen) + frozen_bytes * frozen
    assert estimated(spec, network=ByteCounter).breakdown_s["dp"] == pytest.approx(expected)


def test_a_frozen_weight_needs_one_gemm_fewer(freeze):
    spec = spec_of("llama3-8b", seq_len=1024, global_batch=1)
    before = step_flops(spec)
    freeze("mlp", "mlp_down")
    assert before - step_flops(spec) == 2 * 1024 * LLAMA_LAYERS * LLAMA_DOWN
    assert operators_flops(spec) == pytest.approx(step_flops(spec))


def test_no_backward_pass_reaches_a_frozen_tower(freeze):
    work = {"seq_len": 8192, "visual_tokens": 4096, "global_batch": 1}
    spec, text = spec_of("qwen2vl-7b", **work), spec_of("qwen2vl-7b", **work | {"visual_tokens": 0})
    images_flops, before = step_flops(spec) - step_flops(text), estimated(spec)
    freeze("vision")
    projector_flops = 3 * 2 * 4096 * (5120 * 5120 + 5120 * 3584)
    assert step_flops(spec) - step_flops(text) == pytest.approx((images_flops - projector_flops) / 3 + projector_flops)
    assert operators_flops(spec) == pytest.approx(step_flops(spec))
    text_gib = estimated(text).memory_gib["activations"]
    assert estimated(spec).memory_gib["activations"] - text_gib < (before.memory_gib["activations"] - text_gib) / 50
