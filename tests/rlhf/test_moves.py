import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.core.hardware import load_preset
from runner.core.model import Model
from runner.core.parameters import count
from runner.core.record import PluginConfig
from runner.core.spec import RunSpec
from runner.estimate.setting import Setting
from runner.rlhf.cost.moves import Mesh, Shards, move_s, traffic

MODEL = Model(layers=32, hidden=4096, heads=32, vocab=32000)
SETTING = Setting.of(RunSpec(arch=MODEL, engine=PluginConfig(name="estimator"), hardware=load_preset("h100-80gb")))
WEIGHTS = count(MODEL).total


@st.composite
def sides(draw):
    tp, pp, dp = (draw(st.sampled_from([1, 2, 4])) for _ in range(3))
    return Mesh(draw(st.integers(0, 12)), tp * pp * dp), Shards(tp, pp)


def held(side, gpu):
    """Which of 4 x 4 equal pieces of the weights a GPU has."""
    mesh, shards = side
    if not mesh.first_gpu <= gpu < mesh.end:
        return set()
    rank = gpu - mesh.first_gpu
    stage, part = rank // (mesh.gpus // shards.pp), rank % shards.tp
    return {(a, b) for a in range(4) for b in range(4) if (a * shards.pp // 4, b * shards.tp // 4) == (stage, part)}


@given(sides(), sides())
def test_traffic_is_what_counting_pieces_gpu_by_gpu_gives(source, target):
    lacks = {gpu: held(target, gpu) - held(source, gpu) for gpu in range(target[0].first_gpu, target[0].end)}
    fetched, remote = 0, set()
    for node in {gpu // 8 for gpu in lacks}:
        gpus = range(8 * node, 8 * node + 8)
        wanted = set().union(*(lacks.get(gpu, ()) for gpu in gpus)).difference(*(held(source, gpu) for gpu in gpus))
        fetched, remote = max(fetched, len(wanted) / len(lacks.keys() & gpus)), remote | wanted
    pieces = (max(map(len, lacks.values())), fetched, len(remote) / source[0].gpus)
    assert traffic(SETTING, source, target) == pytest.approx([WEIGHTS * each / 16 for each in pieces], rel=1e-3)


@given(sides())
def test_equal_layouts_on_the_same_gpus_move_nothing(side):
    assert move_s(SETTING, side, side) == 0


def test_a_finer_cut_of_what_a_gpu_has_is_free_and_the_network_is_slower_than_a_node():
    node, next_node = Mesh(0, 8), Mesh(8, 8)
    assert move_s(SETTING, (node, Shards()), (node, Shards(tp=4, pp=2))) == 0
    inside_s = move_s(SETTING, (node, Shards(tp=8, zero3=True)), (node, Shards(tp=4)))
    across_s = move_s(SETTING, (node, Shards(tp=8)), (next_node, Shards(tp=4)))
    assert 0 < inside_s < across_s
    # Two bytes a weight, once into the node over eight ports of 400 Gbit/s.
    assert 1 <= across_s / (2 * WEIGHTS / 400e9) < 2
