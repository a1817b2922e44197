import pytest

from runner.core.block import attended_pairs
from runner.core.flops import step_flops
from runner.core.model import Model
from runner.core.record import PluginConfig
from runner.core.spec import RunSpec

LAYERS, HIDDEN, VOCAB = 96, 12288, 51200
GPT = {"layers": LAYERS, "hidden": HIDDEN, "heads": 96, "vocab": VOCAB, "gated_mlp": False}


def flops(arch=GPT, **work):
    return step_flops(RunSpec(arch=Model.parse(arch), engine=PluginConfig(name="estimator"), **work))


def test_training_follows_the_usual_formula_with_half_the_attention():
    batch, length = 1536, 2048
    per_token = 72 * LAYERS * HIDDEN**2 + 6 * LAYERS * length * HIDDEN + 6 * HIDDEN * VOCAB
    assert flops(seq_len=length, global_batch=batch) == pytest.approx(batch * length * per_token)


def test_forward_is_a_third_of_training_and_recompute_is_free():
    work = {"seq_len": 128, "global_batch": 2}
    assert 3 * flops(workload="forward", **work) == flops(**work) == flops(recompute="full", **work)


def test_generation_feeds_back_all_but_the_last_token():
    blocks = 14 * 24 * LAYERS * HIDDEN**2 + 2 * LAYERS * 14**2 * HIDDEN
    expected = 2 * (blocks + 5 * 2 * HIDDEN * VOCAB)
    assert flops(workload="generate", batch=2, input_len=10, output_len=5) == pytest.approx(expected)


@pytest.mark.parametrize("window", [100, 1000, 5000])
def test_a_window_counts_the_pairs_inside_it(window):
    inside = sum(min(query + 1, window) for query in range(1000))
    masks = Model.parse(GPT | {"window": window}).architecture.masks
    assert attended_pairs(masks, 1000) == pytest.approx(inside, rel=0.002)


def test_splitting_an_image_saves_the_attention_between_its_parts():
    arch = GPT | {"vision": {"layers": 2, "hidden": 64, "heads": 4}}
    work = {"workload": "forward", "seq_len": 128, "global_batch": 1, "visual_tokens": 102}
    saved_pairs = (4 * 102) ** 2 - (4 * 41) ** 2 - (4 * 61) ** 2
    assert flops(arch, **work) - flops(arch, images=2, **work) == 2 * 4 * saved_pairs * 64
