"""The time and the memory of uneven pipelines, against Megatron's schedule played out pass by pass."""

import ast
import importlib.util
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from estimate_specs import spec_of
from played_out import most_held, order, step_s

from runner.core.stages import virtual_stages
from runner.estimate.block_time import BlockTime
from runner.estimate.cost import estimate
from runner.estimate.layouts import Layouts
from runner.estimate.predict import predict
from runner.estimate.setting import Setting
from runner.estimate.step import shard_step

ODD = ("deepseek-v3", "qwen3-235b-a22b", "llama3-405b")
MESHES = [(4, 1), (16, 1), (2, 8), (4, 4), (4, 12), (8, 3), (8, 7)]
INSTANT = {"host_speed": 1e4, "link_gb_s": 1e6, "internode_gbps_per_node": 1e8}
"""A host and links that take no time, as in the schedule that is played out."""


def job(arch, pp, vpp, **keys):
    return spec_of(arch, changed=INSTANT, pp=pp, vpp=vpp, micro_batch=1, global_batch=8 * pp, seq_len=4096, **keys)


def step_of(spec):
    return shard_step(Setting.of(spec), Layouts.of(spec).as_floats())


def stages_s(spec):
    """Each virtual stage's time, from those of its layers."""
    step, stages = step_of(spec), virtual_stages(spec)
    seconds = [0.0] * len(stages)
    for kind, time in zip(step.setting.shape.kinds, BlockTime(step).by_kind(), strict=True):
        if kind.place != "decoder":
            seconds[0 if kind.place == "first" else -1] += kind.count * time.device_s
            continue
        layers = {layer for start, count in kind.spans for layer in range(int(start), int(start + count))}
        for place, stage in enumerate(stages):
            seconds[place] += len(layers.intersection(stage.layers)) * time.device_s
    return seconds


def passes_s(spec):
    parts = predict(spec)["breakdown_s"]
    return parts["compute"] + parts["bubble"]


@pytest.mark.parametrize(("pp", "vpp"), MESHES)
@pytest.mark.parametrize("arch", ODD)
def test_balanced_stages_take_as_long_as_the_schedule_does(arch, pp, vpp):
    spec = job(arch, pp, vpp)
    seconds = stages_s(spec)
    played_s = step_s(seconds, pp, 8 * pp)
    assert passes_s(spec) == pytest.approx(played_s, rel=0.04)
    assert played_s < 1.1 * sum(seconds) / pp * (8 * pp + (pp - 1) / vpp)  # were layers cut as finely as one likes


@pytest.mark.parametrize("vpp", [1, 2, 4])
@pytest.mark.parametrize("layers", [4, 24])
@pytest.mark.parametrize("end", ["first_stage_layers", "last_stage_layers"])
def test_lopsided_ends_take_as_long_as_the_schedule_does(end, layers, vpp):
    spec = job("llama3-405b", 8, vpp, **{end: layers})
    assert passes_s(spec) == pytest.approx(step_s(stages_s(spec), 8, 64), rel=0.04)


@pytest.mark.parametrize(("pp", "vpp"), MESHES)
@pytest.mark.parametrize("arch", ODD[1:])
def test_the_fullest_rank_holds_the_layers_that_the_schedule_leaves_on_it(arch, pp, vpp):
    spec = job(arch, pp, vpp)
    step, sizes = step_of(spec), [len(stage.layers) for stage in virtual_stages(spec)]
    in_decoder = [kind.place == "decoder" for kind in step.setting.shape.kinds]
    held = {int(stage.position): np.dot(stage.in_flight, in_decoder) for stage in step.partition.stages}
    played = [most_held(sizes, pp, rank, 8 * pp) for rank in range(pp)]
    assert held == {rank: played[rank] for rank in held}
    assert max(held.values()) == max(played)


def test_an_array_of_uneven_layouts_gives_what_each_does_alone():
    pp, vpp = (np.array(column) for column in zip(*MESHES, strict=True))
    spec = spec_of("deepseek-v3", gpus=128, ep=8, zero=1, micro_batch=1, global_batch=1024, seq_len=4096)
    layouts = Layouts.of(spec, pp=pp, vpp=vpp, dp=128 // pp, last_stage_layers=np.where(vpp == 4, 9, -1))
    together = estimate(Setting.of(spec), layouts)
    for place in range(len(pp)):
        alone = estimate(Setting.of(spec), layouts.take(place))
        assert (together.time_s[place], together.device_gib[place]) == pytest.approx((alone.time_s, alone.device_gib))


def test_virtual_stages_have_micro_batches_of_one_unless_told():
    assert spec_of("llama3-8b", pp=4, vpp=2, global_batch=64).micro_batch == 1


@pytest.mark.engine
@pytest.mark.parametrize(("pp", "vpp"), MESHES)
def test_the_order_that_is_played_out_is_megatrons(pp, vpp):
    """Its two functions are taken from its source, since importing it takes seconds."""
    package = Path(next(iter(importlib.util.find_spec("megatron").submodule_search_locations)))
    source = ast.parse((package / "core" / "pipeline_parallel" / "schedules.py").read_text())
    wanted = [
        node for node in source.body if getattr(node, "name", "") in ("get_schedule_table", "get_pp_rank_microbatches")
    ]
    megatron = {"Optional": list, "P2PCommunicator": object}
    exec(compile(ast.Module(wanted, []), "schedules.py", "exec"), megatron)
    table = megatron["get_schedule_table"](4 * pp, vpp, pp)
    for rank in range(pp):
        group = SimpleNamespace(size=lambda: pp, rank=lambda rank=rank: rank)
        ranks = SimpleNamespace(pp_group=group, virtual_pipeline_model_parallel_size=vpp if vpp > 1 else None)
        warm_up = megatron["get_pp_rank_microbatches"](4 * pp, vpp, pp, p2p_communicator=ranks)[2]
        turns = order(rank, pp, vpp, 4 * pp)
        assert [(micro_batch, stage // pp) for backward, stage, micro_batch in turns if not backward] == table
        assert [backward for backward, *_ in turns].index(True) == warm_up + 1
