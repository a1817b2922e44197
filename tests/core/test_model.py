import csv
import json
from pathlib import Path

import pytest

from runner.core.errors import BadInput
from runner.core.model import Model

MEASURED = Path(__file__).parents[3] / "shared" / "measured"
BARE = {"layers": 2, "hidden": 4096, "heads": 32, "vocab": 1000}
TOWER = {"layers": 4, "hidden": 64, "heads": 4}


def cached_values(model):
    """Of one layer, for one token."""
    return max(block.cache_bytes(tokens=1, tp=1, value_bytes=1) for block, _ in model.blocks)


def test_what_is_left_out_is_derived_as_in_llama_2():
    model = Model.parse(BARE | {"kv_heads": None})
    assert (model.kv_heads, model.head_dim, model.v_head_dim, model.ffn_hidden) == (32, 128, 128, 11008)


def test_a_plain_mlp_is_four_times_as_wide():
    assert Model.parse(BARE | {"gated_mlp": False}).ffn_hidden == 16384


def test_latent_attention_caches_only_its_latent():
    latent = Model.parse(BARE | {"head_dim": 192, "rope_head_dim": 64, "kv_lora_rank": 512})
    assert (latent.v_head_dim, cached_values(latent)) == (128, 576)
    assert cached_values(Model.parse(BARE | {"kv_heads": 8})) == 2048


def test_a_dumped_model_parses_back_equal():
    model = Model.parse(BARE | {"window": 8, "experts": 4, "top_k": 2, "vision": TOWER | {"window": 8}})
    assert Model.parse(json.loads(model.model_dump_json())) == model


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"kv_heads": 5}, "arch.kv_heads=5 does not divide arch.heads=32. Try 1, 2, 4, 8, 16, 32."),
        ({"heads": 24}, "arch.heads=24 does not divide arch.hidden=4096"),
        ({"experts": 4, "top_k": 5}, "arch.top_k=5 must be between 1 and arch.experts=4"),
        ({"top_k": 2}, "arch.top_k=2 needs experts"),
        ({"experts": 4, "top_k": 1, "dense_layers": 2}, "Try arch.dense_layers=1"),
        ({"window": 8, "window_layers": 3}, "arch.window_layers=3"),
        ({"rope_head_dim": 8}, "Give arch.kv_lora_rank"),
        ({"positions": "learned"}, "Give arch.context"),
        ({"layers": 10**6}, "arch.layers=1000000 is not valid"),
        ({"hidden": "wide"}, "arch.hidden=wide is not valid"),
        ({"heads": 0}, "arch.heads=0 is not valid"),
        ({"hiden": 8}, "Did you mean hidden"),
        ({"vision": TOWER | {"heads": 5}}, "arch.vision.heads=5 does not divide"),
        ({"vision": TOWER | {"image_size": 42}}, "Give a multiple of 28"),
    ],
)
def test_an_impossible_shape_is_refused_in_plain_words(edit, message):
    with pytest.raises(BadInput) as refusal:
        Model.parse(BARE | edit, "arch.")
    assert message in str(refusal.value)


@pytest.mark.skipif(not MEASURED.exists(), reason="the published runs are not here")
@pytest.mark.parametrize("table", ["training.csv", "inference.csv"])
def test_the_columns_of_a_table_of_runs_make_a_model(table):
    for row in csv.DictReader((MEASURED / table).read_text().splitlines()):
        del row["source"]  # Of the measurement, not of the model.
        shape = {key: json.loads(cell) for key, cell in row.items() if key in Model.model_fields and cell}
        assert Model.parse(shape).model_dump(include=set(shape)) == shape
