"""A table's rows are estimated together, in arrays, and none may feel its neighbours."""

import contextlib
import random

import pytest
from estimate_specs import spec_of

from runner.core.errors import BadInput
from runner.core.paths import CONF
from runner.core.presets import read_preset
from runner.estimate.frameworks import frameworks
from runner.tables.columns import spec_row
from runner.tables.predict import predict_rows

PRESETS = sorted(path.stem for path in (CONF / "arch").glob("*.yaml") if path.stem != "hf")


def random_spec(pick, model, workload):
    keys = {"tp": pick([1, 2]), "pp": pick([1, 1, 2, 4]), "dp": pick([2, 8]), "precision": pick(["bf16", "fp8"])}
    keys["ep"] = pick([1, 2]) if model.get("experts") else 1
    engine = {"framework": pick([*frameworks(), "unknown"])}
    if workload == "train":
        keys |= {"seq_len": pick([2048, 32768]), "global_batch": 64, "cp": pick([1, 1, 2]), "zero": pick([0, 1, 3])}
        keys["recompute"] = pick(["none", "selective", "full"])
        keys |= {"visual_tokens": pick([0, 256, 512])} if model.get("vision") else {}
        engine |= pick([{}, {"flash_attention": False}, {"optimizer_offload": True}, {"loss_tile": 1024}])
        engine |= pick([{}, {"optimizer": "muon"}, {"activation_offload": True}, {"eager": False}, {"compile": True}])
        keys |= pick([{}, {}, {"recompute_layers": 1}, {"recompute_modules": "mlp"}, {"last_stage_layers": 1}])
        keys |= pick([{}, {}, {"shard_group": 2}, {"expert_tp": 1}])
    else:
        keys |= {"input_len": pick([128, 8000]), "output_len": pick([1, 200])}
        keys |= pick([{"batch": 8}, {"batch": 512}] if workload == "generate" else [{"rate": 5}, {"concurrency": 64}])
        engine |= pick([{}, {"eager": True}, {"kv_precision": "fp8"}])
    return spec_of(model, pick(["h100-80gb", "mi300x"]), engine=engine, workload=workload, **keys)


def random_row(pick, preset, workload):
    model = read_preset("arch", preset)
    for _ in range(200):
        with contextlib.suppress(BadInput):
            cells = spec_row(random_spec(pick, model, workload).model_dump(mode="json"))
            return {name: str(value) for name, value in cells.items() if value is not None}
    raise AssertionError(f"No valid run of {preset} was drawn.")


@pytest.mark.parametrize("workload", ["train", "generate", "serve"])
def test_each_row_of_a_mixed_table_gets_what_it_does_alone(workload):
    chance = random.Random(0)
    rows = [random_row(chance.choice, preset, workload) for preset in PRESETS * (1 if workload == "serve" else 2)]
    chance.shuffle(rows)
    alone = [predict_rows([row])[0] for row in rows]
    assert all(cells["predicted_tokens_per_s"] for cells in alone)
    for size in (len(rows),) if workload == "serve" else (3, len(rows)):
        together = [cells for start in range(0, len(rows), size) for cells in predict_rows(rows[start : start + size])]
        assert together == [pytest.approx(cells) for cells in alone]
