import pytest
import torch
import torch.distributed as dist
from deepspeed.sequence.autosp_vit import UlyssesSPViTAttention
from torch.testing._internal.distributed.fake_pg import FakeStore

from runner.engines.autosp.worker_job import StockJob
from runner.engines.autosp.worker_ranks import take_place
from runner.engines.autosp.worker_stock import StockStep

pytestmark = pytest.mark.engine


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield take_place(torch.device("cpu"), 1)
    dist.destroy_process_group()


@pytest.mark.parametrize("family", ["internvl", "qwen2_vl"])
def test_the_wrapper_takes_every_block_and_the_adapter_splices_every_visual_token(place, family):
    job = StockJob(family, hidden=8, layers=2, seq_len=12, visual_tokens=6, micro_batch=3, precision="fp32", seed=0)
    step = StockStep(job, place)
    assert [type(attention) for attention, _ in step.tower] == [UlyssesSPViTAttention] * 2
    visual = step.patches @ step.tower[0][1].weight.T @ step.tower[1][1].weight.T
    torch.testing.assert_close(step(), step.decoder(torch.cat([step.text[:, :1], visual, step.text[:, 7:]], 1)))


def test_replicas_share_no_sequence():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        job = StockJob("internvl", 8, layers=1, seq_len=12, visual_tokens=6, micro_batch=1, precision="fp32", seed=0)
        step = StockStep(job, take_place(torch.device("cpu"), sp=1))
        assert step().shape == (1, 12, 8)
    finally:
        dist.destroy_process_group()
