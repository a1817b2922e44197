"""What a launch script says of its job in other ways than by a flag's plain value."""

import pytest
from launch_scripts import script

from runner import api
from runner.core.errors import BadInput

GPT = (
    "--num-layers 24 --hidden-size 2048 --num-attention-heads 16 --seq-length 2048 --max-position-embeddings 2048 "
    "--micro-batch-size 2 --vocab-size 32000 --bf16"
)


def explained(tmp_path, text, *overrides):
    (path := tmp_path / "job.sh").write_text(text)
    return api.explain(path, "hardware=h100-80gb", *overrides, out=tmp_path / "out")["spec"]


def test_a_schedule_of_batch_sizes_gives_the_full_batch(tmp_path):
    assert explained(tmp_path, script(f'{GPT} --step-batch-size-schedule "0:768 250B:1536"'))["global_batch"] == 1536


def test_a_schedule_that_cannot_be_read_asks_for_the_batch(tmp_path):
    with pytest.raises(BadInput, match="Give global_batch="):
        explained(tmp_path, script(f'{GPT} --step-batch-size-schedule "0:768 250B:16K"'))


def test_a_config_whose_stage_the_user_gives_keeps_its_offloads(tmp_path):
    offloads = '"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}'
    writes = f'cat > ds.json <<EOF\n{{"zero_optimization": {{"stage": $(cat stage), {offloads}}}}}\nEOF'
    text = script(f"{GPT} --deepspeed --deepspeed_config ds.json --no-pipeline-parallel", writes)
    engine = explained(tmp_path, text, "zero=3")["engine"]
    assert (engine["optimizer_offload"], engine["param_offload"], engine["overlap"]) == (True, True, True)
