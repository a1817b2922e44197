"""FLOPs and collectives against a fake-tensor trace of the AutoSP engine's own step."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
from estimate_specs import spec_of
from flop_counter import FlopCounter

from runner.core.spec import RunSpec
from runner.engines.autosp.ulysses import job
from runner.estimate.collectives import Network
from runner.estimate.cost import estimate
from runner.estimate.layouts import Layouts
from runner.estimate.setting import Setting

pytestmark = pytest.mark.engine


@pytest.mark.parametrize(
    ("arch", "keys"),
    [
        ("qwen2vl", {"seq_len": 1024, "micro_batch": 2}),
        ("qwen2vl-2b", {"seq_len": 8192, "visual_tokens": 2048, "sp": 2}),
        ("qwen2vl-7b", {"seq_len": 32768, "visual_tokens": 4096, "sp": 8, "recompute": "full"}),
        ("llama3-8b", {"seq_len": 8192}),
    ],
)
def test_flops_are_those_of_the_real_step(arch, keys):
    from runner.engines.autosp.worker_trace import trace

    spec = spec_of(arch, engine={"name": "autosp"}, **keys)
    traced = trace(job(spec))
    found = estimate(replace(Setting.of(spec), kernels=FlopCounter), Layouts.of(spec))
    assert found.breakdown_s["compute"] == pytest.approx(traced.flops, rel=0.02)


class CountingNetwork(Network):
    """A collective takes a second for each byte. Gathers and scatters, which cost the same, are one kind."""

    def __init__(self, kind, *args):
        super().__init__(*args)
        self.kind = kind

    def all_gather(self, group, whole_bytes, calls=1.0):
        return whole_bytes * (group.size > 1) * (self.kind == "all_gather")

    def all_reduce(self, group, whole_bytes, one_kernel=0.0, calls=1.0):
        return whole_bytes * (group.size > 1) * (self.kind == "all_reduce")


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_data_parallel_bytes_are_those_that_deepspeed_sends(meshrunner, zero):
    job = "engine=autosp arch=llama3-8b arch.layers=3 hardware=h100-80gb gpus=8 seq_len=128"
    result = meshrunner("rehearse", *job.split(), "micro_batch=1", "global_batch=16", f"zero={zero}").result
    spec, traced = RunSpec.parse(result["spec"]), Counter()
    for one in result["traced"]["collectives"]:
        traced[one["kind"].replace("reduce_scatter", "all_gather")] += one["bytes"]
    for kind in ("all_gather", "all_reduce"):
        found = estimate(replace(Setting.of(spec), network=partial(CountingNetwork, kind)), Layouts.of(spec))
        assert found.breakdown_s.get("dp", 0) == pytest.approx(traced[kind], rel=0.02, abs=1e6)
